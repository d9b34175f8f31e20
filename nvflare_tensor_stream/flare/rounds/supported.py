"""Which jobs can resume: those whose every state we know. It goes by class paths, so that it imports nothing."""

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


def unresumable_workflows(paths: Sequence[str]) -> str | None:
    for position, path in enumerate(paths):
        if not _is_one_of(path, _EVALUATIONS if position else _FEDAVG):
            return (
                f"resume cannot restore the state of the workflow {path.rpartition('.')[2]}: it needs NVFlare's "
                f"FedAvg, followed by nothing but evaluation. For a server optimizer, {USE_OUR_OPTIMIZER}"
            )
    return None if paths else "resume needs a FedAvg workflow, and the job has none; add it before enable_streaming"


def unresumable(workflows: Sequence[Any], persistor_of: Callable[[Any], Any]) -> str | None:
    if problem := unresumable_workflows(list(map(_class_path, workflows))):
        return problem
    fedavg, persistor = workflows[0], persistor_of(workflows[0])
    if fedavg.aggregator is not None and not _is_one_of(_class_path(fedavg.aggregator), ("DiskAggregator",)):
        return (
            f"resume cannot restore the state of the aggregator {type(fedavg.aggregator).__name__}; use FedAvg's own, "
            "or DiskAggregator"
        )
    if fedavg.model is not None or not _is_one_of(_class_path(persistor), _PERSISTORS):
        return f"resume needs FedAvg to get its model from one of {', '.join(_PERSISTORS)}"
    if persistor.filter_id:
        return f"resume would keep the model as it is, without the persistor's filter {persistor.filter_id!r}"
    return None


def _class_path(instance: Any) -> str:
    return f"{type(instance).__module__}.{type(instance).__name__}"


def _is_one_of(path: str, names: Sequence[str]) -> bool:
    return path.partition(".")[0] in ("nvflare", PACKAGE) and path.rpartition(".")[2] in names
