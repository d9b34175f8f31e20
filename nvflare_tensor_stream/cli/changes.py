"""Applies --clients, --rounds, --codec, --bits and --resume to the configs in a copy of a job."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checks.files import find_config, read_config
from ..checks.finding import Finding
from ..codecs import COMPACT
from ..errors import ConfigError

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
    bits: float | None = None
    resume: str | None = None


@dataclass(frozen=True)
class Job:
    folder: Path
    sites: list[str]
    rounds: int | None
    stops_early: bool
    best_model: str  # its file's name or stem


def configure(folder: Path, changes: Changes, source: Path, warn: Callable[[str], None]) -> Job:
    """Messages name the files under `source`, which are the ones to correct."""
    places = [(folder, "meta")]
    places += [(config, kind) for config in sorted(folder.glob("*/config")) for kind in (_SERVER, _CLIENT)]
    files: list[tuple[Path, str, Config]] = []
    usable: dict[Path, Config] = {}
    for parent, kind in places:
        findings: list[Finding] = []
        if path := find_config(parent, kind, findings):
            config = read_config(path, findings)
            notes = [f"{source / note.file.relative_to(folder)}: {note.problem}; {note.fix}" for note in findings]
            if config is None:
                raise ConfigError(notes[-1])
            for note in notes:
                warn(note)
            files.append((path, kind, config))
            if all(finding.severity == "note" for finding in findings):
                usable[path] = copy.deepcopy(config)

    meta, configs = files[0][2], [(kind, config) for _, kind, config in files[1:]]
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
    if changes.codec is not None or changes.bits is not None:
        for kind, config in configs:
            _set_codec(kind, config, changes.codec or COMPACT, changes.bits)
    if changes.resume is not None:
        for kind, config in configs:
            for component in _streamers(kind, config):
                if kind == _SERVER:
                    component["args"] = {**(component.get("args") or {}), "resume": changes.resume}

    for path, kind, config in files:
        if usable.get(path) != config:
            path.unlink()
            path.with_name(f"{kind}.json").write_text(json.dumps(config, indent=2, default=str) + "\n")
    rounds = sum(_number(config, args.get("num_rounds")) for config, args in workflows)
    names = [args.get("save_filename") for _, args in workflows if args.get("save_filename") != "FL_global_model.pt"]
    for component in (each for kind, config in configs if kind == _SERVER for each in _entries(config, "components")):
        names.insert(0, component.get("args", {}).get("best_global_model_file_name"))
    best = str(next(filter(None, names), "best_FL_global_model"))
    return Job(folder, sites, rounds or None, any(args.get("stop_cond") for _, args in workflows), best)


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
    deploy_map = meta.get("deploy_map")
    if not isinstance(deploy_map, dict) or not all(isinstance(sites, list) for sites in deploy_map.values()):
        raise ConfigError('the job\'s meta file needs a deploy_map such as {"app": ["@ALL"]}')
    names: list[Any] = []
    for entry in (entry for sites in deploy_map.values() for entry in sites):
        names += (entry.get("sites") or entry.get("targets") or []) if isinstance(entry, dict) else [entry]
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"@?\w[\w.-]*", name)):
            raise ConfigError(f"{name!r} in the job's deploy_map is not a site's name")
    return [name for name in dict.fromkeys(names) if name.upper() != "@ALL" and name != "server"]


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


def _streamers(kind: str, config: Config) -> list[Config]:
    """A job with none of our components gets them."""
    ours = [
        component
        for component in _entries(config, "components")
        if (path := _class_path(component)).startswith("nvflare_tensor_stream.")
        and path.rpartition(".")[2] in _TAKES_CODEC
    ]
    if not ours:
        ours = [{"id": "tensor_stream", "path": f"nvflare_tensor_stream.{_STREAMERS[kind]}"}]
        config["components"] = [*_entries(config, "components"), *ours]
    return ours


def _set_codec(kind: str, config: Config, codec: str, bits: float | None) -> None:
    """The job's own `bits` stays only if it still applies."""
    for component in _streamers(kind, config):
        args = component["args"] = {**(component.get("args") or {}), "codec": codec}
        if bits is not None:
            args["bits"] = bits
        elif codec != COMPACT:
            args.pop("bits", None)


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
