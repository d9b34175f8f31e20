"""This process's memory, as the journal reports it, and how much it may have."""

import contextlib
from pathlib import Path

import psutil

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
    lines = []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group = Path(path.lstrip("/"))
        # A container may be told the host's path for the group that it sees at the top.
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # it is not there, or says "max"
                limits.append(int((root / "sys/fs/cgroup" / mount / folder / name).read_text()))
    return min(limits)


def peak_bytes() -> int:
    """The most that `anonymous_bytes` has been at any call of this. Transfers call it as they start and end."""
    global _peak
    _peak = max(_peak, anonymous_bytes())
    return _peak
