"""What a client keeps between tasks. It is all on disk, because the process may not live to see the next task."""

from __future__ import annotations

import json
import logging
import os
from pathlib import Path
from typing import Any

from .blobs import Blob
from .folder import DiskFile, Folder

log = logging.getLogger(__name__)

STORE_VERSION = 1
_INDEX = "index.json"
_SHELVES = ("trained", "evaluated", "residuals", "staged")


class Holdings:
    """Losing any of it costs bytes, never correctness: each blob is checked against its digest before use."""

    def __init__(self, folder: Folder, run: str) -> None:
        self.folder = folder
        self.run = run
        self.trained: dict[str, Blob] = {}  # from the last training task
        self.evaluated: dict[str, Blob] = {}  # from the last task of any other kind, until training resumes
        self.residuals: dict[str, Blob] = {}
        self.staged: dict[str, Blob] = {}  # the residuals that will hold if the server counts `staged_for`
        self.staged_for = ""
        self.changing: set[str] = set()  # what the last training changed, and so is not worth keeping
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

    def save(self) -> None:
        """Writes the index, and lets go of every file that it does not name."""
        shelves: dict[str, dict[str, Blob]] = {shelf: getattr(self, shelf) for shelf in _SHELVES}
        index = {
            "version": STORE_VERSION,
            "run": self.run,
            "staged_for": self.staged_for,
            "changing": sorted(self.changing),
            **{
                shelf: {name: [blob.file.path.name, blob.nbytes, blob.digest.hex()] for name, blob in blobs.items()}
                for shelf, blobs in shelves.items()
            },
        }
        data = json.dumps(index).encode()
        file = self.folder.create(len(data), temporary=False)
        file.write(0, data)
        os.replace(file.path, self.folder.path / _INDEX)
        self.sweep(reuse=True)

    def sweep(self, *, reuse: bool) -> None:
        named = {blob.file.path.name for shelf in _SHELVES for blob in getattr(self, shelf).values()}
        self.folder.sweep({*named, _INDEX}, reuse=reuse)

    def _load(self, index: dict[str, Any]) -> None:
        if (index["version"], index["run"]) != (STORE_VERSION, self.run):
            return
        shelves = {
            shelf: {
                name: Blob(DiskFile(self.folder.path / Path(file).name, int(nbytes)), bytes.fromhex(digest))
                for name, (file, nbytes, digest) in index[shelf].items()
            }
            for shelf in _SHELVES
        }
        self.staged_for, self.changing = index["staged_for"], set(index["changing"])
        for shelf, blobs in shelves.items():
            setattr(self, shelf, blobs)
