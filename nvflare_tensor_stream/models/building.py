"""Builds at a site the Hugging Face model that the job describes."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from ..checkpoint import adapters, hub
from ..checkpoint.files import read_checkpoint
from ..checkpoint.weights import MappedWeights
from ..errors import ConfigError
from ..options import is_hub_name
from ..wire.description import Description, ModelSource
from .binding import bind
from .materialising import BASES

_OF_LOADING = ("device_map", "trust_remote_code", "use_kernels")
# A config can name kernels on the Hub with these settings, and transformers would fetch and run them.
_KERNELS = ("attn_implementation", "experts_implementation")


def build(description: Description, params: Mapping[str, Any], folder: str | None, options: dict[str, Any]) -> Any:
    """Returns the model with a task's weights. `options` are for `from_pretrained`."""
    if description.config is None and description.adapter is None:
        raise ConfigError(
            "load_model needs a job whose model is one of transformers' or a PEFT adapter, given to "
            "StreamingFedAvgRecipe, or to SafetensorsPersistor in a job with streaming. Build any other model yourself"
        )
    if not all(map(find_spec, ("transformers", "peft") if description.adapter else ("transformers",))):
        extra = "lora" if description.adapter else "transformers"
        raise ConfigError(f"this site cannot build the job's model: pip install 'nvflare-tensor-stream[{extra}]'")
    from ..checkpoint.pretrained import WITHOUT_KERNELS, find_class

    options = {"trust_remote_code": False, **WITHOUT_KERNELS, **options}
    kind = find_class(description.model_class or "")
    is_empty = is_without_values(options)
    if is_empty:
        model = _without_values(kind, description, folder, options)
    elif kind is None:
        model = _with_own_code(description, folder, options)
    elif description.adapter:
        model = _base(kind, description, folder, options)
    else:
        model = _from_task(kind, description, params, options)
    if description.generation_config and model.can_generate():
        model.generation_config = type(model.generation_config).from_dict(description.generation_config)
    if description.adapter:
        import peft

        config = adapters.config_of(description.adapter, trust_remote_code=options["trust_remote_code"])
        config.base_model_name_or_path = None  # PEFT takes the model's name, and warns if this one differs
        model = peft.get_peft_model(model, config)
        if is_empty:
            BASES[model] = _base_views(description, folder)
    if (description.adapter or kind is None) and not is_empty:
        bind(model, params, is_adapter=bool(description.adapter)).load(params, lambda _: True)
    return model.eval()


def processor(source: ModelSource | None, folder: str | None, options: dict[str, Any]) -> Any:
    """Returns the model's tokenizer or processor."""
    if not (folder or source):
        raise ConfigError("load_processor needs a job whose model is one of transformers', or a folder")
    from transformers import AutoProcessor

    name, where = location(source, folder)
    found = AutoProcessor.from_pretrained(name, **{"trust_remote_code": False, **where, **options})
    # Where there are no files of a tokenizer, transformers makes one that drops all text.
    if hasattr(found, "get_vocab") and found.get_vocab().keys() <= set(found.all_special_tokens):
        raise ConfigError(f"{name} has no tokenizer. Give load_processor the Hub name or the folder of one")
    return found


def is_without_values(options: Mapping[str, Any]) -> bool:
    """Tells whether the site asks for a model on the meta device."""
    return str(options.get("device_map")) == "meta"


def location(source: ModelSource | None, folder: str | None) -> tuple[str, dict[str, Any]]:
    """Returns the name and the further arguments with which `from_pretrained` finds the model's files here."""
    if folder is not None:
        return folder, {}
    if source is None or not (source.commit or is_hub_name(source.name) or Path(source.name).is_dir()):
        where = f"in {source.name}, which this site does not have" if source else "not named in the adapter's config"
        raise ConfigError(f"the job's model is {where}. Give the site's own copy as folder=")
    return source.name, {"revision": source.commit or "main", "subfolder": source.subfolder or ""}


def _from_task(kind: Any, description: Description, params: Mapping[str, Any], options: dict[str, Any]) -> Any:
    """Loads the model from the task alone, so the site downloads nothing."""
    state = {name: torch.as_tensor(value).data for name, value in params.items()}
    # A site's own `num_labels` gives it a head of its own, which `receive` accepts only if the head is local.
    options = {"ignore_mismatched_sizes": True, **_configured(kind, description, options)}
    model = kind.from_pretrained(None, state_dict=dict(state), **options)
    given = {tensor.data_ptr() for tensor in state.values()}
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor.data) is torch.Tensor and tensor.data_ptr() in given:  # training must not write into the task
            tensor.data = tensor.data.clone()
    model.name_or_path = model.config.name_or_path = description.source.name if description.source else ""
    return model


def _without_values(kind: Any, description: Description, folder: str | None, options: dict[str, Any]) -> Any:
    """Builds the model with its parameters on the meta device. Its buffers are real, since a task may lack some."""
    from accelerate import init_empty_weights
    from transformers import AutoConfig

    if kind is None:
        raise ConfigError(f'device_map="meta" needs one of transformers\' own classes, not {description.model_class!r}')
    options = {name: value for name, value in options.items() if name not in _OF_LOADING}
    if description.config is None:
        name, where = location(description.source, folder)
        description = replace(description, config=AutoConfig.from_pretrained(name, **where).to_dict())
    with init_empty_weights(include_buffers=False):
        if issubclass(kind, torch.nn.Module):
            model = kind._from_config(**_configured(kind, description, options))  # noqa: SLF001
        else:
            model = kind.from_config(**_configured(kind, description, options))
    model.tie_weights()
    return model


def _base_views(description: Description, folder: str | None) -> Mapping[str, Any]:
    """Returns the tensors of an adapter's base, as views of its files."""
    from ..checkpoint.pretrained import Choice, as_the_model_has_them

    name, where = location(description.source, folder)
    path = Path(name) if Path(name).is_dir() else hub.download(name, where["revision"], where["subfolder"])[0]
    with tempfile.TemporaryDirectory() as temporary:
        scratch, choice = Path(temporary, "converted"), Choice(str(description.model_class), True, {}, None)
        saved = read_checkpoint(path, scratch, as_numpy=False, guess_head=False)
        return MappedWeights.of(as_the_model_has_them(saved, path, choice, scratch).places)


def _base(kind: Any, description: Description, folder: str | None, options: dict[str, Any]) -> Any:
    """Loads an adapter's base. What the job's settings have resized goes with the adapter."""
    name, where = location(description.source, folder)
    if description.config is None:
        return kind.from_pretrained(name, **where, **options)
    return kind.from_pretrained(
        name, **{"ignore_mismatched_sizes": True, **where, **_configured(kind, description, options)}
    )


def _with_own_code(description: Description, folder: str | None, options: dict[str, Any]) -> Any:
    """Loads a model whose class is in its own files."""
    import transformers

    classes = (description.config or {}).get("auto_map") or {}
    auto = next((name for name, path in classes.items() if str(path).endswith(f".{description.model_class}")), None)
    if not (auto and hasattr(transformers, auto)):
        raise ConfigError(
            f"transformers {transformers.__version__} has no model {description.model_class!r}. Upgrade it, or build "
            "the model yourself"
        )
    if options["trust_remote_code"] is not True:
        raise ConfigError(
            f"the job's model {description.model_class} comes with code of its own. To run that code at this site, "
            "call load_model(trust_remote_code=True)"
        )
    name, where = location(description.source, folder)
    return getattr(transformers, auto).from_pretrained(name, **where, **options)


def _configured(kind: Any, description: Description, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments for `from_pretrained`: the job's config, updated by the site's options, and the rest."""
    from transformers import CONFIG_MAPPING

    settings = _without_kernels(copy.deepcopy(description.config))
    config = (getattr(kind, "config_class", None) or CONFIG_MAPPING[settings["model_type"]]).from_dict(settings)
    own = {name for name in options if hasattr(config, name) and not name.endswith(("dtype", "quantization_config"))}
    config.update({name: options[name] for name in own})
    dtype = settings.get("dtype") or settings.get("torch_dtype") or "float32"
    usual = {} if {"dtype", "torch_dtype"} & options.keys() else {"torch_dtype": getattr(torch, dtype)}
    return {"config": config, **usual, **{name: value for name, value in options.items() if name not in own}}


def _without_kernels(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        name: _without_kernels(it) for name, it in settings.items() if not any(key in str(name) for key in _KERNELS)
    }
