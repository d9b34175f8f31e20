"""The folder that `run`, `poc` and `submit` work in. Only what an earlier run made there is ever deleted."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...checkpoint.kept import kept_round
from ...errors import ConfigError
from ...submission import RECORD_NAME, RUNNING_FOLDER, WORKSPACE_MARKER
from ...system.paths import expanded

_MODEL_SUFFIXES = {".safetensors", ".pt", ".pth", ".ckpt", ".npy", ".npz", ".h5", ".keras", ".joblib"}
_TEXT_SUFFIXES = {".json", ".conf", ".yml", ".yaml", ".py", ".sh"}


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def job(self) -> Path:
        return self.root / "job"

    @property
    def log(self) -> Path:
        return self.root / "nvflare.log"

    @property
    def simulator(self) -> Path:
        return self.root / "simulator"

    @property
    def federation(self) -> Path:
        return self.root / "federation"

    @property
    def result(self) -> Path:
        return self.root / "result"

    @property
    def running(self) -> Path:
        return self.root / RUNNING_FOLDER

    @property
    def submission(self) -> Path:
        return self.root / RECORD_NAME

    @contextlib.contextmanager
    def try_locking(self) -> Iterator[bool]:
        """Locks the workspace and yields True, or yields False if another command has the lock."""
        with (self.root / WORKSPACE_MARKER).open("a") as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_locked = True
            except BlockingIOError:
                is_locked = False
            yield is_locked

    def check_spares(self, path: Path) -> None:
        """Raises if `path` is in a folder that each run deletes, or if the workspace lies within `path`."""
        replaced = self.job, self.simulator, self.federation, self.result, self.running
        if self.root.is_relative_to(path.resolve()) or any(path.resolve().is_relative_to(each) for each in replaced):
            raise ConfigError(
                f"each run replaces the files of the workspace {self.root}; give --resume a folder of its own"
            )


def choose_workspace(given: Path | None, job: Path, suffix: str) -> Path:
    """Returns the workspace's path, which is `given` or a default.

    It is never inside the job, where it would change the user's folder and be submitted with it, keys and all.
    """
    if given is None:
        here = Path.cwd()
        given = (job.parent if here.is_relative_to(job) else here) / "workspace" / f"{job.name}{suffix}"
    root = expanded(given).resolve()
    if root.is_relative_to(job) or job.is_relative_to(root):
        raise ConfigError(
            f"the job {job} and the workspace {root} lie one inside the other; choose another --workspace"
        )
    return root


def open_workspace(root: Path) -> Workspace:
    """Returns the workspace in a folder that is new, empty or one of ours."""
    if root.exists() and not (root / WORKSPACE_MARKER).is_file() and (not root.is_dir() or any(root.iterdir())):
        raise ConfigError(f"{root} is not empty and was not made by this command; choose another --workspace")
    root.mkdir(parents=True, exist_ok=True)
    (root / WORKSPACE_MARKER).touch()
    # A federation's private keys stay out of git, whichever repository this lies in.
    (root / ".gitignore").write_text("*\n")
    return Workspace(root)


@contextlib.contextmanager
def claim_workspace(root: Path) -> Iterator[Workspace]:
    """Locks the folder, and clears the last run's job and log from it."""
    with (workspace := open_workspace(root)).try_locking() as is_locked:
        if not is_locked:
            raise ConfigError(f"another run is using {root}; wait for it or choose another --workspace")
        _delete(workspace.job, workspace.log)
        yield workspace


def clear_results(workspace: Workspace) -> None:
    """Deletes what the last run made, unless the job that is now staged names a part of it."""
    results = workspace.simulator, workspace.federation, workspace.result, workspace.running
    for path in _paths_named_in(workspace.job):
        if any(path.is_relative_to(folder) for folder in results):
            raise ConfigError(
                f"the job uses {shown(path)}, which a new run in this workspace would delete. Copy it elsewhere, or "
                "choose another --workspace"
            )
    _delete(*results)


def _paths_named_in(job: Path) -> Iterator[Path]:
    for file in job.rglob("*"):
        if file.suffix in _TEXT_SUFFIXES and file.is_file():
            for word in _words(file.read_text(encoding="utf-8", errors="replace")):
                if "/" in word and os.path.exists(path := os.path.expanduser(word)):
                    yield Path(path).resolve()


def _words(text: str) -> set[str]:
    """Returns each quoted string that has a slash, and each word, since a script's arguments share one string."""
    quoted = re.findall(r'"[^"\n]*"', text) + re.findall(r"'[^'\n]*'", text)
    quoted = [each for each in quoted if "/" in each]
    strings = [text, *(each[1:-1] for each in quoted)]
    for each in quoted:
        with contextlib.suppress(ValueError):
            strings.append(json.loads(each))
    return {*strings[1:], *(word for string in strings for word in re.split(r"""[\s"',=]+""", string))}


def _delete(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def find_model(results: Path, name: str | None = None) -> Path | None:
    """Returns the last global model in a server's job folder, or the model with this name or stem."""
    saved = [
        path
        for path in results.rglob("*")
        if (path.name == name or (path.suffix in _MODEL_SUFFIXES and name in (None, path.stem)))
        and kept_round(path.name) is None
        and not {"custom", "config", "cross_site_val"} & {*path.relative_to(results).parts}
    ]
    return max(saved, key=lambda path: (path.stem == "FL_global_model", path.stat().st_mtime), default=None)


def shown(path: Path) -> str:
    """Returns a path as it is shown to the user: relative to the current folder, if it lies there."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
