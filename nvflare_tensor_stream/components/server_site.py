"""The server's part in each task, event by event."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_copy
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from .. import memory
from ..errors import PayloadError, TaskOver
from ..options import Options, matches
from ..transfer.offer import TaskData
from ..transfer.server import Server
from ..transfer.session import Assignment
from ..transfer.upload import WEIGHTS
from ..transport.cell import serve
from ..utils import clean_task_result, get_targets_from_ctx_and_prop_key, get_topic_for_ctx_prop_key
from ..wire.manifest import split
from ..wire.tensors import TensorBytes
from . import internals
from .envelope import FAILURE_KEY, KEY, check_leaf, content_of, explain, model_kind, replace_content
from .greeting import Greeting
from .monitor import ServerMonitor, log

_UNFILTERED = "nvflare_tensor_stream_unfiltered"


class ServerSite:
    def __init__(self, component: FLComponent, options: Options, greeting: Greeting, fl_ctx: FLContext) -> None:
        self.options = options
        self._component = component
        self._greeting = greeting
        self._monitor = ServerMonitor(options.codec, fl_ctx)
        folder = internals.working_folder(fl_ctx, options.folder, "tensor_stream_store")
        self._server = Server(folder, options, self._monitor.progress, self._monitor.transfer)
        self._latest: dict[str, Assignment] = {}
        self._answered: dict[str, str] = {}
        self._failed = False
        self._in_round = False
        self.handlers: dict[tuple[str, str], Callable[[FLContext], None]] = {
            ("site", EventType.START_RUN): self._start,
            ("site", EventType.BEFORE_TASK_DATA_FILTER): self._note_unfiltered,
            ("site", EventType.AFTER_TASK_DATA_FILTER): self._send,
            ("site", EventType.AFTER_TASK_RESULT_FILTER): self._note_result,
            ("site", EventType.FATAL_SYSTEM_ERROR): self._note_fatal,
            ("site", EventType.START_WORKFLOW): lambda _: self._server.start_over(),
            ("site", EventType.ABOUT_TO_END_RUN): self._note_outcome,
            ("site", EventType.END_RUN): lambda _: self._server.close(),
            ("receiver", EventType.BEFORE_TASK_RESULT_FILTER): self._receive,
            ("cleaner", EventType.BEFORE_PROCESS_TASK_REQUEST): self._sweep,
            ("cleaner", EventType.AFTER_PROCESS_SUBMISSION): self._forget_result,
            ("cleaner", AppEventType.BEFORE_AGGREGATION): self._sweep,
            ("cleaner", AppEventType.ROUND_STARTED): partial(self._turn, in_round=True),
            ("cleaner", EventType.END_WORKFLOW): partial(self._turn, in_round=False),
        }

    def _start(self, fl_ctx: FLContext) -> None:
        if self._greeting.fields["problem"]:
            self._component.system_panic(f"on the server, {self._greeting.fields['problem']}", fl_ctx)
        for direction, key in (("down", FLContextKey.TASK_DATA), ("up", FLContextKey.TASK_RESULT)):
            topic = get_topic_for_ctx_prop_key(key)
            serve(fl_ctx.get_engine().get_cell(), topic, partial(self._server.answer, direction))

    def _note_unfiltered(self, fl_ctx: FLContext) -> None:
        """Remembers the tensors as the workflow made them, to tell afterwards which ones a filter has replaced."""
        sources: list[TensorBytes] = []
        if self.options.streams(fl_ctx.get_prop(FLContextKey.TASK_NAME)):
            with contextlib.suppress(PayloadError):  # a filter may yet remove what cannot be carried
                sources = split(content_of(fl_ctx.get_prop(FLContextKey.TASK_DATA)))[1]
        fl_ctx.set_prop(_UNFILTERED, sources, private=True, sticky=False)

    def _send(self, fl_ctx: FLContext) -> None:
        shareable: Shareable = fl_ctx.get_prop(FLContextKey.TASK_DATA)
        task = self._assignment(shareable, fl_ctx)
        self._latest[task.client] = task
        self._answered.pop(task.client, None)
        header: dict[str, Any] = {"greeting": self._greeting.fields}
        problem = self._greeting.mismatch("the server", task.client, fl_ctx.get_peer_context().get_prop(KEY))
        if not problem and self.options.streams(task.task_name):
            try:
                data = self._take_tensors(shareable, task, fl_ctx) if self._greeting.has("sender") else None
                header["ticket"] = self._server.assign(task, data).pack()
                header["address"] = fl_ctx.get_engine().get_cell().get_fqcn()
            except Exception as error:  # NVFlare would log it and send the task anyway
                problem = f"cannot send task {task.task_name} to {task.client}: {explain(error)}"
        fl_ctx.remove_prop(_UNFILTERED)
        if problem:
            header["refusal"] = problem
            replace_content(shareable, {KEY: problem})
            self._component.system_panic(problem, fl_ctx)
        shareable.set_header(KEY, header)

    def _assignment(self, shareable: Shareable, fl_ctx: FLContext) -> Assignment:
        (client,) = get_targets_from_ctx_and_prop_key(fl_ctx, FLContextKey.TASK_DATA)
        address = next((c.get_fqcn() for c in fl_ctx.get_engine().get_clients() if c.name == client), None)
        name, round = fl_ctx.get_prop(FLContextKey.TASK_NAME), shareable.get_header(AppConstants.CURRENT_ROUND)
        task_id, training = fl_ctx.get_prop(FLContextKey.TASK_ID), matches(name, self.options.train_tasks)
        round = round if isinstance(round, int) and round >= 0 else None
        return Assignment(client, address or client, task_id, name, round, training)

    def _take_tensors(self, shareable: Shareable, task: Assignment, fl_ctx: FLContext) -> TaskData | None:
        manifest, sources = split(content_of(shareable), check_leaf)
        if not sources:
            return None
        unfiltered = {source.memory() for source in fl_ctx.get_prop(_UNFILTERED) or ()}
        filtered = {index for index, source in enumerate(sources) if source.memory() not in unfiltered}
        weights = model_kind(fl_ctx, FLContextKey.TASK_DATA) == WEIGHTS
        replace_content(shareable, {KEY: manifest.pack()})
        return TaskData(manifest, sources, weights, internals.audience(fl_ctx, task.task_id), filtered)

    def _receive(self, fl_ctx: FLContext) -> None:
        result: Shareable = fl_ctx.get_prop(FLContextKey.TASK_RESULT)
        if KEY not in result:  # an error reply, or a result without tensors
            return
        client, task_id = fl_ctx.get_peer_context().get_identity_name(), fl_ctx.get_prop(FLContextKey.TASK_ID)
        try:
            replace_content(result, self._server.take_result(client, task_id, result[KEY]))
        except Exception as error:  # NVFlare would log it and pass the envelope on
            replace_content(result, {})
            result.set_return_code(ReturnCode.EXECUTION_RESULT_ERROR)
            if isinstance(error, TaskOver):
                self._answered[client] = task_id
                log.info(f"ignored a result from {client}: {error}")
            else:
                fl_ctx.set_prop(FAILURE_KEY, explain(error), private=True, sticky=False)

    def _note_result(self, fl_ctx: FLContext) -> None:
        peer, result = fl_ctx.get_peer_context(), fl_ctx.get_prop(FLContextKey.TASK_RESULT)
        task, task_id = self._latest.get(peer.get_identity_name()), fl_ctx.get_prop(FLContextKey.TASK_ID)
        if task is None or task.task_id != task_id or self._answered.get(task.client) == task_id:
            return
        self._answered[task.client] = task_id
        self._server.release(task.client, task_id)
        code = result.get_return_code()
        if code in (ReturnCode.OK, ReturnCode.EARLY_TERMINATION):
            self._monitor.metrics(task, result)
            return
        cause = fl_ctx.get_prop(FAILURE_KEY) or peer.get_prop(FAILURE_KEY)
        message = f"{cause!s:.2000}" if cause else f"it returned {code!s:.100}; see its log"
        self._monitor.failure(task.client, task.task_name, task.round, message, fatal=False)
        if cause:
            log.error(f"task {task.task_name} of {task.client} failed: {message}")

    def _forget_result(self, fl_ctx: FLContext) -> None:
        """The workflow may have kept the result itself, so it is the context that gets a copy without tensors."""
        result = fl_ctx.get_prop(FLContextKey.TASK_RESULT)
        fl_ctx.set_prop(FLContextKey.TASK_RESULT, make_copy(result), private=True, sticky=False)
        with contextlib.suppress(ValueError):  # it is not a DXO
            clean_task_result(fl_ctx)
        fl_ctx.get_peer_context().remove_prop(FLContextKey.SHAREABLE, force_removal=True)

    def _sweep(self, fl_ctx: FLContext) -> None:
        memory.peak_bytes()
        for task in self._server.assignments():
            if internals.standing_task(fl_ctx, task.task_id) is None:
                self._server.release(task.client, task.task_id)
        if not self._in_round:
            memory.collect()

    def _turn(self, fl_ctx: FLContext, *, in_round: bool) -> None:
        """Where a workflow has rounds, one collection as each starts frees the most, and holds up no client."""
        self._in_round = False
        self._sweep(fl_ctx)
        self._in_round = in_round

    def _note_fatal(self, fl_ctx: FLContext) -> None:
        if not self._failed:
            self._failed = True
            self._monitor.failure("server", "", None, str(fl_ctx.get_prop(FLContextKey.EVENT_DATA)), fatal=True)

    def _note_outcome(self, fl_ctx: FLContext) -> None:
        """By END_RUN the simulator has raised the abort signal, whatever the outcome."""
        signal = fl_ctx.get_run_abort_signal()
        self._monitor.end("failed" if self._failed else "aborted" if signal and signal.triggered else "finished")
