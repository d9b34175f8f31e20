"""Whether this process has CPU time to spare."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

import psutil

_SAMPLE_SECONDS = 0.25
# In CPUs. With the GIL, a process that uses this much keeps its own threads waiting.
_MOST_OWN = 0.7
_LEAST_IDLE = min(0.7, 0.35 * (os.cpu_count() or 1))


class _Sample(NamedTuple):
    time: float
    own: float
    idle: float
    busy: bool  # since the one before


_last: _Sample | None = None


def is_busy() -> bool:
    """Of late. It is cheap enough to ask for each message, from any thread."""
    global _last
    last, now = _last, time.monotonic()
    if last and now - last.time < _SAMPLE_SECONDS:
        return last.busy
    own, idle = time.process_time(), psutil.cpu_times().idle
    busy = last and (
        own - last.own > _MOST_OWN * (now - last.time) or idle - last.idle < _LEAST_IDLE * (now - last.time)
    )
    _last = _Sample(now, own, idle, bool(busy))
    return bool(busy)
