"""How each tensor of a transfer travels, and its division into numbered pieces."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import xxhash

from ..errors import PeerError
from .message import MESSAGE_OVERHEAD, expect_row
from .tensors import Bytes, Readable, Spec

DIGEST_BYTES = 16
NO_REF = -1
# Naming a smaller tensor by its digest saves too little to pay for a file.
MIN_HELD_BYTES = 256

_PIECE_BYTES = 512 << 10
_ENTRY_BYTES = 64
_FIRST_PAGE_BYTES, _LAST_PAGE_BYTES = 8 << 20, 64 << 20


class Method(IntEnum):
    RAW = 0
    ZSTD = 1  # byte planes; with a ref, of the XOR against that base
    MX = 2  # a difference in the job's MX format, from the base or, with no ref, from zero
    HELD = 3  # equal to the base
    ZERO = 4
    COPY = 5  # equal to an earlier tensor of this transfer
    TIED = 6  # the same memory as an earlier tensor of this transfer

    @property
    def has_pieces(self) -> bool:
        return self <= Method.MX


@dataclass(frozen=True)
class Entry:
    """The sender's decision on one tensor.

    `ref` is an earlier tensor of the transfer for COPY and TIED. Otherwise it picks the base: on the way down one of
    the digests that the client said it holds, and on the way up a tensor of the task. HELD with no ref, on the way
    up, is the replica with that digest.
    """

    method: Method
    element: str  # the dtype if it is one that the MX formats take, and otherwise "bytes<width>"
    nbytes: int
    digest: bytes
    ref: int = NO_REF
    replica: bool = False  # the server will send the next round's tensor as a difference from this one

    def pack(self) -> list[Any]:
        return [int(self.method), self.element, self.nbytes, self.digest, self.ref, self.replica]

    @classmethod
    def parse(cls, row: Any) -> Entry:
        kinds = int, str, int, bytes, int, bool
        method, element, nbytes, digest, ref, replica = expect_row(row, kinds, "a plan entry")
        if not 0 <= method < len(Method) or element not in WIDTHS or len(digest) != DIGEST_BYTES or ref < NO_REF:
            raise PeerError("a plan entry has an unknown method or element type, or a bad digest or reference")
        if nbytes < 0 or nbytes % WIDTHS[element] or (method == Method.MX and element not in FLOATS):
            raise PeerError("a plan entry's size or method does not fit its element type")
        return cls(Method(method), element, nbytes, digest, ref, replica)


FLOATS = {"float32": 4, "bfloat16": 2, "float16": 2}
WIDTHS = {**FLOATS, "bytes1": 1, "bytes2": 2, "bytes4": 4, "bytes8": 8}


def element_of(spec: Spec) -> str:
    return spec.dtype if spec.dtype in FLOATS else f"bytes{spec.itemsize if spec.itemsize in (2, 4, 8) else 1}"


def piece_size(chunk_bytes: int) -> int:
    """Pieces are the unit of hashing, coding and retry. A chunk is as many of them as the link takes at once."""
    return min(_PIECE_BYTES, 1 << (chunk_bytes // 2).bit_length() - 1)


def spans(nbytes: int, piece_bytes: int) -> Iterator[tuple[int, int]]:
    """Offset and length of each piece."""
    for offset in range(0, nbytes, piece_bytes):
        yield offset, min(piece_bytes, nbytes - offset)


def pages(specs: Sequence[Spec], chunk_bytes: int) -> Iterator[range]:
    """Runs of tensors that are planned together, so that planning one overlaps with sending the one before."""
    most = (chunk_bytes - MESSAGE_OVERHEAD) // _ENTRY_BYTES
    first, nbytes, enough = 0, 0, _FIRST_PAGE_BYTES
    for index, spec in enumerate(specs):
        nbytes += spec.nbytes
        if nbytes >= enough or index + 1 - first == most or index + 1 == len(specs):
            yield range(first, index + 1)
            first, nbytes, enough = index + 1, 0, min(2 * enough, _LAST_PAGE_BYTES)


class Digest:
    """The hash of a tensor's pieces' hashes, so that pieces can be added in any order."""

    def __init__(self, nbytes: int, piece_bytes: int) -> None:
        self._piece_bytes = piece_bytes
        self._hashes = bytearray(DIGEST_BYTES * -(-nbytes // piece_bytes))

    def add(self, offset: int, data: Any) -> None:
        at = offset // self._piece_bytes * DIGEST_BYTES
        self._hashes[at : at + DIGEST_BYTES] = xxhash.xxh3_128_digest(data)

    def value(self) -> bytes:
        return xxhash.xxh3_128_digest(self._hashes)


@dataclass(frozen=True)
class Facts:
    digest: bytes
    zero: bool
    quantisable: bool


def inspect(source: Readable, piece_bytes: int, element: str | None = None) -> Facts:
    """One pass over a tensor. Give `element` to learn whether its values suit the MX formats."""
    digest, zero, quantisable = Digest(source.nbytes, piece_bytes), True, element in FLOATS
    for offset, length in spans(source.nbytes, piece_bytes):
        piece = source.read(offset, length)
        digest.add(offset, piece)
        zero = zero and not piece.any()
        quantisable = quantisable and _is_moderate(piece, str(element))
    return Facts(digest.value(), zero, quantisable)


# Bit patterns of an eighth of each dtype's range. Below it no difference or sum overflows; NaN and Inf lie above.
_MODERATE_BELOW = {"float32": 0x7E00_0000, "bfloat16": 0x7E00, "float16": 0x7000}


def _is_moderate(piece: Bytes, element: str) -> bool:
    width, limit = FLOATS[element], _MODERATE_BELOW[element]
    positive, negative = int(piece.view(f"i{width}").max()), int(piece.view(f"u{width}").max()) - (1 << 8 * width - 1)
    return positive < limit and negative < limit


class Zeros:
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    def read(self, offset: int, length: int) -> Bytes:
        return np.zeros(length, np.uint8)


class Pieces:
    """Numbers the pieces of a transfer as its entries become known. Both ends arrive at the same numbers."""

    def __init__(self, piece_bytes: int) -> None:
        self.piece_bytes = piece_bytes
        self.entries: list[Entry] = []
        self.count = 0
        self._starts: list[int] = []

    def add(self, entry: Entry) -> range:
        first = self.count
        self.entries.append(entry)
        self._starts.append(first)
        if entry.method.has_pieces:
            self.count += -(-entry.nbytes // self.piece_bytes)
        return range(first, self.count)

    def locate(self, piece: int) -> tuple[int, int, int]:
        """The tensor that a piece belongs to, and its offset and length there."""
        if not 0 <= piece < self.count:
            raise PeerError(f"the transfer has no piece {piece}")
        index = bisect_right(self._starts, piece) - 1
        offset = (piece - self._starts[index]) * self.piece_bytes
        return index, offset, min(self.piece_bytes, self.entries[index].nbytes - offset)
