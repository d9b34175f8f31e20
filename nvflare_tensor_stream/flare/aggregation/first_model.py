"""Finds the checkpoint that a job names: as the job is built, in the job's own folder, or on the Hub."""

from __future__ import annotations

from pathlib import Path

from ...checkpoint.contents import BASE, no_weights, shards_of, side_files, weights_file
from ...checkpoint.hub import download
from ...checkpoint.request import StartRequest
from ...checkpoint.start import check_start
from ...errors import ConfigError
from ...options import is_hub_name
from ...system.paths import expanded
from ...wire.description import ModelSource


def check(checkpoint: str, request: StartRequest) -> None:
    """Raises now for what would stop the job on the server. From the Hub it fetches only the small files."""
    if (path := expanded(checkpoint)).exists():
        check_start(path := _inside(path, request), request)
        files_to_pack(path, None)
    elif is_hub_name(checkpoint):
        check_start(download(checkpoint, request.revision, request.subfolder, weights=False)[0], request)


def find(checkpoint: str, request: StartRequest, app: Path) -> tuple[Path, ModelSource]:
    """Returns where the checkpoint is on the server, and how the sites and the result name it."""
    path = expanded(checkpoint)
    candidates = [app / "config" / path, app / "custom" / path, app / path]
    found = next((candidate for candidate in candidates if candidate.exists()), None)
    if found is None and is_hub_name(checkpoint):
        return download(checkpoint, request.revision, request.subfolder)
    found = found or candidates[0]
    name = Path((request.lora or {}).get(BASE) or found, request.subfolder or "")
    found = _inside(found, request)
    return found, ModelSource(str(name), in_job=None if path.is_absolute() else str(found.relative_to(app)))


def files_to_pack(path: Path, subfolder: str | None) -> dict[Path, str | None]:
    """Maps each of a checkpoint's files to its folder in the job. Every site gets the job, so no other file goes."""
    if not path.is_dir():
        return dict.fromkeys((path, *shards_of(path)))
    if (weights := weights_file(folder := path / (subfolder or ""))) is None:
        raise no_weights(folder)
    files = weights, *shards_of(weights), *side_files(folder)
    return {file: str(file.parent.relative_to(path.parent)) for file in files}


def _inside(path: Path, request: StartRequest) -> Path:
    if request.revision and path.exists():
        raise ConfigError(f"revision is for a model on the Hub, and {path} is on this machine; leave it out")
    if request.subfolder and path.exists() and not (path / request.subfolder).is_dir():
        raise ConfigError(f"{path} has no subfolder {request.subfolder!r}")
    return path / (request.subfolder or "")
