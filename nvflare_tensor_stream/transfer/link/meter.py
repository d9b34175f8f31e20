"""One transfer's figures."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

PROGRESS_SECONDS = 5.0


@dataclass
class Meter:
    direction: str  # "down" to the client, or "up" to the server
    raw_bytes: int
    on_progress: Callable[[Meter], None] = field(repr=False)
    done_bytes: int = 0
    skipped_bytes: int = 0
    wire_bytes: int = 0
    retries: int = 0
    error: float = 0.0
    site_peak_bytes: int = 0
    fallbacks: dict[str, int] = field(default_factory=dict)  # known only at the server
    frame_bytes: Counter[str] = field(default_factory=Counter)  # by `Entry.purpose`

    def __post_init__(self) -> None:
        self._start = self._reported = time.monotonic()
        self._end: float | None = None
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return (self._end or time.monotonic()) - self._start

    def advance(self, nbytes: int, *, skipped: bool = False) -> None:
        with self._lock:
            self.done_bytes = min(self.done_bytes + nbytes, self.raw_bytes)
            self.skipped_bytes += nbytes if skipped else 0
            due = time.monotonic() - self._reported >= PROGRESS_SECONDS and self.done_bytes < self.raw_bytes
            if due:
                self._reported = time.monotonic()
        if due:
            self.on_progress(self)

    def count(self, wire_bytes: int) -> None:
        with self._lock:
            self.wire_bytes += wire_bytes

    def stop(self) -> None:
        self._end = time.monotonic()
