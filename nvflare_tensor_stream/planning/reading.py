"""Finds a model's size from a number, from its config or from its files' headers. No weight is read or downloaded."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ConfigError
from ..options import is_hub_name
from ..system.documents import read_object
from ..system.paths import expanded
from ..system.units import is_quantity, parse_count, parse_size
from .sizes import ALL_LINEAR, DTYPE_BYTES, ModelSize, TensorSize, typical_adapter, typical_model

SIZE, PATH, HUB = "size", "path", "hub"
_LEAST_VALUES, _MOST_VALUES = 1000, 1e14


class Lora(NamedTuple):
    rank: int
    targets: Sequence[str] = ()  # the modules to adapt; if empty, PEFT chooses them

    def settings(self) -> dict[str, Any]:
        targets = ALL_LINEAR if list(self.targets) == [ALL_LINEAR] else list(self.targets)
        return {"r": self.rank, **({"target_modules": targets} if targets else {})}


def kind_of(source: str) -> str:
    """Returns whether `source` is a `PATH`, a `SIZE` or a `HUB` name. An existing file or folder always wins."""
    if source and expanded(source).exists():
        return PATH
    if parse_count(source) is not None or parse_size(source) is not None:
        return SIZE
    if is_hub_name(source) and not is_quantity(source):
        return HUB
    raise ConfigError(
        f"{source!r} is no file or folder, no name on the Hub, and no size such as 7B or 350M in parameters, "
        "or 14GB or 13GiB in bytes"
    )


def read_model(source: str, dtype: str | None, lora: Lora | None) -> ModelSize:
    """Returns the size of a model, or of its adapter with `lora`. As in the recipe, `dtype` then applies to that."""
    kind, module = kind_of(source), None
    if kind == SIZE:
        model = _of_size(source, dtype or "float32")
    else:
        model, module = _on_hub(source) if kind == HUB else _at_path(expanded(source))
    if not model.values:
        raise ConfigError(f"{source} holds no tensors")
    start_bytes = model.named_bytes
    if lora and module is not None and find_spec("peft"):
        from ..checkpoint.adapters import state_on

        state = state_on(module, {"peft_type": "LORA", **lora.settings()}) or {}
        named = zip(state, _tensors_of(state), strict=True)
        model = ModelSize(
            [tensor._replace(zero="lora_B" in name or "embedding_A" in name) for name, tensor in named], True
        )
    elif lora:
        model = typical_adapter(model.values, *lora)
    return replace(model, of_transformers=module is not None, start_bytes=start_bytes).converted(dtype)


def _of_size(text: str, dtype: str) -> ModelSize:
    values = parse_count(text) or (parse_size(text) or 0) / DTYPE_BYTES[dtype]
    if not _LEAST_VALUES <= values <= _MOST_VALUES:
        raise ConfigError(f"expected a size from 1k to 100T parameters, not {text}. B stands for billions, as in 7B")
    return typical_model(round(values), dtype)


def _at_path(path: Path) -> tuple[ModelSize, Any]:
    from ..checkpoint.contents import CONFIG, WEIGHT_FILES, is_adapter, shards_of, weights_file
    from ..checkpoint.files import is_safetensors, read_safetensors
    from ..checkpoint.pickled import read_state_dict

    weights = weights_file(path) if path.is_dir() else path
    tensors, pickled = [], False
    for shard in shards_of(weights) if weights else ():
        if is_safetensors(shard):
            places = Counter(read_safetensors(shard).values())
            tensors += [TensorSize(at.spec.count, at.spec.dtype, at.spec.nbytes, names) for at, names in places.items()]
        else:
            tensors, pickled = tensors + _tensors_of(read_state_dict(shard)), True
    saved = ModelSize(tensors, rewritten=pickled)
    if (path / CONFIG).is_file() and not (weights and is_adapter(weights)):
        model, module = _as_transformers_has_it(path / CONFIG, saved.dtype if tensors else None)
        if model:
            return replace(model, rewritten=pickled), module
    if weights is None:
        raise ConfigError(f"{path} has no {', '.join(WEIGHT_FILES)}, and no {CONFIG} that transformers can read here")
    return saved, None


def _on_hub(name: str) -> tuple[ModelSize, Any]:
    if find_spec("huggingface_hub") is None:
        raise ConfigError(
            f"{name} does not exist on this machine. To look it up on the Hub, "
            "pip install 'nvflare-tensor-stream[transformers]'; or give its size, such as 7B"
        )
    from huggingface_hub import get_safetensors_metadata, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    from ..checkpoint.contents import CONFIG
    from ..checkpoint.files import dtype_of_code
    from ..checkpoint.hub import asking_the_hub

    disable_progress_bars()
    with asking_the_hub(name):
        config = Path(snapshot_download(name, allow_patterns=[CONFIG]), CONFIG)
    model, module = _as_transformers_has_it(config, None) if config.is_file() else (None, None)
    if model:
        return model, module
    with asking_the_hub(name):
        files = get_safetensors_metadata(name).files_metadata.values()
    entries = (entry for file in files for entry in file.tensors.values())
    sizes = ((math.prod(each.shape), dtype_of_code(each.dtype), each.data_offsets) for each in entries)
    return ModelSize([TensorSize(values, dtype, end - start) for values, dtype, (start, end) in sizes]), None


def _as_transformers_has_it(file: Path, dtype: str | None) -> tuple[ModelSize | None, Any]:
    """Returns the size and the weightless module that a transformers config describes, or else two Nones.

    Only the model's class knows its ties, and which of the saved tensors it loads.
    """
    config = read_object(file)
    listed = config.get("architectures")
    if not (isinstance(listed, list) and listed and find_spec("transformers")) or config.get("quantization_config"):
        return None, None
    from ..checkpoint.pretrained import Choice, find_class, without_weights

    if not find_class(str(listed[0])):
        return None, None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = without_weights(file.parent, Choice(str(listed[0]), False, {}, None))
    saved = str(dtype or config.get("dtype") or config.get("torch_dtype"))
    tensors = _tensors_of(module.state_dict(keep_vars=True))
    return ModelSize([tensor.converted(saved if saved in DTYPE_BYTES else None) for tensor in tensors]), module


def _tensors_of(state: Mapping[str, Any]) -> list[TensorSize]:
    """Returns the size of each distinct tensor. Tied names share an address or, on the meta device, an object."""
    import torch

    tensors = [value for value in state.values() if torch.is_tensor(value)]
    places = [id(each) if each.is_meta else (each.data_ptr(), each.shape) for each in tensors]
    names, distinct = Counter(places), dict(zip(places, tensors, strict=True))
    return [
        TensorSize(t.numel(), str(t.dtype).removeprefix("torch."), t.nbytes, names[at]) for at, t in distinct.items()
    ]
