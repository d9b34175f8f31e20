"""Weighs a round's results, averages their metrics, and averages their tensors in memory if no aggregator is given."""

from __future__ import annotations

import re
from typing import Any

from nvflare.apis.fl_constant import FLMetaKey
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.aggregators.weighted_aggregation_helper import (
    AggregationStatsKey,
    WeightedAggregationHelper,
    filter_aggregatable_metrics,
)
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.workflows import base_fedavg

from ...errors import PayloadError, TensorStreamError
from ...tensors.finite import check_finite
from ..job.weights import count_in
from ..patches import rounds

_WEIGHT_KEY = "effective_fedavg_metric_weight"


def steps_of(result: FLModel) -> float:
    """Returns a result's count of steps. As in FedAvg, one that is missing, zero or unusable counts as 1."""
    return count_in((result.meta or {}).get(FLMetaKey.NUM_STEPS_CURRENT_ROUND)) or 1.0


class Contributions:
    """The weights and metrics of the results that an aggregator has taken in a round."""

    def __init__(self) -> None:
        self.weights: dict[str, float] = {}
        self._metrics: WeightedAggregationHelper | None = WeightedAggregationHelper()

    def add(self, site: str, weight: float, result: FLModel) -> None:
        self.weights[site] = weight
        if result.metrics is None:
            self._metrics = None
        elif self._metrics is not None:
            self._metrics.add(filter_aggregatable_metrics(result.metrics), weight, site, result.current_round)

    def check_any(self) -> None:
        if not self.weights:
            raise TensorStreamError("no site's result was accepted in this round with a weight above 0; see the log")

    def mean(self, params: Any, params_type: ParamsType | None) -> FLModel:
        """Returns the round's result, with the mean of the metrics, and each site's weight for NVFlare's trackers."""
        sites = [{"name": site, "weight": weight, "weight_key": _WEIGHT_KEY} for site, weight in self.weights.items()]
        formula = "aggregation_weight * NUM_STEPS_CURRENT_ROUND"
        info = base_fedavg.make_fedavg_metrics_aggregation_info(None, None, None, _WEIGHT_KEY, formula, sites)
        meta = {AppConstants.METRICS_AGGREGATION_INFO: {**info, "use_contribution_sites": True}}
        return FLModel(params_type, params, metrics=(self._metrics and self._metrics.get_result()) or None, meta=meta)


class MemoryAggregator:
    """Keeps FedAvg's running sum in memory. It rejects a result with a new NaN or infinity before adding any of it."""

    def __init__(self, fedavg: Any, model: FLModel) -> None:
        self._fedavg = fedavg
        self._model = model  # the global model, which the loop updates in place
        self.reset_stats()

    def reset_stats(self) -> None:
        self._sum = WeightedAggregationHelper(self._fedavg.exclude_vars)
        self._taken = Contributions()
        self._params_type: ParamsType | None = None
        self._broken: str | None = None

    def accept_model(self, result: FLModel) -> None:
        site, excluded = result.meta["client_name"], self._fedavg.exclude_vars
        if self._params_type not in (None, result.params_type):
            raise PayloadError("some sites send whole weights and others send differences")
        wanted = {name: value for name, value in result.params.items() if not (excluded and re.search(excluded, name))}
        check_finite(self._model.params or {}, wanted)
        if weight := self._fedavg.aggregation_weights.get(site, 1.0) * steps_of(result):
            try:
                self._sum.add(result.params, weight, site, self._fedavg.current_round)
            except Exception:
                self._broken = site
                raise
            self._taken.add(site, weight, result)
            self._params_type = result.params_type

    def aggregate_model(self) -> FLModel:
        if self._broken:
            raise PayloadError(f"a part of the rejected result of {self._broken} is in the sum; see the log")
        self._taken.check_any()
        stats = {**self._sum.get_aggregation_stats(), AggregationStatsKey.ROUND: self._fedavg.current_round}
        self._fedavg.fl_ctx.set_prop(AppConstants.AGGREGATION_STATS, stats, private=True, sticky=False)
        return self._taken.mean(self._sum.get_result(), self._params_type)


def hide_weights(model: FLModel) -> None:
    """Takes the sites' weights out of a model's meta. FedAvg would tell every site how much data each other one has."""
    if isinstance(info := (model.meta or {}).get(AppConstants.METRICS_AGGREGATION_INFO), dict):
        shared = {key: value for key, value in info.items() if key not in ("site_weights", "sites")}
        model.meta = {**model.meta, AppConstants.METRICS_AGGREGATION_INFO: shared}


def describe_mean(mean: FLModel, count: int, fedavg: Any) -> None:
    """Adds to an aggregator's result what NVFlare's trackers expect FedAvg to say about it."""
    meta = mean.meta = mean.meta or {}
    given = meta.get(AppConstants.METRICS_AGGREGATION_INFO)
    info = dict(given) if isinstance(given, dict) else {"metric_source": "custom_aggregator_flmodel_metrics"}
    if "sites" not in info:
        info.setdefault("use_contribution_sites", False)
    if key_metric := rounds.key_metric(fedavg):
        info.setdefault("key_metric", key_metric)
    meta.update({"nr_aggregated": count, "current_round": fedavg.current_round})
    meta[AppConstants.METRICS_AGGREGATION_INFO] = info
    mean.current_round = fedavg.current_round if mean.current_round is None else mean.current_round
