"""A transformers folder's tensors as the model's `state_dict()` has them.

transformers loads the model from views of the files, and builds it around those views. So whatever it only renames or
ties is never read, and what it converts or initialises is all that has to be written.
"""

from __future__ import annotations

import contextlib
import copy
import json
import logging
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import InvalidVersion, Version

from ..errors import ConfigError, TensorStreamError
from .converted import Converted, put_all
from .files import main_dtype, savable
from .names import examples
from .weights import MappedWeights, Place, places_of

log = logging.getLogger(__name__)

# Release 5 fetches kernels from the Hub unless it is told not to. The oldest that we support has no such argument.
_WITHOUT_KERNELS = {} if transformers.__version__.startswith("4.") else {"use_kernels": False}


# Settings that change only a model's head.
_OF_THE_HEAD = {"num_labels", "id2label", "label2id", "problem_type"}


class Choice(NamedTuple):
    """How a job wants a folder loaded."""

    class_name: str
    class_given: bool  # it is the job's, and not the folder's own
    settings: Mapping[str, Any]
    dtype: str | None


class Model(NamedTuple):
    places: dict[str, Place]
    dtypes: dict[str, str]  # what each tensor is to be converted to, if a dtype was chosen
    parameters: set[str]
    config: dict[str, Any]
    module: Any  # its tensors are views of files
    untrained: list[str]  # a new head's tensors


def is_foreign(config: Mapping[str, Any]) -> bool:
    """Whether a model's class is someone's own, so that transformers renames nothing of it. It may also be too new."""
    with contextlib.suppress(InvalidVersion):
        if Version(str(config.get("transformers_version"))) > Version(transformers.__version__):
            return bool(config.get("auto_map"))
    return str(config.get("model_type")) not in transformers.CONFIG_MAPPING


def find_class(name: str) -> Any:
    """None unless transformers itself has a model of that name."""
    found = getattr(transformers, name, None)
    is_model = isinstance(found, type) and (issubclass(found, transformers.PreTrainedModel) or _is_auto(found))
    return found if is_model else None


def as_the_model_has_them(saved: Mapping[str, Place], folder: Path, choice: Choice, scratch: Path) -> Model:
    """A class or settings of the job's own may bring a new head, or one of another size."""
    weights, kind = MappedWeights.of(saved), find_class(choice.class_name)
    try:
        kind, config = _configure(kind, folder, choice.settings)
        # The same job must start from the same new head each time, or it could not resume.
        with torch.random.fork_rng(devices=[]), _converting_on_disk(scratch, saved):
            torch.default_generator.manual_seed(0)
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=dict(weights),
                torch_dtype=getattr(torch, main_dtype(place.spec for place in saved.values()) or "float32"),
                ignore_mismatched_sizes=choice.class_given or bool(choice.settings),
                output_loading_info=True,
                **_WITHOUT_KERNELS,
            )
        dtypes = _dtypes(model, choice.dtype) if choice.dtype else {}
    except (TensorStreamError, OSError):
        raise
    except Exception as error:  # a config or a class can fail in any way
        raise ConfigError(f"transformers cannot load {folder} as {kind.__name__}: {error}") from None
    state = {name: _uncast(tensor, weights.get(name)) for name, tensor in model.state_dict().items()}
    untrained = _account_for(report, model, choice, f"{folder} as {kind.__name__}")
    savable(state)
    places = dict(zip(state, places_of(state.values()), strict=True))
    written = put_all({name: state[name] for name, place in places.items() if not place}, scratch)
    described = {**json.loads(model.config.to_json_string()), "architectures": [kind.__name__]}
    parameters = {name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    found = {name: place or written[name] for name, place in places.items()}
    return Model(found, dtypes, parameters, described, model, untrained)


def without_weights(folder: Path, choice: Choice) -> Any:
    """The model, from its config alone."""
    kind = find_class(choice.class_name)
    try:
        kind, config = _configure(kind, folder, choice.settings)
        with torch.device("meta"):
            return kind(config)
    except (TensorStreamError, OSError):
        raise
    except Exception as error:  # a config or a class can fail in any way
        raise ConfigError(f"transformers cannot load {folder} as {kind.__name__}: {error}") from None


def _dtypes(model: Any, dtype: str) -> dict[str, str]:
    """Those that `from_pretrained` would give. It would also convert each tensor whole, in memory."""
    with torch.device("meta"):
        empty = type(model)._from_config(copy.deepcopy(model.config), torch_dtype=getattr(torch, dtype))  # noqa: SLF001
    # A class lists the modules that need fp32: some only beside fp16, and some beside bf16 too.
    lists = {"float16": ("", "_strict"), "bfloat16": ("_strict",)}.get(dtype, ())
    kept = [part for end in lists for part in getattr(empty, f"_keep_in_fp32_modules{end}", None) or ()]
    wide = re.compile("|".join(part.replace("*", ".*") for part in kept) or "(?!)")
    floats = {name: tensor.dtype for name, tensor in empty.state_dict().items() if tensor.is_floating_point()}
    return {name: "float32" if wide.search(name) else str(own).removeprefix("torch.") for name, own in floats.items()}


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
    cast = saved is not None and torch.is_tensor(tensor) and saved.dtype.itemsize > tensor.dtype.itemsize
    return saved if cast and torch.equal(saved.to(tensor.dtype), tensor) else tensor


def _account_for(report: Mapping[str, Any], model: Any, choice: Choice, what: str) -> list[str]:
    """The tensors that start from random values. Only what the job asked for may."""
    resized = [entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"]]
    names, unused = set(model.state_dict()), sorted(report["unexpected_keys"])
    new = sorted({*report["missing_keys"], *resized} & names)
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    if choice.settings.keys() - _OF_THE_HEAD:
        unasked = new if 2 * len(new) > len(names) else []
    elif choice.class_given or choice.settings:
        unasked = [name for name in new if name.startswith(body) and "pooler" not in name.split(".")]
    else:
        unasked = new
    if unasked:
        found = f", and the folder has {examples(unused)}" if unused else ""
        fix = "Correct model_class" if choice.class_given else "If that is meant, name the model in model_class"
        raise ConfigError(f"cannot load {what}: {examples(unasked)} would start untrained{found}. {fix}")
    if new:
        log.warning("loading %s, these start untrained: %s", what, examples(new))
    if unused:
        log.info("loading %s, these are left out: %s", what, examples(unused))
    return new
