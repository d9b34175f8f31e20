"""Gives analytics receivers the transfers' figures, on a thread of its own, so that none can hold up a round."""

from __future__ import annotations

import re
import threading
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from nvflare.apis.analytix import ANALYTIC_EVENT_TYPE, AnalyticsDataType
from nvflare.apis.fl_constant import EventScope, FedEventHeader, FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.utils.analytix_utils import create_analytic_dxo
from nvflare.apis.utils.event import fire_event_to_components

from ..job.workflow_facts import is_one_of
from ..patches import running

TAG_PREFIX = "tensor_stream"
_MOST_WAITING = 1000
_LAST_WAIT_SECONDS = 10.0


class _Points(NamedTuple):
    site: str
    round: int
    scalars: Mapping[str, float]


def tag_prefix(task_name: str | None) -> str:
    """Returns the prefix of a task's tags, with unusual characters in its name replaced.

    MLflow refuses a whole batch, the trainer's own points too, for one name with such a character.
    """
    return TAG_PREFIX if task_name is None else f"{TAG_PREFIX}/{re.sub(r'[^A-Za-z0-9_-]', '_', task_name)[:100]}"


class Analytics:
    """Queues points for the receivers. If a stuck receiver fills the queue, points are dropped; the journal has all."""

    def __init__(self, fl_ctx: FLContext) -> None:
        self._engine = fl_ctx.get_engine()
        self._waiting: deque[_Points] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None  # runs only while points are waiting

    def publish(self, site: str, round: int, scalars: Mapping[str, float]) -> None:
        with self._lock:
            if len(self._waiting) < _MOST_WAITING:
                self._waiting.append(_Points(site, round, scalars))
            if self._thread is None:
                self._thread = threading.Thread(target=self._deliver, name="tensor_stream", daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Waits a limited time for the queued points to be delivered. Call it before the receivers are closed."""
        if thread := self._thread:
            thread.join(_LAST_WAIT_SECONDS)

    def _next(self) -> _Points | None:
        with self._lock:
            if not self._waiting:
                self._thread = None
            return self._waiting.popleft() if self._waiting else None

    def _deliver(self) -> None:
        for site, round, scalars in iter(self._next, None):
            fl_ctx = self._engine.new_context()
            handlers = running.handlers(fl_ctx)
            # A W&B run has one step for all its series, which can only go forward. Only the trainer may move it.
            shared = [each for each in handlers if is_one_of(each, ["WandBReceiver"])]
            _fire([each for each in handlers if each not in shared], site, round, scalars, fl_ctx)
            if shared:
                _fire(shared, site, None, {**scalars, f"{TAG_PREFIX}/round": round}, fl_ctx)


def _fire(handlers: list[object], site: str, step: int | None, scalars: Mapping[str, float], fl_ctx: FLContext) -> None:
    """Fires scalars as if the site had sent them. MLflow's and W&B's receivers take no others, and file by site."""
    for tag, value in scalars.items():
        steps = {} if step is None else {"global_step": step}
        event = create_analytic_dxo(tag, float(value), AnalyticsDataType.SCALAR, **steps).to_shareable()
        event.set_peer_props({ReservedKey.IDENTITY_NAME: site})
        event.set_header(FedEventHeader.DIRECTION, "in")  # without this, NVFlare would send the event to every client
        fl_ctx.set_prop(FLContextKey.EVENT_DATA, event, private=True, sticky=False)
        fl_ctx.set_prop(FLContextKey.EVENT_SCOPE, EventScope.FEDERATION, private=True, sticky=False)
        fire_event_to_components(f"fed.{ANALYTIC_EVENT_TYPE}", handlers, fl_ctx)
