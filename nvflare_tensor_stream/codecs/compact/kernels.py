"""The loops of `compact`. Importing this module compiles them. `tests/codecs/reference.py` states them plainly.

Only `unpack` is given a peer's data whose lengths are unchecked, so only it checks them, with `fits`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import njit, types
from numba.cpython.unsafe.numbers import trailing_zeros

from ...mx.compiler import compiled

# A token is 4 * (the zeros before a value) + 2 * (its level is above 1) + (it is negative), or else SKIP.
SKIP, SKIPPED = 252, 63
# A level above 1 is stored in a byte of its own, as the level less 2. This byte means that the magnitude goes exactly.
ESCAPE = 255
# A level is this many times as wide as each half of the dead zone.
WIDTH = 1.6
# No narrower dead zone is used, so no decoded value is subnormal, and a CPU that flushes subnormals gets the same bits.
LEAST = 1e-30
# A key is a magnitude whose lowest bits are a hash of its place, so the dead zone's edge can part equal values.
KEPT_BITS, SPREAD, HASH_SHIFT = 0x7FFFF000, 0x9E3779B1, 20
# No bits are spent on losing less than this share of the energy.
_NOTHING = 1e-5
# `pack` takes this many values at a time, which then stay in the nearest cache.
_BLOCK = 2048
# Multiplying a word by this constant gathers the lowest bit of each of its bytes into the highest byte.
_GATHER = np.uint64(0x0102040810204080)

# numba needs these casts to keep arithmetic narrow and to spare an index its test for being negative.
_U32: Any = np.uint32
_U64: Any = np.uint64
_I64: Any = np.int64
_F32: Any = np.float32
_F64: Any = np.float64
_lowest_bit: Any = trailing_zeros
LEAST_KEY = int(_F32(LEAST).view(_U32))


def _array(kind: Any, dimensions: int = 1, *, written: bool = False) -> Any:
    return types.Array(kind, dimensions, "C", readonly=not written)


_WORDS, _BYTES, FLOATS, MATRIX = (
    _array(types.uint32),
    _array(types.uint8),
    _array(types.float32),
    _array(types.float32, 2),
)
_NEW_BYTES, NEW_FLOATS = _array(types.uint8, written=True), _array(types.float32, written=True)


@njit(inline="always")
def _key(value: Any, place: Any) -> Any:
    word, mixed = _F32(value).view(_U32), _U32(_U32(place) * _U32(SPREAD))
    return _U32(_U32(word & _U32(KEPT_BITS)) | _U32(_U32(mixed * mixed) >> _U32(HASH_SHIFT)))


@compiled((FLOATS,), fastmath={"contract", "reassoc"})
def sum_of_squares(values: Any) -> float:
    total = 0.0
    for place in range(len(values)):
        total += _F64(values[place]) * _F64(values[place])
    return total


@compiled((FLOATS, FLOATS, NEW_FLOATS), fastmath={"contract", "reassoc"})
def subtract(values: Any, known: Any, out: Any) -> tuple[float, float]:
    """Writes `values - known` to `out`. Returns the sums of squares of the values and of the differences."""
    total, left = 0.0, 0.0
    for place in range(len(values)):
        value = values[place]
        out[place] = rest = value - known[place]
        total += _F64(value) * _F64(value)
        left += _F64(rest) * _F64(rest)
    return total, left


@compiled((FLOATS, types.intp))
def sample_keys(values: Any, stride: int) -> Any:
    """Returns one key from each run of `stride` values, at an irregular place, since columns differ."""
    keys = np.empty(len(values) // stride, _U32)
    for run in range(len(keys)):
        place = run * stride + ((run * run * 40503 + run * 30011 & 0xFFFF) * stride >> 16)
        keys[run] = _key(values[place], place)
    return keys


@njit(inline="always")
def _entropy(magnitudes: Any, edge: Any) -> float:
    """Estimates the bits that a whole sorted sample takes if it is quantised with this edge.

    The classes are zero, then levels 1, 2, 3 to 4 and so on up to 256, then the values that escape.
    """
    below, bits = 0, 0.0
    for kind in range(11):
        limit = _F32(edge * (1 + WIDTH * (1 << kind >> 1)))
        upto = len(magnitudes) if kind == 10 else int(np.searchsorted(magnitudes, limit))
        if upto > below:
            within = 0 if kind == 0 else 33 if kind == 10 else max(kind - 1, 1)
            bits += (upto - below) * (math.log2(len(magnitudes) / (upto - below)) + within)
        below = upto
    return bits


@njit(inline="always")
def _lost(magnitudes: Any, sums: Any, squares: Any, edge: Any) -> Any:
    """Estimates a sample's squared error: the dead zone's values, level 1's spread and higher levels' rounding."""
    zero, one = np.searchsorted(magnitudes, edge), np.searchsorted(magnitudes, _F32(edge * (1 + WIDTH)))
    rounding = (len(magnitudes) - one) * (WIDTH * _F64(edge)) ** 2 / 12
    return squares[one] - (sums[one] - sums[zero]) ** 2 / max(one - zero, 1) + rounding


@compiled((_WORDS, types.float64, types.float64))
def choose_edge(keys: Any, most_lost: float, least_bits: float) -> int:
    """Returns the highest edge key that meets both bounds on a sorted sample of keys. The bounds are per value."""
    magnitudes, sums, squares = keys.view(_F32), np.zeros(len(keys) + 1), np.zeros(len(keys) + 1)
    for index in range(len(keys)):
        size = _F64(magnitudes[index])
        sums[index + 1], squares[index + 1] = sums[index] + size, squares[index] + size * size
    low, high = LEAST_KEY, max(_I64(keys[-1]), LEAST_KEY)
    while low < high:
        middle = (low + high + 1) // 2
        edge = _U32(middle).view(_F32)
        lost = _lost(magnitudes, sums, squares, edge)
        spent = lost <= _NOTHING * squares[-1] or _entropy(magnitudes, edge) >= least_bits * len(keys)
        low, high = (middle, high) if spent and lost <= most_lost * len(keys) else (low, middle - 1)
    return low


@njit(inline="always")
def _passing(values: Any, first: int, edge_key: Any, passes: Any, places: Any) -> Any:
    """Writes to `places` the positions in one block of the values whose key reaches the edge. Returns their count."""
    for place in range(len(values)):
        passes[place] = _key(values[place], first + place) >= edge_key
    passes[len(values) :] = 0
    words, count = passes.view(_U64), _U64(0)
    for run in range(-(-len(values) // 64)):
        mask = _U64(0)
        for word in range(8):
            mask |= words[8 * run + word] * _GATHER >> _U64(56) << _U64(8 * word)
        while mask:
            places[count] = 64 * run + _I64(_lowest_bit(mask))
            count, mask = count + _U64(1), mask & mask - _U64(1)
    return count


@compiled((FLOATS, types.uint32, _NEW_BYTES, _NEW_BYTES, NEW_FLOATS), error_model="numpy")
def pack(values: Any, edge_key: Any, tokens: Any, levels: Any, exact: Any) -> Any:
    """Encodes each value whose key reaches the edge. Each buffer must have room for all the values.

    Returns how much of each buffer it filled, what levels 1 and 2 stand for, the step between higher levels, and the
    dot products of the decoded values with the true ones and with themselves.
    """
    edge = _U32(edge_key).view(_F32)
    step = min(edge, _F32(2.0**126)) * _F32(WIDTH)
    inverse, following, ones, twos = _F32(1) / step, 0, 0.0, 0.0
    sent = used = large = escaped = _U64(0)
    passes, places = np.empty(_BLOCK, np.uint8), np.empty(_BLOCK, _U32)
    for first in range(0, len(values), _BLOCK):
        wanted = values[first : first + _BLOCK]
        count = _passing(wanted, first, edge_key, passes, places)
        sent += count
        for index in range(count):
            place = places[index]
            value, gap, following = wanted[place], first + _I64(place) - following, first + _I64(place) + 1
            while gap >= SKIPPED:
                tokens[used] = SKIP
                used, gap = used + _U64(1), gap - SKIPPED
            size = abs(value)
            is_large = _U32(not (size - edge) * inverse < _F32(1))  # a damaged base can make `size` NaN
            tokens[used], exact[large] = 4 * gap + 2 * _I64(is_large) + _I64(_F32(value).view(_U32) >> 31), size
            ones += _U32(_F32(size).view(_U32) & is_large - _U32(1)).view(_F32)
            used, large = used + _U64(1), large + is_large
    rungs = rung_squares = rung_sizes = whole = 0.0
    for index in range(large):
        size = exact[index]
        ratio = (size - edge) * inverse
        if ratio < _F32(ESCAPE + 1):
            levels[index] = np.int32(ratio) - 1
            rung = _F32(levels[index]) * step
            twos += size - rung
            rungs, rung_squares, rung_sizes = (
                rungs + rung,
                rung_squares + _F64(rung) ** 2,
                rung_sizes + _F64(rung) * size,
            )
        else:
            levels[index], exact[escaped] = ESCAPE, size
            escaped, whole = escaped + _U64(1), whole + _F64(size) ** 2
    one, two = _F32(ones / max(sent - large, _U64(1))), _F32(twos / max(large - escaped, _U64(1)))
    common = one * ones + two * (twos + rungs) + whole
    return used, large, escaped, one, two, step, common + rung_sizes, common + two * rungs + rung_squares


@compiled((_BYTES, _BYTES, FLOATS, types.intp))
def fits(tokens: Any, levels: Any, exact: Any, count: int) -> bool:
    """Tells whether the three streams fit each other and a piece of `count` values."""
    places = large = highest = escaped = _U32(0)
    for index in range(len(tokens)):
        token = _U32(tokens[index])
        places = _U32(places + _U32(token >> _U32(2)) + _U32(token < _U32(SKIP)))
        large, highest = _U32(large + _U32(token >> _U32(1) & _U32(1))), max(highest, token)
    for index in range(len(levels)):
        escaped = _U32(escaped + _U32(levels[index] == ESCAPE))
    # With no more tokens than values, the sums have not wrapped.
    return bool(
        max(len(tokens), places) <= count and highest <= SKIP and large == len(levels) and escaped == len(exact)
    )


@compiled((_BYTES, _BYTES, FLOATS, types.float32, types.float32, types.float32, NEW_FLOATS))
def unpack(tokens: Any, levels: Any, exact: Any, one: Any, two: Any, step: Any, out: Any) -> bool:
    """Adds the values to `out`, and tells whether the streams fit. If they do not, it adds nothing."""
    if not fits(tokens, levels, exact, len(out)):
        return False
    sizes = np.empty(len(levels) + 1, _F32)  # the magnitude of level 1, then of each entry of `levels`
    sizes[0], escaped = one, 0
    for index, level in enumerate(levels):
        if level != ESCAPE:
            sizes[index + 1] = two + _F32(level) * step
        else:
            sizes[index + 1], escaped = exact[escaped], escaped + 1
    place = large = 0
    for token in tokens:
        place += _I64(token) >> 2  # a SKIP token advances by SKIPPED
        if token != SKIP:
            is_large = _I64(token) >> 1 & 1
            large += is_large
            out[_U64(place)] += sizes[_U64(large * is_large)] * _F32(1 - 2 * (_I64(token) & 1))
            place += 1
    return True
