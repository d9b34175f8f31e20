"""A transformers folder's tensors as the model's `state_dict()` has them.

transformers loads the model from views of the files, and builds it around those views. So whatever it only renames or
ties is never read, and what it converts or initialises is all that has to be written.
"""

from __future__ import annotations

import contextlib
import json
import logging
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from ..errors import ConfigError, TensorStreamError
from .converted import Converted, put_all
from .files import main_dtype, savable
from .names import examples
from .weights import MappedWeights, Place, places_of

log = logging.getLogger(__name__)

# Release 5 fetches kernels from the Hub unless it is told not to. The oldest that we support has no such argument.
_WITHOUT_KERNELS = {} if transformers.__version__.startswith("4.") else {"use_kernels": False}


def find_class(name: str) -> Any:
    """None unless transformers itself has a model of that name."""
    found = getattr(transformers, name, None)
    is_model = isinstance(found, type) and (issubclass(found, transformers.PreTrainedModel) or _is_auto(found))
    return found if is_model else None


def as_the_model_has_them(
    saved: Mapping[str, Place], folder: Path, kind: Any, settings: Mapping[str, Any], scratch: Path, *, chosen: bool
) -> tuple[dict[str, Place], dict[str, Any]]:
    """The places, and the model's config. A class or settings that were `chosen` may bring a head of another size."""
    weights = MappedWeights.of(saved)
    try:
        kind, config = _configure(kind, folder, settings)
        # The same job must start from the same new head each time, or it could not resume.
        with torch.random.fork_rng(devices=[]), _converting_on_disk(scratch, saved):
            torch.default_generator.manual_seed(0)
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=dict(weights),
                torch_dtype=getattr(torch, main_dtype(place.spec for place in saved.values()) or "float32"),
                ignore_mismatched_sizes=chosen,
                output_loading_info=True,
                **_WITHOUT_KERNELS,
            )
    except (TensorStreamError, OSError):
        raise
    except Exception as error:  # a config or a class can fail in any way
        raise ConfigError(f"transformers cannot load {folder} as {kind.__name__}: {error}") from None
    state = {name: _uncast(tensor, weights.get(name)) for name, tensor in model.state_dict().items()}
    _account_for(report, state, f"{folder} as {kind.__name__}")
    savable(state)
    places = dict(zip(state, places_of(state.values()), strict=True))
    written = put_all({name: state[name] for name, place in places.items() if not place}, scratch)
    described = {**json.loads(model.config.to_json_string()), "architectures": [kind.__name__]}
    return {name: place or written[name] for name, place in places.items()}, described


def _is_auto(kind: type) -> bool:
    return kind.__name__.startswith("AutoModel")


def _configure(kind: Any, folder: Path, settings: Mapping[str, Any]) -> tuple[Any, Any]:
    reader = transformers.AutoConfig if _is_auto(kind) else kind.config_class
    config, unused = reader.from_pretrained(folder, trust_remote_code=False, return_unused_kwargs=True, **settings)
    if unknown := [name for name in settings if name in unused]:
        raise ConfigError(f"model_args has {examples(unknown)}, which the config of {folder} has not")
    # A config can name kernels on the Hub, which would be fetched and run.
    config._attn_implementation = config._experts_implementation = "eager"  # noqa: SLF001
    if _is_auto(kind):
        with torch.device("meta"):
            model = kind.from_config(config, trust_remote_code=False)
        return type(model), model.config
    return kind, config


@contextlib.contextmanager
def _converting_on_disk(scratch: Path, saved: Mapping[str, Place]) -> Iterator[None]:
    """Moves each tensor that transformers has fused or split to a file, before it makes the next."""
    file, loader = Converted(scratch, 2 * sum(place.spec.nbytes for place in saved.values())), threading.get_ident()

    def move(module: Any, name: str, parameter: Any) -> None:
        # transformers marks what it has loaded. Anything else is yet to be initialised, or tied.
        loaded = threading.get_ident() == loader and "_is_hf_initialized" in vars(parameter)
        if loaded and not parameter.is_meta and file.has_room(parameter.nbytes) and not places_of([parameter])[0]:
            parameter.data = file.tensor(file.put(name, parameter))

    with contextlib.closing(file), torch.nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def _uncast(tensor: Any, saved: Any) -> Any:
    """transformers gives a model one dtype, but a file may keep its norms in a wider one."""
    cast = saved is not None and torch.is_tensor(tensor) and saved.dtype != tensor.dtype
    return saved if cast and torch.equal(saved.to(tensor.dtype), tensor) else tensor


def _account_for(report: Mapping[str, Any], state: Mapping[str, Any], what: str) -> None:
    resized = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    new, unused = sorted({*report["missing_keys"], *resized} & set(state)), sorted(report["unexpected_keys"])
    if 2 * len(new) > len(state):
        found = f", and the folder has {examples(unused)}" if unused else ""
        raise ConfigError(f"cannot load {what}: {examples(new)} would start untrained{found}. Correct model_class")
    if new:
        log.warning("loading %s, these start untrained: %s", what, examples(new))
    if unused:
        log.info("loading %s, these are left out: %s", what, examples(unused))
