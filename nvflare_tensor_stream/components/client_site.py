"""A client's part in each task, event by event."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.filter import Filter
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import ReservedHeaderKey, Shareable

from .. import memory
from ..errors import ConfigError, TaskOver, TensorStreamError
from ..options import Options
from ..store.buffers import Buffers
from ..transfer.client import ClientTask
from ..transfer.ticket import Ticket
from ..transport.cell import cell_link
from ..transport.channel import Link
from ..transport.meter import Meter
from ..utils import get_targets_from_ctx_and_prop_key, get_topic_for_ctx_prop_key
from ..wire.manifest import split
from ..wire.message import expect
from . import internals
from .envelope import FAILURE_KEY, KEY, check_leaf, content_of, explain, model_kind, replace_content
from .greeting import Greeting
from .monitor import log, log_progress, log_transfer, route

_STATE = "nvflare_tensor_stream_task"


@dataclass
class _Pulled:
    """A task pulled from the server. Client-to-client workflows fire the same events, and have none of these."""

    started: bool = False
    executed: bool = False
    transfers: ClientTask | None = None
    address: str = ""
    failure: str | None = None
    result: Shareable | None = None
    content: dict[Any, Any] = field(default_factory=dict)


class _Gate(Filter):
    """NVFlare goes on with a task after an event handler fails, but not after a filter does."""

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        pulled = fl_ctx.get_prop(_STATE)
        if pulled and pulled.failure:
            raise TensorStreamError(pulled.failure)
        return shareable


class ClientSite:
    def __init__(self, component: FLComponent, options: Options, greeting: Greeting, fl_ctx: FLContext) -> None:
        self.options = options
        self._greeting = greeting
        self._name = fl_ctx.get_identity_name()
        self._folder = internals.working_folder(fl_ctx, options.folder, "tensor_stream_store")
        self._buffers = Buffers()
        self._gate = _Gate()
        self.handlers: dict[tuple[str, str], Callable[[FLContext], None]] = {
            ("site", EventType.BEFORE_PULL_TASK): self._greet,
            ("site", EventType.BEFORE_TASK_DATA_FILTER): self._receive,
            ("site", EventType.AFTER_TASK_EXECUTION): self._note_executed,
            ("site", EventType.AFTER_SEND_TASK_RESULT): self._finish,
            ("site", EventType.END_RUN): self._end,
            ("sender", EventType.AFTER_TASK_RESULT_FILTER): self._send,
            ("cleaner", EventType.BEFORE_PULL_TASK): self._clean,
        }

    def _greet(self, fl_ctx: FLContext) -> None:
        if internals.pulls_from_server(fl_ctx):
            fl_ctx.set_prop(KEY, self._greeting.fields, private=False, sticky=False)
            fl_ctx.set_prop(_STATE, _Pulled(), private=True, sticky=False)

    def _receive(self, fl_ctx: FLContext) -> None:
        pulled = fl_ctx.get_prop(_STATE)
        if pulled is None or pulled.started:
            return
        pulled.started = True
        shareable: Shareable = fl_ctx.get_prop(FLContextKey.TASK_DATA)
        try:
            # The ticket is a secret between this site and the server, so it goes no further with the task.
            header = expect(shareable[ReservedHeaderKey.HEADERS].pop(KEY, {}), dict, "the task's header")
            problem = header.get("refusal") or self._greeting.mismatch(self._name, "the server", header.get("greeting"))
            if problem:
                raise ConfigError(str(problem))
            if "ticket" in header:
                pulled.address = expect(header.get("address"), str, "the server's address")
                pulled.transfers = self._open(Ticket.parse(header["ticket"]), fl_ctx)
            if KEY in shareable:
                transfers = expect(pulled.transfers, ClientTask, "the task's ticket")
                content, meter = transfers.download(shareable[KEY], self._link(pulled, FLContextKey.TASK_DATA, fl_ctx))
                replace_content(shareable, content)
                log_transfer(self._route(meter, fl_ctx), meter)
        except Exception as error:
            task_name = fl_ctx.get_prop(FLContextKey.TASK_NAME)
            pulled.failure = self._report(f"{self._name} could not receive task {task_name}", error, fl_ctx)
            if isinstance(error, TaskOver):  # after an abort NVFlare runs no filter, so the gate would log nothing
                log.warning(pulled.failure)
            internals.prepend_data_filter(fl_ctx, task_name, self._gate)

    def _note_executed(self, fl_ctx: FLContext) -> None:
        if pulled := fl_ctx.get_prop(_STATE):
            pulled.executed = True
            self._buffers.start_keeping()

    def _send(self, fl_ctx: FLContext) -> None:
        pulled = fl_ctx.get_prop(_STATE)
        if pulled is None or not pulled.executed or pulled.transfers is None:
            return
        transfers, pulled.transfers = pulled.transfers, None
        result: Shareable = fl_ctx.get_prop(FLContextKey.TASK_RESULT)
        content = content_of(result)
        try:
            manifest, sources = split(content, check_leaf)
            if not sources:
                return
            kind, link = (
                model_kind(fl_ctx, FLContextKey.TASK_RESULT),
                self._link(pulled, FLContextKey.TASK_RESULT, fl_ctx),
            )
            meter = transfers.upload(manifest, sources, kind, link)
            envelope = {KEY: manifest.pack()}
            log_transfer(self._route(meter, fl_ctx), meter)
        except Exception as error:
            task_name = fl_ctx.get_prop(FLContextKey.TASK_NAME)
            message = self._report(f"{self._name} could not send its result of task {task_name}", error, fl_ctx)
            (log.warning if isinstance(error, TaskOver) else log.error)(message)
            envelope = {}
        # An executor may keep the Shareable that it returned, so `_finish` puts everything back.
        pulled.result, pulled.content = result, dict(result)
        result[ReservedHeaderKey.HEADERS] = dict(result.get(ReservedHeaderKey.HEADERS) or {})
        replace_content(result, envelope)
        if not envelope:
            result.set_return_code(ReturnCode.EXECUTION_RESULT_ERROR)

    def _finish(self, fl_ctx: FLContext) -> None:
        pulled = fl_ctx.get_prop(_STATE)
        if pulled and pulled.result is not None:
            pulled.result.clear()
            pulled.result.update(pulled.content)
            pulled.result, pulled.content = None, {}
        fl_ctx.remove_prop(_STATE)
        fl_ctx.remove_prop(FAILURE_KEY)

    def _clean(self, fl_ctx: FLContext) -> None:
        """NVFlare holds a task's data until it asks for the next, so this is the first chance."""
        memory.collect()

    def _end(self, fl_ctx: FLContext) -> None:
        self._buffers.take([])
        self._folder.remove()

    def _open(self, ticket: Ticket, fl_ctx: FLContext) -> ClientTask:
        signal, task_name = fl_ctx.get_run_abort_signal(), fl_ctx.get_prop(FLContextKey.TASK_NAME)

        def on_progress(meter: Meter) -> None:
            log_progress(route(self._name, "server", meter.direction == "up", task_name), meter)

        def aborted() -> bool:
            return bool(signal and signal.triggered)

        return ClientTask(ticket, self._folder, self._buffers, self.options, aborted, on_progress)

    def _link(self, pulled: _Pulled, ctx_prop_key: str, fl_ctx: FLContext) -> Link:
        return cell_link(fl_ctx.get_engine().get_cell(), pulled.address, get_topic_for_ctx_prop_key(ctx_prop_key))

    def _route(self, meter: Meter, fl_ctx: FLContext) -> str:
        (server,) = get_targets_from_ctx_and_prop_key(fl_ctx, FLContextKey.TASK_RESULT)
        return route(self._name, server, meter.direction == "up", fl_ctx.get_prop(FLContextKey.TASK_NAME))

    def _report(self, what: str, error: Exception, fl_ctx: FLContext) -> str:
        """A public property goes to the server with the error reply, so that its log has the cause too."""
        if not isinstance(error, TensorStreamError):
            log.exception(what)
        message = f"{what}: {explain(error)}"
        fl_ctx.set_prop(FAILURE_KEY, message, private=False, sticky=False)
        return message
