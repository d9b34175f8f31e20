"""Does what NVFlare's own workflows and aggregators leave undone: checks names, fills in ties, finds the best model."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

from nvflare.apis.dxo import DataKind
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_constant import AppConstants

from ...checkpoint.names import awaits_its_shape, joining
from ...checkpoint.ties import Ties, are_equal, left_out, still_tied
from ...errors import PayloadError
from ...tensors.spec import TensorBytes, describe, is_tensor
from ..job.workflow_facts import excluded_by, is_stock
from ..patches import best_model, running
from ..rounds.loop import loop_of
from ..rounds.stopping import drop_unusable_metric, is_selected


def check_result(known: Mapping[str, Any], ties: Ties, shapes: dict[str, tuple[int, ...]], fl_ctx: FLContext) -> None:
    """Raises `PayloadError` if the latest result's names or shapes do not fit the `known` model.

    A job's own workflow or aggregator may expect any names and shapes, so it gets no check. The result is checked even
    if the stock aggregator raised at it, since the tensors before the bad one stay in the sum. `shapes` has the shapes
    that the round's earlier results gave to placeholders and new names, and is added to.
    """
    workflow = running.controller(fl_ctx)
    aggregator = getattr(workflow, "aggregator", None)
    if not (known and is_stock(type(workflow)) and (aggregator is None or is_stock(type(aggregator)))):
        return
    patterns = excluded_by(workflow)
    params = _weights(fl_ctx.get_prop(AppConstants.TRAINING_RESULT))
    tensors = {k: v for k, v in params.items() if is_tensor(v) and not any(re.search(p, str(k)) for p in patterns)}
    tensors |= {name: tensors[given] for name, given in left_out(ties, tensors)}
    if not tensors.keys() <= known.keys():
        model, given = ({k: describe(str(k), v) for k, v in each.items() if is_tensor(v)} for each in (known, tensors))
        shared = [tensor for name, tensor in tensors.items() if name in known]
        joining(model, given, lambda name: any(are_equal(tensors[name], other) for other in shared), layers=True)
    for name, tensor in tensors.items():
        shape = wanted = tuple(tensor.shape)
        if is_tensor(known.get(name)) and tuple(known[name].shape) != shape:
            current = TensorBytes(name, known[name])
            wanted = shape if awaits_its_shape(name, current.spec, current, known) else current.spec.shape
        if shape != (wanted := shapes.setdefault(name, wanted)):  # the stock aggregator would broadcast a mismatch
            raise PayloadError(f"{name!r} has shape {shape}, not {wanted}")


def complete_ties(ties: Ties, latest: Mapping[str, Any], fl_ctx: FLContext) -> None:
    """Gives the round's mean the tied names that the sites left out."""
    mean = _weights(fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT))
    if any(left_out(ties, mean)):
        mean.update({name: copy.deepcopy(mean[given]) for name, given in left_out(still_tied(ties, latest), mean)})


def is_best_by_stop_condition(fl_ctx: FLContext) -> bool:
    """Tells whether this round's metrics make the global model the best. Always False in our loop, which decides."""
    workflow, mean = running.controller(fl_ctx), fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT)
    if not isinstance(mean, FLModel) or ((loop := loop_of(workflow)) and loop.is_running):
        return False
    drop_unusable_metric(workflow, mean)
    return not is_selected(mean, fl_ctx) and best_model.is_best_so_far(workflow, mean.metrics or {})


def _weights(result: Any) -> dict[str, Any]:
    """Returns the weights dict of an FLModel or a Shareable, not a copy. It is empty if the result is not a model."""
    if isinstance(result, FLModel):
        params = result.params
    else:
        dxo = (result or {}).get("DXO") or {}
        params = dxo.get("data") if dxo.get("kind") in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF) else None
    return params if isinstance(params, dict) else {}
