"""The send loop, which serves both directions: tensors in, chunks out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from ..errors import PeerError
from ..options import Options
from ..scratch.folder import keeping_files_open
from ..system import collector
from ..system.workers import Workers
from ..wire.message import MESSAGE_OVERHEAD
from ..wire.records import Cutter, Entry, Kind, Method, Record
from .link.meter import Meter


class Attempt(NamedTuple):
    """One way to send a tensor."""

    entry: Entry
    frames: Iterable[Any]  # None stands for a frame that does not exist yet, and ends the chunk
    checksum: Callable[[], bytes | None]  # called after the last frame. None gives up, and another attempt follows


class _Queued(NamedTuple):
    prepare: Callable[[], Iterable[Attempt]]
    nbytes: int


class Sender:
    """Turns tensors into chunks. The pool prepares a few tensors ahead, and `cut` makes their attempts in order."""

    def __init__(self, meter: Meter, workers: Workers) -> None:
        self._meter = meter
        self._workers = workers
        self._queue: deque[_Queued] = deque()
        self._records: Iterator[Record | None] | None = None
        self._cutter = Cutter()

    def add(self, prepare: Callable[[], Iterable[Attempt]], nbytes: int) -> None:
        """Queues a tensor. With an `nbytes` of 0, it is prepared only once all before it are sent."""
        self._queue.append(_Queued(prepare, nbytes))

    @collector.paused()
    @keeping_files_open()
    def cut(self, room: int) -> tuple[list[Any], bool]:
        """Returns the next chunk, and whether nothing is left to send after it."""
        self._records = self._records or _records(self._queue, self._meter, self._workers)
        chunk, drained = self._cutter.cut(self._records, room)
        if drained:
            self._records = None
        return chunk, drained

    def close(self) -> None:
        """Lets go of the tensors at once, which a half-finished stream would otherwise hold in a cycle."""
        self._queue.clear()
        self._records, self._cutter = None, Cutter()


def check_room(nbytes: int, options: Options) -> None:
    if nbytes > options.chunk_bytes - MESSAGE_OVERHEAD:
        raise PeerError("more than a chunk was asked for at once")


def _records(queue: deque[_Queued], meter: Meter, workers: Workers) -> Iterator[Record | None]:
    while queue:
        queued = iter(lambda: queue.popleft() if queue else None, None)
        for attempts in workers.map(lambda tensor: tensor.prepare(), queued, attrgetter("nbytes")):
            for attempt in attempts:
                yield from records_of(attempt, meter)


def records_of(attempt: Attempt, meter: Meter) -> Iterator[Record | None]:
    """Yields an attempt's records, and None wherever its next frame does not exist yet."""
    entry = attempt.entry
    yield Kind.ENTRY, entry.pack()
    meter.note_entry(entry)
    pieces = entry.form.pieces()
    for frame in attempt.frames:
        if frame is None:
            yield None
            continue
        yield Kind.FRAME, frame
        meter.note_frame(entry, next(pieces)[1], len(frame))
    if (checksum := attempt.checksum()) is not None:
        if entry.plan.method != Method.FRAMES:
            meter.advance(entry.form.nbytes, skipped=True)
        yield Kind.CHECKSUM, checksum
