"""Makes the private copy of a job that `run` and `poc` execute, with the command line's changes."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from .bundled import bundled_jobs
from .logs import TRACEBACK, last_output
from .processes import Processes
from .workspace import Workspace

_SUFFIXES = (".json", ".conf", ".yml", ".yaml")
_SERVER, _CLIENT = "config_fed_server", "config_fed_client"
_STREAMERS = {_SERVER: "TensorServerStreamer", _CLIENT: "TensorClientStreamer"}
_TAKES_CODEC = {"TensorSender", "TensorReceiver", "ContextCleaner", *_STREAMERS.values()}
_SITE_COUNTS = ("num_clients", "min_clients")
Config = dict[str, Any]


@dataclass(frozen=True)
class Changes:
    clients: int | None = None
    rounds: int | None = None
    codec: str | None = None
    job_arguments: Sequence[str] = ()


@dataclass(frozen=True)
class Job:
    folder: Path
    sites: list[str]
    rounds: int | None


def find_job(name: str) -> Path:
    """A folder of that name wins over a bundled job, if it holds a job."""
    path = Path(name).expanduser().resolve()
    if path.is_file() and (path.name == "job.py" or path.stem == "meta"):
        path = path.parent
    if _config_file(path, "meta") or (path / "job.py").is_file():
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


def stage_job(source: Path, workspace: Workspace, changes: Changes, processes: Processes) -> Job:
    if _config_file(source, "meta"):
        if changes.job_arguments:
            raise ConfigError(f"the arguments after -- are for a job.py, and {source} is an exported job folder")
        _copy(source, workspace.job)
    else:
        changes = _export(source, workspace, changes, processes)
    return _configure(workspace.job, changes, source)


def _copy(source: Path, target: Path) -> None:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", ".git"), copy_function=shutil.copy)
    for path in (target, *target.rglob("*")):
        path.chmod(path.stat().st_mode | 0o200)


def _export(source: Path, workspace: Workspace, changes: Changes, processes: Processes) -> Changes:
    """Runs job.py with those of our flags that it has. Returns the changes that are left to make."""
    script = source / "job.py"
    text = script.read_text(encoding="utf-8", errors="replace")
    arguments, left = [], {}
    for name in ("clients", "rounds", "codec"):
        if (value := getattr(changes, name)) is not None and re.search(f"[\"']--{name}[\"']", text):
            arguments += [f"--{name}", str(value)]
        else:
            left[name] = value
    # A recipe names its files relative to its own folder. The bundled ones do not, so the user's paths can be.
    cwd = Path.cwd() if source in bundled_jobs().values() else source
    with tempfile.TemporaryDirectory(dir=workspace.root, prefix="export-") as exported:
        command = [processes.python, str(script), "--export", "--export-dir", exported, *arguments]
        status = processes.wait(
            processes.start([*command, *changes.job_arguments], cwd, {"PYTHONDONTWRITEBYTECODE": "1"})
        )
        folders = _job_folders(Path(exported))
        if status or len(folders) != 1:
            output = last_output(workspace.log).strip()
            detail = output[output.rfind(TRACEBACK) :] if TRACEBACK in output else output.rpartition("\n")[2]
            outcome = "failed" if status else f"--export --export-dir DIR wrote {len(folders)} job folders, not one"
            raise ConfigError(f"{script} {outcome}" + (f":\n{detail}" if detail else ""))
        folders[0].rename(workspace.job)
    return Changes(changes.clients, left.get("rounds"), left.get("codec"))


def _configure(folder: Path, changes: Changes, source: Path) -> Job:
    found = [_config_file(folder, "meta")]
    found += [_config_file(config, kind) for config in sorted(folder.glob("*/config")) for kind in (_SERVER, _CLIENT)]
    files = {path: _read(path, source / path.relative_to(folder)) for path in found if path}
    meta = next(iter(files.values()))
    configs = [(path.stem, config) for path, config in files.items() if config is not meta]
    workflows = [
        (config, workflow.setdefault("args", {}))
        for kind, config in configs
        if kind == _SERVER
        for workflow in _entries(config, "workflows")
    ]
    if not workflows:
        raise ConfigError(f"{source} has no workflow; expected one in APP/config/{_SERVER}.json")

    sites = _choose_sites(meta, workflows, [config for _, config in configs], changes.clients)
    if changes.rounds is not None:
        # An export leaves out an argument that has its default value, so the classes have to be asked.
        counted = [args for _, args in workflows if "num_rounds" in args] or _taking_rounds(configs)
        if not counted:
            raise ConfigError(f"--rounds does not apply: no workflow of {source.name} takes num_rounds")
        for holder in (*counted, *(config for _, config in configs if "num_rounds" in config)):
            holder["num_rounds"] = changes.rounds
    if changes.codec is not None:
        for kind, config in configs:
            _set_codec(kind, config, changes.codec)

    for path, config in files.items():
        path.unlink()
        path.with_suffix(".json").write_text(json.dumps(config, indent=2) + "\n")
    rounds = sum(_number(config, args.get("num_rounds")) for config, args in workflows)
    return Job(folder, sites, rounds or None)


def _choose_sites(
    meta: Config, workflows: list[tuple[Config, Config]], configs: list[Config], wanted: int | None
) -> list[str]:
    if named := _named_sites(meta):
        if wanted not in (None, len(named)):
            raise ConfigError(f"--clients {wanted} does not apply: the job's deploy_map names {', '.join(named)}")
        return named
    counts = [
        (args, key, _number(config, args[key])) for config, args in workflows for key in _SITE_COUNTS if key in args
    ]
    counts += [
        (holder, key, _number(holder, holder[key]))
        for holder in (meta, *configs)
        for key in _SITE_COUNTS
        if key in holder
    ]
    usual = max((count for _, _, count in counts), default=0)
    if usual < 2 and not any(key == "num_clients" for _, key, _ in counts):
        usual = 2
    if wanted is not None:
        # A count that meant every site still does; a smaller one is a sample or a quorum, and stays if it can.
        for holder, key, count in counts:
            if count:
                holder[key] = wanted if count == usual else min(count, wanted)
    return [f"site-{index + 1}" for index in range(wanted or usual or 2)]


def _named_sites(meta: Config) -> list[str]:
    from nvflare.apis.job_def import ALL_SITES, SERVER_SITE_NAME

    deploy_map = meta.get("deploy_map")
    if not isinstance(deploy_map, dict) or not all(isinstance(sites, list) for sites in deploy_map.values()):
        raise ConfigError('the job\'s meta file needs a deploy_map such as {"app": ["@ALL"]}')
    names = []
    for entry in (entry for sites in deploy_map.values() for entry in sites):
        names += entry.get("sites", entry.get("targets", [])) if isinstance(entry, dict) else [entry]
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"@?\w[\w.-]*", name)):
            raise ConfigError(f"{name!r} in the job's deploy_map is not a site's name")
    return [name for name in dict.fromkeys(names) if name.upper() != ALL_SITES and name != SERVER_SITE_NAME]


def _taking_rounds(configs: list[tuple[str, Config]]) -> list[Config]:
    from inspect import signature
    from pydoc import locate

    return [
        workflow["args"]
        for kind, config in configs
        if kind == _SERVER
        for workflow in _entries(config, "workflows")
        if (path := _class_path(workflow)).startswith("nvflare.")
        and isinstance(found := locate(path), type)
        and any(
            "num_rounds" in signature(vars(base)["__init__"]).parameters
            for base in found.__mro__
            if "__init__" in vars(base)
        )
    ]


def _set_codec(kind: str, config: Config, codec: str) -> None:
    """A job with none of our components gets the streamers."""
    ours = [
        component
        for component in _entries(config, "components")
        if (path := _class_path(component)).startswith("nvflare_tensor_stream.")
        and path.rpartition(".")[2] in _TAKES_CODEC
    ]
    if not ours:
        ours = [{"id": "tensor_stream", "path": f"nvflare_tensor_stream.{_STREAMERS[kind]}"}]
        config["components"] = [*_entries(config, "components"), *ours]
    for component in ours:
        component["args"] = {**(component.get("args") or {}), "codec": codec}


def _class_path(component: Config) -> str:
    return str(component.get("path") or component.get("class_path") or "")


def _entries(config: Config, section: str) -> list[Config]:
    entries = config.get(section) or []
    if not isinstance(entries, list) or not all(
        isinstance(e, dict) and isinstance(e.get("args", {}), dict) for e in entries
    ):
        raise ConfigError(
            f'"{section}" in the job\'s config must be a list of objects, each with its "args" as an object'
        )
    return entries


def _number(config: Config, value: Any) -> int:
    """A whole number, perhaps given as "{variable}"; 0 if it is anything else."""
    if isinstance(value, str) and value[:1] + value[-1:] == "{}":
        value = config.get(value[1:-1])
    return int(value) if str(value).isdecimal() else 0


def _config_file(folder: Path, stem: str) -> Path | None:
    return next((path for suffix in _SUFFIXES if (path := folder / f"{stem}{suffix}").is_file()), None)


def _job_folders(parent: Path) -> list[Path]:
    return [folder for folder in sorted(parent.glob("*")) if _config_file(folder, "meta")]


def _read(path: Path, original: Path) -> Config:
    return json.loads(path.read_bytes())
