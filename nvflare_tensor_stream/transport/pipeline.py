"""Keeps several chunks in flight, sized to the link, and sends again only those that failed."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from ..errors import Retry
from ..options import Options
from ..wire.message import FRAME_OVERHEAD, MESSAGE_OVERHEAD
from .channel import POLL_SECONDS, Channel, in_thread

_FIRST_BUDGET_BYTES = 512 << 10
_GOOD_LATENCY_SECONDS = 2.0


class Pipeline:
    """`move(first, count)` carries a run of pieces in one message, and may raise `Retry`.

    The bytes in flight grow while replies are prompt and shrink when they are late or lost. So a slow link carries
    small chunks: progress stays visible, and NVFlare's own messages do not queue for minutes behind ours.
    """

    def __init__(self, channel: Channel, options: Options, move: Callable[[int, int], None]) -> None:
        self._channel = channel
        self._move = move
        self._window = options.window
        self._room = options.chunk_bytes - MESSAGE_OVERHEAD
        self._budget = min(_FIRST_BUDGET_BYTES, self._room)
        self._good_latency = min(_GOOD_LATENCY_SECONDS, options.timeout / 16)
        self._queue: deque[tuple[int, int]] = deque()
        self._in_flight = 0
        self._workers = 0
        self._error: BaseException | None = None
        self._stopped = False
        self._changed = threading.Condition()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._stopped = True
            self._error = None
            self._changed.notify_all()

    def add(self, pieces: Iterable[tuple[int, int]]) -> None:
        """Queues pieces, each as its number and the most bytes that its frame takes."""
        with self._changed:
            if not (self._queue or self._in_flight):
                self._channel.touch()
            self._queue.extend((piece, nbytes + FRAME_OVERHEAD) for piece, nbytes in pieces)
            while self._workers < min(self._window, len(self._queue)):
                self._workers += 1
                in_thread(self._work)
            self._changed.notify_all()
            self._check()

    def drain(self) -> None:
        with self._changed:
            while self._queue or self._in_flight:
                self._check()
                self._changed.wait(POLL_SECONDS)

    def _check(self) -> None:
        if self._error:
            raise self._error
        self._channel.check()

    def _work(self) -> None:
        while run := self._take():
            nbytes, start = sum(cost for _, cost in run), time.monotonic()
            try:
                self._move(run[0][0], len(run))
            except BaseException as error:
                with self._changed:
                    self._queue.extendleft(reversed(run))
                    self._budget //= 2
                    if not (isinstance(error, Retry) or self._stopped):
                        self._error, self._stopped = error, True
            else:
                self._adapt(nbytes, time.monotonic() - start)
            with self._changed:
                self._in_flight -= nbytes
                self._changed.notify_all()

    def _adapt(self, nbytes: int, latency: float) -> None:
        with self._changed:
            if latency < self._good_latency:
                self._budget = min(self._budget + nbytes, self._window * self._room)
            elif latency > 2 * self._good_latency:
                self._budget //= 2

    def _take(self) -> list[tuple[int, int]]:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._may_send())
            if self._stopped:
                return []
            room = min(self._room, self._budget // self._window)
            run = [self._queue.popleft()]
            nbytes = run[0][1]
            while self._queue and self._queue[0][0] == run[-1][0] + 1 and nbytes + self._queue[0][1] <= room:
                run.append(self._queue.popleft())
                nbytes += run[-1][1]
            self._in_flight += nbytes
            return run

    def _may_send(self) -> bool:
        return bool(self._queue) and (not self._in_flight or self._in_flight + self._queue[0][1] <= self._budget)
