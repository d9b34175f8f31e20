"""A job's state of sending ahead: the round's next model, the sites' streams of it, and whether it was right."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection

from ...options import Options
from ...system.workers import workers
from .download import ServedDownload
from .feed import Stream
from .next_model import NextModel
from .replicas import Replicas
from .sources import Assignment


class Ahead:
    def __init__(self, replicas: Replicas, options: Options) -> None:
        # This says whether tasks have carried the models that the fold made. It starts as None, and False is final.
        self.has_foreseen_rightly: bool | None = None
        self._replicas, self._options = replicas, options
        self._next: NextModel | None = None
        self._foreseen: dict[str, bytes] = {}  # the digests that the current task's tensors should have
        self._streams: dict[str, Stream] = {}  # the open streams, by their tokens
        self._is_withdrawn = False
        self._lock = threading.Lock()

    def begin_round(self, sites: Collection[str], takers: Collection[str], may_send: Callable[[], bool]) -> NextModel:
        self._next = NextModel(sites, takers, self._replicas, workers(self._options.threads), may_send)
        self._next.feed.is_withdrawn |= self._is_withdrawn
        return self._next

    def withdraw(self) -> None:
        """Sends nothing more ahead, because the current round has become the job's last."""
        self._is_withdrawn = True
        if model := self._next:
            model.feed.is_withdrawn = True

    def end_round(self, *, failed: bool) -> None:
        """Lets only this round's streams go on, until their sites come for the next task."""
        ended, self._next = self._next, None
        if ended:
            ended.feed.is_withdrawn |= failed
            ended.end()
        self._foreseen = ended.digests if ended else {}
        self._close(lambda stream: not (ended and stream.feed is ended.feed))

    def open(self, task: Assignment) -> tuple[NextModel | None, Stream | None]:
        """Returns the model that a task's result goes into, and the stream by which its site may fetch the model."""
        model = self._next
        if not (model and task.packed and task.client in model.arrivals.sites):
            return None, None
        if task.client not in model.takers:
            return model, None
        stream = Stream(task, model.feed, self._options)
        with self._lock:
            self._streams[stream.token] = stream
        return model, stream

    def stream(self, token: str) -> Stream | None:
        return self._streams.get(token)

    def retire(self, client: str, current: Stream | None) -> Stream | None:
        """Ends a site's streams of earlier rounds, now that it has turned to a task. Returns the most used stream."""
        feed = current.feed if current else None
        ended = self._close(lambda stream: stream.assignment.client == client and stream.feed is not feed)
        return max(ended, key=lambda stream: stream.meter.wire_bytes, default=None)

    def compare(self, download: ServedDownload) -> None:
        """Notes whether a finished download of a training task had the model that the fold made."""
        sent = {each.key.name: each.source.facts.digest for each in download.sent.values()}
        if (known := sent.keys() & self._foreseen.keys()) and self.has_foreseen_rightly is not False:
            self.has_foreseen_rightly = all(sent[name] == self._foreseen.get(name) for name in known)

    def _close(self, is_over: Callable[[Stream], bool]) -> list[Stream]:
        with self._lock:
            ended = [self._streams.pop(token) for token, stream in list(self._streams.items()) if is_over(stream)]
        for stream in ended:
            stream.close()
        return ended
