"""Finds which of a folder's files are a model's own: those that transformers, PEFT or sentence-transformers open.

The weights are found as `from_pretrained` finds them, and a test checks that the two agree. transformers has no public
function for that, and an adapter's folder is read without transformers.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..options import matcher
from ..system.atomic import replacing
from ..system.documents import read_json, read_object

CONFIG, ADAPTER_CONFIG, INDEX = "config.json", "adapter_config.json", ".index.json"
MODEL_WEIGHTS, ADAPTER_WEIGHTS = "model.safetensors", "adapter_model.safetensors"
WEIGHT_FILES = (MODEL_WEIGHTS, "pytorch_model.bin", ADAPTER_WEIGHTS, "adapter_model.bin")
BASE = "base_model_name_or_path"  # the key that names the base in an adapter's config
BASE_FOLDER = "changed_base"  # the folder beside a saved adapter that holds its base, if the job changed the base
MODULES = "modules.json"  # sentence-transformers' list of a model's stages
_LFS_POINTER = b"version https://git-lfs"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_PROCESSORS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
_is_beside = matcher(
    (
        *(CONFIG, "generation_config.json", ADAPTER_CONFIG, *_PROCESSORS, "audio_tokenizer_config.json"),
        *(_TOKENIZER_CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
        *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
        *("spm.model", "tiktoken.model", "*.tiktoken", "chat_template.jinja", "chat_template.json"),
        *(MODULES, "config_sentence_transformers.json", "sentence_*_config.json"),
        *("LICENSE", "LICENSE.*", "NOTICE", "NOTICE.*"),
    )
)


def weights_names(folder: Path) -> list[str]:
    """Returns the names that the weights or their index may have, in the order in which transformers tries them."""
    chosen = read_object(folder / CONFIG).get("transformers_weights") if (folder / CONFIG).is_file() else None
    if chosen:
        return [_inside(folder, chosen, folder / CONFIG).relative_to(folder).as_posix()]
    return [name + end for name in WEIGHT_FILES for end in ("", INDEX)]


def no_weights(folder: Path) -> ConfigError:
    """Returns the error for a folder in which `weights_file` finds no weights."""
    others = sorted(path.name for path in folder.glob("*.safetensors"))
    fix = f". It has {others[0]}, which from_pretrained would not open; give that file itself" if others else ""
    return ConfigError(f"the folder {folder} has no model or adapter: it has no {MODEL_WEIGHTS} or the like{fix}")


def weights_file(folder: Path) -> Path | None:
    """Returns the file that holds the weights or the index of their shards, or None if the folder has neither."""
    names = weights_names(folder)
    found = [folder / name for name in names if len(names) == 1 or (folder / name).is_file()]
    if found and not is_adapter(found[0]) and is_adapter(found[-1]):
        raise ConfigError(
            f"{folder} has both a model, {found[0].name}, and an adapter, {found[-1].name}; give each its own folder"
        )
    return found[0] if found else None


def is_adapter(weights: Path) -> bool:
    return weights.name.startswith("adapter_model.")


def listed_shards(index: Path) -> list[Path]:
    if not isinstance(places := read_object(index).get("weight_map"), dict):
        raise ConfigError(f"{index} has no weight_map")
    return [_inside(index.parent, name, index) for name in dict.fromkeys(map(str, places.values()))]


def shards_of(weights: Path) -> list[Path]:
    """Returns the files that hold the weights. It raises if one is missing, is no plain file, or is an LFS pointer."""
    shards = listed_shards(weights) if weights.name.endswith(INDEX) else [weights]
    for shard in shards:
        if shard.exists() and not shard.is_file():
            raise ConfigError(f"{shard} is not a file of weights, but a device, a pipe or a folder")
        if not shard.exists():
            raise ConfigError(
                f"{weights} lists the shard {shard.name}, which is missing"
                if shard != weights
                else f"{shard} is missing"
            )
        with shard.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ConfigError(f"{shard} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
    return shards


def side_files(folder: Path) -> list[Path]:
    """Returns all of the model's files but its main weights."""
    files = {*_beside(folder), *folder.glob("additional_chat_templates/*.jinja")}
    for part in (*folder.glob("*tokenizer/"), *folder.glob("*processor/")):  # a processor's further parts
        files.update(_beside(part))
    for stage in stages(folder):
        weights = weights_file(stage)
        files.update(_beside(stage), [weights, *shards_of(weights)] if weights else [])
    return sorted(file for file in files if file.is_file())


def stages(folder: Path) -> list[Path]:
    """Returns the subfolders that hold a sentence-transformers model's stages, such as its pooling."""
    listed = read_json(folder / MODULES) if (folder / MODULES).is_file() else []
    paths = (each.get("path") for each in (listed if isinstance(listed, list) else ()) if isinstance(each, dict))
    return [stage for path in paths if path and (stage := _inside(folder, path, folder / MODULES)) != folder]


def point_at_base(folder: Path) -> None:
    """Makes a saved adapter name the base that was saved beside it, if any. PEFT needs the base's absolute path."""
    base, config = folder.absolute().with_name(BASE_FOLDER), folder / ADAPTER_CONFIG
    if config.is_file() and (base / MODEL_WEIGHTS).is_file():
        described = read_object(config)
        if Path(str(described.get(BASE))).name == BASE_FOLDER and described[BASE] != str(base):
            write_config(config, {**described, BASE: str(base)})


def write_config(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2))


def _beside(folder: Path) -> Iterator[Path]:
    yield from (path for path in folder.glob("*") if _is_beside(path.name))
    if find_spec("transformers") is None:
        return
    for name in (CONFIG, _TOKENIZER_CONFIG, *_PROCESSORS):
        if (folder / name).is_file():
            yield from _named_by(read_object(folder / name), folder)


def _named_by(config: dict[str, Any], folder: Path) -> Iterator[Path]:
    """Yields the files that a config names: the tokenizer's vocabulary, and the model's own code, which is not run."""
    if isinstance(name := config.get("tokenizer_class"), str):
        import transformers

        with contextlib.suppress(AttributeError, ImportError):  # a custom class, or one that needs another package
            yield from (folder / file for file in getattr(transformers, name).vocab_files_names.values())
    classes = config.get("auto_map") or ()
    for entry in classes.values() if isinstance(classes, dict) else classes:
        for path in filter(None, entry if isinstance(entry, list) else [entry]):
            if (code := folder / f"{Path(str(path)).name.rpartition('.')[0]}.py").is_file():
                from transformers.dynamic_module_utils import get_relative_import_files

                imported = map(Path, get_relative_import_files(code))
                yield from (code, *(file for file in imported if ".." not in file.relative_to(folder).parts))


def _inside(folder: Path, name: Any, source: Path) -> Path:
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise ConfigError(f"{source} names {name!r:.200}, which is not inside {folder}")
    return folder / name
