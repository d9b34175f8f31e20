"""The client's end of a transfer's calls: several in flight, each repeated until it is answered, replies in order."""

from __future__ import annotations

import contextlib
import itertools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from ...errors import PeerError, Retry, TaskOver, TensorStreamError
from ...options import MIN_CHUNK_BYTES, Options
from ...wire import calls
from ...wire.calls import Call, Pending, Poll, Refusal, Reply, Request
from ...wire.message import MESSAGE_OVERHEAD
from .threads import Pool
from .window import Window

_CHECK_SECONDS = 0.1
_FIRST_PATIENCE_SECONDS = 15.0
_LATE_SECONDS = 4.0


@dataclass(frozen=True)
class Link:
    # `send` sends a request and returns the reply, or raises `Retry` if none comes within the given seconds.
    send: Callable[[bytearray, float], Any]
    window: Window
    pool: Pool
    aborted: Callable[[], bool]
    clock: Callable[[], float] = time.monotonic
    opposite: Window | None = None  # the window of a transfer that runs the other way at the same time


class Caller:
    """Makes one transfer's calls. One thread uses `send` and `receive`; each call in flight waits on a pool thread."""

    def __init__(self, link: Link, token: str, message_bytes: int, options: Options) -> None:
        self.retries = 0
        self.wire_bytes = 0
        self._link = link
        self._token = token
        self._most_room = max(min(message_bytes, options.chunk_bytes), MIN_CHUNK_BYTES) - MESSAGE_OVERHEAD
        self._options = options
        self._flights: deque[tuple[Future[Reply], int]] = deque()
        self._oldest = 0
        self._reserved_bytes = 0
        self._delivered_bytes = 0
        self._serials = itertools.count(secrets.randbits(31))
        self._lock = threading.Lock()
        self._probing = threading.Lock()
        self._closed = threading.Event()
        self._silent = False  # the last request to end got no reply in time
        self._least_patience = self._patience = min(_FIRST_PATIENCE_SECONDS, options.timeout / 4)
        self._pause = 0.0
        self._last_progress = link.clock()
        self._last_failure = "no reply"

    @property
    def room(self) -> int:
        """The bytes that the next chunk should have."""
        return min(self._link.window.chunk_bytes, self._most_room)

    @property
    def in_flight(self) -> int:
        """The number of calls whose replies have not been received."""
        return len(self._flights)

    @property
    def reserved_bytes(self) -> int:
        return self._reserved_bytes

    def has_room(self) -> bool:
        fits = self._reserved_bytes + self.room <= self._link.window.beside(self._link.opposite)
        return not self._flights or (fits and len(self._flights) < self._options.window)

    def has_reply(self, within_seconds: float = 0.0) -> bool:
        if self._flights and within_seconds > 0:
            wait([self._flights[0][0]], within_seconds)
        return bool(self._flights) and self._flights[0][0].done()

    def send(self, call: Call, nbytes: int = 0) -> None:
        """Starts a call, without waiting. `nbytes` is the size of the chunk that the call gives or asks for."""
        if not self._flights:
            self._last_progress = self._link.clock()  # until now there was nothing to wait for
        self._check_abort()
        number = self._oldest + len(self._flights)
        self._flights.append((self._link.pool.submit(lambda: self._deliver(number, call, nbytes)), nbytes))
        self._reserved_bytes += nbytes

    def receive(self) -> Reply:
        """Waits for the reply to the oldest call, and returns it."""
        future, nbytes = self._flights[0]
        while not (future.done() or wait([future], _CHECK_SECONDS).done):
            self._check_abort()
            if self._link.clock() - self._last_progress > self._options.timeout:
                raise TensorStreamError(
                    f"no progress for {self._options.timeout:g} s (last: {self._last_failure}). Check the link to the "
                    "server, or raise the option 'timeout' to wait out longer outages"
                )
        self._flights.popleft()
        self._oldest += 1
        self._reserved_bytes -= nbytes
        return future.result()

    def close(self) -> None:
        """Ends the calls in flight, and refuses more. Any thread may call it."""
        self._closed.set()

    def _check_abort(self) -> None:
        if self._closed.is_set():
            raise TaskOver("the transfer has ended")
        if self._link.aborted():
            raise TaskOver("the job was aborted")

    def _deliver(self, number: int, call: Call, nbytes: int) -> Reply:
        while not self._closed.is_set():
            # While the link is silent one request at a time tries it, or all would arrive twice when it is back.
            with self._probing if self._silent else contextlib.nullcontext():
                reply = self._attempt(number, call, nbytes) if self._silent else None
            if reply is None and not self._silent:
                reply = self._attempt(number, call, nbytes)
            if isinstance(reply, Pending):
                call = Poll()
            elif reply is not None:
                return reply
        raise TaskOver("the transfer has ended")

    def _attempt(self, number: int, call: Call, nbytes: int) -> Reply | None:
        """Sends one request and returns its reply, or None if either was lost or damaged."""
        if self._closed.is_set():
            return None
        clock, patience = self._link.clock, self._patience
        request = Request(self._token, next(self._serials), number, self._oldest)
        packed, answer = calls.pack(request, call), b""
        start, delivered = clock(), self._delivered_bytes
        try:
            answer = self._link.send(packed, patience)
            response, reply = calls.parse_response(answer)
            if response.serial not in (request.serial, -1):
                raise Retry("a reply belongs to another request")
            if isinstance(reply, Refusal):
                if reply.cause == "retry":
                    raise Retry(reply.text)
                raise TaskOver(reply.text) if reply.cause == "over" else PeerError(f"the server reports: {reply.text}")
        except Retry as error:
            self._note_failure(error, timed_out=clock() - start >= patience, patience=patience)
            return None
        finally:
            with self._lock:
                self.wire_bytes += len(packed) + len(answer)
        if (response.serial, response.number) != (request.serial, number):
            raise PeerError("a reply is to another call than was made")
        seconds, moved = clock() - start, len(packed) + len(answer)
        with self._lock:
            self._silent, self._pause = False, 0.0
            self._patience = min(max(self._least_patience, 4 * seconds), self._options.timeout / 2)
            # A call that overtook an earlier one has still crossed the link. Asking after it again is no progress.
            if not isinstance(reply, Pending) or reply.working or not isinstance(call, Poll):
                self._last_progress = clock()
            elif number == self._oldest:
                self._last_failure = "the server answers, but its work has stopped, as it would if its disk hung"
            self._delivered_bytes += moved
            self._link.window.note_round_trip(seconds - max(response.held, 0) / 1e6)
            # A short chunk says nothing about how much more the link would take.
            if nbytes and 2 * moved >= min(nbytes, self.room) >= self.room // 4:
                late = seconds > min(_LATE_SECONDS, self._options.timeout / 8)
                self._link.window.note_delivery(self._delivered_bytes - delivered, seconds, late=late)
        return reply

    def _note_failure(self, error: Retry, *, timed_out: bool, patience: float) -> None:
        timeout = self._options.timeout
        with self._lock:
            self.retries += 1
            self._last_failure = str(error)
            self._link.window.note_loss()
            if timed_out:
                self._silent = True
                # The reply may only be queued behind others on a slow link.
                self._patience = min(max(self._patience, 2 * patience), timeout / 2)
            pause, self._pause = self._pause, min(2 * self._pause + 0.001, 1.0, timeout / 20)
        self._closed.wait(pause)
