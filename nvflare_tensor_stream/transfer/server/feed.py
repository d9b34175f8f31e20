"""The tensors that are offered ahead in one round, and one site's stream of them.

A pull never waits here. It takes what is ready, since a waiting site would hold one of NVFlare's threads for as long
as the slowest site trains.
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...errors import PeerError, TaskOver
from ...options import Options
from ...scratch.folder import keeping_files_open
from ...wire.calls import DOWN, Call, Chunk, Pull, Reply, Request
from ...wire.records import Cutter, Entry, Reason, Record
from ..encoding import Loss
from ..link.host import Host
from ..link.meter import Meter
from ..sending import Attempt, check_room, records_of
from .sources import Assignment


class Frames(Protocol):
    """A tensor's frames, as far as they have been made."""

    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> Any: ...


@dataclass
class Offer:
    """One tensor that is offered ahead. Sites are sent its frames while later frames are still being made."""

    name: str
    entry: Entry
    frames: Frames = ()
    is_settled: bool = False  # the offer has all its frames, or has been given up
    digest: bytes | None = None  # the digest of what a site then holds. None if the offer has been given up
    reason: Reason = Reason.SPARED
    loss: Loss | None = None


@dataclass
class Feed:
    offers: list[Offer] = field(default_factory=list)
    is_ended: bool = False  # no offer will be added
    is_withdrawn: bool = False  # the round has failed or has become the last, so nothing more is sent


class Stream:
    """One site's stream of a feed. It outlasts the site's task, so that a site that finishes early goes on fetching."""

    def __init__(self, assignment: Assignment, feed: Feed, options: Options) -> None:
        self.assignment, self.feed = assignment, feed
        self.token = secrets.token_urlsafe(16)
        self.meter = Meter(DOWN, 0)
        self.offers: dict[str, Offer] = {}  # the offers that this stream has carried whole
        self._options = options
        self._host = Host(self._pull, options.timeout)
        self._cutter = Cutter()
        self._records: Iterator[Record | None] = _records(feed, self.meter, self.offers)

    def answer(self, direction: str, request: Request, call: Call) -> Reply:
        return self._host.answer(request, call)

    def count(self, direction: str, wire_bytes: int) -> None:
        self.meter.count(wire_bytes)

    def close(self) -> None:
        self._host.close()

    @keeping_files_open()
    def _pull(self, call: Call) -> Reply:
        if not isinstance(call, Pull) or call.wants:
            raise PeerError("what goes ahead can only be pulled, and cannot be chosen")
        check_room(call.room, self._options)
        is_ended = self.feed.is_ended  # read before the cut, so that no offer can come in between
        data, drained = ([], True) if self.feed.is_withdrawn else self._cutter.cut(self._records, call.room)
        if is_ended and drained and not data:
            raise TaskOver("nothing more goes ahead")
        return Chunk(drained, data)


def _records(feed: Feed, meter: Meter, carried: dict[str, Offer]) -> Iterator[Record | None]:
    for number in itertools.count():
        while number == len(feed.offers):
            yield None
        offer = feed.offers[number]
        yield from records_of(_attempt(offer), meter)
        if offer.digest:
            carried[offer.name] = offer


def _attempt(offer: Offer) -> Attempt:
    def frames() -> Iterator[Any]:
        sent = 0
        while not offer.is_settled or (offer.digest and sent < len(offer.frames)):
            if sent < len(offer.frames):
                yield offer.frames[sent]
                sent += 1
            else:
                yield None

    return Attempt(offer.entry, frames(), lambda: offer.digest)
