"""Applies the flags of `run`, `poc` and `submit` to the configs in a copy of a job."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ... import PACKAGE
from ...checks.config import Component, SiteConfig, site_config
from ...checks.files import find_config, quietly, read_config
from ...checks.finding import Finding
from ...checks.streaming import BUNDLES, streaming_components
from ...codecs import COMPACT
from ...errors import ConfigError
from ...journal import JOURNAL_NAME, PLAIN_JOURNAL_NAME
from ...options import LOOP_OPTIONS
from .defaults import default_counts

RECORDER = f"{PACKAGE}.flare.monitoring.recorder.JobRecorder"
BEST_MODEL = "best_FL_global_model"
_MOST_SITES = 100_000
_SITE_COUNTS = ("num_clients", "min_clients")
Config = dict[str, Any]
Workflow = tuple[SiteConfig, Component]


@dataclass(frozen=True)
class Changes:
    """The flags that change a job. None leaves the job's own value."""

    clients: int | None = None
    rounds: int | None = None
    codec: str | None = None
    bits: float | None = None
    resume: str | None = None
    data: str | None = None
    keep_every: int | None = None

    def __post_init__(self) -> None:
        if self.codec is None and self.bits is not None:  # only this codec takes `bits`
            object.__setattr__(self, "codec", COMPACT)


@dataclass(frozen=True)
class JobFolder:
    """A staged job, with the facts that the commands need from its configs."""

    folder: Path
    sites: list[str]
    rounds: int | None
    stops_early: bool
    best_model: str  # the name or stem of the best model's file
    meta_file: Path
    meta: Config
    resumes: bool
    quorum: int  # the first workflow's min_responses, or 0
    unstreamed: SiteConfig | None  # the server's config, if it has no streaming component

    @property
    def journal_name(self) -> str:
        """Returns the name of the journal that the job writes under `recording`."""
        return PLAIN_JOURNAL_NAME if self.unstreamed else JOURNAL_NAME

    @property
    def least_sites(self) -> int:
        """The fewest sites that the job needs to go on."""
        return self.quorum or _number(self.meta.get("min_clients")) or 1


def configure(
    folder: Path, changes: Changes, source: Path, warn: Callable[[str], None], variables: Sequence[str] = ()
) -> JobFolder:
    """Applies the changes and the variables to the configs in `folder`, and returns the facts about the job.

    `variables` are pairs such as `--classes 3`. Messages name the files under `source`, which the user has to correct.
    """
    meta_file, meta, configs = _read(folder, source, warn)
    files = {meta_file: meta, **{config.file: config.written for config in configs}}
    before = copy.deepcopy(files)
    workflows = [(config, each) for config in configs for each in config.listed("workflows")]
    if not workflows:
        raise ConfigError(f"{source} has no workflow; expected one in APP/config/config_fed_server.json")
    _set_variables([*variables, *([] if changes.data is None else ["--data", changes.data])], configs)
    sites = _choose_sites(meta, workflows, configs, changes.clients)
    rounds = sum(_number(_arguments(*each).get("num_rounds")) for each in workflows)
    if changes.rounds is not None:
        rounds = changes.rounds * _set_rounds(changes.rounds, workflows, configs, source)
    for config in configs:
        _set_options(config, changes)

    for path, content in files.items():
        if content != before[path] or path.name != path.name.lower():
            write_config(path, content)
    stops_early = any(each.args.get("stop_cond") for _, each in workflows)
    ours = (each for config in configs if config.side == "server" for each in streaming_components(config))
    resumes = bool(changes.resume) or any(each.args.get("resume") for each in ours)
    quorum = min(_number(workflows[0][1].args.get("min_responses")), changes.clients or sys.maxsize)
    server = workflows[0][0]
    streams = _adds_streaming(changes) or any(each.enabled for each in streaming_components(server))
    best, unstreamed = _best_model(configs), None if streams else server
    return JobFolder(folder, sites, rounds or None, stops_early, best, meta_file, meta, resumes, quorum, unstreamed)


@contextlib.contextmanager
def recording(job: JobFolder) -> Iterator[None]:
    """Gives a job that does not stream a component that writes a journal, for the length of the block."""
    if job.unstreamed is None:
        yield
        return
    config = job.unstreamed
    file = config.file if config.file.exists() else _as_json(config.file)
    own = file.read_bytes()
    write_config(file, _with_component(config, {"id": "tensor_stream_recorder", "path": RECORDER}))
    try:
        yield
    finally:
        _as_json(file).unlink(missing_ok=True)
        file.write_bytes(own)


def write_config(path: Path, content: Config) -> None:
    """Writes a config as JSON, in place of the file at `path`, which may have any format."""
    path.unlink(missing_ok=True)
    text = json.dumps(content, indent=2, default=str) + "\n"
    _as_json(path).write_text(text)


def _as_json(path: Path) -> Path:
    return path.with_name(f"{path.name.lower().partition('.')[0]}.json")


def _read(folder: Path, source: Path, warn: Callable[[str], None]) -> tuple[Path, Config, list[SiteConfig]]:
    """Returns the meta file, its content, and each app's configs. A file that NVFlare could not read is an error."""
    findings: list[Finding] = []

    def message(finding: Finding) -> str:
        return f"{source / finding.file.relative_to(folder)}: {finding.problem}; {finding.fix}"

    def required(value: Any) -> Any:
        if value is None:
            raise ConfigError(message(findings[-1]))
        return value

    with quietly():
        meta_file = required(find_config(folder, "meta", findings))
        meta, configs = required(read_config(meta_file, findings)), []
        for parent in sorted(folder.glob("*/config")):
            for side in BUNDLES:
                if file := find_config(parent, f"config_fed_{side}", findings):
                    configs.append(required(site_config(file, side, required(read_config(file, findings)), findings)))
    for finding in findings:
        warn(message(finding))
    return meta_file, meta, configs


def _set_variables(words: Sequence[str], configs: Sequence[SiteConfig]) -> None:
    """Sets variables from flags. A variable is a plain value at the top of a config, which names it as {variable}."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    known = {name: value for config in configs for name, value in _variables(config).items()}
    for flag, text in zip(words[::2], [*words[1::2], None], strict=False):
        if not flag.startswith("--") or (name := flag[2:].replace("-", "_")) not in known:
            has = f"has {', '.join(known)}" if known else "has none"
            raise ConfigError(
                f"{flag} does not apply: flags are for a job.py, or for a config's variables, and it {has}"
            )
        if text is None:
            raise ConfigError(f"{flag} needs a value")
        for config in configs:
            if name in _variables(config):
                config.written[name] = _value(flag, text, known[name])


def _variables(config: SiteConfig) -> Mapping[str, Any]:
    text = repr(config.written)
    return {k: v for k, v in config.written.items() if type(v) in (str, int, float) and f"{{{k}}}" in text}


def _value(flag: str, text: str, old: Any) -> Any:
    if flag == "--data":
        if not os.path.isdir(path := os.path.abspath(os.path.expanduser(text))):
            raise ConfigError(f"--data {text} is not a folder")
        return quote(path)  # NVFlare splits a script's arguments at every space
    try:
        return type(old)(text)
    except ValueError:
        raise ConfigError(f"{flag} takes a number such as {old}, not {text!r}") from None


def _choose_sites(
    meta: Config, workflows: Sequence[Workflow], configs: Sequence[SiteConfig], wanted: int | None
) -> list[str]:
    """Returns the names of the job's sites. With `wanted`, it also changes the job's counts of sites to match."""
    if named := _named_sites(meta):
        if wanted not in (None, len(named)):
            raise ConfigError(f"--clients {wanted} does not apply: the job's deploy_map names {', '.join(named)}")
        return named
    # Each holder pairs the values in force with the dict in which to change them.
    holders = [(_arguments(config, each), config.written_args(each) if wanted else {}) for config, each in workflows]
    holders += [(top, top) for top in (meta, *(config.written for config in configs))]
    counts = [(place, key, _number(values[key])) for values, place in holders for key in _SITE_COUNTS if key in values]
    usual = max((count for _, _, count in counts), default=0)
    if usual < 2 and not any(key == "num_clients" for _, key, _ in counts):
        usual = 2
    if (wanted or usual) > _MOST_SITES:
        raise ConfigError(
            f"{wanted or usual} sites are more than the {_MOST_SITES} that a job may have; lower --clients"
        )
    if wanted is not None:
        # A count that meant every site still does; a smaller one is a sample or a quorum, and stays if it can.
        for place, key, count in counts:
            if count:
                place[key] = wanted if count == usual else min(count, wanted)
        for values, place in holders:
            if _number(values.get("min_responses")) > wanted:
                place["min_responses"] = wanted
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


def _set_rounds(rounds: int, workflows: Sequence[Workflow], configs: Sequence[SiteConfig], source: Path) -> int:
    """Sets `num_rounds` in the workflows that take it, and returns how many such workflows there are."""
    counted = [pair for pair in workflows if "num_rounds" in pair[1].args]
    counted = counted or [pair for pair in workflows if "num_rounds" in _arguments(*pair)]
    if not counted:
        raise ConfigError(f"--rounds does not apply: no workflow of {source.name} takes num_rounds")
    tops = [config.written for config in configs if "num_rounds" in config.written]
    for holder in (*(config.written_args(each) for config, each in counted), *tops):
        holder["num_rounds"] = rounds
    return len(counted)


def _arguments(config: SiteConfig, workflow: Component) -> Config:
    """Returns a workflow's arguments, with the counts that it has by default."""
    if "num_rounds" in workflow.args and workflow.args.keys() & {*_SITE_COUNTS}:
        return dict(workflow.args)  # none is missing, so its class need not be imported
    return {**default_counts(workflow.class_path, config.custom), **workflow.args}


def _adds_streaming(changes: Changes) -> bool:
    return (changes.codec, changes.bits, changes.resume, changes.keep_every) != (None,) * 4


def _set_options(config: SiteConfig, changes: Changes) -> None:
    """Writes the flags' options into a config's streaming components, and adds a component if there is none.

    The job's own `bits` stays only if it still applies.
    """
    if not _adds_streaming(changes):
        return
    given = {"codec": changes.codec, "bits": changes.bits}
    given |= {name: getattr(changes, name) for name in LOOP_OPTIONS if config.side == "server"}
    options = {name: value for name, value in given.items() if value is not None}
    for args in map(config.written_args, ours := streaming_components(config)):
        args.update(options)
        if changes.codec not in (None, COMPACT):
            args.pop("bits", None)
    if not ours:
        streamer = {"id": "tensor_stream", "path": f"{PACKAGE}.{BUNDLES[config.side]}"}
        config.written.update(_with_component(config, {**streamer, "args": options} if options else streamer))


def _with_component(config: SiteConfig, component: Config) -> Config:
    if not isinstance(others := config.written.get("components") or [], list):
        raise ConfigError(f'"components" in {config.file.name} must be a list of objects')
    return {**config.written, "components": [*others, component]}


def _best_model(configs: Sequence[SiteConfig]) -> str:
    """Returns the best model's file name. A recipe gives that name to its own persistor, and to the workflow."""
    components = [each for config in configs if config.side == "server" for each in config.components]
    names = (each.args.get(key) for key in ("best_global_model_file_name", "save_filename") for each in components)
    return str(next((name for name in names if name and name != "FL_global_model.pt"), BEST_MODEL))


def _number(value: Any) -> int:
    """Returns the value as an int, or 0 for anything but a whole number."""
    return int(value) if str(value).isdecimal() else 0
