"""Makes of a saved model a folder that `from_pretrained` opens."""

from __future__ import annotations

import json
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from ..system.atomic import link_or_copy, replacing
from .contents import ADAPTER_WEIGHTS, CONFIG, MODEL_WEIGHTS, side_files
from .files import main_dtype, read_checkpoint

_DTYPE_KEYS = ("dtype", "torch_dtype")


class ModelFolder:
    """It copies the start's other files at once, into files without a name, so the start is not needed again."""

    def __init__(self, sources: Sequence[Path], config: dict[str, Any] | None, scratch: Path) -> None:
        self._config = config  # an adapter has none
        self._files: dict[Path, IO[bytes]] = {}
        for name, path in {path.relative_to(at): path for at in sources for path in side_files(at)}.items():
            if name != Path(CONFIG):
                copy = self._files[name] = tempfile.TemporaryFile(dir=scratch.parent)  # noqa: SIM115
                weakref.finalize(self, copy.close)
                with path.open("rb") as original:
                    shutil.copyfileobj(original, copy)

    def publish(self, checkpoint: Path, folder: Path) -> None:
        """The weights come last, so a folder that has them is whole."""
        folder.mkdir(exist_ok=True)
        for name, copy in self._files.items():
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with replacing(folder / name) as partial, partial.open("wb") as file:
                    copy.seek(0)
                    shutil.copyfileobj(copy, file)
        if self._config is not None:
            with replacing(folder / CONFIG) as partial:
                partial.write_text(json.dumps(_describing(self._config, checkpoint), indent=2))
        with replacing(folder / (ADAPTER_WEIGHTS if self._config is None else MODEL_WEIGHTS)) as partial:
            link_or_copy(checkpoint, partial)


def _describing(config: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """transformers rounds the weights to the config's dtype, and the job may have trained them in a wider one."""
    dtype = main_dtype(place.spec for place in read_checkpoint(checkpoint, checkpoint, as_numpy=False).values())
    dtypes = {key: dtype for key in _DTYPE_KEYS if key in config and dtype}
    return {key: value for key, value in {**config, **dtypes}.items() if key != "transformers_weights"}
