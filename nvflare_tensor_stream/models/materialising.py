"""Gives memory to a model that was built on the meta device, once it has been sharded."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ..checkpoint.adapters import PREFIX
from ..checkpoint.names import examples
from ..checkpoint.traits import base_name
from ..errors import ConfigError
from ..tensors.spec import is_sharded
from .binding import AdaptedModel, Binding
from .scattering import copy_part

# This maps each adapted model that `load_model` built without values to its base's tensors, as views of their files.
BASES: weakref.WeakKeyDictionary[Any, Mapping[str, Any]] = weakref.WeakKeyDictionary()


def materialise(binding: Binding, names: Collection[str]) -> None:
    """Allocates each tensor that has no values, and loads an adapter's base. `names` lists the task's tensors."""
    model = binding.model
    empty = {name: it for name, it in (*model.named_parameters(), *model.named_buffers()) if it.is_meta}
    if not empty:
        return
    before = binding.state()
    base = BASES.pop(binding.adapted, {}) if isinstance(binding, AdaptedModel) else {}
    sources = {
        id(tensor): source
        for name, tensor in before.items()
        if (source := base.get(base_name(name).removeprefix(PREFIX))) is not None and source.shape == tensor.shape
    }
    sent = {base_name(name) for name in names}
    filled = {id(tensor) for name, tensor in before.items() if base_name(name) in sent} | sources.keys()
    if lacking := [name for name, tensor in empty.items() if id(tensor) not in filled]:
        raise ConfigError(
            f"{examples(lacking)} would have no values, since the task has none for them. Build the model with "
            'client.load_model(device_map="meta"), or leave only its parameters on the meta device'
        )
    device = next((it.device_mesh.device_type for it in empty.values() if is_sharded(it)), "cpu")
    for tensor in empty.values():
        made = torch.zeros_like(tensor, device=device)
        # The object stays the same, so that ties and an optimiser's references hold.
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(made, tensor.requires_grad) if is_parameter else made)
    model.to(device)  # FSDP then takes note of the new memory
    state = binding.state()  # moving a model replaces its buffers
    for name in (name for name, tensor in before.items() if id(tensor) in sources):
        copy_part(state[name], sources[id(before[name])])
