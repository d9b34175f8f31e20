"""The part of a matrix's step that all its rows share: each row as a weighted sum of a few vectors.

Training moves a matrix mostly along a few directions, which take far fewer numbers than its values do. The vectors
come from a sample of the rows, so that each piece can then be coded on its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ..base import PIECE_VALUES, Form, Values
from . import kernels
from .kernels import GROUP

MOST_RANK = 16
MOST_COLUMNS = PIECE_VALUES // 2
_RUNS, _RUN_ROWS = 10, 16
_HELD_OUT_EVERY = 5
_MOST_SAMPLE_VALUES = 2 << 20
_BITS_A_CODE = 3


class Basis:
    """The vectors and the weights are int8, and one scale serves all their products."""

    def __init__(self, codes: Values, scale: float) -> None:
        self.codes, self.scale = codes, scale
        self.rank, self._columns = codes.shape

    def rows_in(self, first: int, count: int) -> int:
        """A row that two pieces share has weights in each."""
        return (first + count - 1) // self._columns - first // self._columns + 1

    def weigh(self, first: int, values: Values) -> Values:
        """The weights that come nearest to a piece, one vector's after another."""
        parts = [kernels.project(block, self._dual, start) for block, start in self._blocks(first, values)]
        weights = np.concatenate(parts)[:, : self.rank].T
        return np.fmin(np.fmax(np.rint(weights), -127), 127).astype(np.int8, order="C")

    def fill(self, first: int, weights: Values, out: Values) -> None:
        rows, at = np.ascontiguousarray(_padded(weights).T), 0
        for block, start in self._blocks(first, out):
            kernels.combine(rows[at : at + len(block)], self._vectors, start, self.scale, block)
            at += len(block)

    @property
    def _vectors(self) -> Values:
        return _padded(self.codes)

    @cached_property
    def _dual(self) -> Values:
        """A row's dot products with these are its least-squares weights."""
        vectors = self._vectors
        inverse = np.linalg.pinv(_products(vectors, vectors).astype(np.float64), 1e-6, hermitian=True)
        return _mixed(inverse / self.scale, vectors)

    def _blocks(self, first: int, piece: Values) -> Iterator[tuple[Values, int]]:
        """The end of a row, whole rows and the start of a row, each with its first column."""
        head = min(-first % self._columns, len(piece))
        tail = len(piece) - (len(piece) - head) % self._columns
        if head:
            yield piece[:head].reshape(1, -1), first % self._columns
        if tail > head:
            yield piece[head:tail].reshape(-1, self._columns), 0
        if tail < len(piece):
            yield piece[tail:].reshape(1, -1), 0


def columns_of(form: Form) -> int:
    """0 for a tensor that can have no basis."""
    columns = math.prod(form.shape[1:])
    return columns if form.count and GROUP <= columns <= MOST_COLUMNS else 0


def find_basis(form: Form, read: Callable[[int, int], Values], most_bits: float) -> Basis | None:
    """The vectors that remove more of the step than their bits would in the dead zone, if there are any."""
    rows, columns = form.shape[0] if form.shape else 0, columns_of(form)
    cost = _BITS_A_CODE * (rows + columns)
    if not columns or not (most := min(int(most_bits / cost), MOST_RANK)):
        return None
    sample, unseen = _sample(rows, columns, read)
    if not 1e-20 < (peak := float(max(sample.max(), -sample.min()))) < 1e20:
        return None
    sample *= np.float32(1 / peak)
    vectors = _directions(sample, -(-most // GROUP) * GROUP)
    # Vectors fit the rows that they came from better than the others, even in noise.
    seen, (energy, total) = len(sample) / rows, _energies(sample, vectors)
    if len(unseen):
        other, whole = _energies(np.clip(unseen, -1e6 * peak, 1e6 * peak) / np.float32(peak), vectors)
        energy, total = seen * energy + (1 - seen) * other, seen * total + (1 - seen) * whole
    best = np.argsort(-energy)[:most]
    noise = np.maximum(total - np.cumsum(energy[best]), 1e-3 * total) / columns
    if not len(paying := np.flatnonzero(energy[best] > noise * (1 + cost / rows))):
        return None
    best = best[: paying[-1] + 1]
    return _rounded(vectors[best], np.sqrt(energy[best] / columns) * peak, rows / columns)


def _sample(rows: int, columns: int, read: Callable[[int, int], Values]) -> tuple[Values, Values]:
    """Rows to find the vectors from, and rows to judge them by."""
    run = min(_RUN_ROWS, _MOST_SAMPLE_VALUES // (_RUNS * columns))
    if rows <= _RUNS * run:
        return _padded(read(0, rows * columns).reshape(rows, columns)), np.empty((0, columns), np.float32)
    starts = (index * (rows - run) // (_RUNS - 1) for index in range(_RUNS))
    sample = np.concatenate([read(start * columns, run * columns) for start in starts]).reshape(-1, columns)
    held = np.arange(len(sample)) % _HELD_OUT_EVERY == 0
    return sample[~held], sample[held]


def _directions(sample: Values, count: int) -> Values:
    """Orthonormal vectors near the leading singular ones, by subspace iteration. Any beyond the rank are zero."""
    weights = np.random.default_rng(0).standard_normal((count, len(sample)))
    for _ in range(2):
        weights = _orthonormal(np.ascontiguousarray(_products(sample, _mixed(weights, sample)).T))
    return _orthonormal(_mixed(weights, sample))


def _orthonormal(vectors: Values) -> Values:
    squares, turn = np.linalg.eigh(_products(vectors, vectors).astype(np.float64))
    return _mixed(turn.T / np.sqrt(np.where(squares > 1e-6 * squares[-1], squares, np.inf))[:, None], vectors)


def _energies(rows: Values, vectors: Values) -> tuple[Values, float]:
    """The mean square of a row along each vector, and in all."""
    return np.square(_products(rows, vectors)).mean(0), float(np.einsum("ij,ij->", rows, rows)) / len(rows)


def _rounded(vectors: Values, sizes: Values, tallness: float) -> Basis:
    """`sizes` are what each vector adds to a value. The factor with fewer numbers gets the finer ones."""
    scale = max(float(sizes[-1]) / 3, float(sizes[0]) / 100)
    spreads = np.sqrt(sizes / scale * min(max(tallness, 1 / 4), 16) ** 0.5 * vectors.shape[1])
    spreads = np.minimum(spreads, 127 / np.maximum(np.abs(vectors).max(1), 1e-6))
    return Basis(np.rint(vectors * spreads[:, None]).astype(np.int8), float(np.float32(scale)))


# BLAS would be no faster on so thin a product, and would start threads beside the trainer's.
def _products(rows: Values, vectors: Values) -> Any:
    return kernels.project(rows, vectors, 0)


def _mixed(weights: Values, vectors: Values) -> Values:
    out = np.empty((len(weights), vectors.shape[1]), np.float32)
    kernels.combine(np.ascontiguousarray(weights, np.float32), vectors, 0, 1.0, out)
    return out


def _padded(vectors: Values) -> Values:
    """As float32, with zeros to fill the last group."""
    out = np.zeros((-(-len(vectors) // GROUP) * GROUP, vectors.shape[1]), np.float32)
    out[: len(vectors)] = vectors
    return out
