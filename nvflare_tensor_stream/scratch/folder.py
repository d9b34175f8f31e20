"""A site's private working folder and the files in it."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import shutil
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from ..codecs.base import Bytes
from ..errors import StorageError
from ..system import pulse
from ..system.mounts import mount_of
from ..system.units import size
from .quota import Quota
from .usage import DiskUse

log = logging.getLogger(__name__)

_MOST_KEPT_OPEN = 8
_ADVICE = "Free some space, or set the option 'folder' to a writable disk"


class _Descriptors(threading.local):
    kept: dict[tuple[bytes, int], int] | None = None


_descriptors = _Descriptors()


@contextlib.contextmanager
def keeping_files_open() -> Iterator[None]:
    """Keeps this thread's last few files open within the block, so that each small tensor or piece needs no open."""
    if _descriptors.kept is not None:
        yield
        return
    kept: dict[tuple[bytes, int], int] = {}
    _descriptors.kept = kept
    try:
        yield
    finally:
        _descriptors.kept = None
        for descriptor in kept.values():
            os.close(descriptor)


class DiskFile:
    """A file that is read and written with system calls, so that a full disk or damage is an error and not a signal.

    It holds no descriptor: a model can have more files than a process may have open.
    """

    def __init__(self, path: Path, nbytes: int) -> None:
        self.path = path
        self.name = path.name
        self.nbytes = nbytes
        self._path = os.fsencode(path)

    def read(self, offset: int, length: int) -> Bytes:
        self.read_into(offset, data := np.empty(length, np.uint8))
        return data

    def read_into(self, offset: int, out: Bytes) -> None:
        view = out.data
        while view:  # one call reads less than 2 GiB
            if not (count := self._call(os.preadv, os.O_RDONLY, [view], offset)):
                raise OSError(f"{self.name} has been cut short")
            view, offset = view[count:], offset + count

    def write(self, offset: int, data: Any) -> None:
        view = memoryview(data)
        while view:
            written = self._call(os.pwrite, os.O_WRONLY, view, offset)
            view, offset = view[written:], offset + written

    def write_together(self, offset: int, parts: Sequence[Bytes]) -> None:
        """Writes up to 1,024 parts (the system's limit) in one call, which fills the page cache faster than many."""
        written = self._call(os.pwritev, os.O_WRONLY, parts, offset)
        if written < sum(map(len, parts)):
            self.write(offset + written, np.concatenate(parts)[written:])

    def start_flush(self, offset: int, length: int) -> None:
        """Has the disk start on a range that was just written, without waiting. The range stays in the page cache."""
        if hasattr(os, "posix_fadvise"):
            self._call(os.posix_fadvise, os.O_WRONLY, offset, length, os.POSIX_FADV_DONTNEED)  # drops only clean pages

    def _call(self, function: Callable[..., Any], mode: int, *arguments: Any) -> Any:
        kept, key = _descriptors.kept, (self._path, mode)
        if kept is None:
            with keeping_files_open():
                return self._call(function, mode, *arguments)
        if key not in kept:
            if len(kept) == _MOST_KEPT_OPEN:
                os.close(kept.pop(next(iter(kept))))
            kept[key] = os.open(self._path, mode)
        result = function(kept[key], *arguments)
        pulse.beat()
        return result


class Use(Enum):
    """What a file is for. All but a kept one last as long as the object that `Folder.create` returns."""

    SCRATCH = auto()
    KEPT = auto()  # a file that outlasts the process, until a sweep
    PUBLISHED = auto()  # a file that may be linked under a name that users see, so it has the usual mode


class Folder:
    """A private working folder, made on first use. Files get random names: nothing that a peer says becomes a path."""

    def __init__(self, path: Path, quota: Quota | None = None, usage: DiskUse | None = None) -> None:
        self.path = path
        self.usage = usage or DiskUse()
        self.usage.folders.add(path)
        self._quota = quota
        self._ready = False
        self._removed = False
        # Finalisers change this set from any thread at any moment, so only single, atomic operations are used on it.
        self._temporary: set[str] = set()
        if quota:
            quota.folders.add(path)

    def create(self, nbytes: int, use: Use = Use.SCRATCH) -> DiskFile:
        """Creates a file with its space reserved."""
        self.check_room(nbytes)
        file = DiskFile(self.path / secrets.token_hex(12), nbytes)
        if use != Use.KEPT:  # noted before the file exists, or another thread's sweep could delete it
            self._temporary.add(file.name)
            weakref.finalize(file, self._expire, file.name)
        with self._quota.adding(nbytes) if self._quota else contextlib.nullcontext():
            _reserve(file, 0o666 if use == Use.PUBLISHED else 0o600)
        self.usage.note_added(nbytes)
        return file

    def keep(self, file: DiskFile) -> None:
        """Makes a temporary file a kept one."""
        self._temporary.discard(file.name)

    def lengthen(self, file: DiskFile, nbytes: int) -> None:
        if self._quota:
            with self._quota.adding(nbytes):
                os.truncate(file.path, file.nbytes + nbytes)
        file.nbytes += nbytes
        self.usage.note_added(nbytes)

    def sweep(self, keep: Collection[str]) -> None:
        """Deletes every file that is neither temporary nor named in `keep`."""
        with contextlib.suppress(OSError):
            for name in os.listdir(self.path):
                if not (name in keep or name in self._temporary):
                    self._release(name)

    def delete(self, file: DiskFile) -> None:
        with contextlib.suppress(OSError):
            file.path.unlink()
            if self._quota:
                self._quota.note_removed(file.nbytes)

    def note_foreign_files(self) -> None:
        """Makes the quota measure the folders again, since another process has written to this one."""
        if self._quota:
            self._quota.forget_count()

    def has_room(self, nbytes: int) -> bool:
        self.prepare()
        return nbytes <= shutil.disk_usage(self.path).free and (not self._quota or self._quota.allows(nbytes))

    def check_room(self, nbytes: int) -> None:
        self.prepare()
        if nbytes > shutil.disk_usage(self.path).free:
            raise OSError("No space left on device")

    def _expire(self, name: str) -> None:
        if name in self._temporary:
            self._release(name)

    def _release(self, name: str) -> None:
        _unlink(self.path / name)
        self._temporary.discard(name)

    def prepare(self) -> None:
        if self._removed:
            raise OSError("the job has ended")
        if self._ready and self.path.is_dir():
            return
        self._make()
        if self.path.is_symlink() or self.path.stat().st_uid != os.geteuid():
            raise OSError("it is a link, or belongs to another user")
        self.path.chmod(0o700)
        if not self._ready and is_in_memory(self.path):
            log.warning(
                "%s is RAM-backed, so what is kept there counts as memory; set the option 'folder' to a disk", self.path
            )
        self._ready = True

    def _make(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextlib.contextmanager
    def needing(self, nbytes: int, advice: str = _ADVICE) -> Iterator[None]:
        """Turns a failure of the disk into an error that says how much space the work takes."""
        try:
            yield
        except OSError as error:
            free = ""
            with contextlib.suppress(OSError):
                free = f" and {size(shutil.disk_usage(self.path).free)} is free"
            cause = error.strerror or error
            raise StorageError(
                f"cannot use the folder {self.path} ({cause}): {size(nbytes)} is needed{free}. {advice}"
            ) from None

    def remove(self) -> None:
        self._removed = True
        shutil.rmtree(self.path, ignore_errors=True)


def _reserve(file: DiskFile, mode: int) -> None:
    descriptor = os.open(file.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        if file.nbytes and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, file.nbytes)
        else:
            os.ftruncate(descriptor, file.nbytes)
    except OSError:
        _unlink(file.path)
        raise
    finally:
        os.close(descriptor)


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def is_in_memory(path: Path) -> bool:
    return bool((mount := mount_of(path)) and mount.is_in_memory)
