"""The client's end of a transfer's messages. The client asks, the server answers, and any request can be repeated."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import msgpack

from ..errors import PeerError, Retry, TaskOver, TensorStreamError
from ..wire.message import Message, unpack

# Sends a request and returns the reply, waiting at most that many seconds. Raises `Retry` if there is none.
Link = Callable[[bytearray, float], Any]

POLL_SECONDS = 0.1
_FIRST_PATIENCE_SECONDS = 15.0

T = TypeVar("T")


class Channel:
    def __init__(self, link: Link, token: str, timeout: float, aborted: Callable[[], bool]) -> None:
        self.timeout = timeout
        self.retries = 0
        self.wire_bytes = 0
        self._link = link
        self._token = token
        self._aborted = aborted
        self._serials = itertools.count()
        self._calls = itertools.count()
        self._lock = threading.Lock()
        self._least_patience = self._patience = min(_FIRST_PATIENCE_SECONDS, timeout / 4)
        self._pause = 0.0
        self._last_progress = time.monotonic()
        self._last_failure = "no reply"

    def ask(self, request: Message) -> Message:
        """One attempt. A reply carries its request's serial number, so that a stray one is never taken for it."""
        serial, patience, start = next(self._serials), self._patience, time.monotonic()
        packed = Message({**request.header, "token": self._token, "serial": serial}, request.frames).pack()
        answer = b""
        try:
            answer = self._link(packed, patience)
            reply = Message.parse(answer)
            if "retry" in reply.header:
                raise Retry(reply.field("retry", str))
            # A request that the server could not even read is refused without a number.
            if reply.header.get("serial", serial) != serial:
                raise Retry("a reply belongs to another request")
        except Retry as error:
            self._failed(error, patience, time.monotonic() - start)
            raise
        finally:
            with self._lock:
                self.wire_bytes += len(packed) + len(answer)
        if "over" in reply.header:
            raise TaskOver(reply.field("over", str))
        if "error" in reply.header:
            raise PeerError(f"the server reports: {reply.field('error', str)}")
        self._pause = 0.0
        self._patience = min(max(self._least_patience, 4 * (time.monotonic() - start)), self.timeout / 2)
        self.touch()
        return reply

    def call(self, name: str, *arguments: Any) -> Any:
        """Has the server do something once, however often the request is repeated and however long it takes."""
        request = Message({"call": next(self._calls), "name": name}, [msgpack.packb(arguments)])
        self.touch()
        while True:
            attempt = in_thread(lambda: self.ask(request))
            while not wait([attempt], POLL_SECONDS).done:
                self.check()
            if not isinstance(attempt.exception(), Retry) and (frames := attempt.result().frames):
                return unpack(frames[0])
            self.check()

    def touch(self) -> None:
        """Restarts the clock: something moved, or until now there was nothing to wait for."""
        self._last_progress = time.monotonic()

    def check(self) -> None:
        if self._aborted():
            raise TaskOver("the job was aborted")
        if time.monotonic() - self._last_progress > self.timeout:
            raise TensorStreamError(
                f"no progress for {self.timeout:g} s (last: {self._last_failure}). Check the link to the server, "
                "or raise the option 'timeout' to wait out longer outages"
            )

    def _failed(self, error: Retry, patience: float, waited: float) -> None:
        with self._lock:
            self.retries += 1
            self._last_failure = str(error)
            if waited >= patience:
                # The reply may only be queued behind others on a slow link.
                self._patience = min(max(self._patience, 2 * patience), self.timeout / 2)
            pause, self._pause = self._pause, min(2 * self._pause + 0.001, 1.0, self.timeout / 20)
        time.sleep(pause)


def in_thread(work: Callable[[], T]) -> Future[T]:
    """Runs `work` on a daemon thread: a pool's threads would hold up the exit of an aborted job."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="tensor_stream", daemon=True).start()
    return future
