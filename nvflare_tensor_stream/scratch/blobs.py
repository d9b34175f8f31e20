"""Tensors and encoded frames in files."""

from __future__ import annotations

import threading
import weakref
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..codecs.base import Bytes, Form, Readable, Writable
from ..tensors.facts import Digest
from .folder import DiskFile, Folder, Use

OWN_FILE_BYTES, _SHARED_FILE_BYTES = 1 << 20, 8 << 20
ALIGNMENT = 64
# A frame this short can stay in memory: it is about the size of its tensor's description, and a file would be slower.
_MOST_UNSPOOLED_BYTES = 2560


class Extent:
    """A run of bytes in a file. It keeps a temporary file from being deleted."""

    __slots__ = ("__weakref__", "file", "nbytes", "start")

    def __init__(self, file: DiskFile, start: int, nbytes: int) -> None:
        self.file, self.start, self.nbytes = file, start, nbytes

    def read(self, offset: int, length: int) -> Bytes:
        return self.file.read(self.start + offset, length)

    def read_into(self, out: Bytes) -> None:
        self.file.read_into(self.start, out)

    def write(self, offset: int, data: Any) -> None:
        self.file.write(self.start + offset, data)


class Space:
    """Gives out extents: a file to each large one, while small ones share. It suits extents that end together."""

    def __init__(self, folder: Folder, use: Use = Use.SCRATCH) -> None:
        self.folder, self.use = folder, use
        self._shared: weakref.ref[DiskFile] | None = None
        self._lock = threading.RLock()

    def take(self, nbytes: int) -> Extent:
        if nbytes >= OWN_FILE_BYTES:
            return Extent(self.folder.create(nbytes, self.use), 0, nbytes)
        with self._lock:
            file = self._shared() if self._shared else None
            if file is None or file.nbytes + nbytes > _SHARED_FILE_BYTES:
                file = self.folder.create(nbytes, self.use)
                self._shared = weakref.ref(file)
            else:
                self.folder.lengthen(file, nbytes)
            return Extent(file, file.nbytes - nbytes, nbytes)

    def take_aligned(self, nbytes: int) -> Extent:
        """Returns an aligned extent, for a tensor that will be viewed. All of the space's extents must be taken so."""
        extent = self.take(nbytes if nbytes >= OWN_FILE_BYTES else aligned(nbytes))
        extent.nbytes = nbytes
        return extent


class LastingSpace(Space):
    """A space for extents that end one by one. A shared file lasts as long as any of them, so its gaps are reused."""

    def __init__(self, folder: Folder, use: Use = Use.SCRATCH, taken: Iterable[Extent] = ()) -> None:
        super().__init__(folder, use)
        self._taken = weakref.WeakSet(taken)
        self._gaps: list[tuple[int, int, weakref.ref[DiskFile]]] = []  # size, start and file, smallest gap first

    def find_gaps(self) -> None:
        with self._lock:
            by_file, self._gaps = defaultdict(list), []
            for extent in self._taken:
                by_file[extent.file].append(extent)
            for file, extents in by_file.items():
                extents.sort(key=attrgetter("start"))
                starts, ends = (
                    [*(at.start for at in extents), file.nbytes],
                    [0, *(at.start + at.nbytes for at in extents)],
                )
                self._gaps += [(b - a, a, weakref.ref(file)) for a, b in zip(ends, starts, strict=True) if b > a]
            self._gaps.sort(key=itemgetter(0))

    def take(self, nbytes: int) -> Extent:
        with self._lock:
            extent = self._from_a_gap(nbytes) or super().take(nbytes)
            self._taken.add(extent)
        return extent

    def _from_a_gap(self, nbytes: int) -> Extent | None:
        while (at := bisect_left(self._gaps, nbytes, key=itemgetter(0))) < len(self._gaps):
            room, start, reference = self._gaps.pop(at)
            if file := reference():
                insort(self._gaps, (room - nbytes, start + nbytes, reference), key=itemgetter(0))
                return Extent(file, start, nbytes)
        return None


class Blob(NamedTuple):
    """A tensor's bytes, and the digest that they had when they were written."""

    extent: Extent
    digest: bytes


class Checked:
    """Checks a tensor against its digest as its pieces are read, so that the check needs no pass of its own.

    Whatever was made from the pieces counts only if `intact()` is true after the last read.
    """

    def __init__(self, source: Readable, digest: bytes, form: Form) -> None:
        self._source = Unchecked(source)
        self._expected = digest
        self._form = form
        self._digest = Digest(form)

    def read(self, offset: int, length: int) -> Bytes:
        data = self._source.read(offset, length)
        if self._form.is_piece(offset, length):
            self._digest.add(offset, data)
        return data

    def intact(self) -> bool:
        return self._digest.value() == self._expected


class Unchecked(NamedTuple):
    """Reads stored bytes whose damage shows later, or does no harm. A file that is missing or short reads as zeros."""

    source: Readable

    def read(self, offset: int, length: int) -> Bytes:
        try:
            return self.source.read(offset, length)
        except OSError:
            return np.zeros(length, np.uint8)


class Hashed:
    """Writes each piece of a tensor, and works out its digest."""

    def __init__(self, extent: Extent, form: Form) -> None:
        self._extent = extent
        self.digest = Digest(form)

    def write(self, offset: int, data: Bytes) -> None:
        self._extent.write(offset, data)
        self.digest.add(offset, data)


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def is_intact(source: Readable, digest: bytes, form: Form) -> bool:
    checked = Checked(source, digest, form)
    for span in form.pieces():
        checked.read(*span)
    return checked.intact()


def copy(source: Readable, target: Writable, form: Form) -> None:
    for offset, length in form.pieces():
        target.write(offset, source.read(offset, length))


class Spool:
    """One tensor's frames, by the number of their piece. Each is written once and read as often as it is needed."""

    def __init__(self, space: Space, form: Form) -> None:
        # A large tensor has files of its own, since it may outlast the others.
        self._space = Space(space.folder, space.use) if form.nbytes >= OWN_FILE_BYTES else space
        self._in_memory = _MOST_UNSPOOLED_BYTES if form.is_piece(0, form.nbytes) else 0
        self._frames: dict[int, Extent | Bytes] = {}

    def __len__(self) -> int:
        return len(self._frames)

    @property
    def nbytes(self) -> int:
        return sum(frame.nbytes for frame in self._frames.values())

    def __setitem__(self, number: int, frame: Any) -> None:
        if len(frame) <= self._in_memory:
            self._frames[number] = np.frombuffer(bytes(frame), np.uint8)
        else:
            extent = self._space.take(len(frame))
            extent.write(0, frame)
            self._frames[number] = extent  # set after the write, since another thread may be waiting to read the frame

    def __getitem__(self, number: int) -> Bytes:
        frame = self._frames[number]
        return frame.read(0, frame.nbytes) if isinstance(frame, Extent) else frame
