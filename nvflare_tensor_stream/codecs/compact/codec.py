"""A low-rank part where it pays, and a dead zone on the rest, at a chosen rate."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import PeerError
from .. import DEFAULT_BITS, LEAST_BITS, MOST_BITS
from ..base import Codec, Form, Values
from ..parts import PART_OVERHEAD, expand_all, squeezed
from . import dead_zone
from .dead_zone import DeadZone, Streams
from .kernels import LEAST
from .low_rank import MOST_RANK, Basis, columns_of, find_basis

_PREAMBLE = struct.Struct("<fBf")  # bits a value, rank, and the scale of the low-rank part
_NO_WEIGHTS = bytes(PART_OVERHEAD)
# Of the bytes, what the low-rank part is planned to take at most, and what each of its factors really may.
_LOW_RANK_SHARE, _FACTOR_SHARE = 0.35, 0.5
# A mask with more than this share of a piece's values costs more than the low-rank part saves.
_MOST_MASKED_SHARE = 1 / 128


class CompactCodec(Codec):
    def __init__(self, form: Form, preamble: bytes, *, lossy: bool, bits: float = DEFAULT_BITS) -> None:
        super().__init__(form, preamble, lossy=lossy)
        self._bits, self._basis = _parse(preamble, form) if preamble else (float(np.float32(bits)), None)
        self._dead_zone = DeadZone()

    def prepare(self, read: Callable[[int, int], Values]) -> None:
        bits = self._bits * self.form.count
        basis = find_basis(self.form, read, _LOW_RANK_SHARE * bits)
        if basis and 8 * len(vectors := squeezed(basis.codes.view(np.uint8).ravel())) <= _FACTOR_SHARE * bits:
            self._basis, self.preamble = basis, _PREAMBLE.pack(self._bits, basis.rank, basis.scale) + vectors
        else:
            self._basis, self.preamble = None, _PREAMBLE.pack(self._bits, 0, 0)

    def bound(self, count: int) -> int:
        return int(dead_zone.MOST_EXCESS * self._bits * count / 8) + 4 + PART_OVERHEAD + dead_zone.OVERHEAD

    def encode(self, first: int, values: Values, decoded: Values | None) -> bytes:
        return self._encode(first, values, np.empty_like(values) if decoded is None else decoded, sparing=False)

    def encode_sparing_zeros(self, first: int, values: Values, decoded: Values) -> bytes:
        return self._encode(first, values, decoded, sparing=True)

    def decode(self, first: int, frame: Any, out: Values) -> None:
        view = memoryview(frame)
        end = PART_OVERHEAD + int.from_bytes(view[:PART_OVERHEAD], "little")
        streams = Streams.parse(view[end:], len(out))
        if end == PART_OVERHEAD:
            out.fill(0)
        elif basis := self._basis:
            (weights,) = expand_all(view[:end], [basis.rank * basis.rows_in(first, len(out))])
            basis.fill(first, weights.view(np.int8).reshape(basis.rank, -1), out)
        else:
            raise PeerError("a compact frame has weights, but its tensor has no vectors")
        streams.add_to(out)

    def _encode(self, first: int, values: Values, decoded: Values, *, sparing: bool) -> bytes:
        vectors_bytes = max(len(self.preamble) - _PREAMBLE.size, 0)
        nbytes = max(len(values) * (self._bits / 8 - vectors_bytes / self.form.count), 3)
        if self._basis:
            weights = self._basis.weigh(first, values)
            part = squeezed(weights.view(np.uint8).ravel())
            self._basis.fill(first, weights, decoded)
            masked = np.count_nonzero((values == 0) & (decoded != 0)) if sparing else 0
            if len(part) <= _FACTOR_SHARE * nbytes and masked <= _MOST_MASKED_SHARE * len(values):
                return part + self._dead_zone.encode(values, nbytes - len(part), decoded)
        decoded.fill(0)
        return _NO_WEIGHTS + self._dead_zone.encode(values, nbytes, decoded)


def _parse(preamble: bytes, form: Form) -> tuple[float, Basis | None]:
    if len(preamble) < _PREAMBLE.size:
        raise PeerError("a compact preamble is cut short")
    (bits, rank, scale), columns = _PREAMBLE.unpack_from(preamble), columns_of(form)
    if not LEAST_BITS <= bits <= MOST_BITS or (rank and not (columns and rank <= MOST_RANK and LEAST <= scale < 1e30)):
        raise PeerError("a compact preamble has an impossible rate, rank or scale")
    vectors = expand_all(preamble[_PREAMBLE.size :], [rank * columns] if rank else [])
    return bits, Basis(vectors[0].view(np.int8).reshape(rank, columns), scale) if rank else None
