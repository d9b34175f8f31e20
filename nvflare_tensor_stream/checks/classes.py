"""Checks that each class that a config names can be found, and that a site would let it be built."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import nvflare
from nvflare.app_common.default_component_policy import DEFAULT_CLASS_ALLOW_LIST

from .. import _HOMES, PACKAGE
from .. import _JOB_CLASSES as OUR_CLASSES
from .config import Component, SiteConfig, named_classes
from .finding import Finding, nearest


def our_class(component: Component) -> str | None:
    """Returns the name of a component's class if it is one of ours, under a path that imports, and else None."""
    name = component.class_name
    if name in OUR_CLASSES and component.class_path in (f"{PACKAGE}.{name}", f"{PACKAGE}.{_HOMES[name]}.{name}"):
        return name if component.class_key != "name" else None
    return None


def check_classes(config: SiteConfig) -> Iterator[Finding]:
    for component in config.components:
        if component.enabled and component.spec:
            yield from _check_class(config, component)
    yield from _check_ids(config)
    if not config.custom.exists():
        yield from _check_allow_list(config)
    elif (config.custom / PACKAGE).is_dir():
        problem = "this copy of the package hides the one that a site has installed, and can differ from its peers'"
        yield Finding("warning", config.custom / PACKAGE, problem, "delete it")


def _check_class(config: SiteConfig, component: Component) -> Iterator[Finding]:
    def error(problem: str, fix: str) -> Finding:
        return Finding("error", config.file, problem, fix)

    path, name = component.class_path, component.class_name
    if not isinstance(component.spec.get("args", {}), dict):
        yield error(f"the args of {path} are not an object", 'write "args": {"option": value}, or leave it out')
    if our_class(component):
        return
    if not path:
        if not getattr(component.spec.get(component.class_key or ""), "set_by_site", False):
            label = repr(component.spec["id"]) if "id" in component.spec else f"an entry of {component.section}"
            yield error(f"{label} names no class", 'give it "path": "package.Class"')
        return
    top = path.partition(".")[0]
    ours = nearest(name, OUR_CLASSES)
    use_ours = f'write "path": "{PACKAGE}.{ours}"'
    if component.class_key == "name" and len(named_classes().get(component.spec["name"], [])) != 1:
        fix = use_ours if ours else 'give its full path, as "path": "package.Class"'
        yield error(f'NVFlare cannot find the class {path!r} by "name"', fix)
    elif top == PACKAGE:
        yield error(f"there is no class {path}", use_ours if ours else f"use one of {', '.join(OUR_CLASSES)}")
    elif "." not in path:
        yield error(f"the class path {path!r} has no module", use_ours if ours else 'write "path": "module.Class"')
    elif top == "nvflare":
        if not _has_module(Path(nvflare.__file__).parent.parent, path):
            modules = named_classes().get(name)
            fix = f"write {modules[0]}.{name}" if modules else use_ours if ours == name else "correct the path"
            yield error(f"NVFlare {nvflare.__version__} has no module for {path}", fix)
    elif not _has_module(config.custom, path) and not _installed(top):
        if ours and nearest(top, [PACKAGE]):
            yield error(f"there is no class {path}", use_ours)
        else:
            problem = f"the module of {path} is neither in {config.custom.parent.name}/custom nor installed here"
            yield Finding("warning", config.file, problem, "add it to that folder, or install it on the site")


def _has_module(root: Path, class_path: str) -> bool:
    module = os.path.join(root, *class_path.split(".")[:-1])
    return os.path.isdir(module) or os.path.isfile(f"{module}.py")


def _installed(top_level: str) -> bool:
    # Looking for a top-level module imports nothing.
    try:
        return top_level.isidentifier() and find_spec(top_level) is not None
    except ValueError:
        return True


def _check_ids(config: SiteConfig) -> Iterator[Finding]:
    listed = [each for each in config.components if each.section in ("components", "workflows") and not each.nested]
    for component in listed:
        if component.section == "components" and not component.spec.get("id"):
            problem = f"the component {component.class_path} has no id"
            yield Finding("error", config.file, problem, 'give it an "id" that no other component has')
    for name, uses in Counter(str(each.spec["id"]) for each in listed if each.spec.get("id")).items():
        if uses > 1:
            yield Finding("error", config.file, f"the id {name!r} is used {uses} times", "give each its own id")


def _check_allow_list(config: SiteConfig) -> Iterator[Finding]:
    """Checks the classes against NVFlare's default allow list.

    A site applies its list to every app that has no custom/ folder. The simulator never does.
    """
    unlisted = set()
    for component in config.components:
        path = component.class_path
        if "." in path and "name" in component.spec:
            problem = f'{path} has a "name" key, which a real site refuses in an app with no custom/ folder'
            yield Finding("error", config.file, problem, f'give only "path": "{path}"')
        if "." in path and not any(
            f"{path}.".startswith(f"{entry.rstrip('.')}.") for entry in DEFAULT_CLASS_ALLOW_LIST
        ):
            unlisted.add(path)
    if unlisted:
        who = "the server" if config.side == "server" else "a client"
        yield Finding(
            "warning",
            config.file,
            f"the app has no custom/ folder, so {who} ends the job unless it allows {', '.join(sorted(unlisted))}",
            f"add them to class_allow_list in that site's local/resources.json, or provision with "
            f"{PACKAGE}.AllowListBuilder, which adds ours and takes the others as `extra`",
        )
