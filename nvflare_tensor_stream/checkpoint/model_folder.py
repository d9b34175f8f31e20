"""Makes of a saved model a folder that `from_pretrained` opens."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from ..system.atomic import link_or_copy, replacing
from .files import ADAPTER_WEIGHTS, MODEL_WEIGHTS, main_dtype, read_checkpoint

CONFIG = "config.json"
# Configs, tokenizers, processors, chat templates, and a custom model's code.
SIDE_SUFFIXES = (".json", ".txt", ".model", ".spm", ".tiktoken", ".codes", ".jinja", ".py")
_DTYPE_KEYS = ("dtype", "torch_dtype")


class ModelFolder(NamedTuple):
    source: Path
    config: dict[str, Any] | None  # an adapter has none

    def publish(self, checkpoint: Path, folder: Path) -> None:
        """The weights come last, so a folder that has them is whole."""
        folder.mkdir(exist_ok=True)
        for file in self.source.iterdir():
            beside = file.suffix.lower() in SIDE_SUFFIXES and not file.name.endswith(".index.json")
            if beside and file.name != CONFIG and file.is_file() and not (folder / file.name).exists():
                with replacing(folder / file.name) as partial:
                    shutil.copyfile(file, partial)
        if self.config is not None:
            with replacing(folder / CONFIG) as partial:
                partial.write_text(json.dumps(_describing(self.config, checkpoint), indent=2))
        with replacing(folder / (ADAPTER_WEIGHTS if self.config is None else MODEL_WEIGHTS)) as partial:
            link_or_copy(checkpoint, partial)


def _describing(config: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """transformers rounds the weights to the config's dtype, and the job may have trained them in a wider one."""
    dtype = main_dtype(place.spec for place in read_checkpoint(checkpoint, checkpoint, as_numpy=False).values())
    dtypes = {key: dtype for key in _DTYPE_KEYS if key in config and dtype and not config.get("quantization_config")}
    return {key: value for key, value in {**config, **dtypes}.items() if key != "transformers_weights"}
