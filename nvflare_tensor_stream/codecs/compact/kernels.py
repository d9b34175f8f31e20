"""The loops of `compact`. Importing this module compiles them, and `reference.py` states the same results plainly.

Only `unpack` is given a peer's data whose lengths are unchecked, so only it checks bounds.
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
# A level above 1 is a byte of its own, less 2. From this byte on, the magnitude is given exactly instead.
ESCAPE = 255
# A level is this many times as wide as each half of the dead zone.
WIDTH = 1.6
# No narrower dead zone is used, so no decoded value is subnormal, and a CPU that flushes those gets the same bits.
LEAST = 1e-30
# A key is a magnitude whose lowest bits are a hash of its place, so that an edge can part equal values.
KEPT_BITS, SPREAD, HASH_SHIFT = 0x7FFFF000, 0x9E3779B1, 20
# `pack` takes this many values at a time, which then stay in the nearest cache.
_BLOCK = 2048
# A product with this has the lowest bit of each of a word's bytes in its highest byte.
_GATHER = np.uint64(0x0102040810204080)

# Casts, which numba needs to keep arithmetic narrow and to spare an index its test for being negative.
_U32: Any = np.uint32
_U64: Any = np.uint64
_I64: Any = np.int64
_F32: Any = np.float32
_lowest_bit: Any = trailing_zeros
_LEAST_KEY = int(_F32(LEAST).view(_U32))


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


@compiled((FLOATS, FLOATS, types.intp))
def sample_keys(values: Any, known: Any, stride: int) -> Any:
    """One key from each run of `stride` values, at an irregular place, since columns differ."""
    keys = np.empty(len(values) // stride, _U32)
    for run in range(len(keys)):
        place = run * stride + ((run * run * 40503 + run * 30011 & 0xFFFF) * stride >> 16)
        keys[run] = _key(values[place] - known[place], place)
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


@njit(inline="always")
def _passing(values: Any, known: Any, first: int, edge_key: Any, wanted: Any, passes: Any, places: Any) -> Any:
    """Of one block: the differences, and the places of those whose key reaches the edge. Returns how many do."""
    for place in range(len(values)):
        wanted[place] = values[place] - known[place]
        passes[place] = _key(wanted[place], first + place) >= edge_key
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


@compiled((FLOATS, FLOATS, types.uint32, _NEW_BYTES, _NEW_BYTES, NEW_FLOATS), error_model="numpy")
def pack(values: Any, known: Any, edge_key: Any, tokens: Any, levels: Any, exact: Any) -> Any:
    """Codes each of `values - known` whose key reaches the edge. Each buffer has room for all of them.

    Returns how much of each it filled, what levels 1 and 2 stand for, and the step between higher ones.
    """
    edge = _U32(edge_key).view(_F32)
    step = min(edge, _F32(2.0**126)) * _F32(WIDTH)
    inverse, following, ones, twos = _F32(1) / step, 0, 0.0, 0.0
    sent = used = large = escaped = _U64(0)
    wanted, passes, places = np.empty(_BLOCK, _F32), np.empty(_BLOCK, np.uint8), np.empty(_BLOCK, _U32)
    for first in range(0, len(values), _BLOCK):
        end = first + _BLOCK
        count = _passing(values[first:end], known[first:end], first, edge_key, wanted, passes, places)
        sent += count
        for index in range(count):
            place = places[index]
            value, gap, following = wanted[place], first + _I64(place) - following, first + _I64(place) + 1
            while gap >= SKIPPED:
                tokens[used] = SKIP
                used, gap = used + _U64(1), gap - SKIPPED
            size = abs(value)
            is_large = _U32(not (size - edge) * inverse < _F32(1))  # a damaged base can make it NaN
            tokens[used], exact[large] = 4 * gap + 2 * _I64(is_large) + _I64(_F32(value).view(_U32) >> 31), size
            ones += _U32(_F32(size).view(_U32) & is_large - _U32(1)).view(_F32)
            used, large = used + _U64(1), large + is_large
    for index in range(large):
        size = exact[index]
        ratio = (size - edge) * inverse
        if ratio < _F32(ESCAPE + 1):
            levels[index] = np.int32(ratio) - 1
            twos += size - _F32(levels[index]) * step
        else:
            levels[index], exact[escaped] = ESCAPE, size
            escaped += _U64(1)
    one, two = _F32(ones / max(sent - large, _U64(1))), _F32(twos / max(large - escaped, _U64(1)))
    return used, large, escaped, one, two, step


@compiled((_BYTES, _BYTES, FLOATS, types.float32, types.float32, types.float32, NEW_FLOATS))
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
