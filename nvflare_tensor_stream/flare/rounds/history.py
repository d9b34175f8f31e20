"""Carries the journal from one job of a run to the next, so that the last one's report covers the whole run."""

from __future__ import annotations

import itertools
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ...errors import ConfigError
from ...journal import HISTORY_NAME, Aborting, Journal, Kept, Resumed, Started, parse_record, was_aborted
from ...submission import SERVER_KILLED
from ...system.documents import lines
from ...transfer.link.threads import in_thread

_CHECK_SECONDS = 0.2


class History:
    def __init__(self, journal: Journal, why: str) -> None:
        self._journal = journal
        self._why = why
        self._ended = threading.Event()

    def watch(self, is_aborted: Callable[[], bool]) -> None:
        """Records an abort as soon as it comes, until `close`."""

        def wait() -> None:
            while not is_aborted():
                if self._ended.wait(_CHECK_SECONDS):
                    return
            self._journal.try_adding(Aborting(time.time()))

        in_thread(wait)

    def close(self) -> None:
        self._ended.set()

    def start(self, folder: Path) -> None:
        """Begins the history of a new run."""
        (folder / HISTORY_NAME).unlink(missing_ok=True)
        self._follow(folder / HISTORY_NAME)

    def check_was_not_aborted(self, folder: Path) -> None:
        """Raises if `submit` believed that the last job was killed, when in fact a person had aborted it."""
        if self._why != SERVER_KILLED or not (folder / HISTORY_NAME).exists():
            return
        records = list(map(parse_record, lines(folder / HISTORY_NAME)))
        if was_aborted(list(itertools.takewhile(lambda each: not isinstance(each, Started), reversed(records)))):
            raise ConfigError("the job before this one was aborted. To go on with it, submit it again")

    def resume(self, folder: Path, round: int) -> None:
        """Copies the earlier jobs' history beside this job's journal, and continues it in the resume folder."""
        if (folder / HISTORY_NAME).exists():
            shutil.copyfile(folder / HISTORY_NAME, self._journal.path.with_name(HISTORY_NAME))
        self._follow(folder / HISTORY_NAME)
        self._journal.try_adding(Resumed(time.time(), round, self._why))

    def kept(self, round: int) -> None:
        self._journal.try_adding(Kept(time.time(), round))

    def _follow(self, file: Path) -> None:
        file.touch(0o600)
        self._journal.copy_to(file)
