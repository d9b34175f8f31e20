"""The loops of `compact`. Importing this module compiles them, and `reference.py` states the same results plainly.

Only `unpack` is given a peer's data whose lengths are unchecked, so only it checks bounds.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import njit, types

from ...mx.compiler import compiled

# A token is 4 * (the zeros before a value) + 2 * (its level is above 1) + (it is negative), or else SKIP.
SKIP, SKIPPED = 252, 63
# A level above 1 is a byte of its own, less 2. From this byte on, the magnitude is given exactly instead.
ESCAPE = 255
# A level is this many times as wide as each half of the dead zone.
WIDTH = 1.6
# No narrower dead zone is used, so no decoded value is subnormal, and a CPU that flushes those gets the same bits.
LEAST = 1e-30
# A key is a magnitude whose lowest bits are a hash of its place, so that an edge can part equal values.
KEPT_BITS, SPREAD, HASH_SHIFT = 0x7FFFF000, 0x9E3779B1, 20
# The products take this many vectors at a time, and this many columns, which then stay in the nearest cache.
GROUP, _TILE = 8, 768

# Casts, which numba needs to keep arithmetic narrow and to spare an index its test for being negative.
_U32: Any = np.uint32
_U64: Any = np.uint64
_I64: Any = np.int64
_F32: Any = np.float32
_LEAST_KEY = int(_F32(LEAST).view(_U32))


def _array(kind: Any, dimensions: int = 1, *, written: bool = False) -> Any:
    return types.Array(kind, dimensions, "C", readonly=not written)


_WORDS, _BYTES, _FLOATS, _MATRIX = (
    _array(types.uint32),
    _array(types.uint8),
    _array(types.float32),
    _array(types.float32, 2),
)
_NEW_BYTES, _NEW_WORDS = _array(types.uint8, written=True), _array(types.uint32, written=True)
_NEW_FLOATS, _NEW_MATRIX = _array(types.float32, written=True), _array(types.float32, 2, written=True)


@njit(inline="always")
def _key(word: Any, place: Any) -> Any:
    mixed = _U32(_U32(place) * _U32(SPREAD))
    return _U32(_U32(word & _U32(KEPT_BITS)) | _U32(_U32(mixed * mixed) >> _U32(HASH_SHIFT)))


@compiled((_WORDS, types.intp))
def sample_keys(words: Any, stride: int) -> Any:
    """One key from each run of `stride` values, at an irregular place, since columns differ."""
    keys = np.empty(len(words) // stride, _U32)
    for run in range(len(keys)):
        place = run * stride + ((run * run * 40503 + run * 30011 & 0xFFFF) * stride >> 16)
        keys[run] = _key(words[place], place)
    return keys


@compiled((_WORDS, types.float64))
def choose_edge(keys: Any, bits: float) -> int:
    """The least key from which values can be sent at this entropy a value, judged by a sorted sample."""
    low, high, magnitudes = _LEAST_KEY, max(_I64(keys[-1]) + 1, _LEAST_KEY), keys.view(_F32)
    while low < high:
        middle = (low + high) // 2
        edge, below, cost = _U32(middle).view(_F32), 0, 0.0
        # The classes are zero, then levels 1, 2, 3 to 4 and so on up to 256, then what escapes.
        for kind in range(11):
            limit, upto, beyond = edge * (1 + WIDTH * (1 << kind >> 1)), below, len(keys)
            while upto < beyond:
                probe = (upto + beyond) // 2
                upto, beyond = (probe + 1, beyond) if kind == 10 or magnitudes[probe] < limit else (upto, probe)
            if upto > below:
                within = 0 if kind == 0 else 33 if kind == 10 else max(kind - 1, 1)
                cost += (upto - below) * (math.log2(len(keys) / (upto - below)) + within)
            below = upto
        low, high = (low, middle) if cost <= bits * len(keys) else (middle + 1, high)
    return low


@compiled((_FLOATS, types.uint32, _NEW_WORDS, _NEW_BYTES, _NEW_BYTES, _NEW_FLOATS), error_model="numpy")
def pack(values: Any, edge_key: Any, places: Any, tokens: Any, levels: Any, exact: Any) -> Any:
    """Codes the values whose key reaches the edge. Each buffer has room for one more than all of them.

    Returns how much of the last three it filled, what levels 1 and 2 stand for, and the step between higher ones.
    """
    words, passes, count = values.view(_U32), levels, _U64(0)
    for place in range(len(words)):
        passes[place] = _key(words[place], place) >= edge_key
    for place in range(len(words)):
        places[count] = place
        count += _U64(passes[place])

    edge = _U32(edge_key).view(_F32)
    step = min(edge, _F32(2.0**126)) * _F32(WIDTH)
    inverse, following, ones, twos = _F32(1) / step, 0, 0.0, 0.0
    used = large = escaped = _U64(0)
    for index in range(count):
        place = places[index]
        value, gap, following = values[place], _I64(place) - following, _I64(place) + 1
        while gap >= SKIPPED:
            tokens[used] = SKIP
            used, gap = used + _U64(1), gap - SKIPPED
        size = abs(value)
        ratio = (size - edge) * inverse  # a damaged base can make it NaN
        above = np.int32(ratio if ratio <= _F32(ESCAPE + 1) else _F32(ESCAPE + 1))
        tokens[used], levels[large] = 4 * gap + 2 * (above > 0) + (value < 0), above - 1
        used, large = used + _U64(1), large + _U64(above > 0)
        if above > ESCAPE:
            exact[escaped] = size
            escaped += _U64(1)
        else:
            rest = np.float64(size - _F32(max(above - 1, 0)) * step)
            ones, twos = ones + rest * (above == 0), twos + rest * (above > 0)
    one, two = _F32(ones / max(count - large, _U64(1))), _F32(twos / max(large - escaped, _U64(1)))
    return used, large, escaped, one, two, step


@compiled((_BYTES, _BYTES, _FLOATS, types.float32, types.float32, types.float32, _NEW_FLOATS))
def unpack(tokens: Any, levels: Any, exact: Any, one: Any, two: Any, step: Any, out: Any) -> bool:
    """Adds the values to `out`. False if the three streams do not fit it and each other."""
    sizes = np.empty(len(levels) + 2, _F32)  # of level 1, then of each higher level in turn
    sizes[0], sizes[-1], escaped = one, 0, 0
    for index, level in enumerate(levels):
        if level != ESCAPE:
            sizes[index + 1] = two + _F32(level) * step
        elif escaped == len(exact):
            return False
        else:
            sizes[index + 1], escaped = exact[escaped], escaped + 1
    place = large = 0
    for token in tokens:
        if token >= SKIP:
            if token != SKIP:
                return False
            place += SKIPPED
            continue
        is_large = _I64(token) >> 1 & 1
        place, large = place + (_I64(token) >> 2), large + is_large
        if place >= len(out) or large > len(levels):
            return False
        out[_U64(place)] += sizes[_U64(large * is_large)] * _F32(1 - 2 * (_I64(token) & 1))
        place += 1
    return large == len(levels) and escaped == len(exact)


@njit(inline="always")
def _group(vectors: Any, at: int, low: int, high: int) -> Any:
    return (
        *(vectors[at, low:high], vectors[at + 1, low:high], vectors[at + 2, low:high], vectors[at + 3, low:high]),
        *(vectors[at + 4, low:high], vectors[at + 5, low:high], vectors[at + 6, low:high], vectors[at + 7, low:high]),
    )


@compiled((_MATRIX, _MATRIX, types.intp), fastmath={"contract", "reassoc"})
def project(rows: Any, vectors: Any, start: int) -> Any:
    """Each row's dot product with each vector's columns from `start` on. Only an encoder uses it."""
    out = np.zeros((len(rows), len(vectors)), _F32)
    for low in range(0, rows.shape[1], _TILE):
        high = min(low + _TILE, rows.shape[1])
        for at in range(0, len(vectors), GROUP):
            a, b, c, d, e, f, g, h = _group(vectors, at, start + low, start + high)
            for index in range(len(rows)):
                row = rows[index, low:high]
                sa = sb = sc = sd = se = sf = sg = sh = _F32(0)
                for j in range(len(row)):
                    x = row[j]
                    sa, sb, sc, sd = sa + x * a[j], sb + x * b[j], sc + x * c[j], sd + x * d[j]
                    se, sf, sg, sh = se + x * e[j], sf + x * f[j], sg + x * g[j], sh + x * h[j]
                for offset, total in enumerate((sa, sb, sc, sd, se, sf, sg, sh)):
                    out[index, at + offset] += total
    return out


@compiled((_MATRIX, _MATRIX, types.intp, types.float32, _NEW_MATRIX), fastmath={"contract"})
def combine(weights: Any, vectors: Any, start: int, scale: Any, out: Any) -> None:
    """Each row of `out` becomes `scale` times a weighted sum of the vectors' columns from `start` on.

    A frame's weights and vectors are small integers. So their sum is exact, with or without fused multiplication.
    """
    for low in range(0, out.shape[1], _TILE):
        high = min(low + _TILE, out.shape[1])
        out[:, low:high] = 0
        for at in range(0, len(vectors), GROUP):
            a, b, c, d, e, f, g, h = _group(vectors, at, start + low, start + high)
            factor = scale if at + GROUP == len(vectors) else _F32(1)
            for index in range(len(out)):
                row, w = out[index, low:high], weights[index, at : at + GROUP]
                wa, wb, wc, wd, we, wf, wg, wh = w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]
                for j in range(len(row)):
                    half = row[j] + wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j]
                    row[j] = (half + we * e[j] + wf * f[j] + wg * g[j] + wh * h[j]) * factor
