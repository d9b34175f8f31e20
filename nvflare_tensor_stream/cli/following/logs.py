"""Reads NVFlare's logs while they are being written."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from ...system.tracebacks import TRACEBACK

_HEAD = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3}) - (\S+) - ([A-Z]+) - (?:\[(identity=[^\]]*)\] - )?")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_JOB_FRAME = re.compile(r'  File "[^"\n]*/app_([^/"\n]+)/custom/')
_RUNNER_FRAME = re.compile(r'  File "(?:<frozen runpy>|[^"\n]*/(?:runpy|task_script_runner)\.py)".*\n(?:    .*\n)*')
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception|Exit)\b")


class Tail:
    """Reads the new whole lines of a file that may not exist yet, and may be rotated or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO | None = None
        self._rest = b""

    def lines(self) -> list[str]:
        data = self._file.read() if self._file else b""
        try:
            if self._file is None or not os.path.samestat(os.fstat(self._file.fileno()), self.path.stat()):
                replacement = self.path.open("rb")
                data += self._file.read() if self._file else b""
                self.close()
                self._file = replacement
                data += replacement.read()
        except FileNotFoundError:
            pass
        *whole, self._rest = (self._rest + data).split(b"\n")
        return [line.decode(errors="replace") for line in whole]

    def close(self) -> None:
        if self._file:
            self._file.close()


@dataclass
class LogEntry:
    time: float
    site: str
    logger: str
    level: str
    context: str
    message: str


def parse_entries(site: str, lines: list[str]) -> list[LogEntry]:
    entries: list[LogEntry] = []
    for line in lines:
        if head := _HEAD.match(line):
            when = datetime.strptime(head[1], "%Y-%m-%d %H:%M:%S,%f").timestamp()
            entries.append(LogEntry(when, site, head[2], head[3], head[4] or "", line[head.end() :]))
        elif entries:
            entries[-1].message += f"\n{line}"
    return entries


def job_traceback(entry: LogEntry) -> str | None:
    """Returns the traceback in an error entry, if it passes through the job's own code."""
    start = entry.message.find(TRACEBACK)
    if start < 0 or not (entry.logger == "TaskScriptRunner" or _JOB_FRAME.search(entry.message)):
        return None
    return _RUNNER_FRAME.sub("", entry.message[start:]).rstrip()


def printed_traceback(output: str) -> tuple[str, str] | None:
    """Returns the site and traceback of a trainer's error that was printed but never logged, as a failed import is.

    Every site prints to the same output, so other sites' lines may lie between the traceback's lines.
    """
    output = _COLOUR.sub("", output)
    first = _JOB_FRAME.search(output)
    if first is None:
        return None
    kept: list[str] = []
    for line in output[first.start() :].splitlines():
        frame = _JOB_FRAME.match(line)
        if _EXCEPTION.match(line):
            return first[1], _RUNNER_FRAME.sub("", "\n".join([TRACEBACK, *kept, line]))
        if line.startswith("  ") and line not in kept[-3:] and (frame is None or frame[1] == first[1]):
            kept.append(line)
    return None


def last_output(path: Path, limit: int = 1 << 20) -> str:
    """Returns the last `limit` bytes of a file, as text."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - limit))
        return file.read().decode(errors="replace")
