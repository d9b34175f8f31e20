"""What tells one model from another of the same shapes: a sample of each tensor, and the settings that matter."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..wire.description import Sample

_RUNS, _RUN_VALUES = 4, 16
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# A tensor may have been through any of these series of dtypes between the server's file and a site's model.
_CASTS = ((), (torch.bfloat16,), (torch.float16,), (torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16))
# PEFT puts these between a module's name and the tensors that the module had before.
_PEFT_LAYERS = re.compile(r"(?<![^.])(base_layer|original_module|token_adapter)\.")
# This pattern matches the settings of transformers and PEFT that act only while a model trains.
_OF_TRAINING = re.compile(
    r"dropout|drop_?path|drop_rate|drop_connect|pdrop|layerdrop|stochastic_depth|jitter|^mask_(time|feature)_"
    r"|spec_augment|loss|^initializer_|^init_std$|gradient_checkpointing"
)


def sampled(tensor: Any) -> Any:
    """Returns a few short runs of a tensor's values in fp32, or None unless it is a plain tensor of floats."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.dtype not in _FLOATS or tensor.is_meta:
        return None
    return tensor.detach().take(sample_positions(tensor.numel()).to(tensor.device)).to("cpu", torch.float32)


def sample_positions(count: int) -> Any:
    """Returns the indices of the sampled values in a flattened tensor."""
    if count <= _RUNS * _RUN_VALUES:
        return torch.arange(count)
    starts = torch.arange(1, 2 * _RUNS, 2) * ((count - _RUN_VALUES) // (2 * _RUNS))
    return (starts[:, None] + torch.arange(_RUN_VALUES)).flatten()


def samples_of(tensors: Mapping[str, Any]) -> dict[str, Sample]:
    found = ((name, tensor, sampled(tensor)) for name, tensor in tensors.items())
    return {name: Sample(tuple(it.shape), values.numpy().tobytes()) for name, it, values in found if values is not None}


def is_rounding_of(values: Any, original: Any) -> bool:
    """Tells whether sampled values are the original ones, as they are or after a conversion to 16 bits."""
    for casts in _CASTS:
        rounded = original
        for dtype in casts:
            rounded = rounded.to(dtype)
        if values.shape == rounded.shape and torch.allclose(values, rounded.float(), 0, 0, equal_nan=True):
            return True
    return False


def base_name(name: str) -> str:
    """Returns the name that a tensor had before PEFT wrapped its module."""
    return _PEFT_LAYERS.sub("", name)


def is_for_training(setting: str) -> bool:
    """Tells whether a setting leaves the outputs of a trained model as they are."""
    return bool(_OF_TRAINING.search(setting))


def without_training(config: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yields each rate in a config that acts only in training, with the value that turns it off."""
    return ((name, 0.0) for name, value in config.items() if isinstance(value, float) and is_for_training(name))
