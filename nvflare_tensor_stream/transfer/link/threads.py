"""Runs work on daemon threads. The threads of Python's own pools would hold up the exit of an aborted job."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Inbox = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


def in_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="tensor_stream", daemon=True).start()


class Pool:
    """A pool that starts a thread only if none is idle, and prefers the one that was busy last.

    malloc keeps an arena for each thread, so the fewer threads handle large messages, the less memory stays behind.
    The threads end when the pool is closed or collected.
    """

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []
        self._all: list[_Inbox] = []
        self.close = weakref.finalize(self, _dismiss, self._all)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Starts `work` on a thread of the pool, and returns its future. Only one thread may call this."""
        if self._idle:
            inbox = self._idle.pop()
        else:
            self._all.append(inbox := SimpleQueue())
            in_thread(partial(_serve, inbox, self._idle))
        future: Future[T] = Future()
        inbox.put((work, future))
        return future


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    while job := inbox.get():
        work, future = job
        try:
            settle = partial(future.set_result, work())
        except BaseException as error:
            settle = partial(future.set_exception, error)
        idle.append(inbox)
        settle()
        del job, work, future, settle  # an idle thread must keep no chunk, and not its pool


def _dismiss(inboxes: list[_Inbox]) -> None:
    for inbox in inboxes:
        inbox.put(None)
