"""The model that a job starts from: where its tensors are, under which names they are sent, and its description."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Collection, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from ..errors import ConfigError
from ..options import DTYPES, is_hub_name
from ..system.documents import read_object
from ..wire.description import Description, ModelSource
from . import adapters, hub, saved_names
from .contents import ADAPTER_CONFIG, BASE, BASE_FOLDER, CONFIG, MODEL_WEIGHTS, is_adapter, weights_file
from .converted import put_all
from .files import main_dtype, read_checkpoint
from .model_folder import ModelFolder, with_dtype
from .request import StartRequest
from .ties import ties_of
from .weights import MappedWeights, Place

if TYPE_CHECKING:
    from .pretrained import Choice, Pretrained

log = logging.getLogger(__name__)

_GENERATION_CONFIG = "generation_config.json"


class Start(NamedTuple):
    """A job's first model: where its tensors lie, what the sites are told of it, and what saving it takes."""

    places: dict[str, Place]
    description: Description = Description()
    folder: ModelFolder | None = None  # the files to save beside the weights of a Hugging Face model
    parameters: Collection[str] | None = None  # the names of the trainable tensors, if the model's class is known
    base: str | None = None  # a hash that tells a new adapter's base from other bases


def read_start(path: Path, source: ModelSource, scratch: Path, request: StartRequest) -> Start:
    """Reads the checkpoint at `path`, which the sites and the saved model know as `source`."""
    weights = weights_file(path) if path.is_dir() else None
    config = _config_of(path, weights) if weights else None
    if weights and config is not None and (choice := _choice(weights, config, request)):
        model = _load(path, choice, scratch)
        if request.lora:
            return _new_adapter(model, path, source, scratch, request)
        places = _cast(model.places, model.dtypes, scratch)
        saved = model.config if request.model_class or request.model_args else config
        folder = ModelFolder(path, saved, scratch, adapter=False)
        if saved_names.differ(model.empty):
            folder.convert_finally = partial(saved_names.as_saved, model.empty, scratch)
        ties = tuple(map(tuple, ties_of(model.empty.state_dict(keep_vars=True))))
        described = replace(_describe(path, source, model.config, places), ties=ties)
        return Start(places, described, folder, model.parameters)
    places = read_checkpoint(path, scratch, as_numpy=False)
    _check_needs_no_class(path, request)
    if weights and is_adapter(weights) and (path / ADAPTER_CONFIG).is_file():
        return _saved_adapter(places, path, scratch, request.dtype)
    places = _cast_all(places, request.dtype, scratch)
    if config is None:
        return Start(places)
    return Start(places, _describe(path, source, config, places), ModelFolder(path, config, scratch, adapter=False))


def check_start(path: Path, request: StartRequest) -> None:
    """Raises the errors of `read_start` that a config alone can show. The weights need not be here."""
    weights = weights_file(path) or path / MODEL_WEIGHTS
    config = _config_of(path, weights) if path.is_dir() else None
    if config is None or (choice := _choice(weights, config, request)) is None:
        _check_needs_no_class(path, request)
        if (path / ADAPTER_CONFIG).is_file():
            _adapter_config(path)
    elif request.model_class or request.model_args or request.lora:
        from .pretrained import without_weights

        model = without_weights(path, choice)
        if request.lora:
            adapters.state_on(model, request.lora)


def _load(path: Path, choice: Choice, scratch: Path) -> Pretrained:
    from .pretrained import as_the_model_has_them

    saved = read_checkpoint(path, scratch, as_numpy=False, guess_head=False)
    return as_the_model_has_them(saved, path, choice, scratch)


def _describe(path: Path, source: ModelSource, config: Mapping[str, Any], places: Mapping[str, Place]) -> Description:
    listed, generation = config.get("architectures"), path / _GENERATION_CONFIG
    return Description(
        source,
        str(listed[0]) if isinstance(listed, list) and listed else None,
        with_dtype(config, main_dtype(place.spec for place in places.values())),
        read_object(generation) if generation.is_file() else None,
    )


def _new_adapter(model: Pretrained, path: Path, source: ModelSource, scratch: Path, request: StartRequest) -> Start:
    """Makes an adapter on the model. The adapter's folder gets the base's tokenizer too."""
    base = MappedWeights.of(model.places)
    with tempfile.TemporaryDirectory(dir=scratch.parent) as name:
        adapter = adapters.make(model.module, request.lora or {}, model.untrained, Path(name), resized=model.is_resized)
        places = _cast_all(put_all(adapter.tensors, scratch), request.dtype, scratch)
    config = {**adapter.config, BASE: source.name, "revision": source.commit}
    # PEFT opens a base by its name and commit alone. A base that has other settings, or lies in a subfolder, is saved.
    is_saved = bool(request.model_args or source.subfolder)
    saved = {**config, BASE: BASE_FOLDER, "revision": None} if is_saved else config
    folder = ModelFolder(path, saved, scratch, adapter=True)
    folder.convert = adapter.convert
    if is_saved:
        folder.base = ModelFolder(path, model.config, scratch, adapter=False), base
    samples = adapters.sample_base(base, model.untrained, places)
    described = _describe(path, source, model.config, model.places)
    described = replace(described, adapter=config, extras=tuple(adapter.extras), base=samples)
    return Start(places, described, folder, base=adapters.identify(model.places, config))


def _saved_adapter(places: dict[str, Place], path: Path, scratch: Path, dtype: str | None) -> Start:
    """Starts from an adapter's folder. Its base is described too, if the server has it."""
    config, base = _adapter_config(path), None
    name = config.get(BASE)
    described = Description(ModelSource(name, config.get("revision")) if name else None, adapters.class_for(config))
    try:
        base = _base_of(config, scratch)
    except ConfigError as error:
        log.warning("the sites' base cannot be compared with the adapter's: %s", error)
    if base:
        at, source, model = base
        extras = adapters.statistics(model.module, (), adapters.PREFIX)
        places = put_all({name: tensor for name, tensor in extras.items() if name not in places}, scratch) | places
        samples = adapters.sample_base(MappedWeights.of(model.places), model.untrained, places)
        described = replace(_describe(at, source, model.config, model.places), extras=tuple(extras), base=samples)
        config |= {"revision": source.commit}
        if Path(source.name).name != BASE_FOLDER:  # the folder does not say with which settings its base was loaded
            described = replace(described, config=None)
    folder = ModelFolder(path, config, scratch, adapter=True)
    return Start(_cast_all(places, dtype, scratch), replace(described, adapter=config), folder)


def _adapter_config(path: Path) -> dict[str, Any]:
    if adapters.changes_base(config := read_object(path / ADAPTER_CONFIG)):
        raise ConfigError(
            f"the adapter in {path} began with init_lora_weights={config['init_lora_weights']!r}, so it fits only a "
            "base that was changed for it. Save it as a plain LoRA adapter, with "
            "save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
    return config


def _base_of(adapter: Mapping[str, Any], scratch: Path) -> tuple[Path, ModelSource, Pretrained] | None:
    """Loads an adapter's base from a folder or from the Hub's cache. Returns None if it is in neither."""
    if not (name := str(adapter.get(BASE) or "")):
        return None
    in_cache = hub.cached(name, adapter.get("revision")) if is_hub_name(name) else None
    path, source = (Path(name), ModelSource(name)) if Path(name).is_dir() or not in_cache else in_cache
    weights = weights_file(path) if path.is_dir() else None
    config = _config_of(path, weights) if weights else None
    request = StartRequest(model_class=adapters.class_for(adapter))
    if not (weights and config is not None and (choice := _choice(weights, config, request))):
        return None
    return path, source, _load(path, choice, scratch)


def _config_of(path: Path, weights: Path) -> dict[str, Any] | None:
    return read_object(path / CONFIG) if not is_adapter(weights) and (path / CONFIG).is_file() else None


def _check_needs_no_class(path: Path, request: StartRequest) -> None:
    if request.lora:
        raise ConfigError(
            f"lora starts a new adapter, and needs the folder of one of transformers' models, not {path}. "
            "To train an adapter further, give its folder and leave out lora"
        )
    if request.model_class or request.model_args:
        raise ConfigError(f"model_class and model_args need a whole model's folder with a {CONFIG}, not {path}")


def _choice(weights: Path, config: Mapping[str, Any], request: StartRequest) -> Choice | None:
    given = request.model_class or adapters.class_for(request.lora)
    if (name := _class_to_load(weights, config, given, bool(request.model_args or request.lora))) is None:
        return None
    from .pretrained import Choice

    return Choice(name, bool(given), request.model_args or {}, None if request.lora else request.dtype)


def _class_to_load(weights: Path, config: Mapping[str, Any], model_class: str | None, changed: bool) -> str | None:
    """Returns the name of the class to load a folder with, or None for a custom model, whose saved names are used."""
    folder, listed = weights.parent, config.get("architectures")
    name = model_class or (str(listed[0]) if isinstance(listed, list) and listed else None)
    chosen, model_type = bool(model_class or changed), config.get("model_type")
    if "_diffusers_version" in config:
        raise ConfigError(
            f"{folder} has a model of diffusers, and only transformers' are opened. Load it with diffusers, and give "
            "that module as the model; or give its weights file, or the folder of an adapter that you made for it"
        )
    if not (chosen or model_type or (name and find_spec("transformers"))):
        return None
    if find_spec("transformers") is None:
        obstacle = f"that takes transformers; {hub.INSTALL}"
    elif config.get("quantization_config"):
        obstacle = (
            "it is quantised, and the server reads only plain weights. Give the model that it was made from, and let "
            "the sites quantise it with client.load_model(quantization_config=...); or give an adapter's folder"
        )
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


def _cast_all(places: dict[str, Place], dtype: str | None, scratch: Path) -> dict[str, Place]:
    return _cast(places, dict.fromkeys(places, dtype) if dtype else {}, scratch)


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
