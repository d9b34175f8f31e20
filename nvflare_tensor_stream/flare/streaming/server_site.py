"""What the server's components share, and the work that is done once whichever of them the job has."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from msgspec import to_builtins
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.security.logging import is_secure

from ...errors import ConfigError, StorageError
from ...journal import Closed, Stopped, StopRequest
from ...options import Options, matches
from ...tensors.facts import Hash
from ...transfer.link.meter import Meter
from ...transfer.server.server import Server
from ...transfer.server.sources import Assignment, TaskData
from ...wire.calls import DOWN, UP
from ...wire.greeting import Greeting
from ...wire.message import encode
from ..job import persistors
from ..job.events import SERVER, on
from ..job.failures import explain, unexplained
from ..job.folders import STORE, working_folder
from ..job.model_notes import ModelNotes
from ..job.workflow_facts import bounds_for, has_one_model, hub_model
from ..messages.cell import TOPICS, serve
from ..messages.envelope import DESCRIBED_KEY, FAILURE_KEY, HANDOVER, KEY, LASTING_KEY, MODEL_KEY, replace_content
from ..monitoring.admin_service import AdminService
from ..monitoring.monitor import ServerMonitor, log
from ..monitoring.recorder import GOOD_CODES
from ..monitoring.updates import UpdateWatch
from ..patches import resume, running, streaming
from ..rounds.collecting import Miss, RoundHooks
from ..rounds.loop import give_loop, loop_of
from ..rounds.outlook import NO_LOOP, Outlook
from ..rounds.resume import Resumption
from ..rounds.supported import unsupported
from .ahead import TakesPackedResults, sending_ahead
from .filter_turns import FilterTurns
from .pacing import ServerPacing
from .reach import NOTHING_STREAMED, out_of_reach
from .roll_call import RollCall

_ASSIGNED = "nvflare_tensor_stream_assigned"
_MEASURED = "nvflare_tensor_stream_measured"
_LATE = "nvflare_tensor_stream_late"


class ServerSite(RoundHooks):
    """The state that the server's streaming components share: the transfer server, the journal and each site's task."""

    side = SERVER

    def __init__(
        self, options: Options, greeting: Greeting, panic: Callable[[str, FLContext], None], fl_ctx: FLContext
    ) -> None:
        self.options = options
        self._greeting = greeting
        self._panic = panic
        self.folder = folder = working_folder(fl_ctx, STORE, options.folder, options.max_disk_bytes, first=True)
        self._monitor = ServerMonitor(options, folder.usage, fl_ctx)
        self._recorder = self._monitor.recorder
        self.server = Server(folder, options, self._monitor.progress, self._note_transfer, discreet=is_secure())
        self._pacing = ServerPacing(fl_ctx) if options.eager else None
        self._latest: dict[str, Assignment] = {}
        self._answered: dict[str, str] = {}
        self._uploaded: dict[str, Assignment] = {}  # each site's last training task whose tensors have arrived
        self._failures: dict[str, Miss | None] = {}  # why each site's last task failed, if it did
        self.model_notes = ModelNotes(self._monitor.add)
        self.updates = UpdateWatch(self._monitor.add)
        self.filter_turns = FilterTurns()
        self.roll_call = RollCall(options.timeout, self._monitor.add, panic)
        self._admin = AdminService(self._ask_to_stop)
        self._resumption: Resumption | None = None

    @on(SERVER, EventType.AFTER_TASK_DATA_FILTER)
    def assign(self, fl_ctx: FLContext, take_tensors: Callable[[], TaskData | None] = lambda: None) -> None:
        """Checks the client's greeting and gives it a ticket, the first time that it is called for a task."""
        if fl_ctx.get_prop(_ASSIGNED):
            return
        fl_ctx.set_prop(_ASSIGNED, True, private=True, sticky=False)
        shareable: Shareable = fl_ctx.get_prop(FLContextKey.TASK_DATA)
        task, theirs = self._assignment(shareable, fl_ctx), fl_ctx.get_peer_context().get_prop(KEY)
        self._latest[task.client] = task
        self._answered.pop(task.client, None)
        header: dict[str, Any] = {"greeting": self._greeting.fields}
        if (loop := loop_of(running.controller(fl_ctx))) and (past := loop.past(task.client)):
            header["past"] = to_builtins(past)
        description, header["training"] = encode(self.model_notes.description(fl_ctx)), task.training
        if Hash(description).hexdigest() != fl_ctx.get_peer_context().get_prop(DESCRIBED_KEY):
            header["model"] = description
        problem = self._greeting.mismatch("the server", task.client, theirs)
        if not problem and self.options.streams(task.task_name):
            try:
                message_bytes = self._greeting.message_bytes(theirs or {})
                header["ticket"] = to_builtins(self.server.assign(task, take_tensors(), message_bytes))
                header["address"] = fl_ctx.get_engine().get_cell().get_fqcn()
            except Exception as error:  # NVFlare would log it and send the task anyway
                problem = f"cannot send task {task.task_name} to {task.client}: {explain(error)}"
        if problem:
            header["refusal"] = problem
            replace_content(shareable, {KEY: problem})
            self._panic(problem, fl_ctx)
        shareable.set_header(KEY, header)
        self._monitor.bypass(task, DOWN, shareable)

    @on(SERVER, EventType.BEFORE_TASK_RESULT_FILTER)
    def measure_result(self, fl_ctx: FLContext) -> None:
        """Records what NVFlare itself carried of a result, the first time that it is called for that result."""
        task = self._latest.get(fl_ctx.get_peer_context().get_identity_name())
        if task and task.task_id == fl_ctx.get_prop(FLContextKey.TASK_ID) and not fl_ctx.get_prop(_MEASURED):
            fl_ctx.set_prop(_MEASURED, True, private=True, sticky=False)
            self._monitor.bypass(task, UP, fl_ctx.get_prop(FLContextKey.TASK_RESULT))

    @property
    def followers(self) -> list[Any]:
        """The objects that get this site's events, after the components."""
        return [self, self._recorder, self._recorder.timer, self.roll_call, self._admin, self.updates]

    def ignore(self, client: str, task_id: str) -> None:
        """Marks a result that came late or twice, so that it is not reported as a failure."""
        self._answered[client] = task_id

    def _note_transfer(self, task: Assignment, meter: Meter) -> None:
        self._monitor.transfer(task, meter)
        if task.training and meter.direction == UP:
            self._uploaded[task.client] = task

    def note_unused(self, client: str, task_id: str | None = None) -> None:
        """Records that the client's last training result was not used."""
        if (task := self._uploaded.get(client)) and task_id in (None, task.task_id):
            self._monitor.unused(self._uploaded.pop(client, task))

    def failure_of(self, site: str) -> Miss | None:
        return self._failures.get(site)

    def name_gone(self, sites: Iterable[str]) -> str:
        return self.roll_call.name(sites)

    def note_rejected(self, site: str, task: str, round: int, cause: str) -> None:
        self._recorder.note_result(site, task, round, cause)

    def note_too_late(self, site: str, task: str, round: int) -> None:
        self._recorder.note_result(site, task, round, "it sent no result within round_timeout")

    def close_round(self, round: int, used: set[str], left_out: set[str]) -> None:
        """Ends the transfers of the sites that were left out, and records whose results the round used."""
        for site in sorted(left_out):
            self.server.release(site)
            if (task := self._uploaded.get(site)) and task.round == round:
                self.note_unused(site)
        self._monitor.add(Closed(time.time(), round, sorted(used), sorted(left_out)))

    def note_stopped(self, round: int) -> None:
        self.has_stopped = True
        self._monitor.add(Stopped(time.time(), round))

    def _ask_to_stop(self, fl_ctx: FLContext) -> bool:
        """Has the job end after its current round, and sends no more ahead. Returns False if it has no loop of ours."""
        if can_stop := any(map(loop_of, running.workflows(fl_ctx))):
            self.is_asked_to_stop = True
            self.server.ahead.withdraw()
            self._monitor.add(StopRequest(time.time()))
            log.info("an admin has asked the job to stop after its current round")
        return can_stop

    def sending_ahead(self, fedavg: Any, outlook: Outlook) -> AbstractContextManager[None]:
        note_off = partial(self._monitor.not_ahead, fedavg.current_round)
        return sending_ahead(self.server.ahead, self.options, fedavg, outlook, note_off)

    def note_only_averaged(self, names: list[str]) -> None:
        self._monitor.averaged(names)

    def _assignment(self, shareable: Shareable, fl_ctx: FLContext) -> Assignment:
        client = fl_ctx.get_peer_context().get_identity_name()
        address = next((c.get_fqcn() for c in fl_ctx.get_engine().get_clients() if c.name == client), None)
        name, round = fl_ctx.get_prop(FLContextKey.TASK_NAME), shareable.get_header(AppConstants.CURRENT_ROUND)
        task_id, training = fl_ctx.get_prop(FLContextKey.TASK_ID), matches(name, self.options.train_tasks)
        round = round if isinstance(round, int) and round >= 0 else None
        workflow = running.controller(fl_ctx)
        aggregator = getattr(workflow, "aggregator", None)  # only some workflows have one
        ours = aggregator if isinstance(aggregator, TakesPackedResults) else None
        packed = training and ours is not None and not streaming.filters(fl_ctx, name, results=True)
        bounds = bounds_for((workflow, *running.handlers(fl_ctx)), ours.optimizer if ours else None)
        model = has_one_model(workflow), hub_model(running.handlers(fl_ctx))
        return Assignment(client, address or client, task_id, name, round, training, packed, bounds, *model)

    @on(SERVER, EventType.START_RUN)
    def _start(self, fl_ctx: FLContext) -> None:
        if self._greeting.fields["problem"]:
            self._panic(f"on the server, {self._greeting.fields['problem']}", fl_ctx)
        if warning := out_of_reach(running.workflows(fl_ctx)):
            self._monitor.unstreamed(warning)
        if self.options.for_the_loop:
            self._prepare_loop(fl_ctx)
        for loop in filter(None, map(loop_of, running.workflows(fl_ctx))):
            loop.hooks = self
        for direction, topic in TOPICS.items():
            serve(fl_ctx.get_engine().get_cell(), topic, partial(self.server.answer, direction))

    def _prepare_loop(self, fl_ctx: FLContext) -> None:
        """Gives the job's FedAvg our loop, with `resume` and `keep_every`, or stops a job that cannot take them."""
        options, workflows, component = self.options, running.workflows(fl_ctx), fl_ctx.get_engine().get_component
        try:
            problem = unsupported(options.for_the_loop[0], workflows, lambda each: component(resume.persistor_id(each)))
            if not problem:
                resume.RESUME.require(fl_ctx)
                loop = loop_of(fedavg := workflows[0]) or give_loop(fedavg)
                loop.keep_every = options.keep_every
                if options.resume:
                    resumption = Resumption(options.resume, fedavg, self._recorder.journal, fl_ctx, self.model_notes)
                    self._resumption = loop.resumption = resumption
        except ConfigError as error:
            problem = str(error)
        if problem:
            self._panic(problem, fl_ctx)

    @on(SERVER, EventType.START_WORKFLOW)
    def _start_workflow(self, fl_ctx: FLContext) -> None:
        self.server.start_over()
        if not any(map(loop_of, running.workflows(fl_ctx))):
            self._monitor.not_ahead(None, NO_LOOP)

    @on(SERVER, EventType.AFTER_TASK_RESULT_FILTER)
    def _note_result(self, fl_ctx: FLContext) -> None:
        peer, result = fl_ctx.get_peer_context(), fl_ctx.get_prop(FLContextKey.TASK_RESULT)
        task, task_id = self._latest.get(peer.get_identity_name()), fl_ctx.get_prop(FLContextKey.TASK_ID)
        if self._pacing:
            self._pacing.note_result(peer.get_identity_name())
        if task is None or task.task_id != task_id or self._answered.get(task.client) == task_id:
            return
        self._answered[task.client] = task_id
        self.server.release(task.client, task_id)
        self._monitor.handover(task, peer.get_prop(HANDOVER))
        code = result.get_return_code()
        miss = self._failures[task.client] = None if code in GOOD_CODES else self._why_failed(task, code, fl_ctx)
        self._recorder.note_result(task.client, task.task_name, task.round, miss.cause if miss else None)
        if miss is None:
            self._monitor.metrics(task, result)
            if findings := peer.get_prop(MODEL_KEY):
                sent = result.get("DXO", {}).get("data")
                self.model_notes.hear(task.client, findings, list(sent) if isinstance(sent, dict) else [])
            self.updates.note_result(task.client, task.round, result)

    def _why_failed(self, task: Assignment, code: Any, fl_ctx: FLContext) -> Miss:
        peer = fl_ctx.get_peer_context()
        if not (cause := fl_ctx.get_prop(FAILURE_KEY) or peer.get_prop(FAILURE_KEY)):
            return Miss(unexplained(code))
        lasting = peer.get_prop(LASTING_KEY) is True or fl_ctx.get_prop(LASTING_KEY)
        failed_task, of_the_disk = self.server.disk_failures.pop(task.client, ("", ""))
        if failed_task == task.task_id:
            cause, lasting = f"the server could not store or read its tensors: {of_the_disk}", True
        log.error(f"task {task.task_name} of {task.client} failed: {cause!s:.2000}")
        return Miss(f"{cause!s:.2000}", bool(lasting))

    @on(SERVER, EventType.BEFORE_PROCESS_SUBMISSION)
    def _note_lateness(self, fl_ctx: FLContext) -> None:
        task = streaming.standing_task(fl_ctx, fl_ctx.get_prop(FLContextKey.TASK_ID))
        fl_ctx.set_prop(_LATE, streaming.is_over(task), private=True, sticky=False)

    @on(SERVER, EventType.AFTER_PROCESS_SUBMISSION)
    def _note_verdict(self, fl_ctx: FLContext) -> None:
        accepted = fl_ctx.get_prop(AppConstants.AGGREGATION_ACCEPTED, not fl_ctx.get_prop(_LATE))
        if not accepted or fl_ctx.get_prop(FLContextKey.TASK_RESULT).get_return_code() not in GOOD_CODES:
            self.note_unused(fl_ctx.get_peer_context().get_identity_name(), fl_ctx.get_prop(FLContextKey.TASK_ID))

    @on(SERVER, AppEventType.AFTER_AGGREGATION)
    def _check_saves(self, fl_ctx: FLContext) -> None:
        try:
            persistors.check_handled(fl_ctx)
        except StorageError as error:
            self._panic(str(error), fl_ctx)

    @on(SERVER, AppEventType.AFTER_LEARNABLE_PERSIST)
    def _mend_saved_models(self, fl_ctx: FLContext) -> None:
        try:
            self.model_notes.mend_stock_files(fl_ctx)
        except (OSError, RuntimeError) as error:  # torch raises RuntimeError for a full disk
            self._panic(f"cannot take the sites' local tensors out of the saved model: {explain(error)}", fl_ctx)

    @on(SERVER, EventType.ABOUT_TO_END_RUN)
    def _note_outcome(self, fl_ctx: FLContext) -> None:
        if self._resumption:
            try:
                self._resumption.end_job(self._recorder.verdict(fl_ctx) == "finished")
            except StorageError as error:
                self._panic(explain(error), fl_ctx)
        self._mend_saved_models(fl_ctx)
        status = self._recorder.verdict(fl_ctx)
        if status == "finished" and not (self._monitor.transfers or (self._resumption and self._resumption.resumed)):
            self._monitor.unstreamed(out_of_reach(running.workflows(fl_ctx)) or NOTHING_STREAMED)
        self._monitor.end(status)

    @on(SERVER, EventType.END_RUN)
    def _end(self, fl_ctx: FLContext) -> None:
        if self._pacing:
            self._pacing.stop()
        self.server.close()
