"""What NVFlare's own workflows and aggregators leave to the persistor: names, ties and the best model."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

from nvflare.apis.dxo import DataKind
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.widgets.intime_model_selector import IntimeModelSelector

from ...checkpoint.names import joining
from ...checkpoint.ties import Ties, are_equal, left_out, still_tied
from ...tensors.spec import describe, is_tensor
from ..patches import best_model, running


def check_names(known: Mapping[str, Any], fl_ctx: FLContext) -> None:
    """Of the result that has just been accepted. A job's own workflow or aggregator may expect any names."""
    workflow = running.controller(fl_ctx)
    aggregator = getattr(workflow, "aggregator", None)
    if not (known and _is_nvflares(workflow) and (aggregator is None or _is_nvflares(aggregator))):
        return
    params = _weights(fl_ctx.get_prop(AppConstants.TRAINING_RESULT))
    if params.keys() <= known.keys() or not fl_ctx.get_prop(AppConstants.AGGREGATION_ACCEPTED):
        return
    excluded = getattr(aggregator or workflow, "exclude_vars", None)
    patterns = [each for each in (excluded.values() if isinstance(excluded, dict) else [excluded]) if each]
    tensors = {k: v for k, v in params.items() if is_tensor(v) and not any(re.search(p, str(k)) for p in patterns)}
    floats = {name: "float" in describe(name, tensor).dtype for name, tensor in tensors.items()}
    joining(known, floats, lambda name: any(are_equal(tensors[name], tensors[k]) for k in tensors if k in known))


def complete_ties(ties: Ties, latest: Mapping[str, Any], fl_ctx: FLContext) -> None:
    """Gives the round's mean the tied names that the sites left out."""
    mean = _weights(fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT))
    if any(left_out(ties, mean)):
        mean.update({name: copy.deepcopy(mean[given]) for name, given in left_out(still_tied(ties, latest), mean)})


def is_best_by_stop_condition(fl_ctx: FLContext) -> bool:
    """Where no selector follows a metric of this round, FedAvg's `stop_cond` says which model is best."""
    workflow, mean = running.controller(fl_ctx), fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT)
    metrics = mean.metrics or {} if isinstance(mean, FLModel) else {}
    selectors = (each for each in running.handlers(fl_ctx) if isinstance(each, IntimeModelSelector))
    return not any(each.key_metric in metrics for each in selectors) and best_model.is_best_so_far(workflow, metrics)


def _is_nvflares(component: Any) -> bool:
    return type(component).__module__.startswith("nvflare.")


def _weights(result: Any) -> dict[str, Any]:
    """The dict itself, of an FLModel or a Shareable. It is empty if the result is not a model."""
    if isinstance(result, FLModel):
        params = result.params
    else:
        dxo = (result or {}).get("DXO") or {}
        params = dxo.get("data") if dxo.get("kind") in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF) else None
    return params if isinstance(params, dict) else {}
