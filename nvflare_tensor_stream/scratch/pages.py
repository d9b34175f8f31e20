"""Passes the pages of a task's deleted files on to the next task's files, if that task follows at once.

A virtual machine may give free pages back to its host within two seconds, and getting one again takes ten times as
long as filling it.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterable

from ..codecs.base import Bytes
from .blobs import OWN_FILE_BYTES
from .folder import DiskFile
from .snapshots import MappedFile

KEPT_SECONDS = 10.0


class WarmPages:
    """Holds the memory pages of deleted files for up to `KEPT_SECONDS`, and frees them as new files need them."""

    def __init__(self) -> None:
        self._mappings: deque[Bytes] = deque()

    def keep(self, files: Iterable[DiskFile]) -> None:
        """Maps the large files among those about to be deleted. A mapping keeps a file's pages and its disk space."""
        self._mappings.clear()
        self._mappings = mappings = deque[Bytes]()
        for file in files:
            with contextlib.suppress(OSError):
                if file.nbytes >= OWN_FILE_BYTES:
                    mappings.append(MappedFile(file, hold=False).content)
        if mappings:
            timer = threading.Timer(KEPT_SECONDS, mappings.clear)
            timer.daemon = True
            timer.start()

    def release(self, nbytes: float) -> None:
        """Lets go of kept files until `nbytes` are freed. Call it just before that much is written."""
        with contextlib.suppress(IndexError):
            while nbytes > 0:
                nbytes -= len(self._mappings.popleft())
