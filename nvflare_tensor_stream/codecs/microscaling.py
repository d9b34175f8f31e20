"""The MX codecs. A frame has two parts: the elements of all its blocks, and their scales."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..mx import kernels
from ..mx.formats import FORMATS, NAN_SCALE, SCALE_BIAS, block_count
from .base import FLOATS, Bytes, Codec, Form, Values
from .parts import expand_all, squeeze_all


class MXCodec(Codec):
    def __init__(self, form: Form, preamble: bytes, *, lossy: bool, format: str) -> None:
        super().__init__(form, preamble, lossy=lossy)
        self._format = FORMATS[format]

    def encode(self, first: int, values: Values, decoded: Values | None) -> bytes:
        elements, scales = [np.empty(size, np.uint8) for size in self._sizes(len(values))]
        kernels.encode(self._format.name, "float32", values.view(np.uint8), elements, scales, "best")
        if decoded is not None:
            kernels.decode(self._format.name, "float32", elements, scales, decoded.view(np.uint8))
        return squeeze_all((elements, scales))

    def decode(self, first: int, frame: Any, out: Values) -> None:
        elements, scales = self._parts(frame, len(out))
        kernels.decode(self._format.name, "float32", elements, scales, out.view(np.uint8))

    def add(self, first: int, frame: Any, weight: float, element: str, base: Bytes | None, out: Bytes) -> None:
        elements, scales = self._parts(frame, len(out) // FLOATS[element])
        kernels.add(self._format.name, element, elements, scales, weight, base, out)

    def peak(self, first: int, frame: Any, count: int) -> float:
        elements, scales = self._parts(frame, count)
        scale, special = scales.item(scales.argmax()), self._format.infinity or self._format.first_nan
        if scale == NAN_SCALE or (special and (elements & 0x7F).max() >= special):
            return math.nan
        return 2.0 ** (scale - SCALE_BIAS + self._format.max_exponent + 1)

    def _parts(self, frame: Any, count: int) -> list[Bytes]:
        return expand_all(frame, self._sizes(count))

    def _sizes(self, count: int) -> tuple[int, int]:
        blocks = block_count(count)
        return blocks * self._format.block_bytes, blocks
