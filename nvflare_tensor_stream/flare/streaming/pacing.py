"""Cuts the sleep between rounds: the server calls a client when it has a task for it.

A client still asks for a task as often as NVFlare would have it ask, and no more, except when it is called. So a call
that is lost, or a server that never calls, costs only the usual wait.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable

from nvflare.apis.fl_context import FLContext

from ...transfer.link.threads import in_thread
from ..messages import cell
from ..patches import pacing, streaming

# Where NVFlare gives no event for a change, a process polls its own state at this interval. That sends no message.
CHECK_SECONDS = 0.01
_ABORT_CHECK_SECONDS = 0.1
_WAITED = "nvflare_tensor_stream_waited"


class ServerPacing:
    def __init__(self, fl_ctx: FLContext) -> None:
        self._engine = fl_ctx.get_engine()
        self._called: dict[str, set[Hashable]] = {}
        self._stopped = threading.Event()
        if pacing.TASK_CHECKS.is_available(fl_ctx):
            pacing.shorten_task_checks(fl_ctx, CHECK_SECONDS)
        if not pacing.request_interval_is_set() and pacing.CALLS.is_available(fl_ctx):
            in_thread(self._watch)

    def note_result(self, client: str) -> None:
        """Forgets that a client was called, so that one with several tasks waiting is called again after each."""
        self._called.pop(client, None)

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        fl_ctx = self._engine.new_context()
        while not self._stopped.wait(CHECK_SECONDS):
            turns: dict[str, set[Hashable]] = {}
            for client, turn in pacing.waiting_tasks(fl_ctx):
                turns.setdefault(client, set()).add(turn)
            due = {client for client in turns if not turns[client] <= self._called.get(client, set())}
            self._called = turns
            if due:
                job = fl_ctx.get_job_id()
                addresses = [
                    f"{each.get_fqcn() or each.name}.{job}" for each in self._engine.get_clients() if each.name in due
                ]
                cell.call_clients(self._engine.get_cell(), addresses)


class ClientPacing:
    def __init__(self, fl_ctx: FLContext) -> None:
        self._called = threading.Event()
        self._due = 0.0
        if pacing.TRAINER_CHECKS.is_available(fl_ctx):
            pacing.shorten_trainer_checks(CHECK_SECONDS)
        if streaming.pulls_from_server(fl_ctx) and pacing.WAKING.is_available(fl_ctx):
            pacing.take_over_sleep(fl_ctx, self._wait, self._owe)
            cell.listen_for_calls(fl_ctx.get_engine().get_cell(), self._called.set)

    def _wait(self, fl_ctx: FLContext) -> bool:
        """Waits until a request for a task is due or the server calls. Returns False if the job is aborted.

        It waits only once in a context: the simulator asks up to three times in one, with sleeps of its own.
        """
        signal = fl_ctx.get_run_abort_signal()
        while not fl_ctx.get_prop(_WAITED) and (left := self._due - time.monotonic()) > 0:
            if (signal and signal.triggered) or self._called.wait(min(left, _ABORT_CHECK_SECONDS)):
                break
        fl_ctx.set_prop(_WAITED, True, private=True, sticky=False)
        self._called.clear()
        return not (signal and signal.triggered)

    def _owe(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds
