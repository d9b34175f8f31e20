"""The server's end of a transfer's calls: each runs once, in order, however often and in whatever order it comes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ...errors import PeerError, Retry, TaskOver
from ...options import MAX_WINDOW
from ...system.pulse import Pulse
from ...wire.calls import Call, Pending, Poll, Reply, Request
from .threads import in_thread

_IDLE_SECONDS = _LONGEST_WAIT_SECONDS = 1.0
# After this many waits for a reply with no sign of work, the client's timeout starts to count.
_STILL_WAITS = 8


@dataclass
class _AwaitedReply:
    """A call and its reply. Each has an event of its own, so that a reply wakes only the threads that wait for it."""

    call: Call
    reply: Reply | None = None
    settled: threading.Event = field(default_factory=threading.Event)


class Host:
    """Runs a transfer's calls on its own thread, so that a long call holds no NVFlare thread for over a second.

    It keeps at most `MAX_WINDOW` calls and replies. After a call fails, every later one fails in the same way.
    """

    def __init__(self, run: Callable[[Call], Reply], timeout: float) -> None:
        self._run: Callable[[Call], Reply] | None = run
        self._patience = min(_LONGEST_WAIT_SECONDS, timeout / 16)
        self._slots: dict[int, _AwaitedReply] = {}
        self._next = 0
        self._pulse = Pulse()
        self._oldest = 0
        self._failure: Exception | None = None
        self._has_thread = False
        self._arrived = threading.Condition()

    def answer(self, request: Request, call: Call) -> Reply:
        """Returns the reply to a call, or `Pending` if the reply is not ready after a short wait."""
        with self._arrived:
            slot = self._slots.get(request.number) if self._failure else self._admit(request, call)
        if slot and slot.settled.wait(self._patience) and slot.reply:
            return slot.reply
        if self._failure:
            raise self._failure.with_traceback(None)
        is_stuck = self._pulse.still_seconds() > _STILL_WAITS * self._patience
        return Pending(working=self._next > request.number or (self._next in self._slots and not is_stuck))

    def close(self) -> None:
        with self._arrived:
            self._fail(TaskOver("the server no longer waits for this task"))
            self._run, self._slots = None, {}

    def _admit(self, request: Request, call: Call) -> _AwaitedReply:
        if not 0 <= request.oldest <= min(request.number, self._next) or request.number - request.oldest >= MAX_WINDOW:
            raise PeerError("a call's number is outside the window")
        while self._oldest < request.oldest:
            del self._slots[self._oldest]
            self._oldest += 1
        if request.number < self._oldest:
            raise Retry("the client already has the reply to this request")
        if slot := self._slots.get(request.number):
            return slot
        if isinstance(call, Poll):
            raise PeerError("a reply was asked for, but its call never came")
        slot = self._slots[request.number] = _AwaitedReply(call)
        self._arrived.notify()
        if not self._has_thread:
            self._has_thread = True
            in_thread(self._work)
        return slot

    def _fail(self, error: Exception) -> None:
        self._failure = error
        self._arrived.notify()
        for slot in self._slots.values():
            slot.settled.set()

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._arrived:
            self._arrived.wait_for(lambda: self._next in self._slots or self._failure, _IDLE_SECONDS)
            run, slot = self._run, self._slots.get(self._next)
            if run is None or slot is None or self._failure:
                self._has_thread = False
                return False
        call, slot.call = slot.call, Poll()
        try:
            slot.reply = run(call)
        except Exception as error:
            with self._arrived:
                self._fail(self._failure or error)
            return True
        self._next += 1
        slot.settled.set()
        return True
