"""A provisioning builder that lets jobs with no `custom/` folder name this package's classes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

from nvflare.lighter.spec import Builder, Project, ProvisionContext

from ... import _JOB_CLASSES, PACKAGE
from ...errors import ConfigError
from ...system.documents import read_object

# The list names single classes. The package's prefix would also admit everything that our modules import.
ALLOWED_CLASSES = tuple(f"{PACKAGE}.{name}" for name in _JOB_CLASSES)
_KEY = "class_allow_list"
_CLASS_OR_PREFIX = re.compile(r"(?:[A-Za-z_]\w*\.)+(?:[A-Za-z_]\w*)?")


class AllowListBuilder(Builder):
    """Adds our classes, and those in `extra`, to the allow list of the server and of every client.

    Entries already there stay. In project.yml it goes after StaticFileBuilder and before SignatureBuilder.
    """

    __module__ = PACKAGE

    def __init__(self, extra: Sequence[str] | None = None) -> None:
        entries = [extra] if isinstance(extra, str) else extra or []
        if not isinstance(entries, list | tuple):
            raise ConfigError(f"AllowListBuilder's extra must be a list of class paths, not {extra!r}")
        for entry in entries:
            if not (isinstance(entry, str) and _CLASS_OR_PREFIX.fullmatch(entry)):
                raise ConfigError(
                    f"AllowListBuilder's extra holds {entry!r}; give a path such as 'package.Class', "
                    "or a prefix such as 'package.'"
                )
        self.extra = list(entries)

    def build(self, project: Project, ctx: ProvisionContext) -> None:
        for site in (project.get_server(), *project.get_clients()):
            local = Path(ctx.get_local_dir(site))
            # A site reads resources.json when there is one, and otherwise the default.
            files = [path for path in (local / "resources.json.default", local / "resources.json") if path.is_file()]
            if not files:
                raise ConfigError(
                    f"{site.name} has no resources file yet; put AllowListBuilder after StaticFileBuilder"
                )
            if (local / "signature.json").exists():
                raise ConfigError(f"{site.name}'s kit is signed already; put AllowListBuilder before SignatureBuilder")
            for path in files:
                self._extend(path)

    def _extend(self, path: Path) -> None:
        resources = read_object(path)
        listed = resources[_KEY] if _KEY in resources else _implied_list()
        if not isinstance(listed, list):
            raise ConfigError(f"{_KEY} in {path} must be a list, not {listed!r}")
        resources[_KEY] = list(dict.fromkeys([*listed, *ALLOWED_CLASSES, *self.extra]))
        path.write_text(json.dumps(resources, indent=2) + "\n", encoding="utf-8")


def _implied_list() -> list[str]:
    """Returns the classes that a site with no list allows. A written list replaces them, so they are carried over."""
    from nvflare.app_common.default_component_policy import DEFAULT_CLASS_ALLOW_LIST

    return list(DEFAULT_CLASS_ALLOW_LIST)
