"""One transfer's figures."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ...codecs.base import FLOATS
from ...policy.plan import MIN_LOSSY_VALUES
from ...wire.records import Entry

PROGRESS_SECONDS = 5.0


@dataclass
class Meter:
    direction: str  # "down" to the client, or "up" to the server
    raw_bytes: int
    on_progress: Callable[[Meter], None] = field(default=lambda meter: None, repr=False)
    done_bytes: int = 0
    skipped_bytes: int = 0
    wire_bytes: int = 0
    ahead_bytes: int = 0  # the part of `wire_bytes` that crossed before the task
    retries: int = 0
    error: float = 0.0
    site_peak_bytes: int = 0
    site_disk_bytes: int = 0
    fallbacks: dict[str, int] = field(default_factory=dict)  # known only at the server
    frame_bytes: Counter[str] = field(default_factory=Counter)  # the bytes of frames, by `Plan.purpose`
    # The next two count frame bytes and values, by purpose, of the tensors whose type and size a lossy codec can take.
    quantisable_bytes: Counter[str] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)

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

    def note_entry(self, entry: Entry) -> None:
        if entry.preamble:
            self.frame_bytes[entry.plan.purpose] += len(entry.preamble)

    def note_frame(self, entry: Entry, piece_bytes: int, frame_bytes: int) -> None:
        form, purpose = entry.form, entry.plan.purpose
        self.frame_bytes[purpose] += frame_bytes
        if form.element in FLOATS and form.count >= MIN_LOSSY_VALUES:
            self.quantisable_bytes[purpose] += frame_bytes
            self.values[purpose] += piece_bytes // form.width
        self.advance(piece_bytes)

    def absorb(self, ahead: Meter, used_bytes: int) -> None:
        """Adds what was sent ahead of this download. `used_bytes` of its tensors came ahead, so were not skipped."""
        self.ahead_bytes = ahead.wire_bytes
        self.wire_bytes += ahead.wire_bytes
        self.skipped_bytes -= used_bytes
        self.frame_bytes += ahead.frame_bytes
        self.quantisable_bytes += ahead.quantisable_bytes
        self.values += ahead.values

    def count(self, wire_bytes: int) -> None:
        with self._lock:
            self.wire_bytes += wire_bytes

    def stop(self) -> None:
        self._end = time.monotonic()
