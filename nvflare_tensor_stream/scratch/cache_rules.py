"""Where a site's cache is, how large it may be, and what a job sees of it. The site decides, and a job only asks."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from ..options import Options
from ..site_settings import OFF, SiteSettings
from .cache import Cache, View

DEFAULT_STUDY = "default"


class CacheRules(NamedTuple):
    """A site's rules for its cache of tensors, and for reading its Hugging Face Hub cache."""

    folder: Path | None  # None if the site forbids a cache
    is_chosen: bool  # whether the site has named the folder, so that every job uses it
    most_bytes: int
    by_study: bool
    reads_hub_cache: bool

    @classmethod
    def of(cls, site: SiteSettings) -> CacheRules:
        folder = site.cache or os.path.join(site.user_cache, "nvflare-tensor-stream")
        path = None if folder == OFF else Path(os.path.expanduser(folder)).absolute()
        reads_hub_cache = path is not None if site.hub_cache is None else site.hub_cache
        return cls(path, bool(site.cache), site.cache_bytes, site.cache_scope != "site", reads_hub_cache)

    def allows_hub_cache(self, options: Options) -> bool:
        return self.reads_hub_cache and options.cache is not False

    def applies_to(self, options: Options) -> bool:
        return self.folder is not None and bool(self.is_chosen or options.cache)

    def for_job(self, options: Options, study: str, workspace: Path) -> JobCache | None:
        """Returns the cache as one job may use it, or None if the job has no cache.

        The server gives a job its `study`. A cache that the job names inside the site's `workspace` is not read, since
        a job can put files of its own there.
        """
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
