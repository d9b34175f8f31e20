"""What the codecs, the aggregator and the persistor need to know about the workflow that is running."""

from __future__ import annotations

from abc import ABC
from collections.abc import Collection, Iterable
from typing import Any

from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.aggregator import Aggregator
from nvflare.app_common.abstract.shareable_generator import ShareableGenerator

from ... import PACKAGE
from ...policy.bounds import ADAPTIVE, AVERAGING, MOMENTUM, Bounds
from ..patches import running
from .persistors import SavesCheckpoints

# NVFlare's classes are given by name, since importing some of them takes seconds.
_ONE_MODEL = ("BaseFedAvg", "ScatterAndGather")
_FEDOPT = ("FedOpt", "PTFedOptModelShareableGenerator")
_AVERAGING_WORKFLOWS = ("FedAvg", "Scaffold", "ScatterAndGather")
_AVERAGING_PARTS = ("InTimeAccumulateWeightedAggregator", "FullModelShareableGenerator", "DiskAggregator")
# FedOpt's config names a framework's SGD by a path in one of these packages, or by its bare name.
_OPTIMIZER_PACKAGES = ("torch", "tensorflow", "keras", "SGD")
# A subclass may define these attributes and still run NVFlare's own rounds.
_HARMLESS = ("__init__", "__dict__", "__weakref__", "sample_clients")


def has_one_model(workflow: Any) -> bool:
    """Tells whether every round sends the same global model, whichever sites it samples.

    The tensors cannot show that: the models of two groups may be as alike as one model in two rounds.
    """
    if isinstance(declared := getattr(workflow, "has_one_model", None), bool):
        return declared
    return runs_as(workflow, _ONE_MODEL)


def runs_as(component: Any, names: Iterable[str]) -> bool:
    """Tells whether a component is of one of these classes of NVFlare's or ours, with no code of the user's own."""
    kinds = type(component).__mro__
    known = list(filter(is_known, kinds))
    own = (kind for kind in kinds if kind not in (*known, ABC, object))
    methods = (name for kind in own for name, value in vars(kind).items() if hasattr(value, "__get__"))
    return any(kind.__name__ in names for kind in known) and all(name in _HARMLESS for name in methods)


def is_stock(kind: Any) -> bool:
    """Tells whether a class or a method is NVFlare's own. `QuorumFedAvg` counts, as its rounds give the same models."""
    return kind.__module__.startswith("nvflare.") or (kind.__module__, kind.__name__) == (PACKAGE, "QuorumFedAvg")


def is_known(kind: Any) -> bool:
    """Tells whether a class or a method is NVFlare's or ours, and so has no code of the user's own."""
    return kind.__module__.partition(".")[0] in ("nvflare", PACKAGE)


def _is_disk_aggregator(kind: type) -> bool:
    return (kind.__module__, kind.__name__) == (PACKAGE, "DiskAggregator")


def folds_on_disk(workflow: Any) -> bool:
    """Tells whether a workflow's new model is exactly what `DiskAggregator` made, and so is checked already."""
    kind, update = type(getattr(workflow, "aggregator", None)), getattr(type(workflow), "update_model", None)
    return _is_disk_aggregator(kind) and (update is None or is_stock(update))


def has_disk_aggregator(workflow: Any) -> bool:
    """Tells whether a workflow's aggregator is `DiskAggregator`, or of a subclass."""
    return any(map(_is_disk_aggregator, type(getattr(workflow, "aggregator", None)).__mro__))


def excluded_by(workflow: Any) -> tuple[str, ...]:
    """Returns the `exclude_vars` of a workflow, if its aggregator is known to leave those tensors out of the mean."""
    aggregator = getattr(workflow, "aggregator", None)
    is_ours = _is_disk_aggregator(type(aggregator))
    if not (is_ours or is_stock(type(workflow if aggregator is None else aggregator))):
        return ()
    given = getattr(aggregator, "exclude_vars", None)
    given = given or (getattr(workflow, "exclude_vars", None) if is_ours or aggregator is None else None)
    return tuple(getattr(it, "pattern", it) for it in (given.values() if isinstance(given, dict) else [given]) if it)


def is_aborted(fl_ctx: FLContext) -> bool:
    """Tells whether the job was aborted or has failed. FedAvg may then still go on with the few results that it has."""
    signals = fl_ctx.get_run_abort_signal(), getattr(running.controller(fl_ctx), "abort_signal", None)
    return any(signal and signal.triggered for signal in signals)


def key_metrics(fl_ctx: FLContext) -> list[str]:
    """Returns the metrics by which the job chooses its best model, and then those of its stop conditions."""
    names = [each.key_metric for each in running.handlers(fl_ctx) if is_one_of(each, ["IntimeModelSelector"])]
    conditions = (each.stop_cond for each in running.workflows(fl_ctx) if is_one_of(each, ["FedAvg"]))
    names += [str(condition).partition(" ")[0] for condition in conditions if condition]
    return list(dict.fromkeys(map(str, names)))


def known_parameters(workflow: Any) -> Collection[str] | None:
    """Returns the names of the model's trained parameters, if the workflow's persistor has the model or its class."""
    import torch

    persistor = getattr(workflow, "persistor", None)
    if isinstance(persistor, SavesCheckpoints):
        return persistor.parameter_names()
    if not isinstance(model := getattr(persistor, "model", None), torch.nn.Module):
        return None
    return {name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad}


def hub_model(components: Iterable[Any]) -> str:
    """Returns the name on the Hub of the model whose tensors the job sends first, or "" if it is not from the Hub."""
    return next(filter(None, (each.hub_model() for each in components if isinstance(each, SavesCheckpoints))), "")


def is_fedopt(component: Any) -> bool:
    return is_one_of(component, _FEDOPT)


def bounds_for(components: Iterable[Any], disk_optimizer: str | None) -> Bounds:
    """Returns the bounds on lossy errors that the server can bear. The first component is the workflow.

    The workflow, the aggregator and the shareable generator make the next model. Code of the user's own in any of them
    may run an adaptive optimiser, and so is assumed to.
    """
    workflow, *others = components
    held = (getattr(workflow, name, None) for name in ("aggregator", "shareable_gen"))  # only some workflows have them
    parts = [*filter(None, held), *(each for each in others if isinstance(each, Aggregator | ShareableGenerator))]
    if not (runs_as(workflow, _AVERAGING_WORKFLOWS) and all(runs_as(part, _AVERAGING_PARTS) for part in parts)):
        return ADAPTIVE
    sgd = [_runs_sgd(each) for each in (workflow, *parts) if is_fedopt(each)]
    sgd += [disk_optimizer.lower() == "sgd"] if disk_optimizer else []
    return AVERAGING if not sgd else MOMENTUM if all(sgd) else ADAPTIVE


def _runs_sgd(fedopt: Any) -> bool:
    """Tells whether a FedOpt's config names its framework's own SGD. A subclass may have left the config out."""
    config = getattr(fedopt, "optimizer_args", None) or {}
    path = str(config.get("path") or config.get("class_path") or config.get("name")).split(".")
    return path[0] in _OPTIMIZER_PACKAGES and path[-1] == "SGD"


def is_one_of(component: Any, names: Iterable[str]) -> bool:
    """Tells whether a component is of one of NVFlare's classes with these names, or of a subclass."""
    return any(kind.__name__ in names and is_stock(kind) for kind in type(component).__mro__)
