"""Tells whether this process is getting anywhere, or is stuck, as it is on a disk that hangs."""

from __future__ import annotations

import time

# A process that only waits, and answers questions about its progress, uses far less than this share of a core.
_BUSY_SHARE = 0.1
_beats = [0]


def beat() -> None:
    """Notes that a small piece of work is done."""
    _beats[0] += 1


class Pulse:
    def __init__(self) -> None:
        self._moved = _reading()  # the reading at which work was last seen

    def still_seconds(self) -> float:
        """Returns the seconds since a call of this method last saw a `beat`, or the process busy on a CPU."""
        (beats, used, then), now = self._moved, _reading()
        if now[0] != beats or now[1] - used > _BUSY_SHARE * max(now[2] - then, 0.5):
            self._moved = now
        return now[2] - self._moved[2]


def _reading() -> tuple[int, float, float]:
    return _beats[0], time.process_time(), time.monotonic()
