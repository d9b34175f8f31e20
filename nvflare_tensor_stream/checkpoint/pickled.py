"""Reads the weights in a `torch.save` file without running code that it names, and writes such a file."""

from __future__ import annotations

import logging
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.torch_files import load_safely
from ..errors import ConfigError
from ..system.atomic import replacing
from ..system.documents import MOST_DEPTH
from .names import examples
from .weights import check_unchanged

log = logging.getLogger(__name__)

_WRAPPERS = ("model", "state_dict", "model_state_dict")
_ADVICE = "Save it with torch.save(model.state_dict(), path)"


def read_state_dict(path: Path) -> dict[str, Any]:
    """Returns the state dict in a `torch.save` file, without the settings and scores that a trainer saves beside it."""
    try:
        zipped = zipfile.is_zipfile(path)  # only the zip format can be listed and mapped
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else ["argparse.Namespace"]
        state = load_safely(path, left_out=classes, mmap=zipped)
    except Exception as error:  # torch raises many types, with advice to turn the safety off
        raise _unreadable(path, type(error).__name__) from None
    state = _unwrapped(state, path)
    if not isinstance(state, dict):
        raise ConfigError(f"{path} holds a {type(state).__name__}, not a state dict")
    if any("_parameters" in getattr(value, "__dict__", ()) for value in (state, *state.values())):
        raise _unreadable(path, "it holds a whole module")
    others = [name for name, value in state.items() if _is_beside_the_weights(value)]
    if own := [name for name in others if "." in str(name) or name == "_extra_state"]:
        raise ConfigError(f"{examples(own)} in {path} is a part of the model, but not a tensor, so it cannot be saved")
    if others:
        log.info("left out of %s, as they are not tensors: %s", path, ", ".join(map(repr, others)))
    return {name: value for name, value in state.items() if name not in others}


def write_state_dict(path: Path, weights: Mapping[str, Any]) -> None:
    """Replaces `path` with a file like those of NVFlare's persistor, which have the tensors under "model"."""
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save({"model": OrderedDict((name, torch.as_tensor(it)) for name, it in weights.items())}, file)
        check_unchanged(weights.values())


def _unwrapped(state: Any, path: Path) -> Any:
    """Returns the state dict that lies under one of the usual keys, or under the only key that can be meant."""
    for _ in range(MOST_DEPTH):
        if not isinstance(state, dict):
            break
        keys = [key for key in _WRAPPERS if isinstance(state.get(key), dict)][:1]
        if not keys and not any(map(_may_be_a_weight, state.values())):
            keys = [key for key, value in state.items() if _has_weights(value, MOST_DEPTH)]
        if len(keys) > 1:
            raise ConfigError(f"{path} has tensors under each of {examples(keys)}. {_ADVICE}")
        if not keys:
            break
        state = state[keys[0]]
    return state


def _has_weights(value: Any, depth: int) -> bool:
    """Tells whether a dict has weights within `depth` levels. An optimiser's state, with "param_groups", has none."""
    if not (depth and isinstance(value, dict)) or "param_groups" in value:
        return False
    return any(_may_be_a_weight(item) or _has_weights(item, depth - 1) for item in value.values())


def _may_be_a_weight(value: Any) -> bool:
    """Tells whether a value is a float tensor with a dimension, unlike a score or a random generator's state."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 0


def _is_beside_the_weights(value: Any) -> bool:
    left_out = type(value) is OrderedDict and not value
    return left_out or isinstance(value, str | int | float | np.generic | None)


def _unreadable(path: Path, cause: str) -> ConfigError:
    return ConfigError(
        f"{path} is neither a safetensors file nor a state dict that loads without running code ({cause}). {_ADVICE}"
    )
