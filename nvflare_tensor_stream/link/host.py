"""The server's end of a transfer's calls: each runs once, in order, however often and in whatever order it comes."""

from __future__ import annotations

import threading
from collections.abc import Callable

from ..errors import PeerError, Retry, TaskOver
from ..options import MAX_WINDOW
from ..protocol.calls import Call, Pending, Poll, Reply, Request
from .threads import in_thread

_IDLE_SECONDS = 1.0


class Host:
    """Calls run on a thread of the host's own, so that a long one holds none of NVFlare's for more than `patience`.

    It keeps at most `MAX_WINDOW` calls and replies. After a call fails, every later one fails in the same way.
    """

    def __init__(self, run: Callable[[Call], Reply], patience: float) -> None:
        self._run: Callable[[Call], Reply] | None = run
        self._patience = patience
        self._calls: dict[int, Call] = {}  # a call stays here while it runs
        self._replies: dict[int, Reply] = {}
        self._next = 0
        self._oldest = 0
        self._failure: Exception | None = None
        self._has_thread = False
        self._changed = threading.Condition()

    def answer(self, request: Request, call: Call) -> Reply:
        number = request.number
        with self._changed:
            if not self._failure:
                self._admit(request, call)
            self._changed.wait_for(lambda: number < self._next or self._failure, self._patience)
            if number in self._replies:
                return self._replies[number]
            if self._failure:
                raise self._failure.with_traceback(None)
            if number < self._next:
                raise Retry("the client already has the reply to this request")
            return Pending(working=self._next in self._calls)

    def close(self) -> None:
        with self._changed:
            self._run, self._failure = None, TaskOver("the server no longer waits for this task")
            self._calls, self._replies = {}, {}
            self._changed.notify_all()

    def _admit(self, request: Request, call: Call) -> None:
        if not 0 <= request.oldest <= min(request.number, self._next) or request.number - request.oldest >= MAX_WINDOW:
            raise PeerError("a call's number is outside the window")
        while self._oldest < request.oldest:
            del self._replies[self._oldest]
            self._oldest += 1
        if request.number < self._next or request.number in self._calls:
            return
        if isinstance(call, Poll):
            raise PeerError("a reply was asked for, but its call never came")
        self._calls[request.number] = call
        self._changed.notify_all()
        if not self._has_thread:
            self._has_thread = True
            in_thread(self._work)

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._next in self._calls or self._failure, _IDLE_SECONDS)
            run, call = self._run, self._calls.get(self._next)
            if run is None or call is None or self._failure:
                self._has_thread = False
                return False
        try:
            reply = run(call)
        except Exception as error:
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()
            return True
        with self._changed:
            if self._calls.pop(self._next, None):
                self._replies[self._next] = reply
                self._next += 1
            self._changed.notify_all()
        return True
