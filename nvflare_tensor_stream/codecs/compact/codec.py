"""Encodes a piece to a chosen error: as a low-rank part where that pays, and a dead-zone quantiser for the rest."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import PeerError
from .. import Target
from ..base import Codec, Form, Values
from ..lifts import Lifts, column_codes, columns_of, rows_in
from ..parts import PART_OVERHEAD, end_of_part, expand_all, squeezed
from . import dead_zone
from .dead_zone import Streams, scratch
from .kernels import LEAST, subtract, sum_of_squares
from .low_rank import LEAST_COLUMNS, MOST_RANK, Basis, find_basis, sample_rows

_PREAMBLE = struct.Struct("<Bf")  # the rank, and the scale of the low-rank part
_NO_WEIGHTS = bytes(PART_OVERHEAD)
# The low-rank part is planned for at most `_LOW_RANK_BITS` per value. Each of its two factors may take `_FACTOR_BITS`.
_LOW_RANK_BITS, _FACTOR_BITS = 0.4, 0.6
# A mask with more than this share of a piece's values costs more than the low-rank part saves.
_MOST_MASKED_SHARE = 1 / 128
# A tensor counts as pruned if under this share of its values move.
_PRUNED_SHARE = 3 / 4
# A row or column trains well beside one that is up to this many times as large.
_SPREAD = 1.5
# A tensor's columns are judged by this many of its rows.
_GLANCE = 128
# The error bound is on the unlifted piece. The lifted piece may lose this many times the bound's share of its energy,
# which saves bits wherever the largest rows lose less than the others.
_LIFTED_SLACK = 1.12


class CompactCodec(Codec):
    def __init__(self, form: Form, preamble: bytes, *, lossy: bool, target: Target | None = None) -> None:
        super().__init__(form, preamble, lossy=lossy)
        self._columns = columns_of(form)
        self._basis, self._codes = _parse(preamble, self._columns) if preamble else (None, None)
        self._target = target or Target(error=0.5)

    def prepare(self, read: Callable[[int, int], Values]) -> None:
        self.preamble = _PREAMBLE.pack(0, 0)
        if not self._columns:
            return
        sample = sample_rows(self.form.count // self._columns, self._columns, read)
        self._codes = column_codes(self._columns, 0, sample.ravel(), _SPREAD, _GLANCE)
        if not (self.form.element == "float32" and _is_pruned(sample)):  # a narrower type rounds many steps to zero
            self._choose_basis(sample)
        self.preamble += b"" if self._codes is None else squeezed(self._codes)

    def _choose_basis(self, sample: Values) -> None:
        """Lifts the sample in place, and starts the preamble with its basis if one pays."""
        if lifts := Lifts.find(self._columns, 0, sample.ravel(), self._codes, _SPREAD):
            lifts.lift(sample.ravel())
        count = self.form.count
        basis = find_basis(count // self._columns, sample, _LOW_RANK_BITS * count)
        if basis and 8 * len(vectors := squeezed(basis.codes.view(np.uint8).ravel())) <= _FACTOR_BITS * count:
            self._basis, self.preamble = basis, _PREAMBLE.pack(basis.rank, basis.scale) + vectors

    def encode(self, first: int, values: Values, decoded: Values | None) -> bytes:
        return self._encode(first, values, decoded, sparing=False)

    def encode_sparing_zeros(self, first: int, values: Values, decoded: Values) -> bytes:
        return self._encode(first, values, decoded, sparing=True)

    def decode(self, first: int, frame: Any, out: Values) -> None:
        lifts, weights, streams = self._parts(first, frame, len(out))
        if self._basis and weights is not None:
            self._basis.fill(first, weights, out)
        else:
            out.fill(0)
        streams.add_to(out)
        if lifts:
            lifts.undo(out)

    def peak(self, first: int, frame: Any, count: int) -> float:
        lifts, weights, streams = self._parts(first, frame, count)
        peak = streams.peak() + (self._basis.peak if self._basis and weights is not None else 0.0)
        return lifts.peak(peak) if lifts else peak

    def _parts(self, first: int, frame: Any, count: int) -> tuple[Lifts | None, Values | None, Streams]:
        lifts, frame = Lifts.split(frame, self._columns, first, count, self._codes)
        view = memoryview(frame)
        end = end_of_part(view)
        streams = Streams.parse(view[end:], count)
        if end == PART_OVERHEAD:
            return lifts, None, streams
        if not (basis := self._basis):
            raise PeerError("a compact frame has weights, but its tensor has no vectors")
        (weights,) = expand_all(view[:end], [basis.rank * rows_in(self._columns, first, count)])
        return lifts, weights.view(np.int8).reshape(basis.rank, -1), streams

    def _encode(self, first: int, values: Values, decoded: Values | None, *, sparing: bool) -> bytes:
        head, given = b"", values
        if lifts := Lifts.find(self._columns, first, values, self._codes, _SPREAD):
            head, values = lifts.pack(shared=True), lifts.lifted(values)
        known = scratch.known[: len(values)] if decoded is None else decoded
        part = self._low_rank_part(first, values, known, sparing=sparing)
        if part == _NO_WEIGHTS:
            rest, (total, energy) = values, [sum_of_squares(values)] * 2
            if decoded is not None:
                decoded.fill(0)
        else:
            total, energy = subtract(values, known, rest := scratch.rest[: len(values)])
        spent = 8 * ((len(head) + len(part)) / len(values) + len(self.preamble) / self.form.count)
        share, unbiased = self._target.error**2, self._target.unbiased
        true = dead_zone.Unlifted(lifts, share * sum_of_squares(given)) if lifts else None
        most_lost, bits = share * total * (_LIFTED_SLACK if lifts else 1), self._target.bits - spent
        streams, packed = dead_zone.encode(rest, energy, most_lost, bits, true, unbiased=unbiased)
        if decoded is not None:
            streams.add_to(decoded)
            if lifts:
                lifts.undo(decoded)
        return head + part + packed

    def _low_rank_part(self, first: int, values: Values, decoded: Values, *, sparing: bool) -> bytes:
        """Returns the frame's part of weights, with its values in `decoded`, or `_NO_WEIGHTS` if it does not pay."""
        if self._basis:
            weights = self._basis.weigh(first, values)
            part = squeezed(weights.view(np.uint8).ravel())
            self._basis.fill(first, weights, decoded)
            masked = np.count_nonzero((values == 0) & (decoded != 0)) if sparing else 0
            if 8 * len(part) <= _FACTOR_BITS * len(values) and masked <= _MOST_MASKED_SHARE * len(values):
                return part
        return _NO_WEIGHTS


def _is_pruned(sample: Values) -> bool:
    """Tells whether so many zeros lie in rows and columns that move that no piece could use a basis."""
    moved = sample[:: -(-len(sample) // 16)] != 0
    return bool(np.count_nonzero(moved) < _PRUNED_SHARE * moved.any(0).sum() * moved.any(1).sum())


def _parse(preamble: bytes, columns: int) -> tuple[Basis | None, Values | None]:
    """Returns a tensor's basis and its columns' codes."""
    if len(preamble) < _PREAMBLE.size:
        raise PeerError("a compact preamble is cut short")
    (rank, scale), parts = _PREAMBLE.unpack_from(preamble), preamble[_PREAMBLE.size :]
    if rank and not (columns >= LEAST_COLUMNS and rank <= MOST_RANK and LEAST <= scale < 1e30):
        raise PeerError("a compact preamble has an impossible rank or scale")
    end = end_of_part(parts) if rank else 0
    vectors = expand_all(parts[:end], [rank * columns] if rank else [])
    codes = expand_all(parts[end:], [columns] if columns and parts[end:] else [])
    return Basis(vectors[0].view(np.int8).reshape(rank, columns), scale) if rank else None, codes[0] if codes else None
