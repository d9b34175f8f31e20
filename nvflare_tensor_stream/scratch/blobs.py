"""Tensors and encoded frames in files."""

from __future__ import annotations

import threading
import weakref
from array import array
from typing import Any, NamedTuple

import numpy as np

from ..codecs.base import PIECE_VALUES, Bytes, Codec, Form, Readable, Writable, spans
from ..codecs.differences import frame_room
from ..tensors.facts import Hash
from .folder import SMALLEST_SPARE_BYTES, DiskFile, Folder, Use

_SHARED_FILE_BYTES = 8 << 20
# Frames this short take about the memory that describes their tensor, and less time than the calls to store them.
_MOST_UNSPOOLED_BYTES = 2560


class Extent:
    """A run of bytes in a file. It keeps a temporary file from being deleted."""

    __slots__ = ("file", "nbytes", "start")

    def __init__(self, file: DiskFile, start: int, nbytes: int) -> None:
        self.file, self.start, self.nbytes = file, start, nbytes

    def read(self, offset: int, length: int) -> Bytes:
        return self.file.read(self.start + offset, length)

    def write(self, offset: int, data: Any) -> None:
        self.file.write(self.start + offset, data)


class Space:
    """Gives out extents: a file to each large one, while small ones share. Use one for things that end together."""

    def __init__(self, folder: Folder, use: Use = Use.SCRATCH) -> None:
        self._folder = folder
        self._use = use
        self._shared: weakref.ref[DiskFile] | None = None
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Extent:
        if nbytes >= SMALLEST_SPARE_BYTES:
            return Extent(self._folder.create(nbytes, self._use), 0, nbytes)
        with self._lock:
            file = self._shared() if self._shared else None
            if file is None or file.nbytes + nbytes > _SHARED_FILE_BYTES:
                file = self._folder.create(nbytes, self._use)
                self._shared = weakref.ref(file)
            else:
                self._folder.lengthen(file, nbytes)
            return Extent(file, file.nbytes - nbytes, nbytes)


class Blob(NamedTuple):
    """A tensor's bytes, and the digest that they had when they were written."""

    extent: Extent
    digest: bytes


class Checked:
    """Learns whether bytes still have their digest as they are read, in order, and so needs no pass of its own.

    Whatever was made from them counts only if `intact()` is true after the last read. Reads that are not the next
    in order, as a codec's samples are, do not count.
    """

    def __init__(self, source: Readable, digest: bytes) -> None:
        self._source = source
        self._digest = digest
        self._seen = Hash()
        self._reached = 0

    def read(self, offset: int, length: int) -> Bytes:
        data = read_or_zeros(self._source, offset, length)
        if offset == 0:
            self._seen.reset()
            self._reached = 0
        if offset == self._reached:
            self._seen.update(data.data)
            self._reached += length
        return data

    def intact(self) -> bool:
        return self._seen.digest() == self._digest


class Unchecked(NamedTuple):
    """Stored bytes whose damage shows later, or does no harm."""

    extent: Extent

    def read(self, offset: int, length: int) -> Bytes:
        return read_or_zeros(self.extent, offset, length)


class Hashed:
    """Writes an extent from start to end, and works out its digest."""

    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self._hash = Hash()

    def write(self, offset: int, data: Bytes) -> None:
        self._extent.write(offset, data)
        self._hash.update(data.data)

    def blob(self) -> Blob:
        return Blob(self._extent, self._hash.digest())


def read_or_zeros(source: Readable, offset: int, length: int) -> Bytes:
    """For bytes whose digest is checked afterwards: a file that is missing or short is only another kind of damage."""
    try:
        return source.read(offset, length)
    except OSError:
        return np.zeros(length, np.uint8)


def is_intact(extent: Extent, digest: bytes) -> bool:
    checked = Checked(extent, digest)
    for span in spans(extent.nbytes, 4 * PIECE_VALUES):
        checked.read(*span)
    return checked.intact()


def copy(source: Readable, target: Writable, form: Form) -> None:
    for offset, length in form.pieces():
        target.write(offset, source.read(offset, length))


class Spool:
    """One tensor's frames, written once and read as often as they are needed."""

    def __init__(self, space: Space, room: Codec | int) -> None:
        """`room` is in bytes, or is what the frames of this codec can need."""
        if isinstance(room, Codec):
            room = sum(frame_room(room, count) for _, count in spans(room.form.count, PIECE_VALUES))
        self._space, self._room = space, room
        self._place = space.take(self._room) if self._room > _MOST_UNSPOOLED_BYTES else _Memory()
        self._ends = array("q", [0])
        self._apart: dict[int, Extent] = {}  # frames that masks have left no room for

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def nbytes(self) -> int:
        return self._ends[-1] + sum(extent.nbytes for extent in self._apart.values())

    def shrunk(self) -> Spool:
        """A copy with no room to spare, if this one has much."""
        if self.nbytes > 0.75 * self._room:
            return self
        smaller = Spool(self._space, self.nbytes)
        for number in range(len(self)):
            smaller.append(self[number])
        return smaller

    def append(self, frame: Any) -> None:
        end = self._ends[-1]
        if end + len(frame) > self._room:
            self._apart[len(self)] = extent = self._space.take(len(frame))
            extent.write(0, frame)
        else:
            self._place.write(end, frame)
            end += len(frame)
        self._ends.append(end)

    def __getitem__(self, number: int) -> Bytes:
        if extent := self._apart.get(number):
            return extent.read(0, extent.nbytes)
        return self._place.read(self._ends[number], self._ends[number + 1] - self._ends[number])


class _Memory(bytearray):
    __slots__ = ()

    def read(self, offset: int, length: int) -> Bytes:
        return np.frombuffer(self, np.uint8, length, offset)

    def write(self, offset: int, data: Any) -> None:
        self[offset:] = memoryview(data)
