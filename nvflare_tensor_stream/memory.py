"""This process's memory: measuring it, and handing back what a finished task used."""

import contextlib
import ctypes
import gc
import threading
from pathlib import Path

import psutil

_peak = 0
_garbage = 0
_lock = threading.Lock()
# A collection can take a tenth of a second, so small models wait until they have added up.
_WORTH_COLLECTING_BYTES = 32 << 20


def anonymous_bytes() -> int:
    """Resident memory that is not backed by a file, which is what the kernel cannot take back."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                return int(line.split()[1]) * 1024
    return int(psutil.Process().memory_info().rss)


def peak_bytes() -> int:
    """The most that `anonymous_bytes` has been at any call of this. Transfers call it as they start and end."""
    global _peak
    _peak = max(_peak, anonymous_bytes())
    return _peak


def note_garbage(nbytes: int) -> None:
    global _garbage
    with _lock:
        _garbage += nbytes


def set_aside_startup() -> None:
    """Has collections pass over what exists now, which is mostly imported code. They then take a tenth of the time."""
    gc.freeze()


def end_setting_aside() -> None:
    gc.unfreeze()


def collect() -> None:
    """NVFlare's contexts and messages form cycles, which pin whole models until a full collection."""
    global _garbage
    with _lock:
        if _garbage < _WORTH_COLLECTING_BYTES:
            return
        _garbage = 0
    gc.collect()
    with contextlib.suppress(AttributeError, OSError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
