"""Reads a server's or a client's config as NVFlare would: fills in its variables, and lists the classes it names."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from nvflare.apis.fl_constant import SystemVarName
from nvflare.fuel.common.excepts import ConfigError as NVFlareConfigError
from nvflare.fuel.utils.components_utils import create_classes_table_static
from nvflare.fuel.utils.json_scanner import JsonScanner
from nvflare.fuel.utils.wfconf import resolve_var_refs

from ..errors import ConfigError
from .finding import Finding, nearest

CLASS_KEYS = ("path", "class_path", "name")
_SECTIONS = ("components", "workflows", "executors", "task_data_filters", "task_result_filters")
_VARIABLE = re.compile(r"\{([$@]?\w+)\}")


@dataclass(frozen=True)
class Unresolved:
    """Stands for a variable that the file does not define."""

    name: str

    @property
    def set_by_site(self) -> bool:
        return self.name.startswith("$") or hasattr(SystemVarName, self.name)

    def __repr__(self) -> str:
        return f"<{self.name}>"


@dataclass(frozen=True)
class Component:
    """One entry of a config that is to be built from a class, such as a workflow, an executor or a filter."""

    section: str  # the top-level key that the entry is under
    spec: dict[str, Any]
    nested: bool = False  # whether it is an argument of another component
    enabled: bool = True
    tasks: tuple[str, ...] = ()  # for a filter or an executor, the tasks that it applies to
    position: int = 0  # the index of its entry in the section

    @property
    def class_key(self) -> str | None:
        return next((key for key in CLASS_KEYS if key in self.spec), None)

    @property
    def class_path(self) -> str:
        """The path of the class, or "". A `name` that NVFlare knows is expanded to the full path."""
        given = self.spec.get(self.class_key or "")
        if not isinstance(given, str):
            return ""
        modules = named_classes().get(given, []) if self.class_key == "name" else []
        return f"{modules[0]}.{given}" if len(modules) == 1 else given

    @property
    def class_name(self) -> str:
        return self.class_path.rpartition(".")[2]

    @property
    def args(self) -> dict[str, Any]:
        args = self.spec.get("args")
        return args if isinstance(args, dict) else {}


@dataclass(frozen=True)
class SiteConfig:
    file: Path
    side: str  # "server" or "client"
    components: list[Component]
    written: dict[str, Any]  # the config as the file has it, with its variables not filled in

    def listed(self, section: str) -> list[Component]:
        return [each for each in self.components if each.section == section and each.enabled and not each.nested]

    def written_args(self, component: Component) -> dict[str, Any]:
        """Returns the args of a workflow or a listed component. Changing them changes `written`."""
        entries = self.written[component.section]
        entry = entries[component.position] if isinstance(entries, list) else None
        if not isinstance(entry, dict) or not isinstance(entry.setdefault("args", {}), dict):
            raise ConfigError(f"cannot change {component.class_name} in {self.file.name}; write out its entry and args")
        args: dict[str, Any] = entry["args"]
        return args

    @property
    def custom(self) -> Path:
        return self.file.parent.parent / "custom"


@cache
def named_classes() -> dict[str, list[str]]:
    """Returns the modules of each class that a config may give by `name`."""
    return dict(create_classes_table_static())


def site_config(file: Path, side: str, written: dict[str, Any], findings: list[Finding]) -> SiteConfig | None:
    """Resolves a parsed config, and adds its faults to `findings`. Returns None if its variables do not resolve."""

    def report(problem: str, fix: str) -> None:
        findings.append(Finding("error", file, problem, fix))

    variables = {name: Unresolved(name) for name in _VARIABLE.findall(repr(written))} | copy.deepcopy(written)
    config = {key: value for key, value in copy.deepcopy(written).items() if not key.startswith("@")}
    try:
        resolve_var_refs(JsonScanner(config), variables)
    except (NVFlareConfigError, AttributeError, OSError, RecursionError, TypeError, ValueError) as error:
        # NVFlare's scanner fails once more while it words its own error, so the first of the chain is the cause.
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        report(f"its variables cannot be filled in: {cause}", "define each at the top level, and none by itself")
        return None

    if config.get("format_version") != 2:
        report("format_version is missing or is not 2", 'set "format_version": 2')
    required = "workflows" if side == "server" else "executors"
    if not config.get(required):
        report(f"has no {required}", f'add "{required}", as in a bundled job')
    for key, value in config.items():
        meant = nearest(key, _SECTIONS, 0.85)
        if meant and meant not in config and isinstance(value, list):
            report(f"NVFlare ignores the key {key!r}", f"rename it to {meant!r}")

    def entries(holder: dict[str, Any], key: str) -> list[dict[str, Any]]:
        value = holder.get(key) or []
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            return value
        report(
            f"{key} is not a list of objects", f'write it as "{key}": [{{...}}, {{...}}], with every variable defined'
        )
        return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []

    components: list[Component] = []
    for section in _SECTIONS:
        if section in ("workflows", "executors") and section != required:
            continue
        for position, entry in enumerate(entries(config, section)):
            specs, tasks = [entry], entry.get("tasks")
            if section == "executors":
                specs = [entry["executor"] if isinstance(entry.get("executor"), dict) else {}]
            elif section.endswith("_filters"):
                specs = entries(entry, "filters")
            names = tuple(map(str, tasks)) if isinstance(tasks, list) else ()
            for spec in specs:
                outer = Component(
                    section, spec, enabled=spec.get("disabled") is not True, tasks=names, position=position
                )
                components += [outer, *_nested(outer, spec.get("args"))]
    return SiteConfig(file, side, components, written)


def _nested(outer: Component, value: Any) -> Iterator[Component]:
    """Yields the components among a component's arguments. NVFlare authorises their classes at any depth."""
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        inner = Component(outer.section, item, nested=True, enabled=outer.enabled) if isinstance(item, dict) else None
        if inner and item.get("config_type", "component") == "component" and "." in inner.class_path:
            if inner.class_key != "name" or item["name"] in named_classes():
                yield inner
            yield from _nested(outer, item.get("args"))
        else:
            yield from _nested(outer, item)
