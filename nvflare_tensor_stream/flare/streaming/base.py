"""What the streaming components have in common: their options, and the one site object that they share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_context import FLContext

from ...errors import ConfigError
from ...options import OPTION_NAMES, Options, lasting_path
from ...site_settings import SiteSettings
from ...wire.greeting import Greeting
from ..job.events import handlers_of
from ..patches import building, running, streaming
from .client_site import Caches, ClientSite
from .server_site import ServerSite


class StreamComponent(FLComponent):
    """The base of the streaming components. An option that is set on any of a site's components holds for them all."""

    role: ClassVar[str]  # set by each class that has handlers

    def __init__(
        self,
        *,
        codec: str | None = None,
        tasks: Sequence[str] | None = None,
        train_tasks: Sequence[str] | None = None,
        exact: Sequence[str] | None = None,
        timeout: float | None = None,
        folder: str | os.PathLike[str] | None = None,
        chunk_bytes: int | None = None,
        window: int | None = None,
        max_bytes: int | None = None,
        max_tensors: int | None = None,
        eager: bool | None = None,
        max_disk_bytes: int | None = None,
        bits: float | None = None,
        resume: str | os.PathLike[str] | None = None,
        cache: bool | str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        threads: int | None = None,
        keep_every: int | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        # Export keeps only arguments that are stored under their own names.
        self.codec = codec
        self.tasks = tasks
        self.train_tasks = train_tasks
        self.exact = exact
        self.timeout = timeout
        self.folder = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
        self.chunk_bytes = chunk_bytes
        self.window = window
        self.max_bytes = max_bytes
        self.max_tensors = max_tensors
        self.eager = eager
        self.max_disk_bytes = max_disk_bytes
        self.bits = bits
        self.resume = lasting_path(resume) if isinstance(resume, os.PathLike) else resume
        self.cache = lasting_path(cache) if isinstance(cache, os.PathLike) else cache
        self.cache_bytes = cache_bytes
        self.threads = threads
        self.keep_every = keep_every
        Options.parse({**StreamComponent._given(self), **unknown})
        self._site: ServerSite | ClientSite | None = None
        self._acts_as: dict[str, type] = {}
        self._runs_site = False
        self._started = False

    def add_to_fed_job(self, job: Any, ctx: Any, **_: Any) -> Any:
        building.keep_out_of_custom(job)
        return job.add_component(ctx.comp_id or type(self).__name__, self, ctx)

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        # A client fires ABOUT_TO_START_RUN before any executor starts. The server fires only START_RUN.
        if event_type in (EventType.ABOUT_TO_START_RUN, EventType.START_RUN) and not self._started:
            self._start_site(fl_ctx)
        if site := self._site:
            for kind in self._acts_as.values():
                if handler := handlers_of(kind).get((site.side, event_type)):
                    handler(self, site, fl_ctx)
            for follower in site.followers if self._runs_site else ():
                if handler := handlers_of(type(follower)).get((site.side, event_type)):
                    handler(follower, fl_ctx)
        if event_type == EventType.END_RUN:
            self._site, self._started = None, False

    def requires_materialized_task_result(self, task_name: str) -> bool:
        """Tells NVFlare to fetch an external trainer's result, which would otherwise bypass us, by reference."""
        return self._site is not None and "sender" in self._acts_as and self._site.options.streams(task_name)

    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTION_NAMES}

    def _start_site(self, fl_ctx: FLContext) -> None:
        """Merges the options of all this site's streaming components, and gives them one shared site object."""
        unfit = running.RUNNING.missing(fl_ctx) or streaming.STREAMING.missing(fl_ctx)
        if unfit:
            self._started = True
            self.system_panic(f"on {fl_ctx.get_identity_name()}, {unfit}", fl_ctx)
            return
        everyone = running.handlers(fl_ctx)
        members = [handler for handler in everyone if isinstance(handler, StreamComponent)]
        members += [] if self in members else [self]
        options, settings, caches, problem = Options(), SiteSettings(), Caches(), None
        try:
            options = Options.merge(member._given() for member in members)
            settings = SiteSettings.read(os.environ, fl_ctx.get_workspace().get_resources_file_path())
            options = replace(options, folder=settings.folder or options.folder)
            caches = caches if running.is_server(fl_ctx) else Caches.of(options, settings, fl_ctx)
        except (ConfigError, OSError) as error:
            problem = str(error)
        if any(is_stock_streamer(handler) for handler in everyone):
            problem = "NVFlare's own tensor streamers are enabled as well; remove them from the job"
        # A role that two components have is played by the first.
        taken: set[str] = set()
        for member in members:
            kinds = [kind for kind in type(member).__mro__ if issubclass(kind, StreamComponent) and handlers_of(kind)]
            member._acts_as = {kind.role: kind for kind in kinds if kind.role not in taken}
            taken.update(member._acts_as)
        greeting = Greeting.of(options, taken, problem, streaming.largest_message(fl_ctx))
        site: ServerSite | ClientSite
        if running.is_server(fl_ctx):
            site = ServerSite(options, greeting, self.system_panic, fl_ctx)
        else:
            site = ClientSite(options, greeting, settings, caches, fl_ctx)
        for member in members:
            # The site's own handlers come after those of every component.
            member._site, member._started, member._runs_site = site, True, member is members[-1]


def server_site(fl_ctx: FLContext) -> ServerSite | None:
    """Returns the state that the server's streaming components share, or None if the job does not stream."""
    sites = (handler._site for handler in running.handlers(fl_ctx) if isinstance(handler, StreamComponent))
    return next((site for site in sites if isinstance(site, ServerSite)), None)


def is_stock_streamer(component: Any) -> bool:
    return any(kind.__module__.startswith("nvflare.app_opt.tensor_stream.") for kind in type(component).__mro__)
