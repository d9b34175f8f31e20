"""The MX codecs. After any lifts (see `lifts.py`), a frame has two parts: its blocks' elements, and their scales."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..mx import kernels
from ..mx.formats import BLOCK, FORMATS, NAN_SCALE, SCALE_BIAS, block_count
from .base import FLOATS, Bytes, Codec, Form, Values
from .lifts import Lifts, column_codes, columns_of, has_lifts
from .parts import expand_all, squeeze_all

# Four bits carry a value well beside one that is up to this many times as large.
_SPREAD = 10.0
# A piece's columns are judged by this many of its rows.
_GLANCE = 32


class MXCodec(Codec):
    def __init__(self, form: Form, preamble: bytes, *, lossy: bool, format: str) -> None:
        super().__init__(form, preamble, lossy=lossy)
        self._format, self._columns = FORMATS[format], columns_of(form)

    def encode(self, first: int, values: Values, decoded: Values | None) -> bytes:
        if lifts := self._lifts(first, values):
            values = lifts.lifted(values)
        elements, scales = [np.empty(size, np.uint8) for size in self._sizes(len(values))]
        kernels.encode(self._format.name, "float32", values.view(np.uint8), elements, scales, "best")
        if decoded is not None:
            kernels.decode(self._format.name, "float32", elements, scales, decoded.view(np.uint8))
            if lifts:
                lifts.undo(decoded)
        return (lifts.pack(shared=False) if lifts else b"") + squeeze_all((elements, scales))

    def decode(self, first: int, frame: Any, out: Values) -> None:
        lifts, elements, scales = self._parts(first, frame, len(out))
        kernels.decode(self._format.name, "float32", elements, scales, out.view(np.uint8))
        if lifts:
            lifts.undo(out)

    def add(self, first: int, frame: Any, weight: float, element: str, base: Bytes | None, out: Bytes) -> None:
        if has_lifts(frame):
            super().add(first, frame, weight, element, base, out)
        else:
            _, elements, scales = self._parts(first, frame, len(out) // FLOATS[element])
            kernels.add(self._format.name, element, elements, scales, weight, base, out)

    def peak(self, first: int, frame: Any, count: int) -> float:
        lifts, elements, scales = self._parts(first, frame, count)
        scale, special = scales.item(scales.argmax()), self._format.infinity or self._format.first_nan
        if scale == NAN_SCALE or (special and (elements & 0x7F).max() >= special):
            return math.nan
        peak: float = 2.0 ** (scale - SCALE_BIAS + self._format.max_exponent + 1)
        return lifts.peak(peak) if lifts else peak

    def _lifts(self, first: int, values: Values) -> Lifts | None:
        """Returns a piece's lifts, or None. With even columns, it needs none unless a block can span two rows."""
        columns = column_codes(self._columns, first, values, _SPREAD, _GLANCE) if self._columns else None
        if columns is None and self._columns % BLOCK == 0:
            return None
        return Lifts.find(self._columns, first, values, columns, _SPREAD)

    def _parts(self, first: int, frame: Any, count: int) -> tuple[Lifts | None, Bytes, Bytes]:
        lifts, frame = Lifts.split(frame, self._columns, first, count, None)
        elements, scales = expand_all(frame, self._sizes(count))
        return lifts, elements, scales

    def _sizes(self, count: int) -> tuple[int, int]:
        blocks = block_count(count)
        return blocks * self._format.block_bytes, blocks
