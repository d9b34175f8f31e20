"""The tensors that a site keeps between tasks. They are on disk, since its process may not live to see the next."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ..system import collector, documents
from .blobs import OWN_FILE_BYTES, Blob, Extent, LastingSpace
from .folder import DiskFile, Folder, Use

log = logging.getLogger(__name__)

STORE_VERSION = 6
_INDEX = "index.jsonl"
TRAINED, EVALUATED = "trained", "evaluated"


class Copies:
    """A site's copies of tensors, and the index that lists them.

    Losing a copy costs bytes, never correctness: whatever is made from a copy is checked by its digest.
    The index has a first line about the site, and then lines that each add copies or replace earlier ones.
    """

    def __init__(self, folder: Folder, run: str) -> None:
        self.folder = folder
        self.run = run
        self.trained: dict[str, Blob] = {}  # the tensors that the last training task brought, before training
        self.evaluated: dict[str, Blob] = {}  # the copies from the last non-training task, until training resumes
        self.changing: set[str] = set()  # the tensors that the last training changed, which are not worth keeping
        self.drifted: dict[str, bytes] = {}  # the hash of the cached form of each frozen tensor that rounding moves
        self._lent: dict[str, DiskFile] = {}
        self._index: DiskFile | None = None  # the index file, once this process has written it
        try:
            self._load(folder.path / _INDEX)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            log.warning("the index in %s is damaged (%s), so some tensors are fetched again", folder.path, error)

    def space(self) -> LastingSpace:
        """Returns a space for new copies, which reuses the gaps between the copies that are held now."""
        space = LastingSpace(self.folder, Use.KEPT, (blob.extent for blob in self._blobs()))
        space.find_gaps()
        return space

    def add(self, blobs: Mapping[str, Blob], *, training: bool) -> None:
        """Records copies at once, so a download that is cut short is not lost. Deletes the large files they replace."""
        replaced = {name: self.replaceable(name, training=training) for name in blobs}
        (self.trained if training else self.evaluated).update(blobs)
        if self._index is None:
            self._write()
        else:
            line = _line({TRAINED if training else EVALUATED: _rows(blobs)})
            self.folder.lengthen(self._index, len(line))
            self._index.write(self._index.nbytes - len(line), line)
        for name, old in replaced.items():
            if old and old.nbytes >= OWN_FILE_BYTES and old.file is not blobs[name].extent.file:
                self.folder.delete(old.file)

    def lend(self, files: Iterable[DiskFile]) -> None:
        """Keeps these files for as long as the current task lasts, whatever the index says."""
        self._lent.update((file.name, file) for file in files)

    def take_back(self) -> None:
        """Ends the loans of a task that is over, and deletes the files that only that task needed."""
        self._lent = {}
        self.sweep()

    def replaceable(self, name: str, *, training: bool) -> Extent | None:
        """Returns the copy that a new one makes needless, or None. Only training may replace what training needs."""
        trained, evaluated = self.trained.get(name), self.evaluated.get(name)
        if trained and evaluated and _same_place(trained.extent, evaluated.extent):
            evaluated = None
        old = trained if training else evaluated
        return old.extent if old else None

    def save(self) -> None:
        """Writes the index anew, and lets go of every file that it does not name."""
        self._write()
        self.sweep()

    def sweep(self) -> None:
        self.folder.sweep({_INDEX, *self._lent, *(blob.extent.file.name for blob in self._blobs())})

    def forget_missing(self) -> None:
        """Forgets the copies whose files have been deleted, since such a file cannot be written over."""
        present = set(os.listdir(self.folder.path)) if self.folder.path.is_dir() else set()
        self.trained, self.evaluated = (
            {name: blob for name, blob in blobs.items() if blob.extent.file.name in present}
            for blobs in (self.trained, self.evaluated)
        )
        self._index = self._index if _INDEX in present else None

    def _blobs(self) -> list[Blob]:
        return [*self.trained.values(), *self.evaluated.values()]

    @collector.paused()
    def _write(self) -> None:
        drifted = {name: content.hex() for name, content in self.drifted.items()}
        data = _line({"version": STORE_VERSION, "run": self.run, "changing": sorted(self.changing), "drifted": drifted})
        data += _line({TRAINED: _rows(self.trained), EVALUATED: _rows(self.evaluated)})
        file = self.folder.create(len(data), Use.KEPT)
        file.write(0, data)
        # Renaming over a file makes ext4 write it out at once. A kill between the next two lines costs one download.
        (self.folder.path / _INDEX).unlink(missing_ok=True)
        self._index = DiskFile(file.path.rename(self.folder.path / _INDEX), len(data))

    def _load(self, index: Path) -> None:
        # A kill can cut the last line short.
        lines = (documents.parse_json(line, _INDEX) for line in documents.lines(index) if line.endswith(b"\n"))
        if (site := next(lines, None)) is None or (site["version"], site["run"]) != (STORE_VERSION, self.run):
            return
        self.changing = set(site["changing"])
        self.drifted = {name: bytes.fromhex(content) for name, content in site["drifted"].items()}

        @cache
        def file_named(name: str) -> DiskFile:
            path = self.folder.path / Path(name).name
            return DiskFile(path, path.stat().st_size if path.exists() else 0)

        for line in lines:
            for shelf, rows in line.items():
                {TRAINED: self.trained, EVALUATED: self.evaluated}[shelf].update(
                    (name, Blob(Extent(file_named(file), int(start), int(nbytes)), bytes.fromhex(digest)))
                    for name, (file, start, nbytes, digest) in rows.items()
                )


def _same_place(first: Extent, second: Extent) -> bool:
    return (first.file.name, first.start) == (second.file.name, second.start)


def _rows(blobs: Mapping[str, Blob]) -> dict[str, Any]:
    return {name: (at.file.name, at.start, at.nbytes, digest.hex()) for name, (at, digest) in blobs.items()}


def _line(content: Any) -> bytes:
    return json.dumps(content).encode() + b"\n"
