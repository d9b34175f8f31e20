"""Reads the settings that our loop follows, and that FedAvg keeps under other names than its arguments'."""

from __future__ import annotations

from typing import Any

from nvflare.app_common.workflows.base_fedavg import make_key_metric_info_from_stop_condition

from .feature import Feature, Part

ROUNDS = Feature("running FedAvg's rounds")

_FEDAVG = Part("FedAvg", lambda fedavg: [fedavg])


@ROUNDS.uses(_FEDAVG, "_ignore_result_error")
def ignores_errors(fedavg: Any) -> bool | None:
    """Returns the argument `ignore_result_error`."""
    ignores: bool | None = fedavg._ignore_result_error
    return ignores


@ROUNDS.uses(_FEDAVG, "stop_condition")
def key_metric(fedavg: Any) -> Any:
    """Returns the metric of `stop_cond` and its direction, as NVFlare's trackers take them."""
    return make_key_metric_info_from_stop_condition(fedavg.stop_cond, fedavg.stop_condition)
