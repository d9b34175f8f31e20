"""The weights in a file that `torch.save` wrote, without running code that it names."""

from __future__ import annotations

import logging
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.torch_files import load_safely
from ..errors import ConfigError

log = logging.getLogger(__name__)

_WRAPPERS = ("model", "state_dict", "model_state_dict")
_ADVICE = "Save it with torch.save(model.state_dict(), path)"


def read_state_dict(path: Path) -> dict[str, Any]:
    """A trainer's settings and scores, which it saves beside the weights, are passed over."""
    try:
        zipped = zipfile.is_zipfile(path)  # only that format can be listed and mapped
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else ["argparse.Namespace"]
        state = load_safely(path, left_out=classes, mmap=zipped)
    except Exception as error:  # torch raises many types, with advice to turn the safety off
        raise _unreadable(path, type(error).__name__) from None
    for wrapper in _WRAPPERS:
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict):
        raise ConfigError(f"{path} holds a {type(state).__name__}, not a state dict")
    if any("_parameters" in getattr(value, "__dict__", ()) for value in (state, *state.values())):
        raise _unreadable(path, "it holds a whole module")
    if others := [name for name, value in state.items() if _is_beside_the_weights(value)]:
        log.warning("left out of %s, as they are not tensors: %s", path, ", ".join(map(repr, others)))
    return {name: value for name, value in state.items() if name not in others}


def _is_beside_the_weights(value: Any) -> bool:
    left_out = type(value) is OrderedDict and not value
    return left_out or isinstance(value, str | int | float | np.generic | None)


def _unreadable(path: Path, cause: str) -> ConfigError:
    return ConfigError(
        f"{path} is neither a safetensors file nor a state dict that loads without running code ({cause}). {_ADVICE}"
    )
