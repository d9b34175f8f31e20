"""Writes a job's course to its journal: the start, the rounds, the failures and the verdict."""

from __future__ import annotations

import re
import time
from pathlib import Path

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_constant import AppConstants

from ...journal import PLAIN_JOURNAL_NAME, Ended, Failure, Journal, KeyMetrics, Started
from ..job.events import SERVER, handlers_of, on
from ..job.failures import PASSING, unexplained
from ..job.folders import run_folder
from ..job.workflow_facts import key_metrics
from .timer import RoundTimer

GOOD_CODES = (ReturnCode.OK, ReturnCode.EARLY_TERMINATION)
_BAD_RESULT = re.compile(r"Result from (\S+) is bad")  # NVFlare's message, which gives only a return code


class Recorder:
    """Owns a job's journal, notes the failures in it, and decides the job's final status."""

    def __init__(self, path: Path, codec: str, cache: bool) -> None:
        self.journal = Journal(path)
        self.add = self.journal.try_adding
        self.timer = RoundTimer(self.add)
        self._causes: dict[str, str | None] = {}  # why each site's last task failed, if it did
        self._failed = False
        self.add(Started(time.time(), codec, cache))

    def note_result(self, site: str, task: str, round: int | None, cause: str | None) -> None:
        """Notes that a site's task is over. `cause` says why it failed."""
        self._causes[site] = cause
        if cause:
            self.add(Failure(time.time(), site, task, round, cause, False))

    def verdict(self, fl_ctx: FLContext) -> str:
        """Returns the job's status at ABOUT_TO_END_RUN. By END_RUN the simulator has raised the abort signal."""
        signal = fl_ctx.get_run_abort_signal()
        if not self._failed and signal and signal.triggered:
            return "aborted"
        if self._causes and all(self._causes.values()):  # some workflows finish without any result
            self._fail(": ".join(map(str, min(self._causes.items()))), passing=True)
        return "failed" if self._failed else "finished"

    @on(SERVER, EventType.START_RUN)
    def _note_key_metrics(self, fl_ctx: FLContext) -> None:
        if names := key_metrics(fl_ctx):
            self.add(KeyMetrics(time.time(), names))

    @on(SERVER, EventType.FATAL_SYSTEM_ERROR)
    def _note_fatal(self, fl_ctx: FLContext) -> None:
        message = str(fl_ctx.get_prop(FLContextKey.EVENT_DATA))
        if (bad := _BAD_RESULT.match(message)) and (cause := self._causes.get(bad[1])):
            message = f"{bad[1]}: {cause}"
        self._fail(message, passing=bool(fl_ctx.get_prop(PASSING)))

    def _fail(self, message: str, *, passing: bool) -> None:
        if not self._failed:
            self._failed = True
            self.add(Failure(time.time(), "server", "", None, message, True, passing))


class JobRecorder(FLComponent):
    """Gives a journal to a job that does not stream. The commands `run` and `poc` add it, to judge the job by."""

    def __init__(self) -> None:
        super().__init__()
        self._recorder: Recorder | None = None

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.START_RUN:
            self._recorder = Recorder(run_folder(fl_ctx) / PLAIN_JOURNAL_NAME, "", False)
        if not (recorder := self._recorder):
            return
        for follower in (recorder, recorder.timer):
            if handler := handlers_of(type(follower)).get((SERVER, event_type)):
                handler(follower, fl_ctx)
        if event_type == EventType.AFTER_TASK_RESULT_FILTER:
            result, task = fl_ctx.get_prop(FLContextKey.TASK_RESULT), fl_ctx.get_prop(FLContextKey.TASK_NAME)
            round = result.get_cookie(AppConstants.CONTRIBUTION_ROUND)
            cause = None if result.get_return_code() in GOOD_CODES else unexplained(result.get_return_code())
            recorder.note_result(fl_ctx.get_peer_context().get_identity_name(), task, round, cause)
        elif event_type == EventType.ABOUT_TO_END_RUN:
            status = recorder.verdict(fl_ctx)
            recorder.add(Ended(time.time(), status))
