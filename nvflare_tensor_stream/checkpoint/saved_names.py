"""Gives a transformers model's tensors the names and forms in which `save_pretrained` writes them.

transformers 5 renames and fuses the tensors of some models as it loads them. Other programs know only the saved forms.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .converted import put_all
from .weights import MappedWeights, places_of


def differ(empty_model: Any) -> bool:
    """Tells whether any of a model's tensors is saved under another name."""
    state = empty_model.state_dict()
    return _reverted(empty_model, state).keys() != state.keys()


def as_saved(empty_model: Any, scratch: Path, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the weights in their saved forms. It converts a module at a time, and moves new tensors to the disk."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in weights.items():
        groups[name.rsplit(".", 2)[0]][name] = tensor
    saved: dict[str, Any] = {}
    for group in groups.values():
        made = _reverted(empty_model, group)
        loose = {name: made[name] for name, place in zip(made, places_of(made.values()), strict=True) if not place}
        saved |= made | MappedWeights.of(put_all(loose, scratch))
    return saved


def _reverted(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(ImportError):  # transformers 4 saves the tensors as the model has them
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(model, state))
    return state
