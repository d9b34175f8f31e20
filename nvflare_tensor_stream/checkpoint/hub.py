"""Fetches a model's files from the Hugging Face Hub, into the Hub's usual cache."""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from ..errors import ConfigError
from ..wire.description import ModelSource
from .contents import INDEX, listed_shards, stages, weights_file, weights_names

INSTALL = "install transformers on the server: pip install 'nvflare-tensor-stream[transformers]'"
# These files may be a config, a tokenizer, a chat template or a custom model's code. `side_files` chooses among them.
_SMALL_FILES = (
    *(f"*.{end}" for end in ("json", "txt", "model", "spm", "tiktoken", "codes", "tokenizer", "jinja", "py")),
    *("LICENSE*", "NOTICE*"),
)


def download(
    name: str, revision: str | None = None, subfolder: str | None = None, *, weights: bool = True
) -> tuple[Path, ModelSource]:
    """Fetches only the files that a job needs. Returns their folder, and the commit that they are of."""
    if find_spec("huggingface_hub") is None:
        raise ConfigError(f"the checkpoint {name} does not exist on this machine. To take it from the Hub, {INSTALL}")
    from huggingface_hub import snapshot_download

    def fetch(revision: str | None, *patterns: str) -> Path:
        inside = [f"{glob.escape(subfolder)}/{pattern}" if subfolder else pattern for pattern in patterns]
        with asking_the_hub(f"{name} at the revision {revision!r}" if revision else name):
            return Path(snapshot_download(name, revision=revision, allow_patterns=inside))

    snapshot = fetch(revision, *_SMALL_FILES)
    folder, commit = snapshot / (subfolder or ""), snapshot.name
    if not folder.is_dir():
        raise ConfigError(f"{name} has no model in the subfolder {subfolder!r}")
    of_stages = [f"{stage.relative_to(folder).as_posix()}/*" for stage in stages(folder)]
    for file in weights_names(folder) if weights else ():
        is_listed = file.endswith(INDEX) and (folder / file).is_file()
        files = [shard.relative_to(folder).as_posix() for shard in listed_shards(folder / file)] if is_listed else []
        fetch(commit, *map(glob.escape, (file, *files)), *of_stages)
        if (folder / file).is_file():
            break
    return folder, ModelSource(name, commit, subfolder)


def cached(name: str, revision: str | None) -> tuple[Path, ModelSource] | None:
    """Returns a model's folder and commit from the Hub's local cache, or None unless the weights are there."""
    with contextlib.suppress(ImportError, OSError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(config, str) and weights_file(folder := Path(config).parent):
            return folder, ModelSource(name, folder.name)
    return None


@contextlib.contextmanager
def asking_the_hub(name: str) -> Iterator[None]:
    """Turns any error in the block into a `ConfigError` that says that the checkpoint cannot be fetched."""
    try:
        yield
    except Exception as error:  # huggingface_hub's errors, and those of whichever HTTP client it uses
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise ConfigError(
            f"the checkpoint {name} does not exist on this machine, and cannot be fetched from the Hub ({cause})"
        ) from None
