"""The folder in which a server keeps a job's last finished round.

`resume.json` names the files of one round. A round's files get new names and reach the disk first, then that record is
replaced, and only then do the old files go. So a kill at any moment leaves one whole round.

The record also lists, as `spare`, the files that are being written or are about to go. No other file is ever deleted.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ConfigError, StorageError
from ..system.atomic import partial_name, replacing, sync
from ..system.documents import read_object
from ..tensors.facts import Hash
from .files import write_checkpoint

RESUME_VERSION = 1
RECORD, MODEL = "resume.json", "model"
# This prefix and a round's number name the role of that round's saved model, which stays when later rounds are kept.
FOR_GOOD = "kept-"
_LOCK = ".lock"
_MODEL_FILE = re.compile(r"round-\d+\.model\.safetensors")
_READ_BYTES = 1 << 20
# A file that is older than this gets a different modification time if it is written again, however coarse the clock.
_SETTLED_NS = 3_000_000_000

Part = Path | Mapping[str, Any]


class _File(NamedTuple):
    name: str
    nbytes: int
    digest: str


class RunFolder:
    """A resume folder, locked by one job until `close` or its process ends. Opening it changes nothing that is kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.round: int | None = None
        self.state: dict[str, Any] = {}
        self._files: dict[str, _File] = {}  # the kept files, by role (such as "model")
        self._spare: list[str] = []
        self._known: dict[Hashable, _File] = {}  # the sizes and digests of source files, so that each is read once
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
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

    def rounds_kept_for_good(self) -> list[int]:
        return [int(role.removeprefix(FOR_GOOD)) for role in self._files if role.startswith(FOR_GOOD)]

    def file(self, role: str) -> Path:
        return self.path / self._files[role].name

    def verify(self) -> None:
        self._forget_deleted()
        for file in set(self._files.values()):
            if not (self.path / file.name).is_file():
                raise self._damaged(f"{file.name} is missing")
            if _describe(self.path / file.name) != file:
                raise self._damaged(f"{file.name} is not as it was saved")

    def make_private(self) -> None:
        """Closes the folder to other users, and copies each hard-linked file so that no other name can change it."""
        for path in {self.path, *map(self.file, self._files)}:
            if path.is_file() and path.stat().st_nlink > 1:
                with replacing(path) as partial:
                    shutil.copyfile(path, partial)
            _make_private(path)

    def restore(self, role: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target, durable=False) as partial:
            shutil.copyfile(self.file(role), partial)

    def keep(self, round: int, parts: Mapping[str, Part], state: dict[str, Any]) -> None:
        """Replaces the kept round with a later one. `parts` has a file or a dict of tensors for each role."""
        self._sweep()
        self._forget_deleted()
        names = {role: self._free_name(round, role, part) for role, part in parts.items()}
        self._commit(self.round, self._files, self.state, [*names.values(), *map(partial_name, names.values())])
        files = {role: file for role, file in self._files.items() if role.startswith(FOR_GOOD)}
        for role, part in parts.items():
            twins = (files[each] for each in files if isinstance(part, Path) and parts.get(each) == part)
            twin = next(twins, None)
            files[role] = twin or self._take(round, role, part, self.path / names[role], files.values())
        sync(self.path)
        self._commit(round, files, state, {file.name for file in {*self._files.values()} - {*files.values()}})
        self._sweep()

    def note(self, **changes: Any) -> None:
        """Updates entries of the saved state, and leaves the round's files as they are."""
        self._commit(self.round, self._files, {**self.state, **changes}, self._spare)

    def _forget_deleted(self) -> None:
        """Lets go of the earlier rounds' models that a user has deleted to make room. The run does not need them."""
        deleted = {role for role in self._files if role.startswith(FOR_GOOD) and not self.file(role).exists()}
        self._files = {role: file for role, file in self._files.items() if role not in deleted}

    def _check_is_ours(self) -> None:
        names = sorted(name for name in os.listdir(self.path) if not name.startswith(".") and name != "lost+found")
        if names and RECORD not in names:
            if any(map(_MODEL_FILE.fullmatch, names)):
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
            self.make_private()
            self.note()  # writes a first record, so that round files without a record always mean damage
            return
        try:
            record = read_object(self.path / RECORD)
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
        self.round, self.state, self._spare = record["round"], record["state"], record.get("spare", [])
        self._files = {role: _File(**file) for role, file in record["files"].items()}

    def _free_name(self, round: int, role: str, part: Part) -> str:
        suffix = _suffix(part) if isinstance(part, Path) else ".safetensors"
        names = (f"round-{round}.{role}{f'.{number}' if number else ''}{suffix}" for number in itertools.count())
        return next(name for name in names if not os.path.lexists(self.path / name))

    def _take(self, round: int, role: str, part: Part, target: Path, new: Iterable[_File]) -> _File:
        """Writes a part to `target`, and returns its entry. A file other than the model may reuse an equal kept one."""
        if not isinstance(part, Path):
            # A persistor may link the model's working file as a checkpoint, which users can write to.
            write_checkpoint(target, part, {"round": str(round)}, link=role != MODEL)
        elif role != MODEL and (same := self._same_as(part, (*new, *self._files.values()))):
            return same
        else:
            shutil.copyfile(part, target)
            sync(target)
        _make_private(target)
        return _describe(target)

    def _same_as(self, path: Path, files: Iterable[_File]) -> _File | None:
        status = path.stat()
        identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        settled = time.time_ns() - status.st_mtime_ns > _SETTLED_NS
        content = self._known.get(identity) or _describe(path)
        if settled:
            self._known[identity] = content
        return next((file for file in files if (file.nbytes, file.digest) == (content.nbytes, content.digest)), None)

    def _commit(self, round: int | None, files: dict[str, _File], state: dict[str, Any], spare: Iterable[str]) -> None:
        listed, spare = {role: file._asdict() for role, file in files.items()}, sorted(spare)
        record = {"version": RESUME_VERSION, "round": round, "files": listed, "spare": spare, "state": state}
        with replacing(self.path / RECORD) as partial:
            partial.write_text(json.dumps({**record, "check": _check(record)}, indent=1))
            _make_private(partial)
        self.round, self._files, self.state, self._spare = round, files, state, spare

    def _sweep(self) -> None:
        if self._spare:
            for name in self._spare:
                (self.path / Path(name).name).unlink(missing_ok=True)
            self._commit(self.round, self._files, self.state, ())

    def _damaged(self, what: str) -> StorageError:
        return StorageError(
            f"the run in {self.path} is damaged: {what}. Restore the folder from a backup, or give resume another. "
            "Nothing in it was changed"
        )


def _make_private(path: Path) -> None:
    with contextlib.suppress(PermissionError):  # a mounted volume may be another user's, or have no modes
        path.chmod(0o700 if path.is_dir() else 0o600)


def _suffix(path: Path) -> str:
    return path.suffix if re.fullmatch(r"\.\w+", path.suffix) else ""


def _describe(path: Path) -> _File:
    digest = Hash()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_READ_BYTES):
            digest.update(block)
        return _File(path.name, file.tell(), digest.hexdigest())


def _check(record: Mapping[str, Any]) -> str:
    return Hash(json.dumps(record, sort_keys=True).encode()).hexdigest()
