"""What one pass over a tensor's bytes tells about it."""

from __future__ import annotations

import math
from itertools import chain
from typing import NamedTuple

import numpy as np
import xxhash
from blake3 import blake3

from ..codecs.base import FLOATS, Bytes, Form, Readable, spans
from ..codecs.differences import MODERATE_BELOW, has_negative, peak

# A tensor's digest is this hash of its bytes.
Hash = xxhash.xxh3_128
_GLIMPSE_BYTES = 64
_HASHED_BYTES = 1 << 20


class Facts(NamedTuple):
    digest: bytes
    zero: bool
    peak: float  # the largest magnitude; infinite if any value is not finite, or if it was not looked for
    signed: bool  # it has a negative value; known only where the peak is

    def moderate(self, form: Form) -> bool:
        return self.peak < MODERATE_BELOW.get(form.element, 0)


def inspect(source: Readable, form: Form, *, with_peak: bool = False) -> Facts:
    digest, zero, largest = Hash(), True, 0.0 if with_peak and form.element in FLOATS else math.inf
    for offset, length in form.pieces():
        piece = source.read(offset, length)
        digest.update(piece.data)
        zero = zero and is_zero(piece)
        if largest < math.inf:
            largest = max(largest, peak(piece, form.element))
    return Facts(digest.digest(), zero, largest, largest < math.inf and not zero and is_signed(source, form))


def content_hash(source: Readable, nbytes: int) -> bytes:
    """Unlike a digest it cannot be forged, so it can stand for a tensor from one job to another."""
    content = blake3()
    for span in spans(nbytes, _HASHED_BYTES):
        content.update(source.read(*span).data)
    return content.digest()


def is_signed(source: Readable, form: Form) -> bool:
    """Whether a tensor of floats has a negative value. Most show one among their first."""
    looks = chain([(0, min(form.nbytes, _GLIMPSE_BYTES))], form.pieces())
    return any(has_negative(source.read(*span), form.element) for span in looks if span[1])


def glimpse(source: Readable, form: Form) -> bytes:
    """A tensor's first bytes. Where they differ, two tensors are known to differ without a pass over either."""
    return source.read(0, min(form.nbytes, _GLIMPSE_BYTES)).tobytes() if form.nbytes else b""


def is_zero(piece: Bytes) -> bool:
    return not (any(piece[:8].tobytes()) or piece.any())


class Zeros:
    def read(self, offset: int, length: int) -> Bytes:
        return np.zeros(length, np.uint8)
