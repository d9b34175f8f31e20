"""Finds the low-rank part of a matrix's step, in which each row is a weighted sum of a few shared vectors.

Training moves a matrix mostly along a few directions, which take far fewer numbers than its values do. The vectors
come from a sample of the rows, so that each piece can then be coded on its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ..base import Values
from .kernels import sum_of_squares
from .products import GROUP, as_codes, combine, project

MOST_RANK = 32
# The sample is runs of rows, from all over the matrix. A fifth of each run is held out.
_RUNS, _RUN_FIFTHS = 16, 4
_MOST_SAMPLE_VALUES = 2 << 20
_BITS_A_CODE = 3
LEAST_COLUMNS = 8
# Directions are sought this many at a time: seeking a few extra makes the wanted ones converge sooner.
_SOUGHT = 2 * GROUP
_LINE_VALUES = 16
# Rows share nothing worth the search unless they lie along each other this many times as much as noise does.
_ALIKE = 1.1


class Basis:
    """The vectors of a tensor's low-rank part. They and the weights are int8, and one scale serves their products."""

    def __init__(self, codes: Values, scale: float) -> None:
        self.codes, self.scale = codes, scale
        self.rank, self._columns = codes.shape

    def weigh(self, first: int, values: Values) -> Values:
        """Returns the int8 weights that best fit a piece's rows, as one row of weights for each vector."""
        weights: Values = as_codes(project(values, first % self._columns, self._dual), self.rank)
        return weights

    def fill(self, first: int, weights: Values, out: Values) -> None:
        combine(weights.T.astype(np.float32, order="C"), self._vectors, self.scale, first % self._columns, out)

    @cached_property
    def peak(self) -> float:
        """An upper bound on the magnitudes that any weights can make."""
        return 128 * self.scale * int(np.abs(self.codes.astype(np.int32)).sum(0).max())

    @cached_property
    def _vectors(self) -> Values:
        return _padded(self.codes)[: self.rank]

    @cached_property
    def _dual(self) -> Values:
        """The dual basis: a row's dot products with these vectors are its least-squares weights."""
        vectors = _padded(self.codes)
        whitening, _ = _whitening(vectors)
        return _mixed(np.einsum("ki,kj", whitening, whitening) / self.scale, vectors)


def find_basis(rows: int, sampled: Values, most_bits: float) -> Basis | None:
    """Returns the vectors that remove more of the step than their bits would in the dead zone, if there are any."""
    columns, held_out = sampled.shape[1], len(sampled) // 5 if len(sampled) < rows else 0
    cost = _BITS_A_CODE * (rows + columns)
    if columns < LEAST_COLUMNS or not (most := min(int(most_bits / cost), MOST_RANK)):
        return None
    sample, unseen = sampled[held_out:] if held_out else _padded(sampled), sampled[:held_out]
    inside, outside = _mean_square(sample), _mean_square(unseen)
    if not 1e-15 < (size := math.sqrt(inside + outside)) < 1e15:
        return None
    vectors = _sums_of_rows(sample, size, -(-most // _SOUGHT) * _SOUGHT)
    if outside and _energies(unseen, vectors).sum() < _ALIKE * outside / columns * sum_of_squares(vectors.ravel()):
        return None
    vectors, energy = _directions(sample, size, vectors)
    # Vectors fit the rows that they came from better than the others, even in noise.
    seen, total = len(sample) / rows, inside
    if len(unseen):
        energy = seen * energy + (1 - seen) * _energies(unseen, vectors)
        total = seen * inside + (1 - seen) * outside
    best = np.argsort(-energy)[:most]
    noise = np.maximum(total - np.cumsum(energy[best]), 1e-3 * total) / columns
    if not len(paying := np.flatnonzero(energy[best] > noise * (1 + cost / rows))):
        return None
    best = best[: paying[-1] + 1]
    return _rounded(vectors[best], np.sqrt(energy[best] / columns), rows / columns)


def sample_rows(rows: int, columns: int, read: Callable[[int, int], Values]) -> Values:
    """Returns all the rows, or else a sample: its first fifth to judge the vectors by, and the rest to find them."""
    held = max(min(_RUN_FIFTHS, _MOST_SAMPLE_VALUES // (5 * _RUNS * columns)), 1)
    runs, run = min(_RUNS, _MOST_SAMPLE_VALUES // (5 * held * columns)), 5 * held
    if rows <= runs * run:
        return read(0, rows * columns).reshape(rows, columns).copy()
    unseen, sample = np.split(sampled := _empty(runs * run, columns), [runs * held])
    for index in range(runs):
        fifths = read(index * (rows - run) // (runs - 1) * columns, run * columns).reshape(held, 5, columns)
        sample.reshape(runs, held, 4, columns)[index] = fifths[:, 1:]
        unseen.reshape(runs, held, columns)[index] = fifths[:, 0]
    return sampled


def _sums_of_rows(sample: Values, size: float, count: int) -> Values:
    """Returns `count` vectors from which to start the search. Every row of the sample is added into one of them."""
    vectors, whole = _empty(count, sample.shape[1]), len(sample) // count * count
    np.sum(sample[:whole].reshape(-1, *vectors.shape), 0, out=vectors)
    vectors[: len(sample) - whole] += sample[whole:]
    vectors /= size
    return vectors


def _directions(sample: Values, size: float, vectors: Values) -> tuple[Values, Values]:
    """Returns orthonormal vectors near the leading singular vectors, and a row's mean square along each.

    The method is subspace iteration. Vectors beyond the sample's rank are zero.
    """
    for _ in range(2):
        weights = np.ascontiguousarray(_products(sample, vectors).T / size)
        vectors = _mixed(_mixed(_whitening(weights)[0], weights) / size, sample)
    whitening, squares = _whitening(vectors)
    return _mixed(whitening, vectors), squares * size**2 / len(sample)


def _whitening(vectors: Values) -> tuple[Values, Values]:
    """Returns the weights that mix the vectors into their principal directions, and the sum of squares along each.

    This uses `svd` because OpenBLAS's `eigh` wakes its threads at this size, and they then spin on every core.
    """
    directions, squares, _ = np.linalg.svd(_products(vectors, vectors).astype(np.float64))
    return directions.T / np.sqrt(np.where(squares > 1e-6 * squares.max(), squares, np.inf))[:, None], squares


def _mean_square(rows: Values) -> float:
    return float(sum_of_squares(rows.ravel())) / max(len(rows), 1)


def _energies(rows: Values, vectors: Values) -> Values:
    """Returns the mean square of a row along each vector."""
    return np.square(_products(rows, vectors), dtype=np.float64).mean(0)


def _rounded(vectors: Values, sizes: Values, tallness: float) -> Basis:
    """Rounds the vectors to a `Basis`. `sizes` are what each vector adds to a value.

    Of the two factors, vectors and weights, the one with fewer numbers is rounded more finely.
    """
    scale = max(float(sizes[-1]) / 3, float(sizes[0]) / 100)
    spreads = np.sqrt(sizes / scale * min(max(tallness, 1 / 4), 16) ** 0.5 * vectors.shape[1])
    spreads = np.minimum(spreads, 127 / np.maximum(np.abs(vectors).max(1), 1e-6))
    return Basis(np.rint(vectors * spreads[:, None]).astype(np.int8), float(np.float32(scale)))


def _products(rows: Values, vectors: Values) -> Any:
    return project(rows.ravel(), 0, vectors)


def _mixed(weights: Values, vectors: Values) -> Values:
    out = _empty(len(weights), vectors.shape[1])
    combine(np.ascontiguousarray(weights, np.float32), vectors, 1.0, 0, out.ravel())
    return out


def _padded(vectors: Values) -> Values:
    """Returns the vectors as float32, with rows of zeros to fill the last group."""
    out = _empty(-(-len(vectors) // GROUP) * GROUP, vectors.shape[1])
    out[: len(vectors)], out[len(vectors) :] = vectors, 0
    return out


def _empty(rows: int, columns: int) -> Values:
    """Returns an empty matrix aligned to a cache line, since a load that crosses a line takes twice as long."""
    memory = np.empty(rows * columns + _LINE_VALUES, np.float32)
    return memory[-memory.ctypes.data // 4 % _LINE_VALUES :][: rows * columns].reshape(rows, columns)
