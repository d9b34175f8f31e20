"""Sees a job through on a real federation: submits it, follows it, and submits it again after a crash."""

from __future__ import annotations

import contextlib
import itertools
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

from blake3 import blake3

from ...data.json_io import replace_file
from ...errors import ConfigError, TensorStreamError
from ...reporting.wording import counted
from ...submission import Note
from ...system.documents import read_object
from ..following.display import Display
from ..following.watch import Outcome
from ..staging.changes import JobFolder, write_config
from ..staging.workspace import Workspace
from .admin import Admin, RefusedError, TokenUsedError
from .follower import REFUSALS, Follower
from .remote import RemoteJob, is_over

RECORD_VERSION = 1
# A site that the job can do without gets this long to come back.
_SPARE_SITE_SECONDS = 120.0


class Supervisor(Follower):
    """Submits a job and follows it. A job that can resume is submitted again after a crash.

    `workspace.submission` names the job that is under way, so that the same command can pick it up.
    """

    def __init__(self, admin: Admin, job: JobFolder, workspace: Workspace, display: Display, attempts: int) -> None:
        super().__init__(admin, workspace, display)
        self._job = job
        self._attempts = attempts
        self._fingerprint = fingerprint(job.folder)

    def run(self) -> Outcome:
        self._display.stage = "connecting"
        self._admin.ask(lambda session: session.get_system_info())  # fails at once if the server does not answer
        outcome = self._see_through()
        self._workspace.submission.unlink(missing_ok=True)
        return outcome

    def _see_through(self) -> Outcome:
        """Follows and resubmits the job until it ends for good, or `attempts` submissions in a row get no further."""
        remote, idle, furthest = self._patiently(self._recorded) or self._submit(None), 0, -1
        while True:
            outcome, why = self.to_its_result(remote)
            watch, cause = outcome.watch, outcome.cause()
            if cause is None or not self._job.resumes or why is None:
                return outcome
            if watch.is_lasting():
                # Another admin may have submitted the job at the same moment, and that job has the resume folder.
                if not (twin := self._patiently(self._listed)[0]):
                    return outcome
                remote = self._pick_up(twin)
                continue
            went_back = watch.first_round is not None and watch.first_round <= furthest
            kept = -1 if watch.last_kept is None else watch.last_kept
            got_further = kept > furthest and not went_back
            idle = 0 if got_further else idle + 1
            furthest = max(furthest, kept)
            if idle >= self._attempts:
                lack = "went back to an earlier round, or finished none" if went_back else "finished no round"
                self._display.say(f"Giving up: {counted(idle, 'submission')} in a row {lack}.", "yellow")
                return outcome
            self._display.interrupt(f"Job {remote.id} ended: {cause}")
            self._wait_for_sites(remote)
            remote = self._submit(why)

    def _recorded(self) -> RemoteJob | None:
        """Returns the job that an interrupted command left in the workspace's record, if it has this job's files."""
        if not (remote := recorded_job(self._admin, self._workspace)):
            return None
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
        """Returns the running job that has this job's files, or else None and the ids of all the jobs of its name."""
        listed = self._admin.ask(lambda session: session.list_jobs())
        for remote in running_jobs(self._admin, listed):
            if remote.note.fingerprint == self._fingerprint:
                return remote, []
        name = self._job.meta.get("name")
        return None, sorted(each["job_id"] for each in listed if name in (None, "", each.get("job_name", name)))

    def _pick_up(self, remote: RemoteJob) -> RemoteJob:
        self._display.say(f"Picking up job {remote.id}")
        return remote

    def _submit(self, why: str | None) -> RemoteJob:
        """Submits the job, unless it is running. `why` is for the job's `Note`, and is None for the first submission.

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
        """Records the token and submits with it. Returns the id of the token's job, or None if that job was deleted."""
        replace_file(self._workspace.submission, json.dumps({"version": RECORD_VERSION, "token": token}).encode())
        try:
            submit = partial(self._admin.ask, lambda session: session.submit_job(str(self._job.folder), token))
            return str(self._patiently(submit))
        except TokenUsedError as error:
            return error.id

    def _wait_for_sites(self, ended: RemoteJob) -> None:
        """Waits until the sites of the ended job answer and have let go of it. A spare site gets only limited time."""
        began = time.monotonic()
        while True:
            system = self._patiently(partial(self._admin.ask, lambda session: session.get_system_info()), REFUSALS)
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


def recorded_job(admin: Admin, workspace: Workspace) -> RemoteJob | None:
    """Returns the job that the workspace has submitted and not yet fetched, if this admin submitted it."""
    try:
        token = read_record(workspace.submission)["token"]
    except FileNotFoundError:
        return None
    found = admin.ask(lambda session: session.list_jobs(submit_token=token))
    return RemoteJob(admin, found[0]["job_id"]) if found else None


def running_jobs(admin: Admin, listed: list[dict[str, Any]]) -> list[RemoteJob]:
    """Returns the listed jobs that have not ended, each with its meta loaded."""
    running = []
    for remote in (RemoteJob(admin, each["job_id"]) for each in listed if not is_over(each["status"])):
        with contextlib.suppress(RefusedError):  # the job is another admin's, or was deleted just now
            running += [] if is_over(remote.status()) else [remote]
    return running


def fingerprint(folder: Path) -> str:
    """Returns a hash of the relative paths and the contents of all the files under a folder."""
    digest = blake3()
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        digest.update(ascii(path.relative_to(folder).parts).encode() + blake3().update_mmap(path).digest())
    return digest.hexdigest(16)


def read_record(path: Path) -> dict[str, Any]:
    record = read_object(path)
    if record.get("version") != RECORD_VERSION or not isinstance(record.get("token"), str):
        raise TensorStreamError(f"{path} is damaged, or is from a later release. Upgrade, or delete it")
    return record
