"""Reads and restores, for `resume`, the state that FedAvg, its persistors and its selectors keep between rounds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.np.np_model_persistor import NPModelPersistor
from nvflare.app_common.widgets.intime_model_selector import IntimeModelSelector

from .feature import Feature, Part, module
from .running import handlers, workflows

# The subject of _FINDING_THE_PERSISTOR is a FedAvg, since a job that is being built has no context.
_FINDING_THE_PERSISTOR, RESUME = Feature("resume"), Feature("resume")

_FEDAVG = Part("FedAvg", lambda fl_ctx: workflows(fl_ctx)[:1])
_SELECTOR = Part("IntimeModelSelector", lambda fl_ctx: selectors(fl_ctx))
_PERSISTOR = Part("PTFileModelPersistor", lambda fl_ctx: _torch_persistors(fl_ctx))


@_FINDING_THE_PERSISTOR.uses(Part("FedAvg", lambda fedavg: [fedavg]), "_persistor_id")
def persistor_id(fedavg: Any) -> str:
    _FINDING_THE_PERSISTOR.require(fedavg)
    return str(fedavg._persistor_id)


def _torch_persistors(fl_ctx: FLContext) -> list[Any]:
    persistor = fl_ctx.get_engine().get_component(persistor_id(workflows(fl_ctx)[0]))
    return [] if isinstance(persistor, NPModelPersistor) else [persistor]


@RESUME.uses(module("nvflare.private.fed.simulator.simulator_server"), "SimulatorServerEngine")
def is_simulated(fl_ctx: FLContext) -> bool:
    """Tells whether this server runs in the simulator. NVFlare sets `SIMULATE_MODE` only for clients."""
    from nvflare.private.fed.simulator.simulator_server import SimulatorServerEngine

    return isinstance(fl_ctx.get_engine(), SimulatorServerEngine)


@RESUME.uses(_FEDAVG, "best_target_metric_value", "num_fl_rounds_without_improvement")
def stop_state(fedavg: Any) -> dict[str, Any] | None:
    if fedavg.best_target_metric_value is None:
        return None
    best, waited = float(fedavg.best_target_metric_value), fedavg.num_fl_rounds_without_improvement
    return {"metric": _stop_metric(fedavg), "best": best, "waited": waited}


@RESUME.uses(_FEDAVG, "best_target_metric_value", "num_fl_rounds_without_improvement")
def restore_stop_state(fedavg: Any, stop: Mapping[str, Any] | None) -> None:
    if stop and stop["metric"] == _stop_metric(fedavg) and math.isfinite(stop["best"]):
        fedavg.best_target_metric_value, fedavg.num_fl_rounds_without_improvement = stop["best"], stop["waited"]


@RESUME.uses(_FEDAVG, "stop_condition", "patience")
def would_stop(fedavg: Any, stop: Mapping[str, Any] | None) -> bool:
    """Tells whether this job's patience and target end a run whose `stop_state` is `stop`."""
    if not (stop and stop["metric"] == _stop_metric(fedavg)):
        return False
    _, target, is_met = fedavg.stop_condition
    return bool(is_met(stop["best"], target) or (fedavg.patience and fedavg.patience <= stop["waited"]))


@RESUME.uses(_FEDAVG, "stop_condition")
def _stop_metric(fedavg: Any) -> str | None:
    """Returns the name and direction of the stop metric, without the target, which may change between submissions."""
    return f"{fedavg.stop_condition[0]} {fedavg.stop_condition[2].__name__}" if fedavg.stop_condition else None


def selectors(fl_ctx: FLContext) -> list[IntimeModelSelector]:
    return [each for each in handlers(fl_ctx) if isinstance(each, IntimeModelSelector)]


@RESUME.uses(_SELECTOR, "best_raw_val_metric")
def best_metrics(selectors: list[IntimeModelSelector]) -> dict[str, Any]:
    return {_selected_by(each): each.best_raw_val_metric for each in selectors}


@RESUME.uses(_SELECTOR, "best_raw_val_metric", "best_val_metric")
def restore_best_metrics(selectors: list[IntimeModelSelector], metrics: Mapping[str, Any]) -> None:
    for selector in selectors:
        if (best := metrics.get(_selected_by(selector))) is not None:
            selector.best_raw_val_metric = best
            selector.best_val_metric = -best if selector.negate_key_metric else best


def _selected_by(selector: IntimeModelSelector) -> str:
    return f"{selector.key_metric} {'min' if selector.negate_key_metric else 'max'}"


@RESUME.uses(_PERSISTOR, "log_dir")
def output_folder(persistor: Any) -> Any:
    return persistor.log_dir


@RESUME.uses(_PERSISTOR, "persistence_manager")
def set_last_model(persistor: Any, weights: Mapping[str, Any]) -> None:
    persistor.persistence_manager.update(make_model_learnable(dict(weights), {}))
