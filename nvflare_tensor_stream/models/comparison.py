"""Compares a trainer's model with the description of the one that the server will save."""

from __future__ import annotations

import copy
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..checkpoint import adapters
from ..checkpoint.modules import is_of_transformers, own_names
from ..checkpoint.names import examples
from ..checkpoint.traits import base_name, is_for_training, is_rounding_of, sample_positions, sampled
from ..errors import ConfigError
from ..tensors.spec import is_sharded
from ..wire.description import Description
from .binding import AdaptedModel, Binding
from .boxes import Box, held

_FIX = "Take the model from client.load_model(), or give the job and the trainer the same"
# Settings of transformers that say where a model came from, how it is run or what it returns, and not what it computes.
_OF_THE_RUN = re.compile(
    r"_.*|name_or_path|architectures|auto_map|transformers_.*|(torch_)?dtype|(quantization|distributed|fusion)_config"
    r"|use_cache|output_.*|return_dict|torchscript|pretraining_tp|chunk_size_feed_forward|(pad|bos|eos)_token_id"
    r"|label2id|finetuning_task|task_specific_params|tokenizer_class|forced_decoder_ids|ctc_zero_infinity"
)
# Settings of PEFT that only start an adapter or schedule its training, or that the names of its tensors show.
_OF_THE_START = re.compile(
    r"base_model_name_or_path|revision|inference_mode|peft_version|auto_mapping|task_type|fan_in_fan_out"
    r"|(target|exclude)_modules|modules_to_save|layers_(to_transform|pattern)|(.*_)?init(_.*)?|tokenizer_.*"
    r"|(runtime|eva|loftq|corda)_config|total_step|tinit|tfinal|deltaT|beta[12]|target_r|orth_reg_weight"
)


def compare(binding: Binding, description: Description) -> str | None:
    """Raises `ConfigError` for a difference. Returns why a part could not be compared, if one could not."""
    model = binding.model
    if isinstance(binding, AdaptedModel):
        _compare_adapter(adapters.plain(binding.config.to_dict()), description.adapter or {})
        model = binding.adapted.get_base_model() if hasattr(binding.adapted, "get_base_model") else binding.adapted
    if (core := _of_transformers(model)) is not None:
        _compare_class(core, description.model_class)
        _compare_settings(core.config, description.config)
    if isinstance(binding, AdaptedModel):
        return _compare_base(model, description)
    return "its model is not one of transformers'" if description.config and core is None else None


def _compare_adapter(own: Mapping[str, Any], described: Mapping[str, Any]) -> None:
    if adapters.changes_base(own):
        raise ConfigError(
            f"the trainer's adapter has init_lora_weights={own['init_lora_weights']!r}, which changes the base, and "
            f"the job's adapter is for the base as it is. {_FIX}"
        )
    wanted = adapters.plain(adapters.config_of(described, trust_remote_code=False).to_dict())
    for name, ours, theirs in _differences({"peft_type": None, **own}, wanted, _OF_THE_START.fullmatch):
        raise ConfigError(f"the trainer's adapter has {name}={ours!r:.200}, and the job's has {theirs!r:.200}. {_FIX}")


def _of_transformers(model: Any) -> Any:
    """Returns the transformers model that has all of this model's parameters, or None."""
    transformers = sys.modules.get("transformers")
    found = (each for each in model.modules() if transformers and isinstance(each, transformers.PreTrainedModel))
    core = next(found, None)
    return core if core is not None and len(list(core.parameters())) == len(list(model.parameters())) else None


def _compare_class(core: Any, wanted: str | None) -> None:
    """Only two of transformers' own classes can be told apart. A user's class may be either under another name."""
    from ..checkpoint.pretrained import find_class

    kind = find_class(wanted or "")
    if kind and issubclass(kind, torch.nn.Module) and is_of_transformers(core) and not isinstance(core, kind):
        raise ConfigError(
            f"the trainer's model is a {type(core).__name__}, and the job's is a {wanted}. {_FIX} class, with "
            "model_class"
        )


def _compare_settings(config: Any, described: Mapping[str, Any] | None) -> None:
    from transformers import GenerationConfig

    if described is None:
        return
    of_generation = GenerationConfig().to_dict()
    # The site's own release reads the description, so that both have the same defaults.
    configs = config, type(config).from_dict(copy.deepcopy(dict(described)))
    own, wanted = (json.loads(json.dumps(each.to_dict(), default=str)) for each in configs)
    for name, ours, theirs in _differences(own, wanted, lambda it: it in of_generation or _OF_THE_RUN.fullmatch(it)):
        if name.endswith("problem_type") and not (ours and theirs):  # transformers fills it in from the first batch
            continue
        if name.endswith("id2label") and len(ours) == len(theirs) and (_are_unnamed(ours) or _are_unnamed(theirs)):
            continue
        raise ConfigError(
            f"the trainer's model has {name}={ours!r:.200}, and the job's has {theirs!r:.200}. {_FIX} setting, with "
            "model_args"
        )


def _differences(
    own: Mapping[str, Any], wanted: Mapping[str, Any], is_free: Callable[[str], Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Yields each setting that both have and that differs, with the two values. A part's own config is looked into."""
    for name, ours in own.items():
        if name not in wanted or is_free(name) or is_for_training(name):
            continue
        if isinstance(ours, dict) and isinstance(wanted[name], dict) and "model_type" in ours:
            yield from ((f"{name}.{inner}", a, b) for inner, a, b in _differences(ours, wanted[name], is_free))
        elif (ours or None) != (wanted[name] or None):
            yield name, ours, wanted[name]


def _are_unnamed(labels: Mapping[str, str]) -> bool:
    return all(label == f"LABEL_{number}" for number, label in labels.items())


def _compare_base(base: Any, description: Description) -> str | None:
    """A tensor that the site has quantised or left on its disk is passed over."""
    if not description.base:
        return "the server does not have the adapter's base"
    state = base.state_dict()
    own = {base_name(name): state[key] for name, key in own_names(base, state).items()}
    wanted = {name: torch.tensor(np.frombuffer(it.values, np.float32)) for name, it in description.base.items()}
    # A quantiser may pack a matrix into floats of another shape.
    alike = (name for name, it in description.base.items() if getattr(own.get(name), "shape", None) == it.shape)
    found = {name: pair for name in alike if (pair := _sampled_here(own[name], wanted[name]))}
    if others := [name for name, pair in found.items() if not is_rounding_of(*pair)]:
        source = description.source
        which = f", {source.name}" + (f" at the commit {source.commit}" if source.commit else "") if source else ""
        raise ConfigError(
            f"the trainer's base is not the job's{which}: the values of {examples(others)} differ. {_FIX}"
        )
    return None if found else "none of its base's tensors is in a form that can be compared"


def _sampled_here(tensor: Any, wanted: Any) -> tuple[Any, Any] | None:
    """Returns those of a tensor's sampled values that this rank holds, and the same of the wanted ones."""
    if not is_sharded(tensor):
        return None if (values := sampled(tensor)) is None else (values, wanted)
    box, own = Box.of(tensor), held(tensor)
    if sampled(own) is None or not box.count:
        return None
    index = torch.stack(torch.unravel_index(sample_positions(tensor.numel()), tensor.shape), 1) - torch.tensor(
        box.starts
    )
    is_here = ((index >= 0) & (index < torch.tensor(box.shape))).all(1)
    return own[tuple(index[is_here].T.to(own.device))].float().cpu(), wanted[is_here]
