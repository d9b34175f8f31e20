"""The most disk that a site's job has taken so far."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

# The folders are listed only when they may have outgrown the peak by this share.
_TOLERANCE = 0.02


class DiskUse:
    """Tracks the folders' peak disk use. It takes no lock, since two threads that race only put off a listing."""

    def __init__(self) -> None:
        self.folders: set[Path] = set()  # the folders to measure, without their subfolders
        self._peak = self._at_most = 0

    def note_added(self, nbytes: int) -> None:
        self._at_most += nbytes
        if self._at_most > (1 + _TOLERANCE) * self._peak:
            self.peak_bytes()

    def peak_bytes(self) -> int:
        """Measures the folders now, and returns the peak so far. A file with several names counts once."""
        sizes = {}
        for folder in self.folders.copy():
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    with contextlib.suppress(OSError):
                        status = entry.stat(follow_symlinks=False)
                        sizes[status.st_dev, status.st_ino] = 512 * status.st_blocks
        self._at_most = sum(sizes.values())
        self._peak = max(self._peak, self._at_most)
        return self._peak
