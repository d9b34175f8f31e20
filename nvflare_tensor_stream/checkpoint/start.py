"""The model that a job starts from: where it is, and under which names it is sent."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ..data import load_from_json
from ..errors import ConfigError
from ..options import DTYPES
from ..tensors.spec import Spec
from .converted import put_all
from .files import WEIGHT_FILES, read_checkpoint, weights_file
from .model_folder import CONFIG, SIDE_SUFFIXES, ModelFolder
from .weights import MappedWeights, Place

log = logging.getLogger(__name__)

_INSTALL = "install transformers on the server: pip install 'nvflare-tensor-stream[transformers]'"


class Start(NamedTuple):
    places: dict[str, Place]
    folder: ModelFolder | None  # what a result needs beside its weights, if it is a Hugging Face model


def read_start(
    path: Path, scratch: Path, model_class: str | None, model_args: Mapping[str, Any], dtype: str | None
) -> Start:
    chosen = bool(model_class or model_args)
    weights = weights_file(path) if path.is_dir() else None
    if weights and not weights.startswith("adapter") and (path / CONFIG).is_file():
        start = _read_model(path, scratch, model_class, model_args)
    else:
        places = read_checkpoint(path, scratch, as_numpy=False)
        if chosen:
            raise ConfigError(f"model_class and model_args need a whole model's folder with a {CONFIG}, not {path}")
        start = Start(places, ModelFolder(path, None) if weights and weights.startswith("adapter") else None)
    return start._replace(places=_cast(start.places, dtype, scratch)) if dtype else start


def download(name: str) -> Path:
    """Only the files that a job needs, into the Hub's usual cache."""
    if find_spec("huggingface_hub") is None:
        raise ConfigError(f"the checkpoint {name} does not exist on the server. To take it from the Hub, {_INSTALL}")
    from huggingface_hub import snapshot_download

    beside = [f"*{suffix}" for suffix in SIDE_SUFFIXES]
    try:
        for file in WEIGHT_FILES:
            stem, _, suffix = file.partition(".")
            wanted = [*beside, file, f"{stem}-*[0-9].{suffix}"]
            if weights_file(folder := Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))):
                break
    except Exception as error:  # the library's, and those of whichever HTTP client it uses
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise ConfigError(
            f"the checkpoint {name} does not exist on the server, and cannot be fetched from the Hub ({cause})"
        ) from None
    return folder


def _read_model(folder: Path, scratch: Path, model_class: str | None, model_args: Mapping[str, Any]) -> Start:
    config, chosen = load_from_json(folder / CONFIG), bool(model_class or model_args)
    if not isinstance(config, dict):
        raise ConfigError(f"{folder / CONFIG} is not a model's config: it holds a {type(config).__name__}")
    name = model_class or next(iter(config.get("architectures") or ()), None)
    if name is None:
        obstacle = "its config names no architecture; give model_class"
    elif config.get("quantization_config"):
        obstacle = "it is quantised"
    elif find_spec("transformers") is None:
        obstacle = f"that takes transformers; {_INSTALL}"
    else:
        from . import pretrained

        if kind := pretrained.find_class(str(name)):
            saved = read_checkpoint(folder, scratch, as_numpy=False, guess_head=False)
            places, made = pretrained.as_the_model_has_them(saved, folder, kind, model_args, scratch, chosen=chosen)
            return Start(places, ModelFolder(folder, made if chosen else config))
        obstacle = f"transformers has no model {name!r}, and no code from the folder is run"
    if chosen:
        raise ConfigError(f"cannot work out the model's names for {folder}: {obstacle}")
    log.warning("%s is sent under its files' names. The model's own cannot be worked out: %s", folder, obstacle)
    return Start(read_checkpoint(folder, scratch, as_numpy=False), ModelFolder(folder, config))


def _cast(places: dict[str, Place], dtype: str, scratch: Path) -> dict[str, Place]:
    def differs(spec: Spec) -> bool:
        return spec.dtype in DTYPES and spec.dtype != dtype

    others = MappedWeights.of({name: place for name, place in places.items() if differs(place.spec)})
    return {**places, **put_all(others, scratch, dtype)}
