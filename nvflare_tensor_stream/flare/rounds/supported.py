"""Decides which jobs can take `resume` and `keep_every`. It goes by class paths, so it imports no NVFlare."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ... import PACKAGE

_FEDAVG = ("FedAvg", "QuorumFedAvg", "PTFedAvg", "PTFedAvgEarlyStopping")
_EVALUATIONS = ("CrossSiteModelEval", "CrossSiteEval", "GlobalModelEval")
_PERSISTORS = ("SafetensorsPersistor", "PTFileModelPersistor", "NPModelPersistor")
USE_OUR_OPTIMIZER = (
    'use FedAvg with DiskAggregator(optimizer="sgd", optimizer_args={"lr": 0.7, "momentum": 0.9}), or "adam" or '
    '"adagrad"'
)


def unsupported_workflows(option: str, paths: Sequence[str]) -> str | None:
    """Returns why workflows of these classes cannot take the option, which is one of `LOOP_OPTIONS`."""
    for position, path in enumerate(paths):
        if not _is_one_of(path, _EVALUATIONS if position else _FEDAVG):
            cannot = "restore the state" if option == "resume" else "keep the models"
            return (
                f"{option} cannot {cannot} of the workflow {path.rpartition('.')[2]}: it needs NVFlare's "
                f"FedAvg, followed by nothing but evaluation. For a server optimizer, {USE_OUR_OPTIMIZER}"
            )
    return None if paths else f"{option} needs a FedAvg workflow, and the job has none; add it before enable_streaming"


def unsupported(option: str, workflows: Sequence[Any], persistor_of: Callable[[Any], Any]) -> str | None:
    """Returns why a job cannot take the option, or None. A job that can take `resume` can take `keep_every` too."""
    if problem := unsupported_workflows(option, list(map(_class_path, workflows))):
        return problem
    fedavg, persistor = workflows[0], persistor_of(workflows[0])
    is_known = fedavg.aggregator is None or _is_one_of(_class_path(fedavg.aggregator), ("DiskAggregator",))
    if option == "resume" and not is_known:
        return (
            f"resume cannot restore the state of the aggregator {type(fedavg.aggregator).__name__}; use FedAvg's own, "
            "or DiskAggregator"
        )
    if fedavg.model is not None or not _is_one_of(_class_path(persistor), _PERSISTORS):
        return f"{option} needs FedAvg to get its model from one of {', '.join(_PERSISTORS)}"
    if option == "resume" and persistor.filter_id:
        return f"resume would keep the model as it is, without the persistor's filter {persistor.filter_id!r}"
    return None


def _class_path(instance: Any) -> str:
    return f"{type(instance).__module__}.{type(instance).__name__}"


def _is_one_of(path: str, names: Sequence[str]) -> bool:
    return path.partition(".")[0] in ("nvflare", PACKAGE) and path.rpartition(".")[2] in names
