"""Loads a transformers folder's tensors under the names and in the forms that the model's `state_dict()` has.

transformers loads the model from views of the files, and builds it around those views. So whatever it only renames or
ties is never read, and what it converts or initialises is all that has to be written.
"""

from __future__ import annotations

import contextlib
import copy
import json
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from packaging.version import InvalidVersion, Version

from ..errors import ConfigError, TensorStreamError
from ..system.documents import read_object
from .contents import CONFIG
from .converted import Converted, put_all
from .files import main_dtype, savable
from .names import examples
from .traits import without_training
from .untrained import Loading, account_for, tied_sources
from .weights import MappedWeights, Place, places_of

# transformers 5 fetches kernels from the Hub unless it is told not to. Release 4 has no such argument.
WITHOUT_KERNELS = {} if transformers.__version__.startswith("4.") else {"use_kernels": False}


class Choice(NamedTuple):
    """How a job wants a folder loaded."""

    class_name: str
    class_given: bool  # whether the job chose the class, and not the folder's config
    settings: Mapping[str, Any]
    dtype: str | None


class Pretrained(NamedTuple):
    """A folder's model, as the job has asked for it."""

    places: dict[str, Place]
    dtypes: dict[str, str]  # what each tensor is to be converted to, if a dtype was chosen
    parameters: set[str]
    config: dict[str, Any]
    module: Any  # the loaded model, whose tensors are views of files
    empty: Any  # the model on the meta device, without values
    untrained: list[str]  # the tensors that start from random values, such as a new head's
    is_resized: bool  # whether the embedding has another number of rows than the folder's


def is_foreign(config: Mapping[str, Any]) -> bool:
    """Tells whether a model's class is custom code, so that transformers renames none of its tensors.

    A config from a later release may name a class that is only too new. It counts as custom only with an `auto_map`.
    """
    with contextlib.suppress(InvalidVersion):
        if Version(str(config.get("transformers_version"))) > Version(transformers.__version__):
            return bool(config.get("auto_map"))
    return str(config.get("model_type")) not in transformers.CONFIG_MAPPING


def find_class(name: str) -> Any:
    """Returns transformers' own model class or `AutoModel` class of that name, or None."""
    found = getattr(transformers, name, None)
    is_model = isinstance(found, type) and (issubclass(found, transformers.PreTrainedModel) or _is_auto(found))
    return found if is_model else None


def as_the_model_has_them(saved: Mapping[str, Place], folder: Path, choice: Choice, scratch: Path) -> Pretrained:
    """Loads a folder's model. A class or settings of the job's own may bring a new head, or new tokens."""
    weights, kind = MappedWeights.of(saved), find_class(choice.class_name)
    settings = {name: value for name, value in choice.settings.items() if name != "vocab_size"}
    # The same job must start from the same new values each time, or it could not resume.
    with _explaining(folder, kind), torch.random.fork_rng(devices=[]):
        kind, config = _configure(kind, folder, settings)
        with _converting_on_disk(scratch, saved):
            torch.default_generator.manual_seed(0)
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=dict(weights),
                torch_dtype=getattr(torch, main_dtype(place.spec for place in saved.values()) or "float32"),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **WITHOUT_KERNELS,
            )
        loading = _loading(model, report, folder, saved)
        untrained = account_for(loading, f"{folder} as {kind.__name__}", class_given=choice.class_given)
        model.load_state_dict({name: model.get_parameter(it) for name, it in tied_sources(loading).items()}, False)
        tokens = choice.settings.get("vocab_size")
        if is_resized := tokens is not None and tokens != model.get_input_embeddings().weight.shape[0]:
            model.resize_token_embeddings(tokens)
        dtypes, empty = _dtypes(model, choice.dtype) if choice.dtype else {}, _empty(kind, model.config)
    state = {name: _uncast(tensor, weights.get(name)) for name, tensor in model.state_dict().items()}
    savable(state)
    places = dict(zip(state, places_of(state.values()), strict=True))
    written = put_all({name: state[name] for name, place in places.items() if not place}, scratch)
    described = {**json.loads(model.config.to_json_string()), "architectures": [kind.__name__]}
    parameters = {name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    found = {name: place or written[name] for name, place in places.items()}
    return Pretrained(found, dtypes, parameters, described, model, empty, untrained, is_resized)


def without_weights(folder: Path, choice: Choice) -> Any:
    """Returns the model, from its config alone."""
    with _explaining(folder, kind := find_class(choice.class_name)):
        return _empty(*_configure(kind, folder, choice.settings))


def _empty(kind: Any, config: Any, **settings: Any) -> Any:
    (config := copy.deepcopy(config)).update(settings)
    with torch.device("meta"):
        return kind(config)


@contextlib.contextmanager
def _explaining(folder: Path, kind: Any) -> Iterator[None]:
    try:
        yield
    except (TensorStreamError, OSError):
        raise
    except Exception as error:  # a config or a class can fail in any way
        raise ConfigError(f"transformers cannot load {folder} as {kind.__name__}: {error}") from None


def _loading(model: Any, report: Mapping[str, Any], folder: Path, saved: Mapping[str, Place]) -> Loading:
    kind, names = type(model), model.state_dict().keys()
    missing = set(report["missing_keys"]) & names
    # transformers 4.57 gives only the names of the tensors that have another shape.
    entries = (
        it if isinstance(it, tuple | list) else (it, _saved_shape(it, saved)) for it in report["mismatched_keys"]
    )
    resized = {name: tuple(shape) for name, shape, *_ in entries if name in names}
    before = _empty(*_configure(kind, folder, {})).state_dict(keep_vars=True) if missing or resized else {}
    idle = _empty(kind, model.config, **dict(without_training(model.config.to_dict()))).state_dict() if missing else {}
    is_own = kind.__name__ in (read_object(folder / CONFIG).get("architectures") or ())
    return Loading(model, missing - resized.keys(), resized, sorted(report["unexpected_keys"]), before, idle, is_own)


def _saved_shape(name: str, saved: Mapping[str, Place]) -> tuple[int, ...]:
    place = saved.get(name) or saved.get(name.partition(".")[2])
    return place.spec.shape if place else ()


def _dtypes(model: Any, dtype: str) -> dict[str, str]:
    """Returns the dtype that `from_pretrained` would give each float tensor, without its conversions in memory."""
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
    if unknown := [name for name in settings if name in unused or not hasattr(config, name)]:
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
    """Moves each tensor that transformers has fused or split into a file, before transformers makes the next."""
    file, loader = Converted(scratch, 2 * sum(place.spec.nbytes for place in saved.values())), threading.get_ident()

    def move(module: Any, name: str, parameter: Any) -> None:
        # transformers marks what it has loaded. Anything else is yet to be initialised, or tied.
        loaded = threading.get_ident() == loader and "_is_hf_initialized" in vars(parameter)
        if loaded and not parameter.is_meta and file.has_room(parameter.nbytes) and not places_of([parameter])[0]:
            parameter.data = file.tensor(file.put(name, parameter))

    with contextlib.closing(file), torch.nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def _uncast(tensor: Any, saved: Any) -> Any:
    """Returns `saved` if `tensor` is only its rounding. transformers gives a model one dtype; a file may mix them."""
    cast = saved is not None and torch.is_tensor(tensor) and saved.dtype.itemsize > tensor.dtype.itemsize
    return saved if cast and torch.equal(saved.to(tensor.dtype), tensor) else tensor
