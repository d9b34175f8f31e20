"""Files that no longer change, the copy-on-write tensors that view them, and the way back from such a tensor."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import threading
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..codecs.base import Bytes, spans
from .folder import DiskFile

# Without it, Linux refuses a writable private mapping that is larger than the machine's memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_MAP_FAILED = ctypes.c_void_p(-1).value
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_PAGEMAP = "/proc/self/pagemap"
_COMPARED_BYTES = 512 << 10
_REGION_BYTES = 1 << 20


class MappedFile:
    """A file that gives out copy-on-write views of itself. It stays readable for as long as any view exists."""

    def __init__(self, file: Path | DiskFile, *, hold: bool = True, watch: bool = False) -> None:
        """Opens the file. Without `hold` it keeps no descriptor, and can make views only while the file has its name.

        `watch` turns on `has_changed`, for a file that users can reach, and so may write to.
        """
        self.file = file  # keeps a temporary file from being deleted or reused
        self.notes: dict[Hashable, Any] = {}  # cached facts about the file's content, which never changes
        self.path = file.path if isinstance(file, DiskFile) else file
        self._descriptor = os.open(self.path, os.O_RDONLY) if hold else None
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp() if watch else None

    def has_changed(self) -> bool:
        return self._stamp is not None and self._stamp != self._current_stamp()

    def _current_stamp(self) -> tuple[int, int]:
        status = os.stat(self.path if self._descriptor is None else self._descriptor)
        return status.st_size, status.st_mtime_ns

    def view(self) -> Bytes:
        """Returns a new copy-on-write view: writing to it changes neither the file nor any other view."""
        data, mapping = self._map(mmap.PROT_READ | mmap.PROT_WRITE, owner=self)
        if mapping is not None:
            with _lock:
                _views[data.ctypes.data] = mapping
        return data

    @cached_property
    def content(self) -> Bytes:
        return self._map(mmap.PROT_READ, owner=self.file)[0]

    def _map(self, protection: int, owner: object) -> tuple[Bytes, _Mapping | None]:
        descriptor = os.open(self.path, os.O_RDONLY) if self._descriptor is None else os.dup(self._descriptor)
        try:
            if not (status := os.fstat(descriptor)).st_size:
                return np.empty(0, np.uint8), None
            mapping = _Mapping(descriptor, status.st_size, protection, owner)
        finally:
            os.close(descriptor)
        return np.asarray(mapping), mapping


class _Mapping:
    """A private mapping of a file. Unlike Python's `mmap` it keeps no descriptor, of which a process has too few."""

    def __init__(self, descriptor: int, nbytes: int, protection: int, owner: Any) -> None:
        address = _libc.mmap(None, nbytes, protection, mmap.MAP_PRIVATE | _MAP_NORESERVE, descriptor, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, nbytes).atexit = False
        self.nbytes, self.owner = nbytes, owner
        data = address, not protection & mmap.PROT_WRITE
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": data}


_views: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Snapshot(NamedTuple):
    """A tensor's bytes in a mapped file. Nothing that is done to the tensor afterwards changes them."""

    file: MappedFile
    start: int
    nbytes: int

    def read(self, offset: int, length: int) -> Bytes:
        return self.file.content[self.start + offset : self.start + offset + length]


def snapshots(arrays: Sequence[Bytes | None]) -> list[Snapshot | None]:
    """Returns each array's bytes in its file, or None unless the array lies unchanged in a `MappedFile.view`."""
    views = _live_views()
    starts = sorted(views)

    def locate(array: Bytes | None) -> tuple[int, Snapshot] | None:
        """Returns the address of the view that an array lies in, and the same bytes in that view's file."""
        address = 0 if array is None or not starts else array.ctypes.data
        if array is None or not (after := bisect_right(starts, address)):
            return None
        view = starts[after - 1]
        inside = address - view + len(array) <= views[view].nbytes
        return (view, Snapshot(views[view].owner, address - view, len(array))) if inside else None

    @cache
    def is_pristine(address: int, nbytes: int) -> bool:
        return _pages_can_be_told_apart() and not _has_private_pages(address, nbytes)

    def find(array: Bytes | None) -> Snapshot | None:
        if array is None or (located := locate(array)) is None:
            return None
        view, snapshot = located
        # Small tensors share one look at the region around them.
        first, stop = snapshot.start // _REGION_BYTES * _REGION_BYTES, snapshot.start + len(array)
        stop = min(stop + -stop % _REGION_BYTES, views[view].nbytes)
        if is_pristine(view + first, stop - first) or is_pristine(view + snapshot.start, len(array)):
            return snapshot
        # The page that was written to may only have been shared with a neighbour.
        with contextlib.suppress(FileNotFoundError):  # a file that is not held may be gone
            if all(
                same_bytes(array[at : at + n], snapshot.read(at, n)) for at, n in spans(len(array), _COMPARED_BYTES)
            ):
                return snapshot
        return None

    return list(map(find, arrays))


def files_under(arrays: Sequence[Bytes | None]) -> set[MappedFile]:
    """Returns the files that any of the arrays is a view of. Nothing is read."""
    views = _live_views()
    addresses = sorted(array.ctypes.data for array in arrays if array is not None)
    return {
        view.owner
        for start, view in views.items()
        if bisect_left(addresses, start) < bisect_left(addresses, start + view.nbytes)
    }


def _live_views() -> dict[int, _Mapping]:
    with _lock:
        return dict(_views.items())  # a view may be collected between a look at the keys and a look-up


def same_bytes(first: Bytes, second: Bytes) -> bool:
    word = np.uint8 if len(first) % 8 else np.uint64
    return first[:64].tobytes() == second[:64].tobytes() and bool(np.array_equal(first.view(word), second.view(word)))


def _has_private_pages(address: int, nbytes: int) -> bool:
    """Tells whether any page in a range may have been written to, without reading a byte of the range.

    A write gives the process a private page, and Linux lists those in its page map.
    """
    first, last = address // mmap.PAGESIZE, (address + nbytes - 1) // mmap.PAGESIZE
    descriptor = os.open(_PAGEMAP, os.O_RDONLY)
    try:
        entries = os.pread(descriptor, 8 * (last + 1 - first), 8 * first)
    finally:
        os.close(descriptor)
    top_bytes = entries[7::8] if sys.byteorder == "little" else entries[::8]
    return len(top_bytes) <= last - first or bool(top_bytes.translate(None, _NOT_PRIVATE))


# A page map entry's top three bits say: present, swapped, and file-backed. Absent and file-backed pages are untouched.
_NOT_PRIVATE = bytes(byte for byte in range(256) if byte >> 5 in (0b000, 0b101))


@cache
def _pages_can_be_told_apart() -> bool:
    """Tells whether the page map shows written pages. Only Linux has one, and a sandbox may give an empty one."""
    written = np.ones(1, np.uint8)
    try:
        return _has_private_pages(written.ctypes.data, 1)
    except OSError:
        return False
