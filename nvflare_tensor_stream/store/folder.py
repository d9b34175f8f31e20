"""A site's private working folder and the files in it."""

from __future__ import annotations

import contextlib
import logging
import mmap
import os
import secrets
import shutil
import sys
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from ..errors import StorageError
from ..units import size
from ..wire.tensors import Bytes

log = logging.getLogger(__name__)

# Without it, Linux refuses a writable private mapping that is larger than the machine's memory.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_SMALLEST_SPARE_BYTES = 1 << 20
_MEMORY_PER_SPARE_BYTE = 8
_ADVICE = "Free some space, or set the option 'folder' to a writable disk"


class DiskFile:
    """Read and written with system calls, so that a full disk or a damaged file is an error and not a signal.

    It holds no descriptor: a model can have more tensors than a process may have open files.
    """

    def __init__(self, path: Path, nbytes: int) -> None:
        self.path = path
        self.nbytes = nbytes

    def read(self, offset: int, length: int) -> Bytes:
        data = np.empty(length, np.uint8)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            if os.preadv(descriptor, [data.data], offset) != length:
                raise OSError(f"{self.path.name} has been cut short")
        finally:
            os.close(descriptor)
        return data

    def write(self, offset: int, data: Any) -> None:
        view = memoryview(data)
        descriptor = os.open(self.path, os.O_WRONLY)
        try:
            while view:
                written = os.pwrite(descriptor, view, offset)
                view, offset = view[written:], offset + written
        finally:
            os.close(descriptor)


class MappedFile:
    """A file that no longer changes. It stays readable for as long as any view of it exists."""

    def __init__(self, file: Path | DiskFile) -> None:
        self._file = file
        self._descriptor = os.open(file.path if isinstance(file, DiskFile) else file, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def view(self) -> Bytes:
        """A new copy-on-write view: writing to it changes neither the file nor any other view."""
        if not os.fstat(self._descriptor).st_size:
            return np.empty(0, np.uint8)
        mapping = _Mapping(self._descriptor, 0, mmap.MAP_PRIVATE | _MAP_NORESERVE, mmap.PROT_READ | mmap.PROT_WRITE)
        mapping.file = self._file
        return np.frombuffer(mapping, np.uint8)


class _Mapping(mmap.mmap):
    file: Path | DiskFile  # keeps a temporary file from being reused


class Folder:
    """Made on first use. Files get random names: nothing that a peer says becomes a path.

    Each round needs files of the sizes that the last one is done with. Writing over a file that is still cached is
    several times faster than filling a new one, so some are kept as spares, up to a share of the machine's memory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._ready = False
        self._removed = False
        # Finalisers change these from any thread at any moment, so only single, atomic operations are used on them.
        self._temporary: set[Path] = set()
        self._spares: dict[Path, int] = {}
        self._most_spare_bytes = psutil.virtual_memory().total // _MEMORY_PER_SPARE_BYTE

    def create(self, nbytes: int, *, temporary: bool = True) -> DiskFile:
        """A file of any content, with its space reserved. A temporary one lasts as long as the object returned."""
        self.prepare()
        file = DiskFile(self._take_spare(nbytes) or self._reserve(nbytes), nbytes)
        if temporary:
            self._temporary.add(file.path)
            weakref.finalize(file, self._release, file.path, nbytes)
        return file

    def sweep(self, keep: Collection[str], *, reuse: bool) -> None:
        """Lets go of the files that are not temporary, but for those named. `reuse` if nothing can still write."""
        with contextlib.suppress(OSError):
            for path in list(self.path.iterdir()):
                if not (path.name in keep or path in self._temporary or path in self._spares):
                    self._release(path, _size(path) if reuse else 0)

    def _take_spare(self, nbytes: int) -> Path | None:
        for path, spare_bytes in self._spares.copy().items():
            if spare_bytes == nbytes and self._spares.pop(path, 0) > 0 and _size(path) == nbytes:
                return path
        return None

    def _reserve(self, nbytes: int) -> Path:
        if nbytes > shutil.disk_usage(self.path).free:
            self._trim_spares(0)
            if nbytes > shutil.disk_usage(self.path).free:
                raise OSError("No space left on device")
        path = self.path / secrets.token_hex(12)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            if nbytes and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, nbytes)
            else:
                os.ftruncate(descriptor, nbytes)
        except OSError:
            _unlink(path)
            raise
        finally:
            os.close(descriptor)
        return path

    def _release(self, path: Path, nbytes: int) -> None:
        if _SMALLEST_SPARE_BYTES <= nbytes <= self._most_spare_bytes:
            self._spares[path] = nbytes
            self._trim_spares(self._most_spare_bytes)
        else:
            _unlink(path)
        self._temporary.discard(path)

    def _trim_spares(self, most_bytes: int) -> None:
        spares = self._spares.copy()
        excess = sum(spares.values()) - most_bytes
        for path, nbytes in spares.items():
            if excess <= 0:
                return
            if self._spares.pop(path, None):
                _unlink(path)
            excess -= nbytes

    def prepare(self) -> None:
        if self._removed:
            raise OSError("the job has ended")
        if self._ready and self.path.is_dir():
            return
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.path.is_symlink() or self.path.stat().st_uid != os.geteuid():
            raise OSError("it is a link, or belongs to another user")
        self.path.chmod(0o700)
        if not self._ready and _file_system(self.path) in ("tmpfs", "ramfs"):
            log.warning(
                "%s is RAM-backed, so what is kept there counts as memory; set the option 'folder' to a disk", self.path
            )
        self._ready = True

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


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _file_system(path: Path) -> str:
    path = path.resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[folder] for folder in (path, *path.parents) if folder in mounts), "")
