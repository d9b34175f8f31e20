"""Sees a job through on a real federation: submits it, follows it, and submits it again after a crash."""

from __future__ import annotations

import contextlib
import itertools
import json
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from blake3 import blake3

from ...data.json_io import replace_file
from ...errors import ConfigError, TensorStreamError
from ...reporting.wording import counted
from ...submission import SERVER_KILLED, SERVER_RESTARTED, SITE_DIED, Note
from ...system.documents import read_object
from ..following.display import Display
from ..following.watch import DIED, SERVER, Outcome, Watch
from ..staging.changes import JobFolder, write_config
from ..staging.workspace import Workspace
from .admin import Admin, RefusedError, TokenUsedError, UnreachableError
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
        remote, idle, furthest = self._patiently(self._recorded) or self._submit(None), 0, -1
        while True:
            outcome, why = self._follow(remote)
            watch, cause = outcome.watch, outcome.cause()
            if cause is None or not self._job.resumes or why is None:
                return outcome
            if watch.is_lasting():
                # Another admin may have submitted the job at the same moment, and that one has the resume folder.
                if not (twin := self._patiently(self._listed)[0]):
                    return outcome
                remote = self._pick_up(twin)
                continue
            went_back = watch.first_round is not None and watch.first_round <= furthest
            kept = -1 if watch.last_kept is None else watch.last_kept
            idle, furthest = 0 if kept > furthest and not went_back else idle + 1, max(furthest, kept)
            if idle >= self._attempts:
                lack = "went back to an earlier round, or finished none" if went_back else "finished no round"
                self._display.say(f"Giving up: {counted(idle, 'submission')} in a row {lack}.", "yellow")
                return outcome
            self._display.interrupt(f"Job {remote.id} ended: {cause}")
            self._wait_for_sites(remote)
            remote = self._submit(why)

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
            return self._pick_up(remote)
        if not over:
            raise ConfigError(
                f"job {remote.id}, which this workspace submitted, is still running, and its files differ from this "
                f"job's. Run the earlier command to pick it up, or `nvflare job abort {remote.id}`, or choose another "
                "--workspace"
            )
        self._display.say(f"Job {remote.id} had other files, and has ended. Its result stays on the server.", "yellow")
        return None

    def _listed(self) -> tuple[RemoteJob | None, list[str]]:
        """Returns this job if anyone has it running, and the ids of all the jobs of its name."""
        listed = self._admin.ask(lambda session: session.list_jobs())
        for remote in (RemoteJob(self._admin, each["job_id"]) for each in listed if not is_over(each["status"])):
            with contextlib.suppress(RefusedError):  # it is another's, or was deleted just now
                if not is_over(remote.status()) and remote.note.fingerprint == self._fingerprint:
                    return remote, []
        name = self._job.meta.get("name")
        return None, sorted(each["job_id"] for each in listed if name in (None, "", each.get("job_name", name)))

    def _pick_up(self, remote: RemoteJob) -> RemoteJob:
        self._display.say(f"Picking up job {remote.id}")
        return remote

    def _submit(self, why: str | None) -> RemoteJob:
        """Submits the job, unless it is running. `why` is None for the first submission.

        The server makes one job of all submissions with one token. The token is worked out from the job's files and
        its earlier jobs, so it is the same after a lost reply, and for two commands that start at once.
        """
        running, earlier = self._patiently(self._listed)
        if running:
            return self._pick_up(running)
        self._display.stage = "submitting"
        job, meta = self._job, Note(self._fingerprint, why or "").added_to(self._job.meta)
        if why is not None and job.quorum:  # a run that is under way goes on with its quorum
            meta["min_clients"] = job.least_sites
        write_config(job.meta_file, meta)
        try:
            tokens = (blake3(repr([self._fingerprint, earlier, n]).encode()).hexdigest(16) for n in itertools.count())
            id = next(id for token in tokens if (id := self._submit_with(token)) and id not in earlier)
        finally:
            write_config(job.meta_file, job.meta)
        self._display.say(f"Submitted as job {id}")
        return RemoteJob(self._admin, id)

    def _submit_with(self, token: str) -> str | None:
        """Returns the id of the token's job, or None if that was deleted."""
        replace_file(self._workspace.submission, json.dumps({"version": RECORD_VERSION, "token": token}).encode())
        try:
            submit = partial(self._admin.ask, lambda session: session.submit_job(str(self._job.folder), token))
            return str(self._patiently(submit))
        except TokenUsedError as error:
            return error.id

    def _follow(self, remote: RemoteJob) -> tuple[Outcome, str | None]:
        """Returns how the job ended, and what to tell the next one of that: None if a person has aborted it."""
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
                return Outcome(watch, result / "workspace", None, SERVER_RESTARTED), SERVER_RESTARTED
            self._display.stage = "downloading"
            shutil.rmtree(result, ignore_errors=True)
            self._patiently(partial(remote.download, result, required=status == COMPLETED))
            self.read_logs(remote, watch)
        return _judge(remote, status, watch, result)

    def _wait_for_sites(self, ended: RemoteJob) -> None:
        """Until each site of the last submission answers, and has let go of it."""
        began = time.monotonic()
        while True:
            system = self._patiently(partial(self._admin.ask, lambda session: session.get_system_info()), _REFUSALS)
            rows = self._admin.site_rows([site.name for site in system.client_info])
            busy = {row["client_name"] for row in rows if row.get("job_id") == ended.id}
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


def _judge(remote: RemoteJob, status: str, watch: Watch, result: Path) -> tuple[Outcome, str | None]:
    outcome = partial(Outcome, watch, result / "workspace")
    # NVFlare calls a job that finished without one of its sites abnormal.
    if status == COMPLETED or (watch.has_journal and not watch.failed() and result.exists()):
        return outcome(None), ""
    if status != ABORTED:
        refusal = "; ".join([f"its status is {status}", *remote.problems])
        return (outcome(SITE_DIED), SITE_DIED) if watch.was_aborted else (outcome(refusal), "")
    # It gives this status to a job whose container was killed, too. Only the server's main log tells the two apart.
    if not watch.was_told_to_stop and (watch.site_lost or watch.server_exited):
        return (outcome(SITE_DIED), SITE_DIED) if watch.site_lost else (outcome(None, f"{SERVER}: {DIED}"), "")
    if watch.was_told_to_stop or watch.was_aborted or not (watch.has_journal or remote.has_started):
        return outcome(None, "it was aborted"), None
    return outcome(None, SERVER_KILLED), SERVER_KILLED  # the next job checks that against the resume folder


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
