"""This process's memory, as the journal reports it, and how much it may have."""

import contextlib
from pathlib import Path

import psutil

from . import cgroups

_peak = 0


def anonymous_bytes() -> int:
    """Resident memory that is not backed by a file, which is what the kernel cannot take back."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                return int(line.split()[1]) * 1024
    return int(psutil.Process().memory_info().rss)


def limit_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or in a container the least that any cgroup above this process allows."""
    limits = [int(psutil.virtual_memory().total)]
    for folder in cgroups.folders("memory", root):
        limits += cgroups.numbers(folder, "memory.max") + cgroups.numbers(folder, "memory.limit_in_bytes")
    return min(limits)


def peak_bytes() -> int:
    """The most that `anonymous_bytes` has been at any call of this. Transfers call it as they start and end."""
    global _peak
    _peak = max(_peak, anonymous_bytes())
    return _peak
