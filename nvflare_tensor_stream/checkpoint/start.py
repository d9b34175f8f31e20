"""The model that a job starts from: where it is, and under which names it is sent."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Collection, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import ConfigError
from ..options import DTYPES
from ..system.documents import read_object
from . import adapters
from .contents import ADAPTER_CONFIG, CONFIG, INDEX, MODEL_WEIGHTS, WEIGHT_FILES, is_adapter, stages, weights_file
from .converted import put_all
from .files import read_checkpoint
from .model_folder import ModelFolder
from .weights import MappedWeights, Place

if TYPE_CHECKING:
    from .pretrained import Choice, Model

_INSTALL = "install transformers on the server: pip install 'nvflare-tensor-stream[transformers]'"
# What may be a config, a tokenizer, a chat template or a custom model's code. `side_files` later chooses among them.
_SMALL_FILES = (
    *(f"*.{end}" for end in ("json", "txt", "model", "spm", "tiktoken", "codes", "tokenizer", "jinja", "py")),
    *("LICENSE*", "NOTICE*"),
)


class Changes(NamedTuple):
    """What a job makes of its checkpoint."""

    model_class: str | None
    model_args: Mapping[str, Any]
    dtype: str | None
    lora: Mapping[str, Any] | None  # as `adapters.settings_of` gives it


class Start(NamedTuple):
    places: dict[str, Place]
    folder: ModelFolder | None = None  # what a result needs beside its weights, if it is a Hugging Face model
    parameters: Collection[str] | None = None  # if the model's class is known
    adapter: dict[str, Any] | None = None  # PEFT's config, if it is an adapter
    base: str | None = None  # of a new adapter


def read_start(path: Path, scratch: Path, changes: Changes) -> Start:
    weights = weights_file(path) if path.is_dir() else None
    config = _config_of(path, weights) if weights else None
    if weights and config is not None and (choice := _choice(weights, config, changes)):
        from .pretrained import as_the_model_has_them

        saved = read_checkpoint(path, scratch, as_numpy=False, guess_head=False)
        model = as_the_model_has_them(saved, path, choice, scratch)
        if changes.lora:
            return _new_adapter(model, path, scratch, changes.lora, changes.dtype)
        folder = ModelFolder([path], model.config if changes.model_class or changes.model_args else config, scratch)
        return Start(_cast(model.places, model.dtypes, scratch), folder, model.parameters)
    places = read_checkpoint(path, scratch, as_numpy=False)
    _check_needs_no_class(path, changes)
    places = _cast(places, dict.fromkeys(places, changes.dtype) if changes.dtype else {}, scratch)
    if weights and is_adapter(weights):
        described = read_object(path / ADAPTER_CONFIG) if (path / ADAPTER_CONFIG).is_file() else None
        return Start(places, ModelFolder([path], None, scratch), adapter=described)
    return Start(places, None if config is None else ModelFolder([path], config, scratch))


def check_start(path: Path, changes: Changes) -> None:
    """Raises what `read_start` would, as far as a config shows it. The weights need not be here."""
    weights = weights_file(path) or path / MODEL_WEIGHTS
    config = _config_of(path, weights) if path.is_dir() else None
    if config is None or (choice := _choice(weights, config, changes)) is None:
        _check_needs_no_class(path, changes)
    elif changes.model_class or changes.model_args or changes.lora:
        from .pretrained import without_weights

        model = without_weights(path, choice)
        if changes.lora:
            adapters.state_on(model, changes.lora)


def download(name: str, *, weights: bool = True) -> Path:
    """Only the files that a job needs, into the Hub's usual cache."""
    if find_spec("huggingface_hub") is None:
        raise ConfigError(f"the checkpoint {name} does not exist on this machine. To take it from the Hub, {_INSTALL}")
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        with asking_the_hub(name):
            return Path(snapshot_download(name, allow_patterns=list(patterns)))

    folder = fetch(*_SMALL_FILES)
    of_stages = [f"{stage.relative_to(folder).as_posix()}/*" for stage in stages(folder)]
    for file in WEIGHT_FILES if weights else ():
        stem, _, suffix = file.partition(".")
        fetch(file, f"{stem}-*[0-9].{suffix}", *of_stages)
        if (folder / file).is_file() or (folder / (file + INDEX)).is_file():
            break
    return folder


@contextlib.contextmanager
def asking_the_hub(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library's, and those of whichever HTTP client it uses
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise ConfigError(
            f"the checkpoint {name} does not exist on this machine, and cannot be fetched from the Hub ({cause})"
        ) from None


def _config_of(path: Path, weights: Path) -> dict[str, Any] | None:
    return read_object(path / CONFIG) if not is_adapter(weights) and (path / CONFIG).is_file() else None


def _check_needs_no_class(path: Path, changes: Changes) -> None:
    if changes.lora:
        raise ConfigError(
            f"lora starts a new adapter, and needs the folder of one of transformers' models, not {path}. "
            "To train an adapter further, give its folder and leave out lora"
        )
    if changes.model_class or changes.model_args:
        raise ConfigError(f"model_class and model_args need a whole model's folder with a {CONFIG}, not {path}")


def _choice(weights: Path, config: Mapping[str, Any], changes: Changes) -> Choice | None:
    given = changes.model_class or adapters.class_for(changes.lora)
    if (name := _class_to_load(weights, config, given, bool(changes.model_args or changes.lora))) is None:
        return None
    from .pretrained import Choice

    return Choice(name, bool(given), changes.model_args, None if changes.lora else changes.dtype)


def _new_adapter(model: Model, base: Path, scratch: Path, lora: Mapping[str, Any], dtype: str | None) -> Start:
    """Its folder gets the base's tokenizer too."""
    with tempfile.TemporaryDirectory(dir=scratch.parent) as name:
        adapters.save_new(model.module, lora, model.untrained, folder := Path(name))
        saved = MappedWeights.of(read_checkpoint(folder, scratch, as_numpy=False))
        places, described = put_all(saved, scratch), read_object(folder / ADAPTER_CONFIG)
        places = _cast(places, dict.fromkeys(places, dtype) if dtype else {}, scratch)
        identity = adapters.identify(model.places, described)
        return Start(places, ModelFolder([base, folder], None, scratch), adapter=described, base=identity)


def _class_to_load(weights: Path, config: Mapping[str, Any], model_class: str | None, changed: bool) -> str | None:
    """None for a model that transformers does not have, whose files then hold its own names."""
    folder, listed = weights.parent, config.get("architectures")
    name = model_class or (str(listed[0]) if isinstance(listed, list) and listed else None)
    chosen, model_type = bool(model_class or changed), config.get("model_type")
    if not (chosen or model_type or (name and find_spec("transformers"))):
        return None
    if find_spec("transformers") is None:
        obstacle = f"that takes transformers; {_INSTALL}"
    elif config.get("quantization_config"):
        obstacle = "it is quantised"
    else:
        from . import pretrained

        if name and pretrained.find_class(name):
            return name
        if not chosen and pretrained.is_foreign(config):
            return None
        obstacle = "its config names no architecture; give model_class"
        if name:
            obstacle = f"transformers has no model {name!r}, and no code from the folder is run; upgrade transformers"
    as_they_are = "" if chosen else f". To send the tensors under the names that they are saved with, give {weights}"
    raise ConfigError(f"cannot work out the model's names for {folder}: {obstacle}{as_they_are}")


def _cast(places: dict[str, Place], dtypes: Mapping[str, str], scratch: Path) -> dict[str, Place]:
    cast = dict(places)
    for dtype in set(dtypes.values()):
        others = {
            name: place
            for name, place in places.items()
            if dtypes.get(name) == dtype != place.spec.dtype and place.spec.dtype in DTYPES
        }
        cast |= put_all(MappedWeights.of(others), scratch, dtype)
    return cast
