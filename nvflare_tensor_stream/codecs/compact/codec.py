"""A low-rank part where it pays, and a dead zone on the rest, to a chosen error."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import PeerError
from .. import Target
from ..base import Codec, Form, Values
from ..parts import PART_OVERHEAD, expand_all, squeezed
from . import dead_zone
from .dead_zone import Streams, scratch
from .kernels import LEAST, subtract, sum_of_squares
from .low_rank import MOST_RANK, Basis, columns_of, find_basis

_PREAMBLE = struct.Struct("<Bf")  # the rank, and the scale of the low-rank part
_NO_WEIGHTS = bytes(PART_OVERHEAD)
# In bits a value: what the low-rank part is planned to take at most, and what each of its factors really may.
_LOW_RANK_BITS, _FACTOR_BITS = 0.4, 0.6
# A mask with more than this share of a piece's values costs more than the low-rank part saves.
_MOST_MASKED_SHARE = 1 / 128


class CompactCodec(Codec):
    def __init__(self, form: Form, preamble: bytes, *, lossy: bool, target: Target | None = None) -> None:
        super().__init__(form, preamble, lossy=lossy)
        self._basis = _parse(preamble, form) if preamble else None
        self._target = target or Target(error=0.5)

    def prepare(self, read: Callable[[int, int], Values]) -> None:
        basis, most = find_basis(self.form, read, _LOW_RANK_BITS * self.form.count), _FACTOR_BITS * self.form.count
        if basis and 8 * len(vectors := squeezed(basis.codes.view(np.uint8).ravel())) <= most:
            self._basis, self.preamble = basis, _PREAMBLE.pack(basis.rank, basis.scale) + vectors
        else:
            self._basis, self.preamble = None, _PREAMBLE.pack(0, 0)

    def encode(self, first: int, values: Values, decoded: Values | None) -> bytes:
        return self._encode(first, values, decoded, sparing=False)

    def encode_sparing_zeros(self, first: int, values: Values, decoded: Values) -> bytes:
        return self._encode(first, values, decoded, sparing=True)

    def decode(self, first: int, frame: Any, out: Values) -> None:
        weights, streams = self._parts(first, frame, len(out))
        if self._basis and weights is not None:
            self._basis.fill(first, weights, out)
        else:
            out.fill(0)
        streams.add_to(out)

    def peak(self, first: int, frame: Any, count: int) -> float:
        weights, streams = self._parts(first, frame, count)
        return streams.peak(count) + (self._basis.peak if self._basis and weights is not None else 0.0)

    def _parts(self, first: int, frame: Any, count: int) -> tuple[Values | None, Streams]:
        view = memoryview(frame)
        end = PART_OVERHEAD + int.from_bytes(view[:PART_OVERHEAD], "little")
        streams = Streams.parse(view[end:], count)
        if end == PART_OVERHEAD:
            return None, streams
        if not (basis := self._basis):
            raise PeerError("a compact frame has weights, but its tensor has no vectors")
        (weights,) = expand_all(view[:end], [basis.rank * basis.rows_in(first, count)])
        return weights.view(np.int8).reshape(basis.rank, -1), streams

    def _encode(self, first: int, values: Values, decoded: Values | None, *, sparing: bool) -> bytes:
        known = scratch.known[: len(values)] if decoded is None else decoded
        part = self._low_rank_part(first, values, known, sparing=sparing)
        if part == _NO_WEIGHTS:
            rest, (total, energy) = values, [sum_of_squares(values)] * 2
            if decoded is not None:
                decoded.fill(0)
        else:
            total, energy = subtract(values, known, rest := scratch.rest[: len(values)])
        spent = 8 * (len(part) / len(values) + len(self.preamble) / self.form.count)
        bits, most_lost = self._target.bits - spent, self._target.error**2 * total
        streams, packed = dead_zone.encode(rest, energy, most_lost, bits, unbiased=self._target.unbiased)
        if decoded is not None:
            streams.add_to(decoded)
        return part + packed

    def _low_rank_part(self, first: int, values: Values, decoded: Values, *, sparing: bool) -> bytes:
        if self._basis:
            weights = self._basis.weigh(first, values)
            part = squeezed(weights.view(np.uint8).ravel())
            self._basis.fill(first, weights, decoded)
            masked = np.count_nonzero((values == 0) & (decoded != 0)) if sparing else 0
            if 8 * len(part) <= _FACTOR_BITS * len(values) and masked <= _MOST_MASKED_SHARE * len(values):
                return part
        return _NO_WEIGHTS


def _parse(preamble: bytes, form: Form) -> Basis | None:
    if len(preamble) < _PREAMBLE.size:
        raise PeerError("a compact preamble is cut short")
    (rank, scale), columns = _PREAMBLE.unpack_from(preamble), columns_of(form)
    if rank and not (columns and rank <= MOST_RANK and LEAST <= scale < 1e30):
        raise PeerError("a compact preamble has an impossible rank or scale")
    vectors = expand_all(preamble[_PREAMBLE.size :], [rank * columns] if rank else [])
    return Basis(vectors[0].view(np.int8).reshape(rank, columns), scale) if rank else None
