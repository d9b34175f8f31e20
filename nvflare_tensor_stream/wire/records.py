"""The stream that a transfer carries. Each tensor is an entry, a frame for each of its pieces, and a checksum.

A record is its kind (1 byte), its length (4) and its content. The stream is cut into chunks wherever the link
requires, so the size of a piece does not depend on the size of a message.
"""

from __future__ import annotations

import struct
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from ..codecs import TABLE
from ..codecs.base import FLOATS, WIDTHS, Form
from ..errors import PeerError
from ..tensors.facts import Hash
from .calls import Count
from .manifest import MAX_DIMENSIONS
from .message import decode, encode

NO_REF = -1
_HEAD = struct.Struct("<BI")
_MOST_RECORD_BYTES = 16 << 20
_LENGTH = struct.Struct("<I")
MOST_STEPS = 32


class Kind(IntEnum):
    ENTRY = 0
    FRAME = 1
    CHECKSUM = 2  # the digest of the tensor as the receiver now holds it, or else an `entry_checksum`


Record = tuple[int, Any]


class Method(IntEnum):
    FRAMES = 0  # in the entry's codec, as a difference from the base if there is one
    HELD = 1  # equal to the base
    ZERO = 2
    COPY = 3  # equal to the tensor `ref`, which came earlier in this stream


class Reason(IntEnum):
    """Why a tensor travels as it does."""

    CODED = 0  # as the job's codec sends it
    SPARED = 1  # the other end can make it without frames
    SMALL = 2
    INELIGIBLE = 3  # the tensor's task, place, type, size or name rules out quantising it
    EXTREME = 4  # the tensor has a value that is not finite, or is near overflow
    NO_BASE = 5  # the receiver holds nothing to add a difference to
    FROZEN = 6  # no site trains the tensor, and it moved only by rounding
    JUMP = 7  # the tensor's step is too large for any lossy codec
    SIGN = 8  # the tensor has no negative value
    MASK = 9  # the tensor is a difference that is meant to land on zero, or above it
    LARGE = 10  # the tensor's step is too large for the job's codec, so mxint8 carries it
    ZEROS = 11  # coded, with a mask for the zeros. No entry says so, since only the frames show it
    CATCH_UP = 12  # coded, as all the steps that the site missed


def count_fallbacks(reasons: Iterable[int]) -> dict[str, int]:
    """Returns how many tensors did not simply travel in the job's lossy codec, by the reason's name."""
    counts = Counter(reasons)
    return {reason.name.lower(): counts[reason] for reason in Reason if reason > Reason.SPARED and counts[reason]}


class Plan(NamedTuple):
    """How one tensor travels, in either direction."""

    method: Method
    reason: Reason = Reason.SPARED
    codec: str = ""
    base: bytes = b""  # the digest of the site's copy that this is a difference from, if any
    # For a COPY, `ref` is the earlier tensor's index. Otherwise, in an upload, it is the base's index in the task.
    ref: Annotated[int, Meta(ge=NO_REF)] = NO_REF

    @property
    def lossy(self) -> bool:
        return self.method == Method.FRAMES and TABLE[self.codec].lossy

    def final_reason(self, masked: bool) -> Reason:
        """Returns the reason to report, once the frames have shown whether they needed a mask for zeros."""
        return Reason.ZEROS if masked and self.reason == Reason.CODED else self.reason

    @property
    def purpose(self) -> str:
        """Why the tensor's frames are sent: "coded", "large", "catch_up", or the reason for which they are exact."""
        if self.lossy:
            return self.reason.name.lower() if self.reason in (Reason.CATCH_UP, Reason.LARGE) else "coded"
        return "codec" if self.reason == Reason.CODED else self.reason.name.lower()


class Terms(NamedTuple):
    """What the server tells a site about coding its update of one tensor."""

    most_step: float = 0.0  # the largest norm of a step that the job's codec may carry
    most_large_step: float = 0.0  # the largest norm of a step that mxint8 may carry
    same_zeros: bool = False  # the server's exact tensor is known to be zero wherever the site's copy is
    exact: bool = False  # the site's copy is the server's exact tensor, so an exact codec can build on it


class Entry(NamedTuple):
    """What comes before a tensor's frames. A later entry for the same tensor replaces an earlier one."""

    position: int  # the tensor's index in the manifest
    form: Form
    plan: Plan
    preamble: bytes = b""
    keep: bool = False  # the job's lossy codec takes differences from this tensor, in both directions
    terms: Terms = Terms()  # set only in a download
    earlier: tuple[tuple[str, bytes], ...] = ()  # in a download, the codec and preamble of each step before this one

    def pack(self) -> bytes:
        return encode((self.position, self.form.element, self.form.shape, *self[2:]))

    @classmethod
    def parse(cls, packed: Any) -> Entry:
        position, element, shape, *rest = decode(packed, _EntryRow, "an entry")
        if element not in WIDTHS:
            raise PeerError(f"an entry has the unknown element type {element[:40]!r}")
        entry = cls(position, Form(element, shape), *rest)
        for codec, _ in entry.steps:
            if codec not in TABLE or (TABLE[codec].lossy and element not in FLOATS):
                raise PeerError(f"an entry has the codec {codec[:40]!r}, which is unknown or does not fit its elements")
        return entry

    @property
    def steps(self) -> Sequence[tuple[str, bytes]]:
        """The codec and preamble of each step that the tensor's frames hold."""
        return (*self.earlier, (self.plan.codec, self.preamble)) if self.plan.method == Method.FRAMES else ()


_Shape = Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMENSIONS)]
_Earlier = Annotated[tuple[tuple[str, bytes], ...], Meta(max_length=MOST_STEPS - 1)]
_EntryRow = tuple[Count, str, _Shape, Plan, bytes, bool, Terms, _Earlier]


def entry_checksum(entry: Entry, frames_digest: bytes = b"") -> bytes:
    """Returns the checksum of a result's tensor that is zero or lossy, which covers only its entry and frames.

    The server adds a difference to its own, exact model, so the site can vouch only for what it sent.
    """
    return Hash(entry.pack() + frames_digest).digest()


def join_frames(frames: Sequence[Any]) -> Any:
    """Joins one piece's frames from several steps into one frame. Each but the last is preceded by its length."""
    earlier = [part for frame in frames[:-1] for part in (_LENGTH.pack(len(frame)), frame)]
    return b"".join((*earlier, frames[-1])) if earlier else frames[-1]


def split_frames(joined: Any, count: int) -> Iterator[Any]:
    for _ in range(count - 1):
        view = memoryview(joined)
        end = _LENGTH.size + int.from_bytes(view[: _LENGTH.size], "little")
        if end > len(view):
            raise PeerError("a frame has fewer steps than its entry")
        yield view[_LENGTH.size : end]
        joined = view[end:]
    yield joined


class Cutter:
    """Cuts records into chunks. It copies nothing: a chunk is a list of views."""

    def __init__(self) -> None:
        self._waiting: deque[Any] = deque()
        self._waiting_bytes = 0

    def cut(self, records: Iterator[Record | None], room: int) -> tuple[list[Any], bool]:
        """Returns the next chunk, and whether `records` has no more for now: it has ended, or yielded None."""
        chunk: list[Any] = []
        left = room
        while True:
            if self._waiting_bytes > left:
                # A record that is split has to be joined again, so it waits if the chunk is worth sending as it is.
                if self._waiting_bytes > room or left > room * 2 // 3:
                    chunk += self._take(left)
                return chunk, False
            chunk += self._waiting
            left -= self._waiting_bytes
            self._waiting.clear()
            self._waiting_bytes = 0
            if (record := next(records, None)) is None:
                return chunk, True
            kind, content = record[0], memoryview(record[1])
            self._waiting += _HEAD.pack(kind, len(content)), content
            self._waiting_bytes = _HEAD.size + len(content)

    def _take(self, nbytes: int) -> Iterator[Any]:
        self._waiting_bytes -= nbytes
        while nbytes:
            part = self._waiting.popleft()
            if len(part) > nbytes:
                self._waiting.appendleft(part[nbytes:])
                part = part[:nbytes]
            nbytes -= len(part)
            yield part


class Joiner:
    """Finds the records in consecutive chunks."""

    def __init__(self) -> None:
        self._partial = bytearray()

    @property
    def between_records(self) -> bool:
        return not self._partial

    def records(self, chunk: Any) -> Iterator[Record]:
        view = memoryview(chunk)
        while self._partial and view:
            missing = _record_size(self._partial, 0) - len(self._partial)
            self._partial += view[:missing]
            view = view[missing:]
            if len(self._partial) == _record_size(self._partial, 0):
                whole, self._partial = memoryview(self._partial), bytearray()
                yield whole[0], whole[_HEAD.size :]
        at = 0
        while (end := at + _record_size(view, at)) <= len(view):
            yield view[at], view[at + _HEAD.size : end]
            at = end
        self._partial += view[at:]


def _record_size(data: Any, at: int) -> int:
    """Returns the size of the record that starts at `at`, or only the size of a head if its head is not whole yet."""
    if len(data) - at < _HEAD.size:
        return _HEAD.size
    kind, length = _HEAD.unpack_from(data, at)
    if kind > Kind.CHECKSUM or length > _MOST_RECORD_BYTES:
        raise PeerError("a record is of an unknown kind, or too long")
    return _HEAD.size + int(length)
