"""Notes in the journal when the server goes from one part of a round to the next."""

from __future__ import annotations

import time
from collections.abc import Callable

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from ...journal import Record, Round, Timing
from ..job.events import SERVER, on
from ..job.workflow_facts import is_aborted


class RoundTimer:
    """Times each round, until the next one starts or its workflow ends. A round that was cut short gets no timing."""

    def __init__(self, add: Callable[[Record], None]) -> None:
        self._add = add
        self._round: int | None = None
        self._moments: dict[str, float] = {}
        self._saved_best = False

    @on(SERVER, AppEventType.ROUND_STARTED)
    def _start(self, fl_ctx: FLContext) -> None:
        self._end(fl_ctx)
        if isinstance(number := fl_ctx.get_prop(AppConstants.CURRENT_ROUND), int):
            self._round, self._moments, self._saved_best = number, {"started": time.time()}, False
            self._add(Round(self._moments["started"], number))

    @on(SERVER, AppEventType.AFTER_CONTRIBUTION_ACCEPT)
    def _note_received(self, fl_ctx: FLContext) -> None:
        if "aggregating" not in self._moments:
            self._moments["received"] = time.time()

    @on(SERVER, AppEventType.GLOBAL_BEST_MODEL_AVAILABLE)
    def _note_best(self, fl_ctx: FLContext) -> None:
        self._saved_best |= "aggregated" not in self._moments

    @on(SERVER, AppEventType.BEFORE_AGGREGATION)
    def _note_aggregating(self, fl_ctx: FLContext) -> None:
        self._moments["aggregating"] = time.time()

    @on(SERVER, AppEventType.AFTER_AGGREGATION, AppEventType.AFTER_SHAREABLE_TO_LEARNABLE)
    def _note_aggregated(self, fl_ctx: FLContext) -> None:
        self._moments["aggregated"] = time.time()

    @on(SERVER, EventType.END_WORKFLOW)
    def _end(self, fl_ctx: FLContext) -> None:
        """Records the round's timing. A part that the workflow did not announce counts as taking no time."""
        number, self._round, now = self._round, None, time.time()
        if number is not None and not is_aborted(fl_ctx):
            aggregated = self._moments.get("aggregated", now)
            aggregating = self._moments.get("aggregating", aggregated)
            received = self._moments.get("received", aggregating)
            started = self._moments["started"]
            self._add(Timing(now, number, started, received, aggregating, aggregated, self._saved_best))
