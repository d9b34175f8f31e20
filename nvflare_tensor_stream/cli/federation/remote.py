"""One submission of a job, as the admin API shows it."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...checkpoint.contents import ADAPTER_CONFIG, point_at_base
from ...journal import HISTORY_NAME, JOURNAL_NAME, Resumed, parse_record
from ...submission import MOST_JOURNAL_BYTES, NAME, Note
from ..following.logs import last_output
from ..following.watch import SERVER
from .admin import Admin, RefusedError

COMPLETED, ABORTED, ABNORMAL = "FINISHED:COMPLETED", "FINISHED:ABORTED", "FINISHED:ABNORMAL"
# This status is our own. NVFlare lists a job as running for ever if the server was restarted under it.
LOST = "LOST"
_HEAD_START_SECONDS = 3.0
_RUNNER = "ServerRunner"  # the group of statistics that every job has once its workflow has started
_ERROR_LOG = "ERRORLOG_"


def is_over(status: str) -> bool:
    return status == LOST or status.startswith("FINISHED:")


class RemoteJob:
    """A job on the server. `status` refreshes its `meta`, from which the properties are read."""

    def __init__(self, admin: Admin, id: str) -> None:
        self.id = id
        self.meta: dict[str, Any] = {}
        self.is_up = False  # the job's process on the server answers
        self.is_answering = False  # the job's process on the server answers, and has our components
        self.is_closing = False  # the job is listed as running, but has no process on the server
        self._admin = admin
        self._has_process = False
        self._logged_in: set[str] = set()
        self._started_at: float | None = None  # when a site was first seen to have started the job
        self._download: Path | None = None
        self._journal_offset = 0
        self._rest = ""
        self._copy: Path | None = None  # the folder that gets the job's journal while the job runs

    @property
    def note(self) -> Note:
        return Note.of(self.meta)

    @property
    def sites(self) -> list[str]:
        """The sites that the job was deployed to."""
        details = (str(each).partition(": ")[0] for each in self.meta.get("job_deploy_detail") or ())
        return [site for site in details if site != SERVER]

    @property
    def has_started(self) -> bool:
        return bool(self.meta.get("start_time"))

    @property
    def postponements(self) -> list[str]:
        """The reason that the server gave each time that it put off starting the job."""
        reasons = (str(each).partition(": ")[2] for each in self.meta.get("schedule_history") or ())
        return [reason for reason in reasons if reason != "scheduled"]

    @property
    def problems(self) -> list[str]:
        """The problems that kept the job from being scheduled or deployed."""
        details = map(str, self.meta.get("job_deploy_detail") or self.postponements[-1:])
        return [each for each in details if not each.endswith(": OK")]

    def status(self) -> str:
        """Refreshes `meta`, and returns NVFlare's status of the job, or LOST if the server was restarted under it."""
        system, self.meta = self._admin.ask(lambda session: (session.get_system_info(), session.get_job_meta(self.id)))
        status, self._logged_in = str(self.meta["status"]), {site.name for site in system.client_info}
        self._has_process = has_process = any(job.job_id == self.id for job in system.job_info)
        self.is_closing = status == "RUNNING" and not has_process
        began = self.meta.get("last_schedule_time") or self.meta["submit_time"]
        restarted = system.server_info.start_time > began and not has_process
        return LOST if restarted and status in ("DISPATCHED", "RUNNING") else status

    def probe(self) -> None:
        """Updates `is_up` and `is_answering`, by asking the job for its statistics once it may be ready."""
        if not self._has_process:
            self.is_up = self.is_answering = False
        elif not self.is_up and self._may_be_ready():
            stats = self._stats()
            self.is_up, self.is_answering = _RUNNER in stats or NAME in stats, NAME in stats

    def _may_be_ready(self) -> bool:
        """Tells whether the job can be asked. The server logs an error for each question that comes too early."""
        if self._started_at is None:
            rows = self._admin.site_rows([site for site in self.sites if site in self._logged_in])
            if any((row.get("job_id"), row["status"]) == (self.id, "started") for row in rows):
                self._started_at = time.monotonic()
            return False
        return time.monotonic() - self._started_at > _HEAD_START_SECONDS

    def _stats(self) -> Any:
        stats = self._admin.try_asking(lambda session: session.show_stats(self.id, SERVER)) or {}
        return stats.get(SERVER, stats)

    def round(self) -> int | None:
        number = self._stats().get(NAME, {}).get("round")
        return number if isinstance(number, int) else None

    def lines(self) -> list[str]:
        """Returns the journal's new lines: from the job while it runs, and then from its download."""
        text = ""
        if self._download and (journal := self._download / "workspace" / JOURNAL_NAME).exists():
            text = journal.read_bytes()[self._journal_offset :].decode("ascii", errors="replace")
        elif self.is_answering and self._has_process:
            text = self._read(JOURNAL_NAME, self._journal_offset)
        self._journal_offset += len(text)
        *whole, self._rest = (self._rest + text).split("\n")
        if not self._download and any(isinstance(parse_record(line), Resumed) for line in whole):
            self._read(HISTORY_NAME, 0)
        return whole

    def copy_journal_to(self, parent: Path) -> None:
        """Has `lines` copy the running job's journal into a subfolder of `parent`. Other jobs' copies are removed."""
        self._copy = parent / self.id
        for other in (path for path in parent.glob("*") if path != self._copy):
            shutil.rmtree(other, ignore_errors=True)

    def drop_copy(self) -> None:
        """Removes the copy of the running job's journal, which lacks the job's end."""
        if self._copy:
            shutil.rmtree(self._copy, ignore_errors=True)

    def _read(self, name: str, offset: int) -> str:
        """Returns a running job's journal or history from `offset` on, and writes that text to the local copy too.

        Commands that share a copy write the same bytes to the same places.
        """
        text, request = "", {"offset": offset, "history": name == HISTORY_NAME}
        while True:
            reply = self._admin.try_asking(lambda session: session.do_app_command(self.id, NAME, request))
            text += (part := (reply or {}).get("text", ""))
            request["offset"] = offset + len(text)
            if len(part) < MOST_JOURNAL_BYTES:
                break
        if text and self._copy:
            with contextlib.suppress(OSError):  # the copy is only for `report`
                self._copy.mkdir(parents=True, exist_ok=True)
                with open(os.open(self._copy / name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    file.seek(offset)
                    file.write(text.encode())
        return text

    def close(self) -> None:
        pass

    def download(self, target: Path, *, required: bool) -> None:
        """Downloads the job's result to `target`, with the error logs of the sites that send theirs.

        A job that never started has nothing to download. The server's refusal is an error only if `required`.
        """
        with self._admin.downloading():
            self._fetch(target, required=required)

    def use_download(self, folder: Path) -> None:
        """Has `lines` and `logs` read from a download that another command has made."""
        self._download = folder

    def _fetch(self, target: Path, *, required: bool) -> None:
        try:
            shutil.move(self._admin.ask(lambda session: session.download_job_result(self.id)), target)
        except RefusedError:
            if required:
                raise
            return
        self._download = target
        for config in target.glob(f"workspace/app_server/*/{ADAPTER_CONFIG}"):
            point_at_base(config.parent)
        parts = self._admin.try_asking(lambda session: session.list_job_components(self.id))
        if parts and (logs := self._admin.try_asking(lambda session: session.download_job_components(self.id))):
            shutil.move(logs, target / "site_logs")

    def logs(self) -> Iterator[tuple[str, str]]:
        """Yields `(site, text)` for each log of an ended job. Only the server's main log says whose process died."""
        if main := self._admin.try_asking(lambda session: session.grep_target(SERVER, None, self.id, "log.txt")):
            yield SERVER, main
        if self._download:
            if (log := self._download / "workspace" / "log.txt").exists():
                yield SERVER, last_output(log)
            for log in sorted(self._download.glob(f"site_logs/{_ERROR_LOG}*")):
                yield log.name.removeprefix(_ERROR_LOG), last_output(log)
