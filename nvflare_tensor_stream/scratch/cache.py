"""Tensors that outlast a job, found by the BLAKE3 of their bytes. Any number of jobs may use one cache at once.

Nothing in the cache is trusted or locked: a file appears whole or not at all, and a tensor is hashed as it is read.

What jobs store lies on shelves, one for each group of jobs that may know of each other. What the site has added is
for every job.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from ..codecs.base import Readable, Writable, spans
from ..system.atomic import replacing
from ..system.documents import read_object

CACHE_VERSION = 2
# A cache of version 1 has the same `added-1`, and keeps all that jobs stored in `tensors-1`.
_SHELVES, _ADDED, _UNSHELVED = f"tensors-{CACHE_VERSION}", "added-1", "tensors-1"
_OURS = re.compile(r"[0-9a-f]{64}|\.[0-9a-f]{32}\.partial")
_BLOCK_BYTES = 4096
_READ_BYTES = 1 << 20


class Added(NamedTuple):
    """A user's own file, as it was when it was indexed."""

    path: str
    nbytes: int
    modified_ns: int
    tensors: dict[str, list[int]]  # the start and length of each tensor, by its hash

    @property
    def condition(self) -> str:
        try:
            status = os.stat(self.path)
        except (OSError, ValueError):
            return "missing"
        return "unchanged" if (status.st_size, status.st_mtime_ns) == (self.nbytes, self.modified_ns) else "changed"


class CacheFile(NamedTuple):
    used_ns: int
    path: Path
    nbytes: int  # the size on the disk, in whole blocks


class View(NamedTuple):
    """What one job may see of the cache, and how much it may add."""

    shelf: str = "site"
    sees_unshelved: bool = True
    others: tuple[Path, ...] = ()  # other caches, which the job may only read
    most_added_bytes: int = 0  # the most that one download may add


class Cache:
    """One job's access to the cache. It lists the folder only once, so each download makes a `Cache` of its own."""

    def __init__(self, path: Path, most_bytes: int = 0, view: View = View()) -> None:  # noqa: B008
        self.path = path
        self._most_bytes = most_bytes
        self._others = view.others
        self._tensors, self._added = path / _SHELVES / view.shelf, path / _ADDED
        self._own = [self._tensors, path / _UNSHELVED] if view.sees_unshelved else [self._tensors]
        self._read_only = [other / _UNSHELVED for other in view.others if view.sees_unshelved]
        self._allowed = view.most_added_bytes
        self._used: set[str] = set()  # the hashes of this model's tensors, which are not evicted for its other tensors
        self._oldest: deque[CacheFile] | None = None
        self._room = 0

    def load(self, content: bytes, out: Writable, nbytes: int) -> bool:
        """Fills `out` with the tensor whose hash is `content`. Returns False if there is none; `out` is then junk."""
        name = content.hex()
        for own in (folder / name for folder in self._own):
            with contextlib.suppress(OSError):
                if _hash(own, 0, nbytes, out) == content:
                    self._used.add(name)
                    with contextlib.suppress(OSError):  # the cache may be read-only
                        os.utime(own)
                    return True
                if _hash(own, 0, own.stat().st_size) != content:  # damaged, and not just of another length
                    own.unlink()
        for path, start, length in (*self._places.get(name, ()), *((at / name, 0, nbytes) for at in self._read_only)):
            with contextlib.suppress(OSError, ValueError, OverflowError):
                if length == nbytes and path.is_file() and _hash(path, start, nbytes, out) == content:
                    return True
        return False

    def store(self, content: bytes, source: Readable, nbytes: int) -> bool:
        """Stores a tensor under its hash. Returns False if the tensor is here already, or there is no room for it."""
        name = content.hex()
        self._used.add(name)
        if nbytes > self._allowed or (self._tensors / name).exists() or not self._make_room(_on_disk(nbytes)):
            return False
        self._allowed -= nbytes
        self._write(self._tensors / name, (source.read(*span).data for span in spans(nbytes, _READ_BYTES)))
        return True

    def discard(self, content: bytes) -> None:
        if content.hex() not in self._used:
            (self._tensors / content.hex()).unlink(missing_ok=True)

    def trim(self) -> None:
        """Evicts tensors if the cache is over its limit after a `store`. Other jobs may have stored some meanwhile."""
        if self._oldest is not None:
            self._used, self._oldest = set(), None
            self._make_room(0)

    def add(self, file: Path, places: Iterable[tuple[int, int]]) -> Added:
        """Indexes the tensors at these starts and lengths, and copies nothing."""
        status = file.stat()
        tensors = {_hash(file, start, nbytes).hex(): [start, nbytes] for start, nbytes in places}
        added = Added(str(file), status.st_size, status.st_mtime_ns, tensors)
        index = {"version": 1, **added._asdict()}
        self._write(self._added / blake3(os.fsencode(file)).hexdigest(), [json.dumps(index).encode()])
        return added

    def added(self) -> Iterator[Added]:
        for path in (path for folder in (self.path, *self._others) for path in _files(folder / _ADDED)):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
                index = read_object(path)
                tensors = {name: [int(start), int(nbytes)] for name, (start, nbytes) in index["tensors"].items()}
                yield Added(os.fspath(index["path"]), int(index["nbytes"]), index["modified_ns"], tensors)

    def stored(self) -> list[CacheFile]:
        """Returns the files that jobs have stored, the least recently used first."""
        found = []
        for path in self._stored_files():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found.append(CacheFile(status.st_mtime_ns, path, _on_disk(status.st_size)))
        return sorted(found)

    def clear(self) -> None:
        """Deletes the stored tensors and the indexes of added files. The added files themselves stay."""
        for path in (*self._stored_files(), *_files(self._added)):
            path.unlink(missing_ok=True)

    def _stored_files(self) -> list[Path]:
        return [
            path for shelf in (*(self.path / _SHELVES).glob("*/"), self.path / _UNSHELVED) for path in _files(shelf)
        ]

    @cached_property
    def _places(self) -> dict[str, list[tuple[Path, int, int]]]:
        places = defaultdict(list)
        for added in self.added():
            for name, (start, nbytes) in added.tensors.items():
                places[name].append((Path(added.path), start, nbytes))
        return places

    def _make_room(self, nbytes: int) -> bool:
        if self._oldest is None:
            self._prepare(self._tensors)
            stored = self.stored()
            self._oldest = deque(file for file in stored if file.path.parent in self._own)  # only this job's shelves
            taken = sum(file.nbytes for file in stored)
            # The job's working files may share this disk, so the cache takes at most half of what it could.
            self._most_bytes = min(self._most_bytes, (taken + shutil.disk_usage(self._tensors).free) // 2)
            self._room = self._most_bytes - taken
        while self._room < nbytes <= self._most_bytes and self._oldest:
            if (file := self._oldest.popleft()).path.name not in self._used:
                file.path.unlink(missing_ok=True)
                self._room += file.nbytes
        fits = nbytes <= self._room
        self._room -= nbytes if fits else 0
        return fits

    def _prepare(self, folder: Path) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)

    def _write(self, path: Path, parts: Iterable[Any]) -> None:
        self._prepare(path.parent)
        with replacing(path, alone=False, durable=False) as partial, partial.open("wb") as file:
            file.writelines(parts)


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _OURS.fullmatch(path.name))


def _on_disk(nbytes: int) -> int:
    return nbytes + -nbytes % _BLOCK_BYTES


def _hash(path: Path, start: int, nbytes: int, out: Writable | None = None) -> bytes:
    """Returns the hash of a part of a file, and copies the part to `out`. The hash is empty for too short a file."""
    digest, buffer = blake3(), np.empty(min(nbytes, _READ_BYTES), np.uint8)
    with path.open("rb") as file:
        file.seek(start)
        for offset, length in spans(nbytes, _READ_BYTES):
            if file.readinto((piece := buffer[:length]).data) != length:
                return b""
            digest.update(piece.data)
            if out:
                out.write(offset, piece)
    return digest.digest()
