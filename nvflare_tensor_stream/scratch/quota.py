"""The cap on what a site's working folders hold together. In a container, free space says nothing of the limit."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from ..errors import StorageError
from ..system.units import size


class Quota:
    """Enforces the cap. It counts the bytes that it is told of, and measures the folders before it refuses any."""

    def __init__(self, most_bytes: int) -> None:
        self.folders: set[Path] = set()
        self._most_bytes = most_bytes
        self._counted = math.inf
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def adding(self, nbytes: int) -> Iterator[None]:
        """Counts `nbytes` that the caller adds to a file within the block. Raises if they would exceed the cap."""
        with self._lock:
            if self._counted + nbytes > self._most_bytes:
                self._counted = self._held()
            if self._counted + nbytes > self._most_bytes:
                gc.collect()  # a temporary file may only be waiting to be collected
                self._counted = self._held()
            if self._counted + nbytes > self._most_bytes:
                raise StorageError(
                    f"the working files would take {size(self._counted + nbytes)}, and the option 'max_disk_bytes' "
                    f"allows {size(self._most_bytes)}. Raise it, and in a pod raise ephemeral_storage with it"
                )
            self._counted += nbytes
            yield

    def allows(self, nbytes: int) -> bool:
        return self._held() + nbytes <= self._most_bytes

    def note_removed(self, nbytes: int) -> None:
        with self._lock:
            self._counted -= nbytes

    def forget_count(self) -> None:
        with self._lock:
            self._counted = math.inf

    def _held(self) -> int:
        total = 0
        for folder in self.folders.copy():
            for name in os.listdir(folder) if folder.is_dir() else ():
                with contextlib.suppress(FileNotFoundError):
                    total += os.stat(folder / name).st_size
        return total
