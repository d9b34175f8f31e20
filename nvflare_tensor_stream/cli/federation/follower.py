"""Follows one submission of a job until it ends, through the server's restarts. It never submits a job."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from ...submission import SERVER_KILLED, SERVER_RESTARTED, SITE_DIED
from ..following.display import Display
from ..following.watch import DIED, SERVER, JobWatch, Outcome
from ..staging.workspace import Workspace
from .admin import Admin, RefusedError, UnreachableError
from .remote import ABORTED, COMPLETED, LOST, RemoteJob, is_over

T = TypeVar("T")
# A server that is starting or stopping may answer with this many errors.
REFUSALS = 30
_LONGEST_PAUSE_SECONDS = 5.0
_CLOSING_SECONDS = 30.0


class Follower:
    """Shows a job's rounds, and copies its journal into the workspace while it runs."""

    def __init__(self, admin: Admin, workspace: Workspace, display: Display) -> None:
        self._admin = admin
        self._workspace = workspace
        self._display = display

    def watch(self, remote: RemoteJob) -> JobWatch:
        remote.copy_journal_to(self._workspace.running)
        return JobWatch(self._display, [], remote, self._workspace.log)

    def check(self, remote: RemoteJob | None) -> None:
        """Lets a subclass give up a wait by raising. It is called again and again while anything is waited for."""

    def read_progress(self, remote: RemoteJob, watch: JobWatch) -> None:
        remote.probe()
        watch.poll()
        if remote.is_answering and not watch.has_journal:
            watch.note_round(remote.round())

    def read_logs(self, remote: RemoteJob, watch: JobWatch) -> None:
        watch.poll(remote.logs())

    def until_over(self, remote: RemoteJob, watch: JobWatch) -> str:
        """Waits for the job's end, and returns its status."""
        began = alive = time.monotonic()
        self._display.stage = "deploying"
        while not is_over(status := self._patiently(remote.status, REFUSALS)):
            self.read_progress(remote, watch)
            self.check(remote)
            if status == "SUBMITTED" and remote.postponements:
                self._display.announce(f"waiting to be scheduled: {remote.postponements[-1]}")
            elif not remote.is_closing:
                alive = time.monotonic()
            elif time.monotonic() - alive > _CLOSING_SECONDS:
                self._display.announce("the server is storing the result, or waiting for a site that has gone")
            self._pause_since(began)
        return status

    def to_its_result(self, remote: RemoteJob) -> tuple[Outcome, str | None]:
        """Follows the job to its end, and downloads its result.

        Returns the outcome, and the `why` for the next submission's `Note`. That is None if a person has aborted or
        stopped the job, which must then not be submitted again.
        """
        result = self._workspace.result
        with contextlib.closing(self.watch(remote)) as watch:
            if (status := self.until_over(remote, watch)) == LOST:
                outcome, why = Outcome(watch, result / "workspace", None, SERVER_RESTARTED), SERVER_RESTARTED
                return outcome, None if watch.was_asked_to_stop else why
            self._display.stage = "downloading"
            self._download(remote, required=status == COMPLETED)
            remote.drop_copy()
            self.read_logs(remote, watch)
        judged, told = _judge(remote, status, watch, result)
        return judged, None if watch.was_asked_to_stop else told

    def _download(self, remote: RemoteJob, *, required: bool) -> None:
        shutil.rmtree(self._workspace.result, ignore_errors=True)
        self._patiently(partial(remote.download, self._workspace.result, required=required))

    def _patiently(self, call: Callable[[], T], refusals: int = 0) -> T:
        """Repeats the call until the server answers, and returns its result. Up to `refusals` errors are retried."""
        while True:
            try:
                return call()
            except UnreachableError:
                self._display.announce("waiting for the server")
            except RefusedError:
                if (refusals := refusals - 1) < 0:
                    raise
            self.check(None)
            self._pause(1.0)

    def _pause_since(self, began: float) -> None:
        """Pauses, for longer as the wait grows: the server audits each question, and a job may take a week."""
        self._pause(min(max((time.monotonic() - began) / 60, 0.5), _LONGEST_PAUSE_SECONDS))

    def _pause(self, seconds: float) -> None:
        for _ in range(round(seconds / 0.1)):
            self._display.refresh()
            time.sleep(0.1)


def _judge(remote: RemoteJob, status: str, watch: JobWatch, result: Path) -> tuple[Outcome, str | None]:
    """Returns the outcome of an ended job, and the `why` for the next submission: None if a person aborted the job."""
    outcome = partial(Outcome, watch, result / "workspace")
    # NVFlare calls a job that finished without one of its sites abnormal.
    if status == COMPLETED or (watch.has_journal and not watch.failed() and result.exists()):
        return outcome(None), ""
    if status != ABORTED:
        refusal = "; ".join([f"its status is {status}", *remote.problems])
        return (outcome(SITE_DIED), SITE_DIED) if watch.was_aborted else (outcome(refusal), "")
    # NVFlare also gives ABORTED to a job whose container was killed. Only the server's main log tells the two apart.
    if not watch.was_told_to_stop and (watch.site_lost or watch.server_exited):
        return (outcome(SITE_DIED), SITE_DIED) if watch.site_lost else (outcome(None, f"{SERVER}: {DIED}"), "")
    if watch.was_told_to_stop or watch.was_aborted or not (watch.has_journal or remote.has_started):
        return outcome(None, "it was aborted"), None
    return outcome(None, SERVER_KILLED), SERVER_KILLED  # the next job checks this against the resume folder
