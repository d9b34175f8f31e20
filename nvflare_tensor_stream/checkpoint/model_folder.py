"""Turns a saved model into a folder that `from_pretrained` opens."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from ..system.atomic import link_or_copy, replacing
from .contents import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_FOLDER,
    CONFIG,
    MODEL_WEIGHTS,
    point_at_base,
    side_files,
    write_config,
)
from .files import describe_model, main_dtype, read_checkpoint, write_checkpoint
from .weights import MappedWeights

Conversion = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_DTYPE_KEYS = ("dtype", "torch_dtype")
# This word marks the weights file of a model that lacks the sites' local tensors. transformers calls it a variant.
_SHARED = "shared"


class ModelFolder:
    """The files that a saved model needs beside its weights, such as its config and its tokenizer.

    The files of the folder `source` are copied at once into unnamed files, so that folder is not needed again.
    `config` is transformers' config, or for an adapter PEFT's.
    """

    def __init__(self, source: Path, config: dict[str, Any], scratch: Path, *, adapter: bool) -> None:
        self.convert: Conversion | None = None  # makes the tensors that the folder needs to open, from the job's
        self.convert_finally: Conversion | None = None  # makes the forms that other programs need, at the job's end
        self.base: tuple[ModelFolder, Mapping[str, Any]] | None = None  # an adapter's base, if it must be saved
        self._config, self._is_adapter, self._scratch = config, adapter, scratch
        self._files: dict[Path, IO[bytes]] = {}
        for path in side_files(source):
            if (name := path.relative_to(source)) not in (Path(CONFIG), Path(ADAPTER_CONFIG)):
                copy = self._files[name] = tempfile.TemporaryFile(dir=scratch.parent)  # noqa: SIM115
                weakref.finalize(self, copy.close)
                with path.open("rb") as original:
                    shutil.copyfileobj(original, copy)

    def publish(self, checkpoint: Path, folder: Path, *, is_whole: bool = True, is_final: bool = False) -> None:
        """Writes the folder. The weights come last, so a folder that has them is complete."""
        places = read_checkpoint(checkpoint, self._scratch, as_numpy=False)
        self._write_all_but_weights(folder, main_dtype(place.spec for place in places.values()))
        if self.base:
            self._write_base(folder.with_name(BASE_FOLDER), *self.base)
            point_at_base(folder)
        whole = folder / (ADAPTER_WEIGHTS if self._is_adapter else MODEL_WEIGHTS)
        shared = whole.with_suffix(f".{_SHARED}{whole.suffix}")
        target, stale = (whole, shared) if is_whole else (shared, whole)
        if is_whole and (convert := self.convert or (self.convert_finally if is_final else None)):
            write_checkpoint(target, convert(MappedWeights.of(places)), describe_model(None, []), link=False)
        else:
            with replacing(target) as partial:
                link_or_copy(checkpoint, partial)
        stale.unlink(missing_ok=True)

    def _write_all_but_weights(self, folder: Path, dtype: str | None) -> None:
        folder.mkdir(exist_ok=True)
        for name, copy in self._files.items():
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with replacing(folder / name) as partial, partial.open("wb") as file:
                    copy.seek(0)
                    shutil.copyfileobj(copy, file)
        if self._is_adapter:
            write_config(folder / ADAPTER_CONFIG, self._config)
        else:
            write_config(folder / CONFIG, with_dtype(self._config, dtype))

    def _write_base(self, folder: Path, base: ModelFolder, weights: Mapping[str, Any]) -> None:
        if not (folder / MODEL_WEIGHTS).exists():
            base._write_all_but_weights(folder, None)
            write_checkpoint(folder / MODEL_WEIGHTS, weights, describe_model(None, []), link=False)


def with_dtype(config: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    """Returns the config with the weights' own dtype. transformers would round them to the config's dtype."""
    dtypes = {key: dtype for key in _DTYPE_KEYS if key in config and dtype}
    return {key: value for key, value in {**config, **dtypes}.items() if key != "transformers_weights"}
