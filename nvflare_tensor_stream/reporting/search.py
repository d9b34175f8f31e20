"""Finds the journals in or under a folder."""

from __future__ import annotations

import os
from collections import deque
from pathlib import Path

from ..journal import (
    JOURNAL_NAME,
)

# The search is bounded, so that naming a home folder by mistake is answered at once.
_MAX_DEPTH = 7
_MAX_FOLDERS = 5000


def find_journal(workspace: Path) -> Path | None:
    """Returns the journal in or under a folder. If there are several, it returns the one last written."""
    return next(iter(journals_in(workspace)), None)


def journals_in(workspace: Path) -> list[Path]:
    if workspace.is_file():
        return [workspace.resolve()] if workspace.suffix == ".jsonl" else []
    found: set[Path] = set()
    folders = deque([(workspace, 0)])
    for _ in range(_MAX_FOLDERS):
        if not folders:
            break
        folder, depth = folders.popleft()
        try:
            if (folder / JOURNAL_NAME).is_file():
                found.add(folder.resolve() / JOURNAL_NAME)
            elif depth < _MAX_DEPTH:
                with os.scandir(folder) as entries:
                    folders += [(Path(e.path), depth + 1) for e in entries if e.is_dir() and e.name[0] != "."]
        except OSError:  # the folder is unreadable, or a running job has removed it
            continue
    return sorted(found, key=_modified, reverse=True)


def _modified(file: Path) -> float:
    try:
        return file.stat().st_mtime
    except OSError:
        return 0.0
