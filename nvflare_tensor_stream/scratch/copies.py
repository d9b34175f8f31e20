"""What a client keeps between tasks. It is all on disk, because the process may not live to see the next task."""

from __future__ import annotations

import json
import logging
import os
from functools import cache
from pathlib import Path
from typing import Any

from ..system import collector
from .blobs import Blob, Extent
from .folder import DiskFile, Folder, Use

log = logging.getLogger(__name__)

STORE_VERSION = 5
_INDEX = "index.json"
_SHELVES = ("trained", "evaluated", "residuals", "staged")


class Holdings:
    """Losing any of it costs bytes, never correctness: whatever is made from a blob is checked by a digest."""

    def __init__(self, folder: Folder, run: str) -> None:
        self.folder = folder
        self.run = run
        self.trained: dict[str, Blob] = {}  # from the last training task
        self.evaluated: dict[str, Blob] = {}  # from the last task of any other kind, until training resumes
        self.residuals: dict[str, Blob] = {}
        self.staged: dict[str, Blob] = {}  # the residuals that will hold if the server counts `staged_for`
        self.staged_for = ""
        self.changing: set[str] = set()  # what the last training changed, and so is not worth keeping
        self.updates: dict[str, list[float]] = {}  # with a coarse codec, the norms of each tensor's last few
        self.doubts: dict[bytes, float] = {}  # by a residual's digest, its update's norm if that was out of the usual
        self.drifted: dict[str, bytes] = {}  # the hash of the cached form of each frozen tensor that rounding moves
        self._eras: dict[str, int] = {}  # of the tensors that the residuals are owed on
        try:
            self._load(json.loads((folder.path / _INDEX).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            log.warning("starting afresh, because the index in %s is damaged (%s)", folder.path, error)

    def settle(self, counted: str) -> None:
        """Commits the staged residuals if theirs is the last result that the server counted, and else drops them.

        With none counted yet, the server has started on another model, and no residual applies.
        """
        if not counted:
            self.residuals = {}
        elif self.staged_for == counted:
            self.residuals = self.staged
        self.staged, self.staged_for = {}, ""

    def enter(self, eras: dict[str, int]) -> None:
        """What was owed on a tensor is forgotten once the server has given it an unrelated value."""
        self.residuals = {name: blob for name, blob in self.residuals.items() if self._eras.get(name) == eras.get(name)}
        self._eras = eras

    @collector.paused()
    def save(self) -> None:
        """Writes the index, and lets go of every file that it does not name."""
        shelves: dict[str, dict[str, Blob]] = {shelf: getattr(self, shelf) for shelf in _SHELVES}
        owed = {blob.digest for blob in (*self.residuals.values(), *self.staged.values())} if self.doubts else ()
        self.doubts = {digest: norm for digest, norm in self.doubts.items() if digest in owed}
        index = {
            "version": STORE_VERSION,
            "run": self.run,
            "staged_for": self.staged_for,
            "changing": sorted(self.changing),
            "eras": self._eras,
            "updates": self.updates,
            "doubts": {digest.hex(): norm for digest, norm in self.doubts.items()},
            "drifted": {name: content.hex() for name, content in self.drifted.items()},
            **{
                shelf: {name: (at.file.name, at.start, at.nbytes, digest.hex()) for name, (at, digest) in blobs.items()}
                for shelf, blobs in shelves.items()
            },
        }
        data = json.dumps(index).encode()
        file = self.folder.create(len(data), Use.KEPT)
        file.write(0, data)
        # Renaming over a file makes ext4 write it out at once. A kill between these two costs one whole download.
        (self.folder.path / _INDEX).unlink(missing_ok=True)
        file.path.rename(self.folder.path / _INDEX)
        self.sweep()

    def sweep(self) -> None:
        named = {blob.extent.file.name for shelf in _SHELVES for blob in getattr(self, shelf).values()}
        self.folder.sweep({*named, _INDEX})

    def forget_missing(self) -> None:
        """A file that was deleted cannot be written over, so whatever lay in it is no longer held."""
        present = set(os.listdir(self.folder.path)) if self.folder.path.is_dir() else set()
        for shelf in _SHELVES:
            blobs = getattr(self, shelf)
            setattr(self, shelf, {name: blob for name, blob in blobs.items() if blob.extent.file.name in present})

    def _load(self, index: dict[str, Any]) -> None:
        if (index["version"], index["run"]) != (STORE_VERSION, self.run):
            return
        file_named = cache(lambda name: DiskFile(self.folder.path / Path(name).name, 0))
        shelves = {
            shelf: {
                name: Blob(Extent(file_named(file), int(start), int(nbytes)), bytes.fromhex(digest))
                for name, (file, start, nbytes, digest) in index[shelf].items()
            }
            for shelf in _SHELVES
        }
        self.staged_for, self.changing, self._eras = index["staged_for"], set(index["changing"]), dict(index["eras"])
        self.updates = {name: list(map(float, norms)) for name, norms in index["updates"].items()}
        self.doubts = {bytes.fromhex(digest): float(norm) for digest, norm in index["doubts"].items()}
        self.drifted = {name: bytes.fromhex(content) for name, content in index["drifted"].items()}
        for shelf, blobs in shelves.items():
            setattr(self, shelf, blobs)
