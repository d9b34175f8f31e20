"""Compares a trainer's model with the description of the one that the server will save."""

from __future__ import annotations

import copy
import json
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from ..checkpoint import adapters
from ..checkpoint.modules import adapted_part, adapter_name, is_of_transformers, own_names
from ..checkpoint.names import examples
from ..checkpoint.ties import Ties
from ..checkpoint.traits import base_name, is_for_training, is_rounding_of, sample_positions, sampled
from ..errors import ConfigError
from ..tensors.spec import is_sharded, is_tensor
from ..wire.description import Description
from .binding import AdaptedModel, Binding, IsLocal, WholeModel
from .boxes import Box, held
from .changes import Fingerprint

_FIX = "Take the model from client.load_model(), or give the job and the trainer the same"
# These transformers settings say where a model came from, how it is run or what it returns, and not what it computes.
_OF_THE_RUN = re.compile(
    r"_.*|name_or_path|architectures|auto_map|transformers_.*|(torch_)?dtype|(quantization|distributed|fusion)_config"
    r"|use_cache|output_.*|return_dict|torchscript|pretraining_tp|chunk_size_feed_forward|(pad|bos|eos)_token_id"
    r"|label2id|finetuning_task|task_specific_params|tokenizer_class|forced_decoder_ids|ctc_zero_infinity"
)
# These PEFT settings only start an adapter or schedule its training, or else show in the names of its tensors.
_OF_THE_START = re.compile(
    r"base_model_name_or_path|revision|inference_mode|peft_version|auto_mapping|task_type|fan_in_fan_out"
    r"|(target|exclude)_modules|modules_to_save|layers_(to_transform|pattern)|(.*_)?init(_.*)?|tokenizer_.*"
    r"|(runtime|eva|loftq|corda)_config|total_step|tinit|tfinal|deltaT|beta[12]|target_r|orth_reg_weight"
)


def compare(binding: Binding, description: Description, names: Collection[str], is_local: IsLocal) -> str | None:
    """Compares the model with the job's description, and raises `ConfigError` for a difference.

    Returns why a part could not be compared, or else None. `names` are the names of the task's tensors.
    """
    model = binding.model
    if isinstance(binding, AdaptedModel):
        _check_is_alone(binding, is_local)
        _compare_adapter(binding.config, description.adapter or {})
        model = binding.adapted.get_base_model() if hasattr(binding.adapted, "get_base_model") else binding.adapted
    elif description.inner_adapter and (adapted := adapted_part(model)) is not None:
        _compare_adapter(adapted.peft_config[adapter_name(adapted)], description.inner_adapter)
    if (core := _of_transformers(model)) is not None:
        _compare_class(core, description.model_class)
        _compare_settings(core.config, description.config, has_local=any(map(is_local, names)))
    if isinstance(binding, AdaptedModel):
        return _compare_base(model, description, is_local)
    return "its model is not one of transformers'" if description.config and core is None else None


def check_ties(binding: Binding, ties: Ties, description: Description, params: Mapping[str, Any]) -> None:
    """Raises if the model has one tensor where the task has two, or two where the job's config ties them."""
    for first, *others in ([name for name in names if is_tensor(params.get(name))] or [""] for names in ties):
        if apart := [it for it in others if Fingerprint(params[first], whole=False).differs_from(params[it])]:
            raise ConfigError(f"the trainer's model ties {first!r} to {examples(apart)}, and the job's values differ")
    known = binding.live().keys() if description.ties and isinstance(binding, WholeModel) else set()
    for names in description.ties:
        if set(names) <= known and not any(set(names) <= set(own) for own in ties):
            raise ConfigError(
                f"the job's model ties {examples(names)}, and the trainer's has them apart. Tie them again after "
                "sharding, or give the job model_args={'tie_word_embeddings': False}"
            )


def _check_is_alone(binding: AdaptedModel, is_local: IsLocal) -> None:
    """Raises if the adapter would be trained on top of another adapter, or of a base that it has changed."""
    config, active = binding.config, binding.adapted.active_adapters
    for other in set(active() if callable(active) else active) - {binding.name}:
        if not all(is_local(name) for name in binding.state() if other in name.split(".")):
            raise ConfigError(
                f"the trainer's model also has the adapter {other!r} active, and the saved model will not. Merge it "
                "into the job's base, or name its tensors in local="
            )
    if adapters.changes_base(vars(config)):
        raise ConfigError(
            f"the trainer's adapter has init_lora_weights={config.init_lora_weights!r}, which changes the base, and "
            f"the job's adapter is for the base as it is. {_FIX}"
        )


def _compare_adapter(config: Any, described: Mapping[str, Any]) -> None:
    own = adapters.plain(config.to_dict())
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
    """Raises if the model is of another transformers class than the job's. A user's own class cannot be compared."""
    from ..checkpoint.pretrained import find_class

    kind = find_class(wanted or "")
    if kind and issubclass(kind, torch.nn.Module) and is_of_transformers(core) and not isinstance(core, kind):
        raise ConfigError(
            f"the trainer's model is a {type(core).__name__}, and the job's is a {wanted}. {_FIX} class, with "
            "model_class"
        )


def _compare_settings(config: Any, described: Mapping[str, Any] | None, *, has_local: bool) -> None:
    """Raises if a setting differs from the job's. With `has_local`, a site may have its own head, and so labels."""
    from transformers import GenerationConfig

    if described is None:
        return
    of_generation = GenerationConfig().to_dict()
    # The site's own release reads the description, so that both configs have the same defaults.
    configs = config, type(config).from_dict(copy.deepcopy(dict(described)))
    own, wanted = (json.loads(json.dumps(each.to_dict(), default=str)) for each in configs)
    for name, ours, theirs in _differences(own, wanted, lambda it: it in of_generation or _OF_THE_RUN.fullmatch(it)):
        if name.endswith("problem_type") and not (ours and theirs):  # transformers fills it in from the first batch
            continue
        if name.endswith("id2label") and (has_local or len(ours) != len(theirs) or _are_unnamed(ours, theirs)):
            # A different count of labels shows in the head's shape, if the job has that head.
            continue
        raise ConfigError(
            f"the trainer's model has {name}={ours!r:.200}, and the job's has {theirs!r:.200}. {_FIX} setting, with "
            "model_args"
        )


def _differences(
    own: Mapping[str, Any], wanted: Mapping[str, Any], is_free: Callable[[str], Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Yields each setting that both configs have and that differs, with the two values. It enters nested configs."""
    for name, ours in own.items():
        if name not in wanted or is_free(name) or is_for_training(name):
            continue
        if isinstance(ours, dict) and isinstance(wanted[name], dict) and "model_type" in ours:
            yield from ((f"{name}.{inner}", a, b) for inner, a, b in _differences(ours, wanted[name], is_free))
        elif (ours or None) != (wanted[name] or None):
            yield name, ours, wanted[name]


def _are_unnamed(*sets: Mapping[str, str]) -> bool:
    """Tells whether any of these sets of labels has only transformers' placeholders."""
    return any(all(label == f"LABEL_{number}" for number, label in labels.items()) for labels in sets)


def _compare_base(base: Any, description: Description, is_local: IsLocal) -> str | None:
    """Raises if the trainer's base is not the job's. Returns why the two could not be compared, or else None.

    A tensor that the site has quantised or left on its disk is passed over.
    """
    if not description.base:
        return "the server does not have the adapter's base"
    state = base.state_dict()
    own = {base_name(name): state[key] for name, key in own_names(base, state).items()}
    described = {name: it for name, it in description.base.items() if not is_local(adapters.PREFIX + name)}
    alike = [name for name, it in described.items() if getattr(own.get(name), "shape", None) == it.shape]
    # A quantiser may pack a module's matrix into another shape, or under other names.
    is_quantised = getattr(getattr(base, "config", None), "quantization_config", None)
    packed = {name.rpartition(".")[0] for name, it in own.items() if is_quantised or not _has_floats(it)}
    others = [name for name in sorted(described.keys() - alike) if name.rpartition(".")[0] not in packed]
    if others := [name for name in others if name in own or description.config]:  # no config: class unknown
        raise ConfigError(f"the trainer's base lacks the job's {examples(others)}, or has another shape there. {_FIX}")
    wanted = {name: torch.tensor(np.frombuffer(described[name].values, np.float32)) for name in alike}
    found = {name: pair for name in alike if (pair := _sampled_here(own[name], wanted[name]))}
    if others := [name for name, pair in found.items() if not is_rounding_of(*pair)]:
        source = description.source
        which = f", {source.name}" + (f" at the commit {source.commit}" if source.commit else "") if source else ""
        raise ConfigError(
            f"the trainer's base is not the job's{which}: the values of {examples(others)} differ. {_FIX}"
        )
    return None if found else "none of its base's tensors is in a form that can be compared"


def _sampled_here(tensor: Any, wanted: Any) -> tuple[Any, Any] | None:
    """Returns the sampled values of a tensor that this rank holds, and the `wanted` values at the same positions."""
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


def _has_floats(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) or is_sharded(tensor)
    return is_plain and tensor.is_floating_point()
