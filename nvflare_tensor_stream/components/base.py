"""What the streaming components have in common: their options, and the one site object that they share."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, ClassVar

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_context import FLContext

from ..errors import ConfigError
from ..options import OPTION_NAMES, Options
from ..recipe import keep_out_of_custom
from .client_site import ClientSite
from .greeting import Greeting
from .internals import handlers, is_server
from .server_site import ServerSite


class StreamComponent(FLComponent):
    """Takes the options of docs/reference.md. One that is set on any of a site's components holds for all."""

    roles: ClassVar[tuple[str, ...]] = ()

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
        Options.parse({**StreamComponent._given(self), **unknown})
        self._site: ServerSite | ClientSite | None = None
        self._acts_as: tuple[str, ...] = ()

    def add_to_fed_job(self, job: Any, ctx: Any, **_: Any) -> Any:
        keep_out_of_custom(job)
        return job.add_component(ctx.comp_id or type(self).__name__, self, ctx)

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN and self._site is None:
            self._start_site(fl_ctx)
        if self._site:
            for role in self._acts_as:
                if handler := self._site.handlers.get((role, event_type)):
                    handler(fl_ctx)
        if event_type == EventType.END_RUN:
            self._site = None

    def requires_materialized_task_result(self, task_name: str) -> bool:
        """Without this, an external trainer's result would go to the server by reference, around us."""
        return self._site is not None and "sender" in self._acts_as and self._site.options.streams(task_name)

    def _given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTION_NAMES}

    def _start_site(self, fl_ctx: FLContext) -> None:
        everyone = handlers(fl_ctx)
        members = [self, *(h for h in everyone if isinstance(h, StreamComponent) and h is not self)]
        options, problem = Options(), None
        try:
            options = Options.merge(member._given() for member in members)
        except ConfigError as error:
            problem = str(error)
        if any(is_stock_streamer(handler) for handler in everyone):
            problem = "NVFlare's own tensor streamers are enabled as well; remove them from the job"
        # "site" is the work that needs doing once, whichever components there are. So is a role that two of them have.
        taken: set[str] = set()
        for member in members:
            member._acts_as = tuple(role for role in ("site", *member.roles) if role not in taken)
            taken.update(member._acts_as)
        kind = ServerSite if is_server(fl_ctx) else ClientSite
        site = kind(self, options, Greeting.of(options, taken, problem), fl_ctx)
        for member in members:
            member._site = site


def is_stock_streamer(component: Any) -> bool:
    return any(kind.__module__.startswith("nvflare.app_opt.tensor_stream.") for kind in type(component).__mro__)
