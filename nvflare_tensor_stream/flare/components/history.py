"""Carries the journal from one job of a run to the next, so that the last one's report covers the whole run."""

from __future__ import annotations

import shutil
import time
from pathlib import Path

from ...journal import HISTORY_NAME, Journal, Kept, Resumed


class History:
    def __init__(self, journal: Journal, why: str) -> None:
        self._journal = journal
        self._why = why

    def start(self, folder: Path) -> None:
        """Of a new run."""
        (folder / HISTORY_NAME).unlink(missing_ok=True)
        self._follow(folder / HISTORY_NAME)

    def resume(self, folder: Path, round: int) -> None:
        if (folder / HISTORY_NAME).exists():
            shutil.copyfile(folder / HISTORY_NAME, self._journal.path.with_name(HISTORY_NAME))
        self._follow(folder / HISTORY_NAME)
        self._journal.try_adding(Resumed(time.time(), round, self._why))

    def kept(self, round: int) -> None:
        self._journal.try_adding(Kept(time.time(), round))

    def _follow(self, file: Path) -> None:
        file.touch(0o600)
        self._journal.copy_to(file)
