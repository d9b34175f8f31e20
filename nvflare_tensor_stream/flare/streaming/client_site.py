"""What a client's components share, and the work that is done once whichever of them the job has."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nvflare.apis.event_type import EventType
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import ReservedHeaderKey, Shareable
from nvflare.app_common.app_constant import AppConstants
from nvflare.security.logging import is_secure, secure_format_traceback

from ...checkpoint.hub_cache import cached_revisions
from ...errors import ConfigError, TaskOver, TensorStreamError
from ...options import Options
from ...scratch.cache_rules import CacheRules, JobCache
from ...site_settings import SiteSettings
from ...transfer.client.client import Client, ClientTask, Send
from ...transfer.link.meter import Meter
from ...wire.calls import UP
from ...wire.greeting import Greeting
from ...wire.message import convert, encode, expect
from ...wire.past import Past
from ...wire.ticket import Ticket
from ..job import job_facts
from ..job.events import CLIENT, on
from ..job.failures import explain
from ..job.folders import STORE, working_folder
from ..messages.cell import TOPICS, cell_link
from ..messages.envelope import (
    DESCRIBED_KEY,
    FAILURE_KEY,
    HANDOVER,
    KEY,
    LASTING_KEY,
    MODEL_KEY,
    TRAINED_KEY,
    add_to_meta,
    replace_content,
)
from ..monitoring.monitor import log, log_progress, log_transfer, route
from ..patches import conversion, frameworks, streaming
from ..trainer import causes, hooks, late_start
from ..trainer.handover.job_side import JobSide, uses_client_api
from ..trainer.local_tensors import LocalTensors
from ..trainer.site_model import ModelAtSite
from .pacing import ClientPacing

_STATE = "nvflare_tensor_stream_task"


@dataclass
class Pulled:
    """The state of a task that was pulled from the server.

    Client-to-client workflows fire the same events for tasks of their own, even in this task's context, while it runs.
    So each step is taken once.
    """

    opened: bool = False
    detached: bool = False
    started: bool = False
    executed: bool = False
    transfers: ClientTask | None = None
    address: str = ""
    failure: str | None = None
    missed: late_start.Missed | None = None  # set for the trainer's first task of a run
    is_training: bool = False
    local: LocalTensors | None = None


class Caches(NamedTuple):
    """Where this job may look for tensors before it downloads them."""

    own: JobCache | None = None
    hub: bool = False

    @classmethod
    def of(cls, options: Options, settings: SiteSettings, fl_ctx: FLContext) -> Caches:
        rules, own = CacheRules.of(settings), None
        if rules.applies_to(options):
            own = rules.for_job(options, job_facts.study_of(fl_ctx), Path(fl_ctx.get_workspace().get_root_dir()))
        return cls(own, rules.allows_hub_cache(options))


class _Gate(Filter):
    """Fails a task that `stop_task` has marked. NVFlare stops for an error in a filter, but not in a handler."""

    def process(self, shareable: Shareable, fl_ctx: FLContext) -> Shareable:
        pulled = fl_ctx.get_prop(_STATE)
        if pulled and pulled.failure:
            raise TensorStreamError(pulled.failure)
        return shareable


class ClientSite:
    """The state that a client's streaming components share: the transfer client, the hand-over and the site's model."""

    side = CLIENT

    def __init__(
        self, options: Options, greeting: Greeting, settings: SiteSettings, caches: Caches, fl_ctx: FLContext
    ) -> None:
        self.options = options
        self._send_error_text = settings.send_error_text
        self._greeting = greeting
        self._name = fl_ctx.get_identity_name()
        self._client = Client(working_folder(fl_ctx, STORE, options.folder, options.max_disk_bytes), options)
        self._client.cache, self._client.hub_cache = caches.own, cached_revisions if caches.hub else None
        self._handover = JobSide(self._client, self.report, fl_ctx)
        if greeting.has("sender") and conversion.CONVERSION.is_available(None):
            conversion.keep_kinds()
        hooks.install(frameworks.IN_PROCESS)
        self._model = ModelAtSite(settings, fl_ctx)
        self._gate = _Gate()
        self._has_trained = False  # set by the first task of a run whose first rounds this site may have missed
        self._errors = causes.TrainerErrors()
        self._pacing = ClientPacing(fl_ctx) if options.eager else None

    @property
    def followers(self) -> list[ClientSite]:
        """The objects that get this site's events, after the components."""
        return [self]

    def pulled(self, fl_ctx: FLContext) -> Pulled | None:
        pulled: Pulled | None = fl_ctx.get_prop(_STATE)
        return pulled

    @on(CLIENT, EventType.BEFORE_TASK_DATA_FILTER)
    def open_task(self, fl_ctx: FLContext) -> Pulled | None:
        """Checks the server's greeting and takes the ticket, the first time that it is called for a task."""
        pulled = self.pulled(fl_ctx)
        if pulled is None or pulled.opened:
            return pulled
        pulled.opened = True
        try:
            # The ticket is a secret between this site and the server, so it goes no further with the task.
            headers = fl_ctx.get_prop(FLContextKey.TASK_DATA)[ReservedHeaderKey.HEADERS]
            header = expect(headers.pop(KEY, {}), dict, "the task's header")
            problem = header.get("refusal") or self._greeting.mismatch(self._name, "the server", header.get("greeting"))
            if problem:
                if is_secure():  # the problem is only about the job's configs, and would otherwise be hidden
                    log.warning(problem)
                raise ConfigError(str(problem))
            if "past" in header and not self._has_trained:
                round = fl_ctx.get_prop(FLContextKey.TASK_DATA).get_header(AppConstants.CURRENT_ROUND)
                pulled.missed = late_start.check_site(convert(header["past"], Past, "the run's past"), round, fl_ctx)
            pulled.is_training, pulled.local = header.get("training") is True, self._model.open(header, fl_ctx)
            if "ticket" in header:
                pulled.address = expect(header.get("address"), str, "the server's address")
                pulled.transfers = self._open(convert(header["ticket"], Ticket, "the task's ticket"), fl_ctx)
        except Exception as error:
            self.stop_task(error, fl_ctx)
        return pulled

    def stop_task(self, error: Exception, fl_ctx: FLContext) -> None:
        """Fails the task before its executor runs, and tells the server why."""
        failure = fl_ctx.get_prop(_STATE).failure = self.report("could not receive", error, fl_ctx)
        if isinstance(error, TaskOver):  # after an abort NVFlare runs no filter, so the gate would log nothing
            log.warning(failure)
        streaming.prepend_data_filter(fl_ctx, fl_ctx.get_prop(FLContextKey.TASK_NAME), self._gate)

    def report(self, what: str, error: Exception, fl_ctx: FLContext) -> str:
        """Tells the server what it may know of an error, and returns the message for this site's own log."""
        failed = f"{self._name} {what} task {fl_ctx.get_prop(FLContextKey.TASK_NAME)}"
        if not isinstance(error, TensorStreamError):
            log.error(f"{failed}\n{secure_format_traceback()}")
        self._tell_server(f"{failed}: ", causes.Cause.of(error), fl_ctx)
        return f"{failed}: {explain(error)}"

    def _tell_server(self, lead: str, cause: causes.Cause, fl_ctx: FLContext) -> None:
        """Puts the cause in public properties of the context, which go to the server with the error reply."""
        fl_ctx.set_prop(FAILURE_KEY, lead + cause.told(send_text=self._send_error_text), private=False, sticky=False)
        fl_ctx.set_prop(LASTING_KEY, cause.is_lasting, private=False, sticky=False)

    def link(self, direction: str, fl_ctx: FLContext) -> Send:
        address = fl_ctx.get_prop(_STATE).address
        return cell_link(fl_ctx.get_engine().get_cell(), address, TOPICS[direction])

    def log_transfer(self, meter: Meter, fl_ctx: FLContext) -> None:
        log_transfer(route(self._name, "server", meter.direction == UP, fl_ctx.get_prop(FLContextKey.TASK_NAME)), meter)

    @on(CLIENT, EventType.BEFORE_PULL_TASK)
    def _greet(self, fl_ctx: FLContext) -> None:
        if streaming.pulls_from_server(fl_ctx):
            fl_ctx.set_prop(KEY, self._greeting.fields, private=False, sticky=False)
            fl_ctx.set_prop(DESCRIBED_KEY, self._model.digest, private=False, sticky=False)
            fl_ctx.set_prop(_STATE, Pulled(), private=True, sticky=False)

    @on(CLIENT, EventType.BEFORE_TASK_EXECUTION)
    def _hand_over(self, fl_ctx: FLContext) -> None:
        if not (pulled := self.pulled(fl_ctx)) or pulled.started:
            return
        pulled.started, missed = True, pulled.missed
        self._has_trained |= missed is not None
        if missed and missed.rounds:
            add_to_meta(fl_ctx.get_prop(FLContextKey.TASK_DATA), {TRAINED_KEY: missed.rounds})
        if pulled.local:
            pulled.local.give(fl_ctx.get_prop(FLContextKey.TASK_DATA), for_client_api=uses_client_api(fl_ctx))
        if pulled.transfers:
            self._handover.begin(pulled.transfers, fl_ctx, needs_package=bool(missed and missed.has_schedule))

    @on(CLIENT, EventType.AFTER_TASK_EXECUTION)
    def _note_executed(self, fl_ctx: FLContext) -> None:
        if pulled := self.pulled(fl_ctx):
            pulled.executed = True
            self._client.buffers.start_keeping()
            local, pulled.local = pulled.local, None
            try:
                self._handover.end(fl_ctx)
            finally:
                if local:
                    self._keep_local(local, pulled.is_training, fl_ctx)

    def _keep_local(self, local: LocalTensors, is_training: bool, fl_ctx: FLContext) -> None:
        result = fl_ctx.get_prop(FLContextKey.TASK_RESULT)
        try:
            if isinstance(result, Shareable) and (findings := local.take(result, is_training=is_training)):
                fl_ctx.set_prop(MODEL_KEY, encode(findings), private=False, sticky=False)
        except Exception as error:  # NVFlare would log the error, and send the result with its local tensors
            replace_content(result, {})
            result.set_return_code(ReturnCode.EXECUTION_RESULT_ERROR)
            log.error(self.report("could not keep its local tensors in", error, fl_ctx))

    @on(CLIENT, EventType.BEFORE_SEND_TASK_RESULT)
    def _explain_failure(self, fl_ctx: FLContext) -> None:
        error, pulled = self._errors.take(), self.pulled(fl_ctx)
        if error and pulled and not fl_ctx.get_prop(FAILURE_KEY):
            result = fl_ctx.get_prop(FLContextKey.TASK_RESULT) if pulled.executed else None
            if result is None or result.get_return_code() != ReturnCode.OK:
                self._tell_server("", error, fl_ctx)

    @on(CLIENT, EventType.AFTER_SEND_TASK_RESULT)
    def _finish(self, fl_ctx: FLContext) -> None:
        if self.pulled(fl_ctx):
            self._client.end_task()
        for key in (_STATE, FAILURE_KEY, LASTING_KEY, HANDOVER, MODEL_KEY):
            fl_ctx.remove_prop(key)

    @on(CLIENT, EventType.END_RUN)
    def _end(self, fl_ctx: FLContext) -> None:
        self._errors.close()
        self._handover.close()
        self._client.close()

    def _open(self, ticket: Ticket, fl_ctx: FLContext) -> ClientTask:
        signal, task_name = fl_ctx.get_run_abort_signal(), fl_ctx.get_prop(FLContextKey.TASK_NAME)

        def on_progress(meter: Meter) -> None:
            log_progress(route(self._name, "server", meter.direction == UP, task_name), meter)

        return self._client.open(ticket, lambda: bool(signal and signal.triggered), on_progress)
