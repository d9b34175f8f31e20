"""Reads the settings that belong to a site, and that no job can change.

They stand under the package's name in the site's `local/resources.json`, or in environment variables. The file wins,
since it also reaches a job that NVFlare's Docker, Kubernetes or Slurm launcher starts in a new environment.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import PACKAGE
from .errors import ConfigError
from .system.documents import read_object

OFF = "off"


class _Setting(NamedTuple):
    expected: str
    parse: Callable[[str], Any]  # returns None for a text that it does not accept


def _absolute(text: str) -> str | None:
    return text if os.path.isabs(os.path.expanduser(text)) else None


_PATH = _Setting("the absolute path of a folder", _absolute)
_SWITCH = _Setting('"on" or "off"', lambda text: {"on": True, OFF: False}.get(text.lower()))
_RULES = {
    "folder": _PATH,
    "cache": _Setting(f'{_PATH.expected}, or "off"', lambda text: OFF if text.lower() == OFF else _absolute(text)),
    "cache_bytes": _Setting("a whole number of bytes", lambda text: int(text) if text.isdecimal() else None),
    "cache_scope": _Setting(
        '"study" or "site"', lambda text: text.lower() if text.lower() in ("study", "site") else None
    ),
    "hub_cache": _SWITCH,
    "send_error_text": _SWITCH,
}


def variable(setting: str) -> str:
    """Returns the name of a setting's environment variable."""
    return f"{PACKAGE}_{setting}".upper()


class SiteSettings(NamedTuple):
    """The settings that a site has chosen. None stands for a choice that it has left to the job, or to the default."""

    folder: str | None = None
    cache: str | None = None  # a path, or OFF
    cache_bytes: int = 64 << 30
    cache_scope: str = "study"
    hub_cache: bool | None = None
    send_error_text: bool = False
    user_cache: str = "~/.cache"  # where this user's programs keep their caches

    @classmethod
    def read(cls, environment: Mapping[str, str], resources: str | Path | None = None) -> SiteSettings:
        """Reads a site's variables and its resources.json. Raises for a setting that is unknown or has a bad value."""
        given = {name: (variable(name), environment.get(variable(name), "").strip()) for name in _RULES}
        for name, value in _section(Path(resources)).items() if resources else ():
            if value is not None:
                given[name] = f"{name} in {resources}", {"True": "on", "False": OFF}.get(str(value), str(value))
        chosen = {name: _parse(_RULES[name], label, text) for name, (label, text) in given.items() if text}
        return cls(**chosen, user_cache=environment.get("XDG_CACHE_HOME") or cls().user_cache)


def _section(resources: Path) -> dict[str, Any]:
    section = read_object(resources).get(PACKAGE, {})
    if not isinstance(section, dict):
        raise ConfigError(f'"{PACKAGE}" in {resources} must be an object such as {{"cache": "off"}}')
    for name in section.keys() - _RULES.keys():
        raise ConfigError(f'"{PACKAGE}" in {resources} has no setting {name!r}; it takes {", ".join(_RULES)}')
    return section


def _parse(rule: _Setting, label: str, text: str) -> Any:
    if (value := rule.parse(text)) is None:
        raise ConfigError(f"{label} must be {rule.expected}, not {text!r}")
    return value
