"""Reads the state of FedAvg's `stop_cond`, by which the best model is saved where no selector chooses it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nvflare.app_common.workflows.fedavg import FedAvg

from .feature import Feature, Part
from .running import CONTROLLER

BEST_MODEL = Feature("saving the best model by stop_cond")

_STOPPING = Part("FedAvg", lambda fl_ctx: filter(_has_stop_cond, CONTROLLER.find(fl_ctx)))


def _has_stop_cond(workflow: Any) -> bool:
    return isinstance(workflow, FedAvg) and bool(workflow.stop_cond)


@BEST_MODEL.uses(_STOPPING, "stop_condition", "best_target_metric_value")
def is_best_so_far(workflow: Any, metrics: Mapping[str, Any]) -> bool:
    if not _has_stop_cond(workflow):
        return False
    (metric, _, is_better), best = workflow.stop_condition, workflow.best_target_metric_value
    return metrics.get(metric) is not None and (best is None or bool(is_better(metrics[metric], best)))


@BEST_MODEL.uses(
    _STOPPING, "stop_condition", "patience", "num_fl_rounds_without_improvement", "best_target_metric_value"
)
def may_stop(workflow: Any, metrics: Mapping[str, Any] | None) -> bool:
    """Tells whether a round with these metrics could end the run, and changes nothing."""
    if not _has_stop_cond(workflow):
        return False
    metric, target, meets = workflow.stop_condition
    if (value := (metrics or {}).get(metric)) is None:
        return True  # a run that has never had the metric is stopped
    improves = is_best_so_far(workflow, {metric: value}) and value != workflow.best_target_metric_value
    is_patient = not workflow.patience or improves or workflow.num_fl_rounds_without_improvement + 1 < workflow.patience
    return bool(meets(value, target)) or not is_patient


@BEST_MODEL.uses(_STOPPING, "stop_condition")
def stop_metric(workflow: Any) -> str:
    return str(workflow.stop_condition[0])


@BEST_MODEL.uses(_STOPPING, "best_target_metric_value")
def has_best(workflow: Any) -> bool:
    return workflow.best_target_metric_value is not None
