"""The folder in which a server keeps a job's last finished round.

`resume.json` names the files of one round. A round's files get new names and reach the disk first, then that record is
replaced, and only then do the old files go. So a kill at any moment leaves one whole round.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ConfigError, StorageError
from ..system.atomic import link_or_copy, replacing, sync
from ..tensors.facts import Hash
from .files import write_checkpoint

RESUME_VERSION = 1
RECORD = "resume.json"
_LOCK = ".lock"
_ROUND_FILE = re.compile(r"\.?round-\d+\.\w+(\.\w+)*")
_READ_BYTES = 1 << 20


class Saved(NamedTuple):
    """A file that something else has written."""

    path: Path
    replaced_whole: bool  # its writer never writes into it, so a link to it stays as it is


class _File(NamedTuple):
    name: str
    nbytes: int
    digest: str


class RunFolder:
    """One job at a time has it, until `close` or the end of its process. Opening it changes nothing that is kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.round: int | None = None
        self.state: dict[str, Any] = {}
        self._files: dict[str, _File] = {}  # by their role
        self._copies: dict[Hashable, _File] = {}  # by the identity of a file with the same content
        path.mkdir(parents=True, exist_ok=True)
        self._check_is_ours()
        self._lock = (path / _LOCK).open("a")
        try:
            self._claim()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.close()

    def __contains__(self, role: str) -> bool:
        return role in self._files

    def file(self, role: str) -> Path:
        return self.path / self._files[role].name

    def verify(self) -> None:
        for file in set(self._files.values()):
            if not (self.path / file.name).is_file():
                raise self._damaged(f"{file.name} is missing")
            if _describe(self.path / file.name) != file:
                raise self._damaged(f"{file.name} is not as it was saved")

    def restore(self, role: str, target: Saved) -> None:
        target.path.parent.mkdir(parents=True, exist_ok=True)
        _link_or_copy(Saved(self.file(role), target.replaced_whole), target.path)
        if target.replaced_whole:
            self._copies[_identity(target.path)] = self._files[role]

    def keep(self, round: int, parts: Mapping[str, Saved | Mapping[str, Any]], state: dict[str, Any]) -> None:
        """Each part is a file or a dict of tensors, under its role. `round` is later than the one that is kept."""
        self._sweep()
        files = {role: self._take(round, role, part) for role, part in parts.items()}
        sync(self.path)
        self._commit(round, files, state)
        self._sweep()

    def note(self, **changes: Any) -> None:
        self._commit(self.round, self._files, {**self.state, **changes})

    def _check_is_ours(self) -> None:
        names = sorted(name for name in os.listdir(self.path) if not name.startswith(".") and name != "lost+found")
        if names and RECORD not in names:
            if any(map(_ROUND_FILE.fullmatch, names)):
                raise self._damaged(f"{RECORD} is missing")
            raise ConfigError(f"{self.path} holds {names[0]}, and no run to resume; give resume a new or empty folder")

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another job is using {self.path}; wait for it to end, or give resume another folder"
            ) from None
        if not (self.path / RECORD).exists():
            self.note()  # so that round files without a record are known for damage
            return
        try:
            record = json.loads((self.path / RECORD).read_bytes())
            version, check = record["version"], record.pop("check", None)
            newer = version > RESUME_VERSION
        except (ValueError, KeyError, TypeError):
            raise self._damaged(f"{RECORD} cannot be read") from None
        if newer:
            raise ConfigError(
                f"{self.path} is of format {version}, from a later release; upgrade nvflare-tensor-stream"
            )
        if check != _check(record):
            raise self._damaged(f"{RECORD} is not as it was saved")
        self.round, self.state = record["round"], record["state"]
        self._files = {role: _File(**file) for role, file in record["files"].items()}

    def _take(self, round: int, role: str, part: Saved | Mapping[str, Any]) -> _File:
        if not isinstance(part, Saved):
            target = self.path / f"round-{round}.{role}.safetensors"
            write_checkpoint(target, part, {"round": str(round)})
            return self._copies.setdefault(_identity(target), _describe(target))
        if part.replaced_whole and (known := self._copies.get(_identity(part.path))):
            return known
        target = self.path / f"round-{round}.{role}{_suffix(part.path)}"
        _link_or_copy(part, target)
        sync(target)
        file = self._copies[_identity(part.path)] = _describe(target)
        return file

    def _commit(self, round: int | None, files: dict[str, _File], state: dict[str, Any]) -> None:
        listed = {role: file._asdict() for role, file in files.items()}
        record = {"version": RESUME_VERSION, "round": round, "files": listed, "state": state}
        with replacing(self.path / RECORD) as partial:
            partial.write_text(json.dumps({**record, "check": _check(record)}, indent=1))
        self.round, self._files, self.state = round, files, state

    def _sweep(self) -> None:
        kept = {file.name for file in self._files.values()}
        self._copies = {identity: file for identity, file in self._copies.items() if file.name in kept}
        for name in os.listdir(self.path):
            if _ROUND_FILE.fullmatch(name) and name not in kept:
                (self.path / name).unlink()

    def _damaged(self, what: str) -> StorageError:
        return StorageError(
            f"the run in {self.path} is damaged: {what}. Restore the folder from a backup, or give resume another. "
            "Nothing in it was changed"
        )


def _link_or_copy(source: Saved, target: Path) -> None:
    target.unlink(missing_ok=True)
    (link_or_copy if source.replaced_whole else shutil.copyfile)(source.path, target)


def _suffix(path: Path) -> str:
    return path.suffix if re.fullmatch(r"\.\w+", path.suffix) else ""


def _identity(path: Path) -> Hashable:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _describe(path: Path) -> _File:
    digest = Hash()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            digest.update(block)
        return _File(path.name, file.tell(), digest.hexdigest())


def _check(record: Mapping[str, Any]) -> str:
    return Hash(json.dumps(record, sort_keys=True).encode()).hexdigest()
