"""A working folder that belongs to one live job, and the clearing of those whose job has died.

A job locks a file beside its folder before it makes the folder. The system lets go of the lock however the job ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path

from .folder import Folder
from .quota import Quota
from .usage import DiskUse


class ClaimedFolder(Folder):
    """A working folder that holds a lock while it exists, so that `clear_abandoned` leaves it alone."""

    def __init__(self, path: Path, quota: Quota | None = None, usage: DiskUse | None = None) -> None:
        super().__init__(path, quota, usage)
        self._claim: int | None = None
        self._claiming = threading.Lock()

    def remove(self) -> None:
        super().remove()
        with self._claiming:
            if self._claim is not None:
                _give_up(self.path, self._claim)
                self._claim = None

    def _make(self) -> None:
        with self._claiming:
            if self._claim is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._claim = _open_lock(self.path)
                with contextlib.suppress(OSError):  # where nothing can be locked, nothing is cleared either
                    fcntl.flock(self._claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
        super()._make()


def clear_abandoned(folders: Iterable[Path]) -> None:
    """Deletes those of the folders whose lock no live job holds."""
    for folder in folders:
        with contextlib.suppress(OSError):  # the folder's job is alive, or the folder is another user's
            descriptor = _open_lock(folder)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
                raise
            shutil.rmtree(folder, ignore_errors=True)
            _give_up(folder, descriptor)


def _lock_file(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _open_lock(folder: Path) -> int:
    return os.open(_lock_file(folder), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _give_up(folder: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        _lock_file(folder).unlink()
    os.close(descriptor)
