"""The interface that every codec implements, and how a tensor is cut into pieces for it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Values = NDArray[Any]

# These tables give widths in bytes. Only `FLOATS` can be quantised; any other type is read as words of plain bytes.
FLOATS = {"float32": 4, "bfloat16": 2, "float16": 2}
WIDTHS = {**FLOATS, "bytes1": 1, "bytes2": 2, "bytes4": 4, "bytes8": 8}
# A piece of this many values, and the few copies of it that coding needs, stay in the processor's cache. With fewer,
# threads would spend their time passing the GIL.
PIECE_VALUES = 256 << 10

# A run, which is one job for a thread, has up to this many pieces.
RUN_PIECES = 4

Span = tuple[int, int]  # an offset and a length, in bytes


class Readable(Protocol):
    def read(self, offset: int, length: int) -> Bytes:
        """Returns a range of bytes. The result may be a view of the original, so the caller must not write to it."""


class Writable(Protocol):
    def write(self, offset: int, data: Bytes) -> None: ...


class Memory(NamedTuple):
    data: Bytes

    def read(self, offset: int, length: int) -> Bytes:
        return self.data[offset : offset + length]

    def write(self, offset: int, data: Bytes) -> None:
        self.data[offset : offset + len(data)] = data


class Form:
    """A tensor as a codec sees it: the type of its elements, which is a key of `WIDTHS`, and its shape."""

    __slots__ = ("count", "element", "nbytes", "shape", "width")

    def __init__(self, element: str, shape: tuple[int, ...]) -> None:
        self.element, self.shape = element, shape
        self.width, self.count = WIDTHS[element], math.prod(shape)
        self.nbytes = self.width * self.count

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Form) and (self.element, self.shape) == (other.element, other.shape)

    def __hash__(self) -> int:
        return hash((self.element, self.shape))

    def pieces(self) -> Iterator[tuple[int, int]]:
        """Returns an iterator over the offset and length of each piece, in bytes."""
        step = PIECE_VALUES * self.width
        return iter([(0, self.nbytes)]) if 0 < self.nbytes <= step else spans(self.nbytes, step)

    def runs(self) -> Iterator[list[Span]]:
        return runs_of(self.pieces())

    def is_piece(self, offset: int, length: int) -> bool:
        step = PIECE_VALUES * self.width
        return offset % step == 0 and length == min(step, self.nbytes - offset)

    def piece_number(self, offset: int) -> int:
        return offset // (PIECE_VALUES * self.width)


def runs_of(pieces: Iterable[Span]) -> Iterator[list[Span]]:
    left = iter(pieces)
    while run := list(islice(left, RUN_PIECES)):
        yield run


def run_bytes(run: Sequence[Span]) -> int:
    return sum(length for _, length in run)


def spans(total: int, step: int) -> Iterator[tuple[int, int]]:
    for start in range(0, total, step):
        yield start, min(step, total - start)


class Codec(ABC):
    """Turns each piece of one tensor into a frame, and back.

    `encode` and `decode` work on a piece's difference from its base, which `differences.py` takes and adds back. For an
    exact codec the values are unsigned integers of the element's width, and for a lossy one they are float32. `first`
    is the position of a piece's first value in the flattened tensor. An exact codec that gains from seeing the base
    itself, as the default does, overrides `encode_exactly` and `decode_exactly`.

    After `prepare` a codec keeps no state between pieces: any number of threads encode or decode them, in any order.
    Decoding gives the same bits on every machine. A frame or preamble may be anything that a peer sent, and the codec
    raises `PeerError` for a malformed one.
    """

    def __init__(self, form: Form, preamble: bytes, *, lossy: bool) -> None:
        self.form = form
        self.preamble = preamble
        self.lossy = lossy

    def prepare(self, read: Callable[[int, int], Values]) -> None:  # noqa: B027
        """Lets a codec sample the tensor with `read(first, count)`, and set `preamble`, before it encodes."""

    @abstractmethod
    def encode(self, first: int, values: Values, decoded: Values | None) -> Any:
        """Returns the frame, as bytes or a byte array. A lossy codec also puts in `decoded` what `decode` will give."""

    def encode_sparing_zeros(self, first: int, values: Values, decoded: Values) -> Any:
        """Encodes as `encode` does, for a piece in which a zero that decodes as nonzero costs a place in a mask."""
        return self.encode(first, values, decoded)

    @abstractmethod
    def decode(self, first: int, frame: Any, out: Values) -> None:
        """Decodes a frame into `out`, whose length is the piece's."""

    def encode_exactly(self, piece: Bytes, base: Bytes | None) -> Any:
        """Returns an exact codec's frame. By default that is the encoded XOR of the piece with its base."""
        return self.encode(0, (piece if base is None else piece ^ base).view(f"<u{self.form.width}"), None)

    def decode_exactly(self, frame: Any, base: Bytes | None, out: Bytes) -> None:
        """Undoes `encode_exactly` into `out`, which may be `base`."""
        base = out.copy() if base is out else base
        self.decode(0, frame, out.view(f"<u{self.form.width}"))
        if base is not None:
            out ^= base

    def add(self, first: int, frame: Any, weight: float, element: str, base: Bytes | None, out: Bytes) -> None:
        """Puts in `out` the base plus `weight` times a lossy frame, worked out in float32 and rounded to `element`.

        `out` may be `base`. A codec overrides this only to get the same bits in one pass.
        """
        from ..mx import kernels

        values = np.empty(len(out) // FLOATS[element], np.float32)
        self.decode(first, frame, values)
        if weight != 1:
            values *= weight
        kernels.apply(element, values, base, out)

    def peak(self, first: int, frame: Any, count: int) -> float:
        """Returns an upper bound on the magnitudes in a lossy frame. The bound is not finite if any value is not."""
        values = np.empty(count, np.float32)
        self.decode(first, frame, values)
        return float(np.abs(values).max())
