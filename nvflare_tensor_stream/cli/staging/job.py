"""Finds a job, and makes the private copy of it that `run`, `poc` and `submit` use."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...checks.files import find_config
from ...errors import ConfigError
from ...system.paths import expanded
from ...system.tracebacks import TRACEBACK
from ..following.logs import last_output
from ..processes.children import Processes
from .bundled import bundled_jobs
from .changes import Changes
from .workspace import Workspace


def find_job(name: str) -> Path:
    """Returns the folder of the job with this path or bundled name. A job folder wins over a bundled job."""
    path = expanded(name).resolve()
    if path.is_file() and (path.name == "job.py" or path.stem == "meta"):
        path = path.parent
    if _has_meta(path) or _is_app(path) or (path / "job.py").is_file():
        return path
    bundled = bundled_jobs()
    if name.lower() in bundled:
        return bundled[name.lower()]
    if not path.exists():
        raise ConfigError(f"{name} is neither a folder nor a bundled job ({', '.join(bundled)})")
    # An export writes the job one level below the folder that it is given.
    if len(inside := _job_folders(path)) == 1:
        return inside[0]
    raise ConfigError(f"{name} is not a job; expected a folder that holds meta.json or job.py")


def is_script(source: Path) -> bool:
    return not _has_meta(source) and not _is_app(source)


def stage_job(
    source: Path, workspace: Workspace, changes: Changes, job_arguments: Sequence[str], processes: Processes
) -> Changes:
    """Fills the workspace's job folder. Returns the changes that are left to make in it."""
    if is_script(source):
        return _export(source, workspace, changes, job_arguments, processes)
    target = workspace.job if _has_meta(source) else workspace.job / "app"
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", ".git"), copy_function=shutil.copy)
    for path in (target, *target.rglob("*")):
        path.chmod(path.stat().st_mode | 0o200)
    if target != workspace.job:
        (workspace.job / "meta.json").write_text(json.dumps({"name": source.name, "deploy_map": {"app": ["@ALL"]}}))
    return changes


def _export(
    source: Path, workspace: Workspace, changes: Changes, job_arguments: Sequence[str], processes: Processes
) -> Changes:
    """Has the job's `job.py` export it into the workspace. Returns the changes that are left to make."""
    script = source / "job.py"
    text = script.read_text(encoding="utf-8", errors="replace")
    # A flag that the script knows goes to it, because it may change more than the configs' numbers.
    flags = {name: f"--{name.replace('_', '-')}" for name in vars(changes)}
    known = {
        name: value for name, value in vars(changes).items() if value and re.search(f"[\"']{flags[name]}[\"']", text)
    }
    arguments = [word for name, value in known.items() for word in (flags[name], str(value))]
    # A recipe names its files relative to its own folder. Bundled ones do not, so the user's relative paths work.
    cwd = Path.cwd() if source in bundled_jobs().values() else source
    with tempfile.TemporaryDirectory(dir=workspace.root, prefix="export-") as exported:
        command = [processes.python, str(script), "--export", "--export-dir", exported, *arguments, *job_arguments]
        status = processes.wait(processes.start(command, cwd, {"PYTHONDONTWRITEBYTECODE": "1"}))
        folders = _job_folders(Path(exported))
        if status or len(folders) != 1:
            output = last_output(workspace.log).strip()
            outcome = "failed" if status else f"--export --export-dir DIR wrote {len(folders)} job folders, not one"
            if TRACEBACK in output:
                raise ConfigError(f"{script} {outcome}:\n{output[output.rfind(TRACEBACK) :]}")
            last_line = output.rpartition("\n")[2].rpartition("error: ")[2]
            raise ConfigError(f"{script} {outcome}: {last_line}" if status and last_line else f"{script} {outcome}")
        folders[0].rename(workspace.job)
    return replace(changes, **{name: None for name in known if name != "clients"})


def _has_meta(folder: Path) -> bool:
    return find_config(folder, "meta", []) is not None


def _is_app(folder: Path) -> bool:
    """Tells whether a folder is a bare app, which NVFlare also takes, as a job for every site."""
    return find_config(folder / "config", "config_fed_server", []) is not None


def _job_folders(parent: Path) -> list[Path]:
    return [folder for folder in sorted(parent.glob("*")) if _has_meta(folder)]
