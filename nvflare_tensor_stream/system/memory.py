"""Measures the memory of this process and of a trainer's, for the journal, and finds this process's limit."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from . import cgroups

_LEAST_PAUSE_SECONDS = 0.5
_peak = 0


def anonymous_bytes() -> int:
    """Returns this process's resident memory that no file backs, which is what the kernel cannot take back."""
    return _figure(Path("/proc/self/status"), b"RssAnon:") or int(psutil.Process().memory_info().rss)


def tree_bytes(pid: int) -> int:
    """Returns the anonymous memory of a process and its descendants. A page that forked workers share counts once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            total += _figure(Path(f"/proc/{process.pid}/smaps_rollup"), b"Pss_Anon:")
    return total


@contextlib.contextmanager
def watching(pid: int, note: Callable[[int], None]) -> Iterator[None]:
    """Passes `tree_bytes` to `note` during the block and after it. The longer a reading takes, the rarer they are."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.is_set():
            start = time.monotonic()
            note(tree_bytes(pid))
            ended.wait(max(_LEAST_PAUSE_SECONDS, 100 * (time.monotonic() - start)))

    threading.Thread(target=watch, name="tensor_stream", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
    note(tree_bytes(pid))


def limit_bytes(root: Path = Path("/")) -> int:
    """Returns the machine's memory, or in a container the least that any cgroup above this process allows."""
    limits = [int(psutil.virtual_memory().total)]
    for folder in cgroups.folders("memory", root):
        limits += cgroups.numbers(folder, "memory.max") + cgroups.numbers(folder, "memory.limit_in_bytes")
    return min(limits)


def peak_bytes() -> int:
    """Samples `anonymous_bytes`, and returns the largest sample so far. Transfers call this as they start and end."""
    global _peak
    _peak = max(_peak, anonymous_bytes())
    return _peak


def _figure(file: Path, label: bytes) -> int:
    """Returns in bytes the figure after `label` in a /proc file, or 0 if the system does not give it."""
    with contextlib.suppress(OSError, IndexError):
        return int(file.read_bytes().partition(b"\n" + label)[2].split()[0]) * 1024
    return 0
