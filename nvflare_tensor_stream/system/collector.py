"""Runs Python's cycle collector when that frees a model, and keeps the collector out of the way otherwise."""

import contextlib
import ctypes
import gc
import threading
from collections.abc import Iterator

# A collection can take a tenth of a second, so small models wait until they have added up.
_WORTH_COLLECTING_BYTES = 32 << 20
# A round with a site or two at work makes about this many objects per tensor. Nearly all end without a collection.
_OBJECTS_PER_TENSOR = 64

_garbage = 0
_usual_thresholds: tuple[int, ...] | None = None
_pauses = 0
_was_enabled = False
_lock = threading.RLock()


def note_garbage(nbytes: int) -> None:
    global _garbage
    with _lock:
        _garbage += nbytes


def collect(*, however_little: bool = False) -> None:
    """Runs a full collection once `note_garbage` has counted enough bytes, or with `however_little` any at all.

    NVFlare's contexts and messages form cycles, which pin whole models and their files until a full collection.
    """
    global _garbage
    with _lock:
        if _garbage < (1 if however_little else _WORTH_COLLECTING_BYTES):
            return
        _garbage = 0
    gc.collect()
    trim()


def collect_young() -> None:
    """Frees the cycles that were made lately. It is quick, since it looks at each object only once."""
    gc.collect(1)


def trim() -> None:
    """Returns freed memory to the system. malloc keeps some for each of NVFlare's threads that has held a message."""
    with contextlib.suppress(AttributeError, OSError):  # only glibc has malloc_trim
        ctypes.CDLL(None).malloc_trim(0)


def allow_for(tensors: int) -> None:
    """Raises the collector's threshold, so that the objects that describe this many tensors set off no collection.

    The threshold stays raised until `restore`, which must come before a trainer runs.
    """
    global _usual_thresholds
    with _lock:
        young, *older = gc.get_threshold()
        if 0 < young < _OBJECTS_PER_TENSOR * tensors:
            _usual_thresholds = _usual_thresholds or (young, *older)
            gc.set_threshold(_OBJECTS_PER_TENSOR * tensors, *older)


def restore() -> None:
    global _usual_thresholds
    with _lock:
        gc.set_threshold(*(_usual_thresholds or gc.get_threshold()))
        _usual_thresholds = None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turns the collector off for a block that makes many lasting objects, which it would scan again and again."""
    global _pauses, _was_enabled
    with _lock:
        if not _pauses:
            _was_enabled = gc.isenabled()
            gc.disable()
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            if not _pauses and _was_enabled:
                gc.enable()
