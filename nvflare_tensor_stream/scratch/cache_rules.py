"""Where a site's cache is, how large it may be, and what a job sees of it. The site says that, and a job only asks."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ..errors import ConfigError
from ..options import Options
from .cache import Cache, View

CACHE_VARIABLE = "NVFLARE_TENSOR_STREAM_CACHE"
BYTES_VARIABLE, SCOPE_VARIABLE = f"{CACHE_VARIABLE}_BYTES", f"{CACHE_VARIABLE}_SCOPE"
HUB_VARIABLE = "NVFLARE_TENSOR_STREAM_HUB_CACHE"
DEFAULT_STUDY = "default"
_DEFAULT_BYTES = 64 << 30


class CacheRules(NamedTuple):
    folder: Path | None  # None if the site forbids a cache
    is_chosen: bool  # the site has named it, so every job uses it
    most_bytes: int
    by_study: bool
    reads_hub_cache: bool

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> CacheRules:
        folder, most, scope, hub = (
            environment.get(name, "").strip() for name in (CACHE_VARIABLE, BYTES_VARIABLE, SCOPE_VARIABLE, HUB_VARIABLE)
        )
        if folder and folder.lower() != "off" and not os.path.isabs(os.path.expanduser(folder)):
            raise ConfigError(f'{CACHE_VARIABLE} must be the absolute path of a folder, or "off", not {folder!r}')
        if most and not most.isdecimal():
            raise ConfigError(f"{BYTES_VARIABLE} must be a whole number of bytes, not {most!r}")
        if scope.lower() not in ("", "study", "site"):
            raise ConfigError(f'{SCOPE_VARIABLE} must be "study" or "site", not {scope!r}')
        if hub.lower() not in ("", "on", "off"):
            raise ConfigError(f'{HUB_VARIABLE} must be "on" or "off", not {hub!r}')
        usual = os.path.join(environment.get("XDG_CACHE_HOME") or "~/.cache", "nvflare-tensor-stream")
        path = None if folder.lower() == "off" else Path(os.path.expanduser(folder or usual)).absolute()
        reads_hub_cache = hub.lower() == "on" if hub else path is not None
        return cls(path, bool(folder), int(most or _DEFAULT_BYTES), scope.lower() != "site", reads_hub_cache)

    def allows_hub_cache(self, options: Options) -> bool:
        return self.reads_hub_cache and options.cache is not False

    def applies_to(self, options: Options) -> bool:
        return self.folder is not None and bool(self.is_chosen or options.cache)

    def for_job(self, options: Options, study: str, workspace: Path) -> JobCache | None:
        """The server gives a job its `study`. A job can put files of its own in the site's `workspace`."""
        if self.folder is None or not self.applies_to(options):
            return None
        label = options.cache if isinstance(options.cache, str) and not self.is_chosen else None
        named = Path(os.path.expanduser(label)).resolve() if label else None
        others = (named,) if named and not named.is_relative_to(workspace.resolve()) else ()
        group = [study, label] if self.by_study else None
        shelf = blake3(json.dumps(group).encode()).hexdigest(16)
        view = View(shelf, not self.by_study or study == DEFAULT_STUDY, others, options.cache_bytes)
        return JobCache(self.folder, self.most_bytes, view)


class JobCache(NamedTuple):
    folder: Path
    most_bytes: int
    view: View

    def open(self) -> Cache:
        return Cache(*self)
