"""Handles what surrounds a codec: the difference of a piece from its base, and the piece's exact zeros.

A lossy codec is given the arithmetic difference, so that weights themselves are never quantised. With no base, the
tensor is its own difference. An exact codec gets the piece and its base, in `Codec.encode_exactly`. numba is loaded
only when a compiled loop is needed.
"""

from __future__ import annotations

import math
import struct
import threading
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..errors import PeerError
from . import zeros
from .base import FLOATS, PIECE_VALUES, Bytes, Codec, Form, Readable, Values

# Each limit is an eighth of its type's range. Below the limit, no difference or sum overflows.
MODERATE_BELOW = {"float32": 2.0**125, "bfloat16": 2.0**125, "float16": 2.0**13}
# No codec's frame is longer than this many bytes per value, plus this overhead.
_MOST_FRAME_RATE, _MOST_FRAME_OVERHEAD = 8, 1024
_INTEGERS = {2: (np.int16, np.uint16), 4: (np.int32, np.uint32)}


class Coded(NamedTuple):
    """One piece's frame, and what was measured while the piece was encoded."""

    frame: Any
    step: float = 0.0  # the sum of squares of a lossy difference
    lost: float | None = None  # the sum of squares of the frame's error, if it was measured
    zeros: int = 0  # how many of the piece's values are zero


class _Widened(NamedTuple):
    """Reads bf16 or fp16 values as fp32, with the same bits on every machine."""

    source: Readable
    element: str

    def read(self, offset: int, length: int) -> Bytes:
        narrow = self.source.read(offset // 2, length // 2)
        if self.element == "bfloat16":
            return (narrow.view("<u2").astype("<u4") << 16).view(np.uint8)
        values = narrow.view("<f2").astype("<f4")
        values[np.isnan(values)] = 0  # processors differ in how they widen a NaN
        return values.view(np.uint8)


def can_be_base(base: Form, form: Form) -> bool:
    """Tells whether `base` can be the base of `form`. A trainer may return in fp32 what it got in a narrower type."""
    return base == form or (base.shape == form.shape and base.element in FLOATS and form.element == "float32")


def as_base(source: Readable, base: Form, form: Form) -> Readable:
    """Returns a reader of the base, widened to fp32 if need be, whose pieces line up with the pieces of `form`."""
    return source if base == form else _Widened(source, base.element)


def difference(codec: Codec, piece: Bytes, base: Bytes | None) -> Values:
    """Returns the piece less its base, in float32, as a lossy codec is given it."""
    values = np.empty(len(piece) // codec.form.width, np.float32)
    _kernels().subtract(codec.form.element, piece, base, values)
    return values


def quantise(
    codec: Codec,
    offset: int,
    piece: Bytes,
    base: Bytes | None,
    applied: Bytes | None,
    *,
    same_zeros: bool,
    measure: bool = True,
) -> Coded | None:
    """Returns a lossy frame of the piece less its base, or None if the piece is not finite or is near overflow.

    `applied` receives what the receiver will hold. With `same_zeros`, the tensor that the receiver adds the frame to is
    known to be zero wherever the base is. Without `measure`, the frame is decoded only for `applied` or for zeros.
    """
    kernels, form = _kernels(), codec.form
    first, count = offset // form.width, len(piece) // form.width
    wanted, decoded = _scratch.wanted[:count], _scratch.decoded[:count]
    survey = kernels.subtract(form.element, piece, base, wanted)
    if not survey.peak < MODERATE_BELOW[form.element]:
        return None
    if not (measure or survey.zeros) and applied is None:
        return Coded(zeros.with_mask(codec.encode(first, wanted, None), None), survey.step)
    zero = mask = zeros.zeros_in(piece, form.width) if survey.zeros else None
    if zero is None:
        frame = codec.encode(first, wanted, decoded)
    else:
        zeros.clear(wanted, zero, 4)
        frame = codec.encode_sparing_zeros(first, wanted, decoded)
        if base is None:
            mask = zero & (decoded != 0)
        elif same_zeros:
            mask = zero & ((decoded != 0) | ~zeros.zeros_in(base, form.width))
        zeros.clear(decoded, zero, 4)
    lost = kernels.settle(form.element, wanted, decoded, base, applied)
    if zero is not None and applied is not None:
        zeros.clear(applied, zero, form.width)
    frame = zeros.with_mask(frame, mask if mask is not None and mask.any() else None)
    return Coded(frame, survey.step, lost, survey.zeros)


def restore(codec: Codec, offset: int, frame: Any, base: Bytes | None, out: Bytes) -> None:
    """Puts in `out`, which may be `base`, the piece at `offset`: the base, with the frame's difference applied."""
    form = codec.form
    if codec.lossy:
        zero, frame = zeros.split(frame, len(out) // form.width)
        codec.add(offset // form.width, frame, 1.0, form.element, base, out)
        if zero is not None:
            zeros.clear(out, zero, form.width)
        return
    codec.decode_exactly(frame, base, out)


def add_difference(codec: Codec, offset: int, frame: Any, weight: float, total: Values) -> Values | None:
    """Adds `weight` times a lossy frame's values to the float32 `total`, except at the places that its mask names.

    Returns those places, or None if it has no mask.
    """
    zero, frame = zeros.split(frame, len(total))
    places = None if zero is None else np.flatnonzero(zero)
    kept = None if places is None else total[places]
    codec.add(offset // codec.form.width, frame, weight, "float32", total.view(np.uint8), total.view(np.uint8))
    if places is not None:
        total[places] = kept
    return places


def frame_peak(codec: Codec, offset: int, frame: Any, length: int) -> float:
    """Returns an upper bound on the magnitudes that a lossy frame adds to its base. Raises if it does not decode."""
    count = length // codec.form.width
    frame = zeros.split(frame, count)[1]
    if len(frame) > _MOST_FRAME_RATE * count + _MOST_FRAME_OVERHEAD:
        raise PeerError("a frame is longer than any codec makes them")
    return codec.peak(offset // codec.form.width, frame, count)


def as_float32(piece: Bytes, element: str) -> Values:
    values = np.empty(len(piece) // FLOATS[element], np.float32)
    _kernels().subtract(element, piece, None, values)
    return values


def has_negative(piece: Bytes, element: str) -> bool:
    """Tells whether a piece of floats has a negative value. -0.0 does not count."""
    width = FLOATS[element]
    return int(piece.view(_INTEGERS[width][1]).max()) > 1 << 8 * width - 1


def peak(piece: Bytes, element: str) -> float:
    """Returns the largest magnitude in a piece of floats. A NaN counts as infinite."""
    width = FLOATS[element]
    signed, unsigned = (piece.view(kind) for kind in _INTEGERS[width])
    bits = max(int(signed.max()), int(unsigned.max()) - (1 << 8 * width - 1))
    code, word = ("<e", bits) if element == "float16" else ("<f", bits << 32 - 8 * width)
    largest: float = struct.unpack_from(code, word.to_bytes(4, "little"))[0]
    return largest if largest < math.inf else math.inf


@cache
def _kernels() -> Any:
    from ..mx import kernels

    return kernels


class _PieceScratch(threading.local):
    """Each thread's own memory for one piece, so that it stays in the cache from one piece to the next."""

    def __init__(self) -> None:
        self.wanted, self.decoded = np.empty(PIECE_VALUES, np.float32), np.empty(PIECE_VALUES, np.float32)


_scratch = _PieceScratch()
