"""What the codecs, the aggregator and the persistor need to know about the workflow that is running."""

from __future__ import annotations

from abc import ABC
from collections.abc import Collection, Iterable
from typing import Any

from nvflare.apis.fl_context import FLContext

from ... import PACKAGE
from ...policy.bounds import ADAPTIVE, AVERAGING, MOMENTUM, Bounds
from ..patches import running
from .persistors import SavesCheckpoints

# Classes of NVFlare's, by name, since importing some of them takes seconds.
_ONE_MODEL = ("BaseFedAvg", "ScatterAndGather")
_FEDOPT = ("FedOpt", "PTFedOptModelShareableGenerator")
# What a subclass may define and still run NVFlare's own rounds.
_HARMLESS = ("__init__", "__dict__", "__weakref__", "sample_clients")


def has_one_model(workflow: Any) -> bool:
    """Whether every round sends the same global model, whichever sites it samples.

    Nothing in the models can show that: those of two groups may be as alike as one model in two rounds.
    """
    if isinstance(declared := getattr(workflow, "has_one_model", None), bool):
        return declared
    own = (kind for kind in type(workflow).__mro__ if not (is_stock(kind) or kind in (ABC, object)))
    methods = (name for kind in own for name, value in vars(kind).items() if hasattr(value, "__get__"))
    return is_one_of(workflow, _ONE_MODEL) and all(name in _HARMLESS for name in methods)


def is_stock(kind: Any) -> bool:
    """Tells whether a class or a method is NVFlare's own. Our workflow counts too, since its rounds give the same."""
    return kind.__module__.startswith("nvflare.") or (kind.__module__, kind.__name__) == (PACKAGE, "QuorumFedAvg")


def folds_on_disk(workflow: Any) -> bool:
    """Tells whether a workflow's new model is what `DiskAggregator` itself made, which has checked it as it went."""
    kind, update = type(getattr(workflow, "aggregator", None)), getattr(type(workflow), "update_model", None)
    return (kind.__module__, kind.__name__) == (PACKAGE, "DiskAggregator") and (update is None or is_stock(update))


def is_aborted(fl_ctx: FLContext) -> bool:
    """An abort or a failure ends FedAvg's wait, and it may then go on with the few results that it has."""
    signals = fl_ctx.get_run_abort_signal(), getattr(running.controller(fl_ctx), "abort_signal", None)
    return any(signal and signal.triggered for signal in signals)


def known_parameters(workflow: Any) -> Collection[str] | None:
    """The names of the model's trained parameters, if its persistor has the model or its class."""
    import torch

    persistor = getattr(workflow, "persistor", None)
    if isinstance(persistor, SavesCheckpoints):
        return persistor.parameter_names()
    if not isinstance(model := getattr(persistor, "model", None), torch.nn.Module):
        return None
    return {name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter.requires_grad}


def hub_model(components: Iterable[Any]) -> str:
    """The Hub's name of the model whose tensors the job sends first, or else nothing."""
    return next(filter(None, (each.hub_model() for each in components if isinstance(each, SavesCheckpoints))), "")


def is_fedopt(component: Any) -> bool:
    return is_one_of(component, _FEDOPT)


def bounds_for(components: Iterable[Any], disk_optimizer: str | None) -> Bounds:
    """The tightest that any server optimiser among them needs. One that is not SGD is taken to be adaptive."""
    names = [_optimizer_of(component) for component in components if is_fedopt(component)]
    names += [disk_optimizer] if disk_optimizer else []
    return min((MOMENTUM if name.lower() == "sgd" else ADAPTIVE for name in names), default=AVERAGING)


def _optimizer_of(fedopt: Any) -> str:
    """Returns its class's name. A subclass of NVFlare's FedOpt may have left its config out."""
    config = getattr(fedopt, "optimizer_args", None) or {}
    return str(config.get("path") or config.get("class_path") or config.get("name")).rpartition(".")[2]


def is_one_of(component: Any, names: Iterable[str]) -> bool:
    """Tells whether a component is of one of NVFlare's classes with these names, or of a subclass."""
    return any(kind.__name__ in names and is_stock(kind) for kind in type(component).__mro__)
