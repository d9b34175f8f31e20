"""Sees a job through on a real federation: submits it, follows it, and submits it again after a crash."""

from __future__ import annotations

import contextlib
import json
import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from blake3 import blake3

from ...data.json_io import replace_file
from ...errors import ConfigError, TensorStreamError
from ...reporting.wording import counted
from ...submission import SERVER_RESTARTED, SITE_DIED, Note
from ...system.documents import read_object
from ..following.display import Display
from ..following.watch import Outcome, Watch
from ..staging.changes import JobFolder, write_config
from ..staging.workspace import Workspace
from .admin import Admin, RefusedError, UnreachableError
from .remote import ABORTED, COMPLETED, LOST, RemoteJob, is_over

T = TypeVar("T")
RECORD_VERSION = 1
# How long a site that the job can do without gets to come back.
_SPARE_SITE_SECONDS = 120.0
_LONGEST_PAUSE_SECONDS = 5.0
_CLOSING_SECONDS = 30.0
_REFUSALS = 30


class Supervisor:
    """`workspace.submission` names the job that is under way, so that the same command can pick it up."""

    def __init__(self, admin: Admin, job: JobFolder, workspace: Workspace, display: Display, attempts: int) -> None:
        self._admin = admin
        self._job = job
        self._workspace = workspace
        self._display = display
        self._attempts = attempts
        self._fingerprint = fingerprint(job.folder)

    def run(self) -> Outcome:
        self._display.stage = "connecting"
        self._admin.ask(lambda session: session.get_system_info())  # only later is a silent server waited for
        outcome = self._see_through()
        self._workspace.submission.unlink(missing_ok=True)
        return outcome

    def _see_through(self) -> Outcome:
        remote, idle = self._patiently(self._recorded) or self._submit(None), 0
        while True:
            outcome, status = self._follow(remote)
            watch, cause = outcome.watch, outcome.cause()
            if cause is None or not self._job.resumes or status == ABORTED or watch.is_lasting():
                return outcome
            idle = 0 if watch.kept_a_round else idle + 1
            if idle >= self._attempts:
                self._display.say(f"Giving up: {counted(idle, 'submission')} in a row finished no round.", "yellow")
                return outcome
            self._display.interrupt(f"Job {remote.id} ended: {cause}")
            self._wait_for_sites(remote)
            remote = self._submit(SERVER_RESTARTED if status == LOST else SITE_DIED if watch.was_aborted else "")

    def watch(self, remote: RemoteJob) -> Watch:
        return Watch(self._display, [], remote, self._workspace.log)

    def check(self, remote: RemoteJob | None) -> None:
        """Called as long as anything is waited for. It may raise to give up."""

    def read_progress(self, remote: RemoteJob, watch: Watch) -> None:
        remote.probe()
        watch.poll()
        if remote.is_answering and not watch.has_journal:
            watch.note_round(remote.round())

    def read_logs(self, remote: RemoteJob, watch: Watch) -> None:
        watch.poll(remote.logs())

    def _recorded(self) -> RemoteJob | None:
        """The job that an interrupted command left."""
        if not self._workspace.submission.exists():
            return None
        record = read_record(self._workspace.submission)
        found = self._admin.ask(lambda session: session.list_jobs(submit_token=record["token"]))
        if not found:
            return None
        remote = RemoteJob(self._admin, found[0]["job_id"])
        over = is_over(remote.status())
        if remote.note.fingerprint == self._fingerprint:
            self._display.say(f"Picking up job {remote.id}")
            return remote
        if not over:
            raise ConfigError(
                f"job {remote.id}, which this workspace submitted, is still running, and its files differ from this "
                f"job's. Run the earlier command to pick it up, or `nvflare job abort {remote.id}`, or choose another "
                "--workspace"
            )
        self._display.say(f"Job {remote.id} had other files, and has ended. Its result stays on the server.", "yellow")
        return None

    def _running(self) -> RemoteJob | None:
        """This job, if anyone has it running."""
        listed = self._admin.ask(lambda session: session.list_jobs())
        for remote in (RemoteJob(self._admin, each["job_id"]) for each in listed if not is_over(each["status"])):
            with contextlib.suppress(RefusedError):  # it is another's, or was deleted just now
                if not is_over(remote.status()) and remote.note.fingerprint == self._fingerprint:
                    return remote
        return None

    def _submit(self, why: str | None) -> RemoteJob:
        """With its token, a submission whose reply was lost can be repeated without making a second job."""
        if remote := self._patiently(self._running):
            self._display.say(f"Picking up job {remote.id}")
            return remote
        self._display.stage = "submitting"
        job, token = self._job, secrets.token_hex(16)
        replace_file(self._workspace.submission, json.dumps({"version": RECORD_VERSION, "token": token}).encode())
        meta = Note(self._fingerprint, why or "").added_to(job.meta)
        if why is not None and job.quorum:  # a run that is under way goes on with its quorum
            meta["min_clients"] = job.least_sites
        write_config(job.meta_file, meta)
        try:
            id = self._patiently(partial(self._admin.ask, lambda session: session.submit_job(str(job.folder), token)))
        finally:
            write_config(job.meta_file, job.meta)
        self._display.say(f"Submitted as job {id}")
        return RemoteJob(self._admin, id)

    def _follow(self, remote: RemoteJob) -> tuple[Outcome, str]:
        began = alive = time.monotonic()
        result = self._workspace.result
        self._display.stage = "deploying"
        with contextlib.closing(self.watch(remote)) as watch:
            while not is_over(status := self._patiently(remote.status, _REFUSALS)):
                self.read_progress(remote, watch)
                self.check(remote)
                if status == "SUBMITTED" and remote.postponements:
                    self._display.announce(f"waiting to be scheduled: {remote.postponements[-1]}")
                elif not remote.is_closing:
                    alive = time.monotonic()
                elif time.monotonic() - alive > _CLOSING_SECONDS:
                    self._display.announce("the server is storing the result, or waiting for a site that has gone")
                self._pause_since(began)
            if status == LOST:
                return Outcome(watch, result / "workspace", None, SERVER_RESTARTED), status
            self._display.stage = "downloading"
            shutil.rmtree(result, ignore_errors=True)
            self._patiently(partial(remote.download, result, required=status == COMPLETED))
            self.read_logs(remote, watch)
        # NVFlare calls a job that finished without one of its sites abnormal.
        if status == COMPLETED or (watch.has_journal and not watch.failed() and result.exists()):
            return Outcome(watch, result / "workspace", None), status
        refusal = SITE_DIED if watch.was_aborted else "; ".join([f"its status is {status}", *remote.problems])
        return Outcome(watch, result / "workspace", refusal, "it was aborted" if status == ABORTED else None), status

    def _wait_for_sites(self, ended: RemoteJob) -> None:
        """Until each site of the last submission answers, and has let go of it."""
        began = time.monotonic()
        while True:
            rows = self._patiently(partial(self._admin.ask, _site_rows), _REFUSALS)
            busy = {row["client_name"] for row in rows if row.get("job_id") == ended.id or row["status"] == "no_reply"}
            ready = {row["client_name"] for row in rows} - busy
            missing = sorted({*ended.sites} - ready)
            enough = len(ready) >= self._job.least_sites and ready.issuperset(
                self._job.meta.get("mandatory_clients") or ()
            )
            if enough and (not missing or time.monotonic() - began > _SPARE_SITE_SECONDS):
                return
            self._display.announce(f"waiting for {', '.join(missing) or 'more sites'}")
            self.check(None)
            self._pause_since(began)

    def _patiently(self, call: Callable[[], T], refusals: int = 0) -> T:
        """A server that is starting or stopping may answer with an error, so that many of those are outlasted too."""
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
        """The pause grows with the wait: the server audits each question, and a job may take a week."""
        self._pause(min(max((time.monotonic() - began) / 60, 0.5), _LONGEST_PAUSE_SECONDS))

    def _pause(self, seconds: float) -> None:
        for _ in range(round(seconds / 0.1)):
            self._display.refresh()
            time.sleep(0.1)


def _site_rows(session: Any) -> Sequence[dict[str, Any]]:
    return (session.get_client_job_status() if session.get_system_info().client_info else None) or ()


def fingerprint(folder: Path) -> str:
    digest = blake3()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        digest.update(ascii(path.relative_to(folder).parts).encode() + blake3().update_mmap(path).digest())
    return digest.hexdigest(16)


def read_record(path: Path) -> dict[str, Any]:
    record = read_object(path)
    if record.get("version") != RECORD_VERSION or not isinstance(record.get("token"), str):
        raise TensorStreamError(f"{path} is damaged, or is from a later release. Upgrade, or delete it")
    return record
