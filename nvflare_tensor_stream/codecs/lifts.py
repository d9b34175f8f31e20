"""Brings a piece's rows and columns to one size before a lossy codec sees it. Importing this module compiles its loops.

Values share a threshold in `compact`, and a scale in an MX block. So a small row or column would be sent as zeros in
every round, and would never train. A code is an int8: the size of a row or a column, in quarter octaves. The encoder
lifts each value, by dividing it by the sizes of its row and its column, and the decoder multiplies it back.
"""

from __future__ import annotations

import math
import threading
from typing import Any, NamedTuple

import numpy as np
from numba import njit, types

from ..mx.compiler import compiled
from .base import PIECE_VALUES, Form, Values
from .parts import PART_OVERHEAD, end_of_part, expand, squeezed

# A row spans the fewest last dimensions that give it `_LEAST_COLUMNS` values. So each expert has rows of its own.
_LEAST_COLUMNS, _MOST_COLUMNS = 64, PIECE_VALUES // 4
# A tensor for which `columns_of` gives 0 is cut into rows of this many values.
_RUN = 256
# No part has this length, so the mark tells a frame with lifts from one without.
_MARK = b"\xff" * PART_OVERHEAD
_NO_CODES = bytes(PART_OVERHEAD)
# `_SIZES` gives the size that each code stands for, indexed by the code's byte. Each size is exact in float32.
_CODES = np.arange(256).astype(np.int8)
_SIZES = np.ldexp(np.array([16, 19, 23, 27], np.float32)[_CODES & 3], (_CODES >> 2) - 4)
# Sizes are uneven if one lies `_FAR` octaves from the usual size, or their root mean square distance is `_SCATTERED`.
_FAR, _SCATTERED = 1.1, 1 / 3
# Smaller values become zero, so that a CPU that flushes subnormal ones gets the same bits.
_TINY = np.float32(2.0**-120)

_FLOATS, _NEW_FLOATS = types.Array(types.float32, 1, "C", readonly=True), types.float32[::1]
_REORDERED = {"fastmath": {"contract", "reassoc"}, "error_model": "numpy"}


def columns_of(form: Form) -> int:
    """Returns the length of a row of the tensor as a matrix, or 0 if the tensor is not treated as one."""
    lengths = [math.prod(form.shape[axis:]) for axis in range(1, len(form.shape))]
    columns = min((length for length in lengths if length >= _LEAST_COLUMNS), default=max(lengths, default=0))
    return columns if form.count and 1 < columns <= _MOST_COLUMNS else 0


def rows_in(columns: int, first: int, count: int) -> int:
    """Returns how many rows a piece touches. A row that two pieces share counts in each."""
    return (first + count - 1) // columns - first // columns + 1


def has_lifts(frame: Any) -> bool:
    return memoryview(frame)[:PART_OVERHEAD] == _MARK


def column_codes(columns: int, first: int, values: Values, spread: float, glance: int) -> Values | None:
    """Returns the columns' codes, or None if the columns' sizes are even in about `glance` of the rows.

    The codes come from every row. The glance's rough sizes keep a few large columns from setting a row's own.
    """
    start, stride = first % columns, max(len(values) // (columns * glance), 1)
    if not len(rough := _codes(_column_sums(values, start, np.ones(columns, np.float32), stride), spread)):
        return None
    codes: Values = _codes(_column_sums(values, start, 1 / _SIZES[rough], 1), 1.0)
    return codes if len(codes) else None


class Lifts(NamedTuple):
    """The codes of the rows that one piece touches, and of all the columns."""

    rows: Values
    columns: Values
    start: int  # the column of the piece's first value

    @classmethod
    def find(cls, width: int, first: int, values: Values, columns: Values | None, spread: float) -> Lifts | None:
        """Returns lifts with these columns' codes, and with rows' codes if the rows are then uneven.

        `width` is from `columns_of`. The result is None if nothing is to be lifted, or if the piece is near overflow.
        """
        width = width or _RUN
        factors = np.ones(width, np.float32) if columns is None else 1 / _SIZES[columns]
        sums = _row_sums(values, first % width, factors)
        rows = _codes(sums, spread)
        if (columns is None and not len(rows)) or not np.isfinite(sums).all():
            return None
        return cls._of(rows if len(rows) else None, columns, width, first, len(values))

    @classmethod
    def split(cls, frame: Any, width: int, first: int, count: int, shared: Values | None) -> tuple[Lifts | None, Any]:
        """Returns a frame's lifts and its remainder. `shared` is the columns' codes, if the frame has none."""
        if not has_lifts(frame):
            return None, frame
        view, width, end = memoryview(frame), width or _RUN, PART_OVERHEAD
        for _ in range(2):
            end = end_of_part(view, end)
        rows, own = expand(view[PART_OVERHEAD:end], (rows_in(width, first, count), width))
        return cls._of(rows, shared if own is None else own, width, first, count), view[end:]

    @classmethod
    def _of(cls, rows: Values | None, columns: Values | None, width: int, first: int, count: int) -> Lifts:
        rows = np.zeros(rows_in(width, first, count), np.uint8) if rows is None else rows
        return cls(rows, np.zeros(width, np.uint8) if columns is None else columns, first % width)

    def pack(self, *, shared: bool) -> bytes:
        """Returns the start of the piece's frame. It leaves out columns' codes that are `shared`."""
        rows = squeezed(self.rows) if self.rows.any() else _NO_CODES
        return _MARK + rows + (squeezed(self.columns) if self.columns.any() and not shared else _NO_CODES)

    def lifted(self, values: Values) -> Values:
        """Returns a lifted copy of the piece, which this thread's next call overwrites."""
        np.copyto(out := _scratch.lifted[: len(values)], values)
        self.lift(out)
        return out

    def lift(self, values: Values) -> None:
        _scale(values, self.start, 1 / _SIZES[self.rows], 1 / _SIZES[self.columns])

    def undo(self, values: Values) -> None:
        _scale(values, self.start, _SIZES[self.rows], _SIZES[self.columns])

    def dots(self, first: Values, second: Values) -> tuple[float, float, float]:
        """Returns the dot products (first, first), (first, second) and (second, second), as if after `undo`."""
        sums: tuple[float, float, float] = _dots(first, second, self.start, _SIZES[self.rows], _SIZES[self.columns])
        return sums

    def peak(self, lifted: float) -> float:
        """Returns an upper bound on the magnitudes after `undo`, given a bound on the lifted magnitudes."""
        gain = 1.001 * float(_SIZES[self.rows].max()) * float(_SIZES[self.columns].max())
        return lifted * gain if lifted < 2.0**127 else math.inf  # a lifted value may already have overflowed


@njit(inline="always")
def _row(values: Any, start: int, columns: int, row: int) -> Any:
    """Returns a piece's values in one of its rows, and the column at which those values start."""
    origin = row * columns - start
    return values[max(origin, 0) : origin + columns], max(-origin, 0)


@njit(inline="always")
def _sums(values: Any, factors: Any) -> Any:
    sizes = squares = np.float32(0)
    for place in range(len(values)):
        size = abs(values[place]) * factors[place]
        sizes, squares = sizes + size, squares + size * size
    return sizes, squares


@compiled((_FLOATS, types.intp, _FLOATS), **_REORDERED)
def _row_sums(values: Any, start: int, factors: Any) -> Any:
    """Returns each row's count of values, sum of magnitudes and sum of squares, with the columns times `factors`."""
    sums = np.empty((3, -(-(start + len(values)) // len(factors))), np.float32)
    for row in range(sums.shape[1]):
        own, column = _row(values, start, len(factors), row)
        sums[0, row] = len(own)
        sums[1, row], sums[2, row] = _sums(own, factors[column:])
    return sums


@compiled((_FLOATS, types.intp, _FLOATS, types.intp), **_REORDERED)
def _column_sums(values: Any, start: int, factors: Any, stride: int) -> Any:
    """Returns each column's count, sum of magnitudes and sum of squares, from one nonzero row in each `stride`.

    So that all rows weigh the same, each is divided by its mean magnitude, which is taken after applying `factors`.
    """
    sums, row = np.zeros((3, len(factors)), np.float32), 0
    while row * len(factors) < start + len(values):
        own, column = _row(values, start, len(factors), row)
        total, square = _sums(own, factors[column:])
        if not 0 < square < np.inf:
            row += 1
            continue
        weight, row = np.float32(len(own)) / total, (row // stride + 1) * stride
        counts, sizes, squares = sums[0, column:], sums[1, column:], sums[2, column:]
        for place in range(len(own)):
            size = abs(own[place]) * weight
            counts[place] += np.float32(1)
            sizes[place] += size
            squares[place] += size * size
    return sums


@compiled((types.float32[:, ::1], types.float64), **_REORDERED)
def _codes(sums: Any, spread: float) -> Any:
    """Returns a code for each row or column, or none unless two differ by `spread` and they are uneven beyond chance.

    A row or column has two sizes: its mean magnitude, which an outlier hardly moves, and the mean of its magnitudes
    weighted by themselves, which zeros do not move. It counts as large or small only as far as both sizes say so.
    """
    counts, sizes, squares = sums[0], sums[1], sums[2]
    means, least, most = sizes / counts, np.float32(np.inf), np.float32(0)
    for mean in means:
        least, most = mean if 0 < mean < least else least, mean if mean > most else most
    if not most > spread * least:
        return np.empty(0, np.uint8)
    (moved,) = np.nonzero((squares > 0) & (squares < np.inf))
    codes, tops = np.zeros(len(means), np.uint8), squares / sizes
    usual_mean, usual_top, is_far, scatter = means[moved].sum(), tops[moved].sum(), False, 0.0
    for at in moved:
        one, other = means[at] / usual_mean * len(moved), tops[at] / usual_top * len(moved)
        octaves = math.log2(max(min(one, other), min(max(one, other), 1)))
        noise = math.sqrt(tops[at] / sizes[at]) * 0.88  # the standard deviation of `octaves`, for normal values
        is_far |= abs(octaves) > max(5 * noise + 13 * noise * noise, _FAR + noise)
        scatter += octaves * octaves - 2 * noise * noise
        step = max(round(12 * noise), 1)
        codes[at] = min(max(round(4 * octaves / step) * step, -128), 127) & 0xFF
    return codes if is_far or scatter > _SCATTERED**2 * len(moved) else codes[:0]


@compiled((_NEW_FLOATS, types.intp, _FLOATS, _FLOATS))
def _scale(values: Any, start: int, rows: Any, columns: Any) -> None:
    for row in range(len(rows)):
        own, column = _row(values, start, len(columns), row)
        factor, factors = rows[row], columns[column:]
        for place in range(len(own)):
            value = own[place] * (factor * factors[place])
            own[place] = np.float32(0) if (abs(value) < _TINY) | (abs(own[place]) < _TINY) else value


@compiled((_FLOATS, _FLOATS, types.intp, _FLOATS, _FLOATS), **_REORDERED)
def _dots(first: Any, second: Any, start: int, rows: Any, columns: Any) -> tuple[float, float, float]:
    firsts = both = seconds = 0.0
    for row in range(len(rows)):
        (xs, column), (ys, _) = _row(first, start, len(columns), row), _row(second, start, len(columns), row)
        xx = xy = yy = np.float32(0)
        factors, weight = columns[column:], np.float64(rows[row]) ** 2
        for place in range(len(xs)):
            x, y = xs[place] * factors[place], ys[place] * factors[place]
            xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
        firsts, both, seconds = firsts + weight * xx, both + weight * xy, seconds + weight * yy
    return firsts, both, seconds


class _LiftScratch(threading.local):
    def __init__(self) -> None:
        self.lifted = np.empty(PIECE_VALUES, np.float32)


_scratch = _LiftScratch()
