"""Records each site's share of a round's mean, and the size and direction of its update."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from nvflare.apis.dxo import DataKind, MetaKey
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from ...checkpoint.ties import ties_of
from ...codecs.base import Values
from ...fold.samples import Bearing, Bearings, Sampling, UpdateSamples, count_floats
from ...journal import Record, Update, Updates
from ..job.events import SERVER, on
from ..job.weights import count_in, weights_before_the_mean, weights_in
from ..job.workflow_facts import has_disk_aggregator, is_aborted
from ..messages.envelope import model_kind
from ..patches import running, streaming

_BASE = "nvflare_tensor_stream_sampled"


class UpdateWatch:
    """Follows a round's results. `DiskAggregator` samples them as it folds; for other aggregators that is done here."""

    def __init__(self, add: Callable[[Record], None]) -> None:
        self._add = add
        self._bearings = Bearings()
        self._round: int | None = None
        self._samples = UpdateSamples(Sampling({}, []))
        self._bases: dict[str, Values | None] = {}  # by site, the sample of the model that it was sent
        self._counts: dict[str, float | None] = {}
        self._weights: Mapping[str, float] | None = None

    def note_result(self, site: str, round: int | None, result: Shareable) -> None:
        """Notes a site's result, as the server's filters have left it."""
        dxo, base = result.get("DXO"), self._bases.pop(site, None)
        if round != self._round or not isinstance(dxo, dict) or dxo.get("kind") == DataKind.METRICS:
            return
        self._counts[site] = count_in((dxo.get("meta") or {}).get(MetaKey.NUM_STEPS_CURRENT_ROUND))
        if base is not None and (kind := model_kind(result)):
            self._samples.take(site, dxo["data"], np.zeros_like(base) if kind == DataKind.WEIGHT_DIFF else base)

    def note_fold(self, samples: UpdateSamples, weights: Mapping[str, float]) -> None:
        """Takes `DiskAggregator`'s samples and weights. A non-finite value was in the model before, and becomes 0."""
        self._samples, self._weights = samples, weights
        for site in weights:
            sample = samples.of(site)
            sample[~np.isfinite(sample)] = 0

    @on(SERVER, AppEventType.ROUND_STARTED)
    def _start_round(self, fl_ctx: FLContext) -> None:
        self._round = fl_ctx.get_prop(AppConstants.CURRENT_ROUND)
        self._forget()

    @on(SERVER, EventType.BEFORE_TASK_DATA_FILTER)
    def _sample_task(self, fl_ctx: FLContext) -> None:
        data: Shareable = fl_ctx.get_prop(FLContextKey.TASK_DATA)
        if self._round is None or has_disk_aggregator(running.controller(fl_ctx)):
            return
        task = streaming.standing_task(fl_ctx, fl_ctx.get_prop(FLContextKey.TASK_ID))
        known = streaming.props_of(task) if task and streaming.is_broadcast(task) else {}
        if _BASE not in known:
            known[_BASE] = self._sample_model(data["DXO"]["data"]) if model_kind(data) == DataKind.WEIGHTS else None
        self._bases[fl_ctx.get_peer_context().get_identity_name()] = known[_BASE]

    @on(SERVER, AppEventType.BEFORE_AGGREGATION)
    def _note_weights(self, fl_ctx: FLContext) -> None:
        self._weights = weights_before_the_mean(self._counts, fl_ctx)

    @on(SERVER, AppEventType.AFTER_AGGREGATION)
    def _end_round(self, fl_ctx: FLContext) -> None:
        weights = self._weights or weights_in(fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT))
        sites = sorted(weights or self._counts)
        if sites and isinstance(self._round, int) and not is_aborted(fl_ctx):
            total = math.fsum(weights.values()) if weights else 0
            shares = {site: weights[site] / total for site in sites} if weights and total else {}
            bearings = self._bearings.of(self._samples, shares or dict.fromkeys(sites, 1.0))
            updates = {s: Update(shares.get(s), self._counts.get(s), *bearings.get(s, Bearing())) for s in sites}
            self._add(Updates(time.time(), self._round, updates))
        self._forget()

    def _sample_model(self, model: Mapping[str, Any]) -> Values | None:
        counts = {name: count_floats(value) for name, value in model.items()}
        if counts != self._samples.sampling.counts:
            self._samples, self._bases = UpdateSamples(Sampling(counts, ties_of(model))), {}
        return self._samples.sampling.take(model, np.zeros(self._samples.sampling.length))

    def _forget(self) -> None:
        self._samples, self._bases, self._counts, self._weights = UpdateSamples(self._samples.sampling), {}, {}, None
