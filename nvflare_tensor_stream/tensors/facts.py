"""Hashes tensors, and finds a tensor's digest, range and sketch in one pass over its bytes."""

from __future__ import annotations

import math
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xxhash
from blake3 import blake3

from ..codecs.base import FLOATS, Bytes, Form, Readable, Span, Values, run_bytes, spans
from ..codecs.differences import MODERATE_BELOW, has_negative, peak
from ..system.workers import Workers

Hash = xxhash.xxh3_128
_FIRST_BYTES = 64
_HASHED_BYTES = 1 << 20


class Digest:
    """A tensor's digest: the hash of its one piece, or else the hash of all its pieces' hashes, in order.

    Each piece is hashed alone, so threads can add pieces together, in any order.
    """

    __slots__ = ("_form", "_pieces")

    def __init__(self, form: Form) -> None:
        self._form = form
        self._pieces: dict[int, bytes] = {}

    def add(self, offset: int, piece: Any) -> None:
        self._pieces[offset] = Hash(piece).digest()

    def value(self) -> bytes:
        hashes = [self._pieces.get(offset, b"") for offset, _ in self._form.pieces()]
        return hashes[0] if len(hashes) == 1 else Hash(b"".join(hashes)).digest()


class Detail(IntEnum):
    """How much `inspect` finds out. Each level includes the levels before it."""

    DIGEST = 0
    RANGE = 1
    SKETCH = 2


class Facts(NamedTuple):
    digest: bytes
    zero: bool  # whether every byte is zero
    peak: float  # the largest magnitude; infinite if any value is not finite, or if it was not looked for
    signed: bool  # whether the tensor has a negative value; known only where the peak is
    sketch: Values | None = None

    def moderate(self, form: Form) -> bool:
        """Tells whether the values are known to be floats that are finite and far from overflow."""
        return self.peak < MODERATE_BELOW.get(form.element, 0)


def inspect(source: Readable, form: Form, workers: Workers, detail: Detail = Detail.DIGEST) -> Facts:
    """Reads a tensor on the pool's threads and returns its facts. Only floats get a range or a sketch."""
    digest, detail = Digest(form), detail if form.element in FLOATS else Detail.DIGEST

    def look(run: list[Span]) -> tuple[bool, float, Any]:
        zero, largest, sketch = True, 0.0 if detail else math.inf, None
        for offset, length in run:
            digest.add(offset, piece := source.read(offset, length))
            zero = zero and is_zero(piece)
            if largest < math.inf:
                largest = max(largest, peak(piece, form.element))
            if detail == Detail.SKETCH:
                sketch = _sum(sketch, sketch_of(form, offset, piece))
        return zero, largest, sketch

    zero, largest, sketch = True, 0.0 if detail else math.inf, None
    for found in workers.map(look, form.runs(), run_bytes):
        zero, largest, sketch = zero and found[0], max(largest, found[1]), _sum(sketch, found[2])
    return Facts(digest.value(), zero, largest, largest < math.inf and not zero and is_signed(source, form), sketch)


def sketch_of(form: Form, offset: int, piece: Bytes) -> Values:
    from ..codecs import sketch  # this import loads numba, which takes time, and `raw` never needs

    return sketch.sketch_of(form, offset, piece)


def _sum(total: Values | None, part: Any) -> Any:
    if total is None:
        return part
    with np.errstate(all="ignore"):
        return total + part


def whole_hash(source: Readable, form: Form) -> bytes:
    """Returns one hash over all a tensor's bytes. Resume folders store it, so unlike a digest it may never change."""
    whole = Hash()
    for span in form.pieces():
        whole.update(source.read(*span).data)
    return whole.digest()


def content_hash(source: Readable, nbytes: int) -> bytes:
    """Returns a cryptographic hash. Unlike a digest it cannot be forged, so it can name a tensor across jobs."""
    content = blake3()
    for span in spans(nbytes, _HASHED_BYTES):
        content.update(source.read(*span).data)
    return content.digest()


def is_signed(source: Readable, form: Form) -> bool:
    """Tells whether a tensor of floats has a negative value. Most tensors show one in their first few bytes."""
    looks = chain([(0, min(form.nbytes, _FIRST_BYTES))], form.pieces())
    return any(has_negative(source.read(*span), form.element) for span in looks if span[1])


def first_bytes(source: Readable, form: Form) -> bytes:
    """Returns a tensor's first few bytes, which can show that two tensors differ without a pass over either."""
    return source.read(0, min(form.nbytes, _FIRST_BYTES)).tobytes() if form.nbytes else b""


def is_zero(piece: Bytes) -> bool:
    return not (any(piece[:8].tobytes()) or piece.any())


class Zeros:
    def read(self, offset: int, length: int) -> Bytes:
        return np.zeros(length, np.uint8)
