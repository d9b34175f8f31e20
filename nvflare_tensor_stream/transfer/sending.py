"""The send loop, which serves both directions: tensors in, chunks out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..scratch.folder import keeping_files_open
from ..system import collector
from ..wire.records import Cutter, Entry, Kind, Method, Record
from .link.meter import Meter


class Parcel(NamedTuple):
    """One attempt to send a tensor."""

    entry: Entry
    frames: Iterable[Any]
    seal: Callable[[], bytes | None]  # called after the last frame. None gives up, and another parcel is made


class Sender:
    """It does no work ahead: a tensor is planned, and a frame is made, only when a chunk has room for it."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._queue: deque[Callable[[], Parcel]] = deque()
        self._records: Iterator[Record] | None = None
        self._cutter = Cutter()

    def add(self, make_parcel: Callable[[], Parcel]) -> None:
        self._queue.append(make_parcel)

    @collector.paused()
    @keeping_files_open()
    def cut(self, room: int) -> tuple[list[Any], bool]:
        """The next chunk, and whether nothing is left to send after it."""
        self._records = self._records or _records(self._queue, self._meter)
        chunk, drained = self._cutter.cut(self._records, room)
        if drained:
            self._records = None
        return chunk, drained

    def close(self) -> None:
        """Lets go of the tensors at once, which a half-finished stream would otherwise hold in a cycle."""
        self._queue.clear()
        self._records, self._cutter = None, Cutter()


def _records(queue: deque[Callable[[], Parcel]], meter: Meter) -> Iterator[Record]:
    while queue:
        entry, frames, seal = queue[0]()
        yield Kind.ENTRY, entry.pack()
        pieces, purpose = entry.form.pieces(), entry.purpose
        for frame in frames:
            yield Kind.FRAME, frame
            meter.frame_bytes[purpose] += len(frame)
            meter.advance(next(pieces)[1])
        if (digest := seal()) is not None:
            queue.popleft()
            if entry.method != Method.FRAMES:
                meter.advance(entry.form.nbytes, skipped=True)
            yield Kind.SEAL, digest
