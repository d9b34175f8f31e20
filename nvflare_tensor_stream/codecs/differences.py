"""What surrounds every codec: the difference from a base, and for a lossy codec the feedback of what it lost.

An exact codec is given the XOR with the base, and a lossy one the arithmetic difference, so that weights themselves
are never quantised. With no base, the tensor is its own difference. numba is loaded only for a lossy codec.
"""

from __future__ import annotations

import math
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..errors import PeerError
from . import zeros
from .base import FLOATS, PIECE_VALUES, Bytes, Codec, Form, Readable, Values, Writable
from .parts import PART_OVERHEAD

# An eighth of each type's range. Below it no difference or sum overflows.
MODERATE_BELOW = {"float32": 2.0**125, "bfloat16": 2.0**125, "float16": 2.0**13}
_DIRECTION_VALUES = 256
_INTEGERS = {2: (np.int16, np.uint16), 4: (np.int32, np.uint32)}


@dataclass
class Loss:
    """Sums of squares: of what quantisation lost, and of the differences that it was given."""

    lost: float = 0.0
    total: float = 0.0

    def add(self, other: Loss) -> None:
        self.lost += other.lost
        self.total += other.total

    @property
    def relative(self) -> float:
        return math.sqrt(self.lost / self.total) if 0 < self.total < math.inf else 0.0


@dataclass
class Movement:
    """Sums of squares: of a tensor, of its difference from the base, and of the residual that was added to that."""

    new: float = 0.0
    step: float = 0.0
    owed: float = 0.0


@dataclass(frozen=True)
class Feedback:
    """Where a result's residual comes from, if it has one, and where the next one goes."""

    old: Readable | None
    new: Writable
    allowance: float = math.inf  # the norm from which its difference is too large to quantise
    ahead: Readable | None = None  # the residual that the trainer's start had been given, beside the base
    same_zeros: bool = False  # the server's own tensor is zero wherever the base is


class Encoding:
    """One pass over a tensor, which makes its frames. It is the only encode loop, at both ends and for every codec.

    A lossy pass stops early, and `complete` stays false, at a piece that is not finite or is near overflow, or once
    the difference has outgrown its allowance.
    """

    def __init__(self, codec: Codec, source: Readable, base: Readable | None, feedback: Feedback | None = None) -> None:
        self.codec = codec
        self.loss = Loss()
        self.movement = Movement()
        self.direction: list[Values] = []  # evenly spaced values of a lossy difference that has no feedback
        self.complete = False
        self.masked = False
        self.zeros = 0
        self._source = source
        self._base = base
        self._feedback = feedback
        codec.prepare(self._sample)

    @property
    def too_large(self) -> bool:
        return self._feedback is not None and math.sqrt(self.movement.step) >= self._feedback.allowance

    def frames(self, applied: Writable | None = None) -> Iterator[Any]:
        """`applied` is given what the receiver will hold. It may write over the base."""
        for offset, length in self.codec.form.pieces():
            piece = self._source.read(offset, length)
            base = self._base.read(offset, length) if self._base else None
            first = offset // self.codec.form.width
            if self.codec.lossy:
                held = _scratch.piece[:length] if applied else None
                if (frame := self._quantise(first, piece, base, held)) is None:
                    return
            else:
                held, frame = piece, self.codec.encode(first, self._xor(piece, base), None)
            if applied and held is not None:
                applied.write(offset, held)
            yield frame
        self.complete = True

    def _xor(self, piece: Bytes, base: Bytes | None) -> Values:
        return (piece if base is None else piece ^ base).view(f"<u{self.codec.form.width}")

    def _quantise(self, first: int, piece: Bytes, base: Bytes | None, applied: Bytes | None) -> Any:
        kernels, form, feedback = _kernels(), self.codec.form, self._feedback
        count = len(piece) // form.width
        wanted, decoded = _scratch.wanted[:count], _scratch.decoded[:count]
        at, size = kernels.residual_size(first), kernels.residual_size(count)
        carried = feedback.old.read(at, size) if feedback and feedback.old else None
        start = base
        if feedback and feedback.ahead and base is not None:
            start = _scratch.start[: len(piece)]
            step_ahead(form, first * form.width, base, feedback.ahead, start)
        survey = kernels.subtract(form.element, piece, start, carried, wanted)
        if not survey.peak < MODERATE_BELOW[form.element]:
            return None
        self.movement.new += survey.new
        self.movement.step += survey.step
        self.movement.owed += survey.owed
        self.zeros += survey.zeros
        if self.too_large:
            return None
        if feedback is None:
            stride = max(form.count // _DIRECTION_VALUES, 1) | 1  # odd, so that it does not keep to one column
            self.direction.append(wanted[-first % stride :: stride].copy())
        zero = zeros.zeros_in(piece, form.width) if survey.zeros else None
        frame = self._encode(first, wanted, decoded, zero, base)
        left = _scratch.residual[:size] if feedback else None
        self.loss.add(Loss(*kernels.settle(form.element, wanted, decoded, start, applied, left)))
        if zero is not None and applied is not None:
            zeros.clear(applied, zero, form.width)
        if feedback and left is not None:
            feedback.new.write(at, left)
        return frame

    def _encode(self, first: int, wanted: Values, decoded: Values, zero: zeros.Mask | None, base: Bytes | None) -> Any:
        """A weight that is zero is owed nothing. A difference that is zero is still owed its residual, but not now."""
        if zero is None:
            return zeros.with_mask(self.codec.encode(first, wanted, decoded), None)
        sent = wanted.copy() if base is None else wanted
        zeros.clear(sent, zero, 4)
        frame = self.codec.encode_sparing_zeros(first, sent, decoded)
        if base is None:
            mask = zero & (decoded != 0)
        elif self._feedback is None or self._feedback.same_zeros:
            mask = zero & ((decoded != 0) | ~zeros.zeros_in(base, self.codec.form.width))
        else:  # the server adds a result to its own, exact model, which need not be zero where the base is
            mask = zero
        needed = bool(mask.any())
        zeros.clear(decoded, zero, 4)
        self.masked = self.masked or needed
        return zeros.with_mask(frame, mask if needed else None)

    def _sample(self, first: int, count: int) -> Values:
        form = self.codec.form
        span = first * form.width, count * form.width
        piece, base = self._source.read(*span), self._base.read(*span) if self._base else None
        if not self.codec.lossy:
            return self._xor(piece, base)
        values = np.empty(count, np.float32)
        _kernels().subtract(form.element, piece, base, None, values)
        return values


def restore(codec: Codec, offset: int, frame: Any, base: Bytes | None, out: Bytes) -> None:
    """Puts in `out`, which may be `base`, the piece at `offset`: the base, with the frame's difference applied."""
    form = codec.form
    if codec.lossy:
        zero, frame = zeros.split(frame, len(out) // form.width)
        codec.add(offset // form.width, frame, 1.0, form.element, base, out)
        if zero is not None:
            zeros.clear(out, zero, form.width)
        return
    base = out.copy() if base is out else base
    codec.decode(offset // form.width, frame, out.view(f"<u{form.width}"))
    if base is not None:
        out ^= base


def step_ahead(form: Form, offset: int, base: Bytes, residual: Readable, out: Bytes) -> None:
    """Puts in `out`, which may be `base`, the piece at `offset` plus its residual. A zero stays zero."""
    kernels, zero = _kernels(), zeros.zeros_in(base, form.width)
    span = kernels.residual_size(offset // form.width), kernels.residual_size(len(zero))
    kernels.add_residual(form.element, residual.read(*span), base, out)
    if zero.any():
        zeros.clear(out, zero, form.width)


def add_difference(codec: Codec, offset: int, frame: Any, weight: float, total: Values) -> bool:
    """Adds `weight` times a lossy frame's values to the float32 `total`. False, and nothing added, if it has a mask."""
    zero, frame = zeros.split(frame, len(total))
    if zero is None:
        codec.add(offset // codec.form.width, frame, weight, "float32", total.view(np.uint8), total.view(np.uint8))
    return zero is None


def frame_peak(codec: Codec, offset: int, frame: Any, length: int) -> float:
    """No less than the largest magnitude that a lossy frame adds to its base. It raises unless the frame decodes."""
    count = length // codec.form.width
    frame = zeros.split(frame, count)[1]
    if len(frame) > codec.bound(count):
        raise PeerError("a frame is longer than its codec makes them")
    return codec.peak(offset // codec.form.width, frame, count)


def frame_room(codec: Codec, count: int) -> int:
    """The most bytes that the frame of a piece takes, unless it has a mask."""
    return codec.bound(count) + (PART_OVERHEAD if codec.lossy else 0)


def residual_size(form: Form) -> int:
    return int(_kernels().residual_size(form.count))


def as_float32(piece: Bytes, element: str) -> Values:
    values = np.empty(len(piece) // FLOATS[element], np.float32)
    _kernels().subtract(element, piece, None, None, values)
    return values


def norm(source: Readable, form: Form) -> float:
    squares = 0.0
    for offset, length in form.pieces():
        out = _scratch.wanted[: length // form.width]
        squares += _kernels().subtract(form.element, source.read(offset, length), None, None, out).new
    return math.sqrt(squares)


def count_zeros(source: Readable, form: Form) -> int:
    return sum(int(np.count_nonzero(zeros.zeros_in(source.read(*span), form.width))) for span in form.pieces())


def has_negative(piece: Bytes, element: str) -> bool:
    """-0.0 does not count."""
    width = FLOATS[element]
    return int(piece.view(_INTEGERS[width][1]).max()) > 1 << 8 * width - 1


def peak(piece: Bytes, element: str) -> float:
    """The largest magnitude in a piece of floats. A NaN counts as infinite."""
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


class _Scratch(threading.local):
    """Each thread's own memory for one piece, so that it stays in the cache from one piece to the next."""

    def __init__(self) -> None:
        self.wanted, self.decoded = np.empty(PIECE_VALUES, np.float32), np.empty(PIECE_VALUES, np.float32)
        self.piece, self.residual = np.empty(4 * PIECE_VALUES, np.uint8), np.empty(2 * PIECE_VALUES, np.uint8)
        self.start = np.empty(4 * PIECE_VALUES, np.uint8)


_scratch = _Scratch()
