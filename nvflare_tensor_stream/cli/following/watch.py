"""Follows a running job, and judges it by its journal.

The simulator exits 0 after some failures and waits for ever after others, so its status alone proves nothing. The logs
are read only for what a journal cannot know: a site's traceback, a process that has died, and who stopped the job.
"""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ...journal import (
    Aborting,
    Ended,
    Failure,
    Kept,
    Record,
    Round,
    Started,
    StopRequest,
    Timing,
    parse_record,
    was_aborted,
)
from ...system.tracebacks import TRACEBACK, TracebackReader, exception_line
from .display import Display
from .logs import LogEntry, Tail, job_traceback, last_output, parse_entries, printed_traceback

SERVER = "server"
_WORKER_LOST = re.compile(r"(?:Communication error with|Subprocess died for) client ([^\s:,]+)")
_SITE_LOST = re.compile(r"Failing job \S+ due to reported failure from (\S+): ")
_SERVER_LOST = re.compile(r"Job: \S+ child process exit with return code")
_NO_FAULT = re.compile(
    # A site was still at work when its round or the job ended.
    r"no longer waits for this task|(request|ask) to abort|abort_signal_triggered|fire abort event|"
    # A question from `submit` came as the job's process was starting or ending.
    r"STP=(app_command|show_stats|get_run_info)|Failed to show_stats|sending app command|no attribute 'get_widget'"
)
_STOPPED = "Stop the job run: "
DIED = "its process died, as it would if it crashed or ran out of memory"
_PANIC = "Aborting current RUN due to FATAL_SYSTEM_ERROR received: "


class Lines(Protocol):
    """A source of a journal's new lines: a `Tail` or a `RemoteJob`."""

    def lines(self) -> list[str]: ...

    def close(self) -> None: ...


class JobWatch:
    """Reads a job's journal and logs, passes them to the display, and keeps the facts that the job is judged by."""

    def __init__(
        self, display: Display, logs: Iterable[tuple[str, Path]], journal: Lines, output: Path, since: float = 0.0
    ) -> None:
        """Watches `logs`, which are pairs of a site and a file. Entries from before `since` belong to other jobs."""
        self.display = display
        self.errors = 0
        self._first_errors: dict[str, str] = {}  # by site
        # This is when the job became certain to fail, by the monotonic clock.
        self.doomed_at: float | None = None
        self.first_round: int | None = None
        self.last_kept: int | None = None  # the last round that the resume folder has
        self.site_lost: str | None = None  # the first site whose job process died
        self.server_exited = False
        self.was_told_to_stop = False  # an admin aborted the job
        self.was_asked_to_stop = False  # `submit --stop` asked the job to end after a round
        self._logs = [(site, Tail(path)) for site, path in logs]
        self._journal = journal
        self._since = since
        self._output = output
        self._causes: list[str] = []
        self._raised: set[tuple[str, str]] = set()
        self._relayed: dict[str, TracebackReader] = defaultdict(TracebackReader)
        self._failures: list[Failure] = []
        self._status: str | None = None  # the job's status by its journal; None without a journal
        self._aborts: list[Record] = []

    @property
    def first_error(self) -> str | None:
        return next((f"{site}: {text}" for site, text in self._first_errors.items()), None)

    @property
    def was_aborted(self) -> bool:
        return was_aborted([*self._aborts, *self._failures])

    @property
    def has_journal(self) -> bool:
        return self._status is not None

    def poll(self, texts: Iterable[tuple[str, str]] = ()) -> None:
        """Reads what is new in the logs and the journal, and then `texts`, which are pairs of a site and its log.

        The texts come from another machine, so their times are in that machine's time zone.
        """
        # The logs are read first: once they show a new round, the journal holds all of the last round.
        entries = [entry for site, tail in self._logs for entry in parse_entries(site, tail.lines())]
        events: list[LogEntry | Record] = [entry for entry in entries if entry.time >= self._since]
        events += filter(None, map(parse_record, self._journal.lines()))
        fetched = [entry for site, text in texts for entry in parse_entries(site, text.splitlines())]
        for event in (*sorted(events, key=_time), *sorted(fetched, key=_time)):
            if isinstance(event, LogEntry):
                self._read_entry(event)
            else:
                self._read_record(event)

    def close(self) -> None:
        self._journal.close()
        for _, tail in self._logs:
            tail.close()

    def failed(self) -> bool:
        """Tells whether a job that is over has a journal which does not say that it finished."""
        return self._status not in (None, "finished")

    def note_round(self, number: int | None) -> None:
        """Notes the round that is under way. It is all that an admin who may not read the journal learns."""
        if number is not None:
            self._note_begun(number)
            self.last_kept = self.last_kept if number == self.first_round else number - 1
            self.display.announce(f"round {number} is under way")

    def is_lasting(self) -> bool:
        """Tells whether the server stopped the job for a cause that would recur, such as a setting or a full disk."""
        if not (fatal := next((each for each in self._failures if each.fatal), None)):
            return False
        if fatal.passing is None:  # an older journal does not say, but a site's failure would have its own record
            return len(self._failures) == 1
        return not fatal.passing

    def cause(self) -> str | None:
        """Returns the likeliest cause of a failure, or None. It may also show a traceback that was never logged."""
        if not self._raised and (printed := printed_traceback(last_output(self._output))):
            site, traceback = printed
            if not self._causes and "in <module>" in traceback:
                self._show_traceback(site, traceback)
        lost = self.site_lost and f"{self.site_lost}: {self._first_errors.get(self.site_lost, DIED)}"
        failure = next((f"{each.site}: {each.message}" for each in self._failures), None)
        return next(iter(self._causes), None) or failure or lost or self.first_error

    def _note_begun(self, round: int) -> None:
        self.first_round = round if self.first_round is None else min(self.first_round, round)

    def _doom(self) -> None:
        self.doomed_at = self.doomed_at or time.monotonic()

    def _read_record(self, record: Record) -> None:
        if isinstance(record, Failure):
            self._failures.append(record)
            if record.fatal:
                self._causes.append(record.message)
                self._status = "failed"
                self._doom()
        elif isinstance(record, Kept):
            self.last_kept = record.round
        elif isinstance(record, Started):
            self._status = "running"
        elif isinstance(record, StopRequest):
            self.was_asked_to_stop = True
        elif isinstance(record, Aborting):
            self._aborts.append(record)
        elif isinstance(record, Round) and self.doomed_at is None:
            self._note_begun(record.round)
            self.display.begin_round(record.round, record.time)
        elif isinstance(record, Timing) and self.doomed_at is None:
            self.display.end_round(record.time)
        elif isinstance(record, Ended):
            self._aborts.append(record)
            self._status = "failed" if self._status == "failed" else record.status
            if self.failed():
                self._doom()
            else:
                self.display.end_round(record.time)
                self.display.stage = "finishing"
        self.display.add(record)

    def _read_entry(self, entry: LogEntry) -> None:
        if entry.site == SERVER:
            self._read_server(entry)
        # A trainer in a process of its own has its output logged a line at a time.
        if entry.logger == "ExternalProcessBackend" and (printed := self._relayed[entry.site].read(entry.message)):
            self._show_traceback(entry.site, printed)
        if entry.level not in ("ERROR", "CRITICAL") or _NO_FAULT.search(entry.message):
            return
        self.errors += 1
        if traceback := job_traceback(entry):
            self._show_traceback(entry.site, traceback)
        text = exception_line(entry.message) if entry.message.startswith(TRACEBACK) else entry.message
        text = text.removeprefix(_PANIC).strip().partition("\n")[0]
        self._first_errors.setdefault(entry.site, text)

    def _read_server(self, entry: LogEntry) -> None:
        if entry.logger == "SimulatorClientRunner" and entry.level == "ERROR":
            if self._status != "finished":
                lost = _WORKER_LOST.match(entry.message)
                self._causes.append(f"{lost[1]}: {DIED}" if lost else entry.message)
                self._doom()
        elif lost := _SITE_LOST.match(entry.message):
            self.site_lost = self.site_lost or lost[1]
            self._doom()
        elif _SERVER_LOST.match(entry.message):
            self.server_exited = True
            # The server's job process also exits this way after any failure that it has reported.
            if self.doomed_at is None and (self._status == "running" or self.first_error is None):
                self._causes.append(f"{SERVER}: {DIED}")
                self._doom()
        elif entry.message.startswith(_STOPPED):
            self.was_told_to_stop = True

    def _show_traceback(self, site: str, traceback: str) -> None:
        exception = exception_line(traceback)
        if (site, exception) in self._raised:
            return
        if any(exception == earlier for _, earlier in self._raised):
            self.display.say(f"{site} raised the same error", "bold red")
        else:
            self.display.say(f"{site} raised an error:", "bold red")
            self.display.say(traceback)
        self._raised.add((site, exception))
        self._causes.append(f"{site}: {exception}")


@dataclass(frozen=True)
class Outcome:
    """How a job ended, and where its results are."""

    watch: JobWatch
    results: Path  # the server's job folder
    refusal: str | None  # NVFlare's own word that the job failed
    known_cause: str | None = None  # a cause of failure that is surer than any in the logs

    def cause(self) -> str | None:
        """Returns why the job failed, or None if it finished."""
        if not (self.known_cause or self.refusal or self.watch.failed()):
            return None
        return self.known_cause or self.watch.cause() or self.refusal or "it ended before its workflow did"


def _time(event: LogEntry | Record) -> float:
    return event.time
