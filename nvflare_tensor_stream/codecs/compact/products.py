"""The matrix products of the low-rank part. Importing this module compiles them.

NumPy's products would start threads that spin beside the pool's and the trainer's. NumPy's threads can only be limited
for the whole process, and with one thread the codec takes about a sixth longer to encode and 50% longer to decode.

`project` and `combine` take a piece: consecutive values of a matrix, of which the first lies in column `start`. They
check no bounds, and work on tiles that fit the CPU's registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from ...mx.compiler import compiled
from ...mx.vectors import F32, I32, Buffer, Variable, Vector, constant
from .kernels import FLOATS, MATRIX, NEW_FLOATS

# A tile is `_HEIGHT` rows by `GROUP` registers, and a register holds `_LANES` values.
_HEIGHT, _LANES = (4, 16) if "+avx512f" in llvmlite.binding.get_host_cpu_features().flatten() else (3, 8)
GROUP = 4
_WIDTH = GROUP * _LANES
# The vectors' values in this many columns stay in the cache while all the rows use them.
_BAND = 512


def _rows(context: Any, builder: Any, kind: Any, array: Any, at: Any, stride: Any, count: int) -> list[Buffer]:
    data = context.make_array(kind)(context, builder, array).data
    starts = (builder.add(at, builder.mul(stride, stride.type(row))) for row in range(count))
    return [Buffer(builder, builder.gep(data, [start]), stride) for start in starts]


def _add_products(sums: list[Variable], xs: list[Vector], ys: Iterator[Vector]) -> None:
    """Adds each x times each y to `sums`. Each y is loaded only when needed: AVX2 has just one register to spare."""
    for place, y in enumerate(ys):
        for total, x in zip(sums[place::GROUP], xs, strict=True):
            total.set(total.get() + y * x)


def _type_dots(
    _: Any, height: Any, piece: Any, at: Any, vectors: Any, first: Any, columns: Any, steps: Any, ahead: Any
) -> Any:
    """Emits the dot products of `height` rows with a group of vectors, over `steps` registers. Prefetches `ahead`."""
    if not isinstance(height, types.IntegerLiteral):
        return None
    result = types.UniTuple(types.float32, height.literal_value * GROUP)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = _rows(context, builder, piece, args[1], args[2], args[5], height.literal_value)
        group = _rows(context, builder, vectors, args[3], args[4], args[5], GROUP)
        sums = [Variable(constant(builder, F32, _LANES, 0.0)) for _ in range(result.count)]
        (coming,) = _rows(context, builder, piece, args[1], args[7], args[5], 1)
        with cgutils.for_range(builder, args[6]) as loop:
            coming.prefetch(loop.index, 4 * _LANES)
            xs = [each.load(loop.index, F32, _LANES) for each in rows]
            _add_products(sums, xs, (each.load(loop.index, F32, _LANES) for each in group))
        totals = [builder.extract_element(each.get().total().value, I32(0)) for each in sums]
        return context.make_tuple(builder, result, totals)

    return result(height, piece, at, vectors, first, columns, steps, ahead), generate


def _type_mix(
    _: Any, height: Any, piece: Any, at: Any, vectors: Any, first: Any, weights: Any, row: Any, scale: Any
) -> Any:
    """Emits code that writes `_WIDTH` values of the scaled, weighted sum of the vectors in each of `height` rows."""
    if not isinstance(height, types.IntegerLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rank, columns = cgutils.unpack_tuple(builder, context.make_array(vectors)(context, builder, args[3]).shape)
        rows = _rows(context, builder, piece, args[1], args[2], columns, height.literal_value)
        factors = _rows(context, builder, weights, args[5], builder.mul(args[6], rank), rank, len(rows))
        places = [rank.type(place) for place in range(GROUP)]
        sums = [Variable(constant(builder, F32, _LANES, 0.0)) for _ in range(len(rows) * GROUP)]
        with cgutils.for_range(builder, rank) as loop:
            start = builder.add(args[4], builder.mul(loop.index, columns))
            (vector,) = _rows(context, builder, vectors, args[3], start, columns, 1)
            xs = [each.load(loop.index, F32, 1) for each in factors]
            _add_products(sums, xs, (vector.load(place, F32, _LANES) for place in places))
        factor = Vector(builder, builder.bitcast(args[7], ir.VectorType(F32, 1)))
        for index, total in enumerate(sums):
            rows[index // GROUP].store(places[index % GROUP], total.get() * factor)
        return context.get_dummy_value()

    return types.none(height, piece, at, vectors, first, weights, row, scale), generate


_dots: Any = intrinsic(prefer_literal=True)(_type_dots)
_mix: Any = intrinsic(prefer_literal=True)(_type_mix)


@njit(inline="always")
def _tile(count: int, columns: int, start: int, row: int, band: int) -> tuple[int, int, int, int]:
    """Returns the height of the tile at `row`, where its column 0 would lie in the piece, and its range of columns."""
    origin = row * columns - start
    height = _HEIGHT if origin >= 0 and origin + _HEIGHT * columns <= count else 1
    return height, origin, max(band, -origin), min(band + _BAND, columns, count - origin)


@compiled((FLOATS, types.intp, MATRIX), fastmath={"contract", "reassoc"})
def project(piece: Any, start: int, vectors: Any) -> Any:
    """Returns each row's dot product with each vector. The vectors must fill whole groups. Only an encoder uses it."""
    rank, columns = vectors.shape
    out = np.zeros((-(-(start + len(piece)) // columns), rank), np.float32)
    for band in range(0, columns, _BAND):
        row = 0
        while row < len(out):
            height, origin, low, high = _tile(len(piece), columns, start, row, band)
            steps = max(high - low, 0) // _LANES
            for at in range(0, rank, GROUP):
                ahead = origin + (height + at // GROUP) * columns + low  # each group fetches a row of the next tile
                if height == 1:
                    few = _dots(1, piece, origin + low, vectors, at * columns + low, columns, steps, ahead)
                    for index, dot in enumerate(few):
                        out[row, at + index] += dot
                else:
                    dots = _dots(_HEIGHT, piece, origin + low, vectors, at * columns + low, columns, steps, ahead)
                    for index, dot in enumerate(dots):
                        out[row + index // GROUP, at + index % GROUP] += dot
            for column in range(low + steps * _LANES, high):
                for index in range(height):
                    for at in range(rank):
                        out[row + index, at] += piece[origin + index * columns + column] * vectors[at, column]
            row += height
    return out


@compiled((MATRIX, MATRIX, types.float32, types.intp, NEW_FLOATS), fastmath={"contract"})
def combine(weights: Any, vectors: Any, scale: Any, start: int, piece: Any) -> None:
    """Sets each row of the piece to `scale` times a weighted sum of the vectors.

    A frame's weights and vectors are small integers. So their sum is exact, with or without fused multiplication.
    """
    rank, columns = vectors.shape
    for band in range(0, columns, _BAND):
        row = 0
        while row < len(weights):
            height, origin, low, high = _tile(len(piece), columns, start, row, band)
            if high - low >= _WIDTH:
                for column in range(low, high, _WIDTH):
                    first = min(column, high - _WIDTH)  # the last tile overlaps the one before
                    if height == 1:
                        _mix(1, piece, origin + first, vectors, first, weights, row, scale)
                    else:
                        _mix(_HEIGHT, piece, origin + first, vectors, first, weights, row, scale)
            elif high > low:
                for index in range(height):
                    out = piece[origin + index * columns + low : origin + index * columns + high]
                    out[:] = 0
                    for at in range(rank):
                        weight, vector = weights[row + index, at], vectors[at, low:high]
                        for column in range(len(out)):
                            out[column] += weight * vector[column]
                    out *= scale
            row += height


@compiled((MATRIX, types.intp))
def as_codes(weights: Any, rank: int) -> Any:
    """Returns the first `rank` columns of `weights` as rows, rounded to the nearest int8 from -127 to 127."""
    codes = np.empty((rank, len(weights)), np.int8)
    for row in range(len(weights)):
        for at in range(rank):
            codes[at, row] = np.fmin(np.fmax(np.rint(weights[row, at]), -127), 127)
    return codes
