"""Checks that the streaming components are complete, well configured and in agreement across the sites."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .. import PACKAGE
from ..errors import ConfigError
from ..flare.rounds.supported import unsupported_workflows
from ..options import DTYPES, LOSSY_CODECS, OPTION_NAMES, SHARED_OPTIONS, Options, is_hub_name, matches
from ..policy.fedavg import check_settings
from ..policy.quorum import Quorum
from .classes import our_class
from .config import CLASS_KEYS, Component, SiteConfig, Unresolved
from .finding import Finding, nearest

# This table maps each streaming component to the one that the other end then needs.
_PARTS = {"TensorSender": "TensorReceiver", "TensorReceiver": "TensorSender", "ContextCleaner": "ContextCleaner"}
BUNDLES = {"server": "TensorServerStreamer", "client": "TensorClientStreamer"}
_NVFLARE_STREAMERS = "nvflare.app_opt.tensor_stream."
_NVFLARE_QUANTISER = "nvflare.app_opt.pt.quantization.quantizer.ModelQuantizer"
_STOCK_FEDAVG, _STOCK_NUM_CLIENTS = "nvflare.app_common.workflows.fedavg.FedAvg", 3
_SPEC_KEYS = (*CLASS_KEYS, "id", "args", "disabled", "config_type")
# These are the arguments that each class takes. Importing the classes would import torch, so the names are written out,
# and a test holds them equal to the signatures.
ARGUMENTS = {
    **dict.fromkeys(_PARTS, OPTION_NAMES),
    "TensorClientStreamer": (*OPTION_NAMES, "format", "tensor_send_timeout"),
    "TensorServerStreamer": (*OPTION_NAMES, "format", "tensor_send_timeout", "wait_send_task_data_all_clients_timeout"),
    "DiskAggregator": (
        "aggregation_weights",
        "exclude_vars",
        "folder",
        "optimizer",
        "optimizer_args",
        "averaged",
        "parameters",
    ),
    "SafetensorsPersistor": (
        *("checkpoint", "exchange_format", "model_class", "model_args", "dtype", "lora"),
        *("revision", "subfolder", "local", "module"),
    ),
    "MXUnpackFilter": (),
    "QuorumFedAvg": (
        *Quorum._fields,
        *("num_clients", "num_rounds", "start_round", "memory_gc_rounds", "model", "save_filename", "aggregator"),
        *("stop_cond", "patience", "task_name", "exclude_vars", "aggregation_weights", "enable_tensor_disk_offload"),
        *("fedprox_mu", "persistor_id", "ignore_result_error", "allow_empty_global_weights", "task_check_period"),
    ),
}


@dataclass(frozen=True)
class _Site:
    config: SiteConfig
    parts: set[str]
    options: Options
    unknown: set[str]  # options that are wrong, or that only the site can fill in

    @property
    def label(self) -> str:
        return "/".join(self.config.file.parts[-3:])


def check_streaming(configs: Sequence[SiteConfig]) -> list[Finding]:
    findings: list[Finding] = []
    sites = [_read_site(config, findings) for config in configs]
    in_use = any(site.parts for site in sites)
    servers = [site for site in sites if site.config.side == "server"]
    for site in sites:
        findings += _check_rivals(site, in_use)
        findings += _check_loop_options(site, servers)
        findings += _check_stock_fedavg(site.config)
        for server in servers if site.config.side == "client" else ():
            findings += _check_pair(server, site)
    if not in_use and servers and not findings:
        fix = f"add {_entry(BUNDLES['server'])} to its components, and {BUNDLES['client']} to the clients'"
        findings.append(Finding("warning", servers[0].config.file, "the job has no streaming components", fix))
    return findings


def streaming_components(config: SiteConfig) -> list[Component]:
    return [each for each in config.listed("components") if our_class(each) in (*_PARTS, *BUNDLES.values())]


def _entry(name: str) -> str:
    identifier = "".join(f"_{char.lower()}" if char.isupper() else char for char in name)[1:]
    return f'{{"id": "{identifier}", "path": "{PACKAGE}.{name}"}}'


def _read_site(config: SiteConfig, findings: list[Finding]) -> _Site:
    def report(problem: str, fix: str) -> None:
        findings.append(Finding("error", config.file, problem, fix))

    parts: set[str] = set()
    settings, unknown = [], set()
    for component in config.components:
        name = our_class(component)
        if not (name and component.enabled):
            continue
        args = _known_arguments(config, component, findings)
        if name == "MXUnpackFilter" and not component.section.endswith("_filters"):
            report(f"{name} is under {component.section}, where no filter runs", "move it to task_result_filters")
        if type(args.get("tensor_send_timeout") or 0) not in (int, float):
            report(f"tensor_send_timeout of {name} is not a number", "give it in seconds, without quotes")
        if args.get("exchange_format") not in (None, "pytorch", "numpy"):
            report(f"{name} has no exchange_format {args['exchange_format']!r}", "write 'pytorch' or 'numpy'")
        if args.get("dtype") not in (None, *DTYPES):
            report(f"{name} has no dtype {args['dtype']!r}", f"write one of {', '.join(DTYPES)}")
        if name == "SafetensorsPersistor":
            findings += _check_checkpoint(config, component)
        if name == "QuorumFedAvg":
            findings += _check_quorum(config, component, args)
        if name not in _PARTS and name not in BUNDLES.values():
            continue
        if component.section != "components":
            report(f"{name} is under {component.section}", 'move it to "components"')
        parts.update([name] if name in _PARTS else _PARTS)
        valid = {}
        for option in (option for option in args if option in OPTION_NAMES):
            try:
                Options.parse({option: args[option]})
                valid[option] = args[option]
            except ConfigError as error:
                report(f"{name}: {error}", f"correct {option}, or remove it to get the default")
        settings.append(valid)
        # A misspelt option is reported once, not again as a disagreement between sites.
        unknown |= {nearest(key, OPTION_NAMES) or key for key in component.args if key not in valid}
    try:
        options = Options.merge(settings)
    except ConfigError as error:
        report(str(error), "give the option to one component only; it holds for all of the site's")
        options, unknown = Options(), set(OPTION_NAMES)
    return _Site(config, parts, options, unknown)


def _known_arguments(config: SiteConfig, component: Component, findings: list[Finding]) -> dict[str, Any]:
    """Returns the arguments that the class takes and whose values the file settles, and reports the faulty ones."""
    name, accepted = component.class_name, ARGUMENTS[component.class_name]
    for key in (key for key in component.spec if key not in _SPEC_KEYS):
        if key in accepted or key.lower().startswith(("arg", "kwarg", "param", "option")):
            fix = 'move it into "args"' if key in accepted else 'rename it to "args"'
            findings.append(Finding("error", config.file, f"NVFlare ignores the key {key!r} of {name}", fix))
    known = {}
    for key, value in component.args.items():
        if key not in accepted:
            meant = nearest(key, accepted)
            fix = f"write {meant!r}" if meant else f"remove it; {name} takes {', '.join(accepted) or 'nothing'}"
            findings.append(Finding("error", config.file, f"{name} has no option {key!r}", fix))
        elif unresolved := [
            item for item in (value if isinstance(value, list) else [value]) if type(item) is Unresolved
        ]:
            for variable in (item.name for item in unresolved if not item.set_by_site):
                problem = f"{key} of {name} is the variable {{{variable}}}, which is not defined"
                findings.append(Finding("error", config.file, problem, f'define "{variable}" at the top of this file'))
        else:
            known[key] = value
    return known


def _check_checkpoint(config: SiteConfig, component: Component) -> Iterator[Finding]:
    checkpoint, app = component.args.get("checkpoint"), config.custom.parent
    if not checkpoint:
        fix = 'add "checkpoint": a safetensors file, a Hugging Face folder or a .pt file'
        yield Finding("error", config.file, "SafetensorsPersistor has no checkpoint", fix)
    # A path that is absolute, or has a site's variable in it, is on the server and cannot be checked here.
    elif not re.search(r"^[/~]|<\$?\w+>", str(checkpoint)) and not any(
        os.path.exists(app / folder / str(checkpoint)) for folder in ("config", "custom", ".")
    ):
        problem = f"the checkpoint {checkpoint!r} is not in {app.name}/config or {app.name}/custom"
        fix = "put it there, or give its absolute path on the server"
        if is_hub_name(str(checkpoint)):
            problem += ", so the server will fetch it from the Hugging Face Hub"
            yield Finding("note", config.file, problem, f"if it is a folder, {fix}")
        else:
            yield Finding("error", config.file, problem, fix)


def _check_quorum(config: SiteConfig, component: Component, args: dict[str, Any]) -> Iterator[Finding]:
    if component.section != "workflows":
        yield Finding("error", config.file, f"QuorumFedAvg is under {component.section}", 'move it to "workflows"')
    try:
        given = {name: args[name] for name in Quorum._fields if name in args}
        check_settings(args)
        if all(name in args for name in Quorum._fields if name in component.args):  # no site has to fill one in
            Quorum(**given).check(component.args.get("num_clients", _STOCK_NUM_CLIENTS))
    except ConfigError as error:
        yield Finding("error", config.file, f"QuorumFedAvg: {error}", "correct it, or remove it to get the default")


def _check_stock_fedavg(config: SiteConfig) -> Iterator[Finding]:
    for workflow in (each for each in config.listed("workflows") if each.class_path == _STOCK_FEDAVG):
        for name in (name for name in Quorum._fields if name in workflow.args):
            fix = f'write "path": "{PACKAGE}.QuorumFedAvg"'
            yield Finding("error", config.file, f"NVFlare's FedAvg has no argument {name!r}", fix)


def _check_pair(server: _Site, client: _Site) -> Iterator[Finding]:
    for site, peer in ((server, client), (client, server)):
        if not site.parts:
            if peer.parts:
                problem = f"has no streaming components, though {peer.label} has"
                fix = f"add {_entry(BUNDLES[site.config.side])} to its components"
                yield Finding("error", site.config.file, problem, fix)
            continue
        for part in (part for part in _PARTS if part not in site.parts):
            fix = f"add {_entry(part)} to its components"
            if _PARTS[part] in peer.parts:
                yield Finding(
                    "error", site.config.file, f"has no {part}, though {peer.label} has a {_PARTS[part]}", fix
                )
            elif peer.parts:
                loss = (
                    "finished tasks keep their memory and files"
                    if part == _PARTS[part]
                    else "one direction is not streamed"
                )
                yield Finding("warning", site.config.file, f"has no {part}, so {loss}", fix)
    if server.parts and client.parts:
        for option in (option for option in SHARED_OPTIONS if option not in server.unknown | client.unknown):
            ours, theirs = getattr(client.options, option), getattr(server.options, option)
            if ours != theirs:
                problem = f"{option} is {_shown(ours)} here, but {_shown(theirs)} in {server.label}"
                yield Finding("error", client.config.file, problem, f"give {option} the same value in both files")


def _check_loop_options(site: _Site, servers: Sequence[_Site]) -> Iterator[Finding]:
    flows, file = [each.class_path for each in site.config.listed("workflows")], site.config.file
    for option in site.options.for_the_loop:
        is_on_server = any(option in (*each.options.for_the_loop, *each.unknown) for each in servers)
        if site.config.side == "server" and (problem := unsupported_workflows(option, flows)):
            yield Finding("error", file, problem, f"change the workflow, or remove {option}")
        elif site.config.side == "client" and not is_on_server:
            yield Finding("error", file, f"{option} is set here, where it does nothing", "set it on the server")


def _shown(value: Any) -> str:
    return "unset" if value is None else repr(list(value) if isinstance(value, tuple) else value)


def _check_rivals(site: _Site, in_use: bool) -> Iterator[Finding]:
    """Finds components that clash with streaming: NVFlare's own streamers, and quantisers beside a lossy codec."""
    file, options = site.config.file, site.options
    for component in (each for each in site.config.components if each.enabled):
        path = component.class_path
        if path.startswith(_NVFLARE_STREAMERS):
            fix = "remove it" if site.parts else f"change its path to {PACKAGE}.{BUNDLES[site.config.side]}"
            problem = f"{path} is NVFlare's own streamer, which cannot run beside ours"
            yield Finding("error" if in_use else "warning", file, problem, fix)
        lossy = [task for task in component.tasks if matches(task, options.train_tasks) and options.streams(task)]
        if options.codec not in LOSSY_CODECS or not lossy:
            continue
        if path == _NVFLARE_QUANTISER:
            problem = f"ModelQuantizer and the codec {options.codec} would both quantise the task {lossy[0]!r}"
            fix = (
                'remove ModelQuantizer and ModelDequantizer from the server and the clients, or set "codec": "lossless"'
            )
            yield Finding("error", file, problem, fix)
        elif our_class(component) == "MXUnpackFilter":
            problem = (
                f"the trainer quantises its own update for MXUnpackFilter, and the codec {options.codec} quantises too"
            )
            fix = 'set "codec": "lossless", or remove the filter and send the update unpacked'
            yield Finding("warning", file, problem, fix)
