"""Writes a `torch.nn.Module` to the disk as a job is built, so that the server starts from its weights."""

from __future__ import annotations

import copy
import sys
from pathlib import Path
from typing import Any

import torch

from ..errors import ConfigError, PayloadError
from .adapters import plain
from .files import describe_model, write_checkpoint
from .names import examples
from .ties import ties_of


def unwrapped(module: Any) -> Any:
    """Returns the model inside the wrappers of `torch.compile` and of torch's data parallelism."""
    while inner := wrapped_child(module):
        module = module.get_submodule(inner)
    return module


def wrapped_child(module: Any) -> str | None:
    """Returns the name under which a compiled or data-parallel wrapper holds its model, or None for other modules."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in dict(module.named_children()) else None


def own_names(module: Any, state: dict[str, Any]) -> dict[str, str]:
    """Returns each key of a module's state dict, under the name that it would have without any of torch's wrappers."""
    found = ((f"{path}." * bool(path), wrapped_child(each)) for path, each in module.named_modules())
    wrappers = [(f"{path}{child}.", path) for path, child in found if child][::-1]  # the innermost come first
    names = {}
    for key in state:
        name = key
        for inside, outside in wrappers:
            name = outside + name.removeprefix(inside) if name.startswith(inside) else name
        names[name] = key
    return names


def is_of_transformers(module: Any) -> bool:
    """Tells whether a model's class is one that transformers itself has."""
    kind = type(unwrapped(module))
    return getattr(sys.modules.get("transformers"), kind.__name__, None) is kind and hasattr(kind, "save_pretrained")


def is_as_configured(module: Any) -> bool:
    """Tells whether `from_pretrained` would give a model back whole: its config builds its very tensors and ties."""

    def layout(model: Any) -> Any:
        state = model.state_dict(keep_vars=True)
        firsts = {id(tensor): name for name, tensor in reversed(state.items())}
        return {name: (getattr(it, "shape", None), firsts[id(it)]) for name, it in state.items()}

    if not is_of_transformers(module := unwrapped(module)):
        return False
    with torch.device("meta"):
        return bool(layout(type(module)(copy.deepcopy(module.config))) == layout(module))


def adapted_part(model: Any) -> Any:
    """Returns the outermost module that has a PEFT adapter, or None."""
    found = (each for each in model.modules() if not wrapped_child(each) and getattr(each, "peft_config", None))
    return next(found, None)


def adapter_name(adapted: Any) -> str:
    """Returns which of a model's adapters is the job's."""
    return "default" if "default" in adapted.peft_config else str(next(iter(adapted.peft_config)))


def facts_of(module: Any) -> dict[str, Any]:
    """Returns what the server needs beside a module's tensors: its class, its adapter, and what is frozen."""
    module = unwrapped(module)
    trained = {name for name, each in module.named_parameters(remove_duplicate=False) if each.requires_grad}
    names = own_names(module, module.state_dict())
    facts = {"class": type(module).__qualname__, "fixed": [name for name, key in names.items() if key not in trained]}
    if (adapted := adapted_part(module)) is None:
        return facts
    return {**facts, "adapter": plain(adapted.peft_config[adapter_name(adapted)].to_dict())}


def write_module(module: Any, folder: Path) -> Path:
    """Writes a module, and returns the checkpoint: a folder for one of transformers' models, and otherwise a file."""
    module = unwrapped(module)
    state = module.state_dict()
    if empty := [name for name, it in state.items() if torch.nn.parameter.is_lazy(it) or getattr(it, "is_meta", False)]:
        raise ConfigError(f"the model has no values for {examples(empty)}. Load its weights, or run a batch through it")
    if not state:
        raise ConfigError(f"the model {type(module).__name__} has no tensors")
    if is_as_configured(module):
        module.save_pretrained(path := folder / "first_model")
        return path
    weights = {name: state[key] for name, key in own_names(module, state).items()}
    try:
        write_checkpoint(path := folder / "first_model.safetensors", weights, describe_model(None, ties_of(weights)))
    except PayloadError as error:
        raise ConfigError(f"the job cannot start from this {type(module).__name__}: {error}") from None
    return path
