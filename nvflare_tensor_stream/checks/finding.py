"""Defines `Finding`, which every check reports, and finds the name that a misspelt one was meant to be."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..system.text import printable


@dataclass(frozen=True)
class Finding:
    """A problem in a job's file, and its fix.

    An error is certain. A warning depends on the sites or on intent. A note says what was not checked.
    """

    severity: Literal["error", "warning", "note"]
    file: Path
    problem: str
    fix: str

    @property
    def is_error(self) -> bool:
        return self.severity == "error"

    def __str__(self) -> str:
        return printable(f"{self.file}: {self.severity}: {self.problem}") + "\n  fix: " + printable(self.fix)


def nearest(name: str, names: Iterable[str], cutoff: float = 0.7) -> str | None:
    by_lower = {candidate.lower(): candidate for candidate in names}
    return next((by_lower[match] for match in difflib.get_close_matches(name.lower(), by_lower, 1, cutoff)), None)
