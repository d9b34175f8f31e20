"""Builds at a site the Hugging Face model that the job describes."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import adapters
from ..errors import ConfigError
from ..options import is_hub_name
from ..wire.description import Description, Source
from .binding import bind

# A config can name kernels on the Hub with these, and transformers would fetch and run them.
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
    if kind is None:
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
        config.base_model_name_or_path = None  # PEFT takes the model's, and warns if that is another
        model = peft.get_peft_model(model, config)
    if description.adapter or kind is None:
        bind(model, params, is_adapter=bool(description.adapter)).load(params, lambda _: True)
    return model.eval()


def location(source: Source | None, folder: str | None) -> tuple[str, dict[str, Any]]:
    """Returns the name and the further arguments with which `from_pretrained` finds the model's files here."""
    if folder is not None:
        return folder, {}
    if source is None or not (source.commit or is_hub_name(source.name) or Path(source.name).is_dir()):
        where = f"in {source.name}, which this site does not have" if source else "not named in the adapter's config"
        raise ConfigError(f"the job's model is {where}. Give the site's own copy as folder=")
    return source.name, {"revision": source.commit or "main", "subfolder": source.subfolder or ""}


def _from_task(kind: Any, description: Description, params: Mapping[str, Any], options: dict[str, Any]) -> Any:
    """Loads the model from the task alone, so the site downloads nothing."""
    state = {name: torch.as_tensor(value) for name, value in params.items()}
    model = kind.from_pretrained(None, state_dict=dict(state), **_configured(kind, description, options))
    given = {tensor.data_ptr() for tensor in state.values()}
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor.data) is torch.Tensor and tensor.data_ptr() in given:  # training must not write into the task
            tensor.data = tensor.data.clone()
    model.name_or_path = model.config.name_or_path = description.source.name if description.source else ""
    return model


def _base(kind: Any, description: Description, folder: str | None, options: dict[str, Any]) -> Any:
    """Loads an adapter's base. What the job's settings have resized goes with the adapter."""
    name, where = location(description.source, folder)
    if description.config is None:
        return kind.from_pretrained(name, **where, **options)
    return kind.from_pretrained(name, ignore_mismatched_sizes=True, **where, **_configured(kind, description, options))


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
    """Returns the arguments for `from_pretrained`: the job's config, with those of the site's options that it has."""
    settings = _without_kernels(copy.deepcopy(description.config))
    config = kind.config_class.from_dict(settings)
    own = {name for name in options if name in settings and not name.endswith("dtype")}
    config.update({name: options[name] for name in own})
    dtype = settings.get("dtype") or settings.get("torch_dtype") or "float32"
    usual = {} if {"dtype", "torch_dtype"} & options.keys() else {"torch_dtype": getattr(torch, dtype)}
    return {"config": config, **usual, **{name: value for name, value in options.items() if name not in own}}


def _without_kernels(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {name: _without_kernels(it) for name, it in settings.items() if not any(key in name for key in _KERNELS)}
