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

from .base import FLOATS, PIECE_VALUES, Bytes, Codec, Form, Readable, Values, Writable

# An eighth of each type's range. Below it no difference or sum overflows.
MODERATE_BELOW = {"float32": 2.0**125, "bfloat16": 2.0**125, "float16": 2.0**13}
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


@dataclass(frozen=True)
class Feedback:
    """Where a tensor's residual comes from, if it has one, and where the next one goes."""

    old: Readable | None
    new: Writable


class Encoding:
    """One pass over a tensor, which makes its frames. It is the only encode loop, at both ends and for every codec.

    A lossy pass stops early at a piece that is not finite or is near overflow, and `complete` then stays false.
    """

    def __init__(self, codec: Codec, source: Readable, base: Readable | None, feedback: Feedback | None = None) -> None:
        self.codec = codec
        self.loss = Loss()
        self.complete = False
        self._source = source
        self._base = base
        self._feedback = feedback
        codec.prepare(self._sample)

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
        if not kernels.subtract(form.element, piece, base, carried, wanted) < MODERATE_BELOW[form.element]:
            return None
        frame = self.codec.encode(first, wanted, decoded)
        left = _scratch.residual[:size] if feedback else None
        self.loss.add(Loss(*kernels.settle(form.element, wanted, decoded, base, applied, left)))
        if feedback and left is not None:
            feedback.new.write(at, left)
        return frame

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
    """Puts in `out` the piece at `offset`: the base, with the frame's difference applied."""
    form = codec.form
    if codec.lossy:
        _kernels().apply(form.element, difference(codec, offset, frame, len(out)), base, out)
        return
    codec.decode(offset // form.width, frame, out.view(f"<u{form.width}"))
    if base is not None:
        out ^= base


def difference(codec: Codec, offset: int, frame: Any, length: int) -> Values:
    """A lossy frame's values. They last until this thread next codes a piece."""
    decoded = _scratch.decoded[: length // codec.form.width]
    codec.decode(offset // codec.form.width, frame, decoded)
    return decoded


def residual_size(form: Form) -> int:
    return int(_kernels().residual_size(form.count))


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


_scratch = _Scratch()
