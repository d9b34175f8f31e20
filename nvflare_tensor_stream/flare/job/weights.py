"""How much each site's result weighs in a round's mean."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AppConstants

from ..patches import running, weights
from .workflow_facts import runs_as


def count_in(value: Any) -> float | None:
    """Returns a result's NUM_STEPS_CURRENT_ROUND as a number, or None if it is missing, zero or unusable."""
    try:
        return float(value) if 0 < float(value) < math.inf else None
    except (TypeError, ValueError, OverflowError):
        return None


def weights_before_the_mean(counts: Mapping[str, float | None], fl_ctx: FLContext) -> dict[str, float] | None:
    """Returns each site's weight at BEFORE_AGGREGATION, under NVFlare's ScatterAndGather or Scaffold.

    `counts` has the count of steps that each site's result gave in this round.
    """
    workflow = running.controller(fl_ctx)
    aggregator = getattr(workflow, "aggregator", None)  # only some workflows have one
    if runs_as(aggregator, ["InTimeAccumulateWeightedAggregator"]) and weights.WEIGHTS.is_available(aggregator):
        return weights.accepted_by(aggregator)
    return {site: count or 1.0 for site, count in counts.items()} if runs_as(workflow, ["Scaffold"]) else None


def weights_in(mean: Any) -> dict[str, float] | None:
    """Returns each site's weight as FedAvg states it with its mean. An aggregator of the job's own may not."""
    info = (mean.meta or {}).get(AppConstants.METRICS_AGGREGATION_INFO) if isinstance(mean, FLModel) else None
    listed = info.get("site_weights") if isinstance(info, dict) else None
    return {each["name"]: float(each["weight"]) for each in listed} if listed else None
