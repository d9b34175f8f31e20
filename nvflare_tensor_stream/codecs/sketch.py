"""Computes a count sketch: a few numbers that stand for a whole tensor. Importing this module compiles its loop.

Each number is a sum of some of the tensor's values, with random signs. The sketch of a difference is the difference of
the sketches, and norms and angles carry over to within a few per cent. So the server can tell how far a tensor has
moved, and in what direction, without keeping its old value.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types

from ..mx.compiler import compiled
from .base import Bytes, Form, Values
from .differences import as_float32

_FEW, _MANY = 256, 1024
_SIGNS = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), 3 * _MANY)
_FLOATS = types.Array(types.float32, 1, "C", readonly=True)


def sketch_of(form: Form, offset: int, piece: Bytes) -> Values:
    """Returns the sketch of one piece. A tensor's sketch is the sum of its pieces' sketches."""
    values = piece.view(np.float32) if form.element == "float32" else as_float32(piece, form.element)
    sums: Values = _sums(values, offset // form.width, _SIGNS, _FEW if form.count < 8 * _MANY else _MANY)
    return sums


@compiled((_FLOATS, types.intp, _FLOATS, types.intp))
def _sums(values: Any, first: int, signs: Any, length: int) -> Any:
    sums = np.zeros(length, np.float32)
    for start in range(0, len(values), length):
        mixed = np.uint64((first + start) // length + 1) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
        row, own = values[start : start + length], signs[mixed >> np.uint64(53) :]
        flip = np.float32(1 if mixed & np.uint64(1 << 40) else -1)
        for place in range(len(row)):
            sums[place] += row[place] * own[place] * flip
    return sums
