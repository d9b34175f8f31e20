"""Decides which of a transformers model's tensors may start from random values: only those that the job asked for."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import ConfigError
from .names import examples

log = logging.getLogger(__name__)


class Loading(NamedTuple):
    """How a folder's tensors fitted a model. The state dicts are those of models without values."""

    model: Any
    missing: set[str]
    resized: dict[str, tuple[int, ...]]  # the folder's shape of each tensor that the model has in another shape
    unused: list[str]
    without_settings: Mapping[str, Any]  # the state dict of the model's class with the folder's own config
    without_training: Mapping[str, Any]  # the model's state dict with its training-only settings turned off
    is_own_class: bool  # whether the folder was saved by the model's class


def tied_sources(loading: Loading) -> dict[str, str]:
    """Returns each missing tensor that the job's settings have untied, with the one that it was tied to."""
    before = loading.without_settings
    loaded = {id(before[name]): name for name in before if name not in (*loading.missing, *loading.resized)}
    return {name: loaded[id(before[name])] for name in loading.missing if id(before.get(name)) in loaded}


def account_for(loading: Loading, what: str, *, class_given: bool) -> list[str]:
    """Returns the tensors that start from random values, and raises for any that the job did not ask for."""
    model, before = loading.model, loading.without_settings
    body = "" if model.base_model is model else f"{model.base_model_prefix}."

    def is_of_head(name: str) -> bool:
        return not name.startswith(body) or "pooler" in name.split(".")

    def is_new_head(name: str) -> bool:
        return class_given and not loading.is_own_class and is_of_head(name)

    for name, shape in loading.resized.items():
        is_as_saved = name in before and tuple(before[name].shape) == shape
        if not (is_as_saved or (is_new_head(name) and all(shape))):
            fix = "Correct model_class or the config" if all(shape) else "Gather ZeRO-3's shards before you save them"
            raise ConfigError(f"cannot load {what}: {name!r} has the shape {shape}, which does not fit. {fix}")
        if not is_of_head(name):
            raise ConfigError(
                f"cannot load {what}: model_args change the shape of {name!r}, so its trained values would be lost. "
                "Resize the model yourself, and give that model"
            )
    missing = sorted(loading.missing - tied_sources(loading).keys())
    if unasked := [
        name for name in missing if name in before and name in loading.without_training and not is_new_head(name)
    ]:
        found = f", and the folder has {examples(loading.unused)}" if loading.unused else ""
        fix = "Correct model_class" if class_given else "If that is meant, name the model in model_class"
        raise ConfigError(f"cannot load {what}: {examples(unasked)} would start untrained{found}. {fix}")
    if new := sorted({*missing, *loading.resized}):
        log.warning("loading %s, these start untrained: %s", what, examples(new))
    if loading.unused:
        log.info("loading %s, these are left out: %s", what, examples(loading.unused))
    return new
