"""Finds a job that is already on the server, for `submit --follow`, and stops one after its round, for `--stop`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ...errors import ConfigError, TensorStreamError
from ...submission import STOP
from ...system.documents import read_object
from ..following.display import Display
from ..following.watch import JobWatch, Outcome
from ..staging.changes import JobFolder
from ..staging.workspace import Workspace
from .admin import Admin, ForbiddenError, RefusedError
from .follower import Follower
from .remote import RemoteJob, is_over
from .supervisor import fingerprint, recorded_job, running_jobs

_CANNOT_STOP = (
    "cannot stop after a round. That needs the recipe, QuorumFedAvg with streaming, or FedAvg with resume or "
    "keep_every. `nvflare job abort {id}` ends it at once"
)


def find_submission(
    admin: Admin, workspace: Workspace, stage: Callable[[], JobFolder], say: Callable[[str], None] | None
) -> RemoteJob:
    """Returns the job that the workspace submitted, or else a running one with the files that `stage` returns.

    With `say`, the only running job of the same name is accepted too, and `say` is told that its files differ.
    """
    recorded = recorded_job(admin, workspace)
    if recorded and not is_over(recorded.status()):
        return recorded
    job, running = stage(), running_jobs(admin, admin.ask(lambda session: session.list_jobs()))
    files, name = fingerprint(job.folder), job.meta.get("name")
    if same := next((each for each in (*running, recorded) if each and each.note.fingerprint == files), None):
        return same
    named = [each for each in running if each.meta.get("name") == name]
    if not named:
        raise ConfigError(f"no job named {name!r} is running, and nothing was submitted")
    if len(named) > 1 or not say:
        raise ConfigError(
            f"no running job has this job's files and flags. These have its name: "
            f"{', '.join(each.id for each in named)}. To choose one, give its id in place of the job's folder"
        )
    say(f"Job {named[0].id} has this job's name, but other files or flags.")
    return named[0]


class _SubmittedAgain(Exception):
    """The command that has locked the workspace has replaced a failed job with `job`."""

    def __init__(self, job: RemoteJob) -> None:
        self.job = job


class Stopper(Follower):
    """Asks a job to stop after its round, as soon as the job answers. It locks the workspace only for the download."""

    def __init__(self, admin: Admin, workspace: Workspace, display: Display, held: contextlib.ExitStack) -> None:
        super().__init__(admin, workspace, display)
        self._held = held
        self._has_asked = False

    def stop(self, remote: RemoteJob) -> Outcome:
        """Stops and fetches the job, or the one that takes its place after a crash."""
        while True:
            try:
                return self.to_its_result(remote)[0]
            except _SubmittedAgain as again:
                remote, self._has_asked = again.job, False
                self._display.interrupt(f"The job has been submitted again, as {remote.id}")

    def read_progress(self, remote: RemoteJob, watch: JobWatch) -> None:
        super().read_progress(remote, watch)
        if not self._has_asked and remote.is_up:
            self._ask(remote)

    def _ask(self, remote: RemoteJob) -> None:
        def ask(session: Any) -> bool:
            return remote.is_answering and bool(session.do_app_command(remote.id, STOP, {})["will_stop"])

        try:
            will_stop = self._patiently(lambda: self._admin.ask(ask))
        except ForbiddenError as error:
            raise TensorStreamError(
                f"this admin may not stop job {remote.id}: {error}. Use a project admin's kit, or give the role the "
                'right "app_command" in the server\'s authorization.json'
            ) from None
        except RefusedError:
            if is_over(remote.status()) or remote.is_closing:
                return
            raise
        if not will_stop:
            raise ConfigError(f"job {remote.id} {_CANNOT_STOP.format(id=remote.id)}")
        self._has_asked = True
        self._display.say(f"Job {remote.id} will stop after its current round, even if you end this command.")

    def _download(self, remote: RemoteJob, *, required: bool) -> None:
        """Downloads the result, unless the command that submitted the job from this workspace has done so."""
        has_waited = False
        while not self._held.enter_context(self._workspace.try_locking()):
            self._held.close()
            if (next_job := self._recorded()) and next_job.id != remote.id:
                self._patiently(next_job.status)
                if next_job.note.fingerprint == remote.note.fingerprint:
                    raise _SubmittedAgain(next_job)
            self._display.announce("waiting for the command that is using this workspace")
            self._pause(0.5)
            has_waited = True
        meta = self._workspace.result / "meta.json"
        present = read_object(meta).get("job_id") if meta.is_file() else None
        if has_waited and present not in (None, remote.id):
            raise ConfigError(
                f"the other command has left the result of job {present} in {self._workspace.result}. To fetch job "
                f"{remote.id}, give its id and another --workspace"
            )
        if is_unfetched := (recorded := self._recorded()) is not None and recorded.id == remote.id:
            self._workspace.submission.unlink()  # if it stayed, the next `submit` would only fetch this job again
        if present == remote.id and not is_unfetched:
            remote.use_download(self._workspace.result)
        else:
            super()._download(remote, required=required)

    def _recorded(self) -> RemoteJob | None:
        return self._patiently(lambda: recorded_job(self._admin, self._workspace))
