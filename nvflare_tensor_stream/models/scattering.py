"""Gives each rank its part of a task. A rank maps the task's files if it sees them, and else asks rank 0."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoint.weights import places_of
from ..errors import ConfigError
from ..scratch.snapshots import MappedFile
from ..tensors.spec import Spec, describe, is_tensor
from .boxes import Box, held
from .ranks import Ranks


class Location(NamedTuple):
    """Where a tensor's bytes are in a site's working folder."""

    machine: str
    path: Path
    offset: int

    def is_seen(self) -> bool:
        """Tells whether this process has the file. On another machine, a shared disk may show a stale copy."""
        with contextlib.suppress(OSError):
            return self.machine == machine() and self.path.is_file()
        return False


class Listed(NamedTuple):
    """What rank 0 tells the other ranks about one of a task's tensors."""

    spec: Spec
    location: Location | None


@cache
def machine() -> str:
    """Returns an identifier of this machine, which is the kernel's boot ID."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def listed(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a task's params with a `Listed` in place of each tensor."""
    found = dict(params)
    for (name, value), place in zip(params.items(), places_of(params.values()), strict=True):
        if is_tensor(value):
            location = place and Location(machine(), place.file.path, place.offset)
            found[name] = Listed(describe(str(name), torch.as_tensor(value)), location)
    return found


def opened(listing: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the params as this rank can have them: views of files, and else tensors on the meta device."""
    view_of = cache(lambda path: MappedFile(path, hold=False).view())

    def tensor(spec: Spec, location: Location | None) -> Any:
        if location and location.is_seen():
            return spec.wrap(view_of(location.path)[location.offset : location.offset + spec.nbytes])
        return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")

    return {name: tensor(*it) if isinstance(it, Listed) else it for name, it in listing.items()}


def fill(targets: Mapping[str, Any], params: Mapping[str, Any], ranks: Ranks) -> None:
    """Copies into each target the part of the task's tensor that this rank holds. Every rank has to call it."""
    sources = {name: torch.as_tensor(value) for name, value in params.items() if is_tensor(value)}

    def copy_what_is_here() -> dict[str, Box]:
        lacking = {}
        for name, target in targets.items():
            if target.shape != (source := sources[name]).shape:
                raise ConfigError(
                    f"the trainer's model is not the job's: {name!r} has the shape {tuple(target.shape)}, and the "
                    f"job's has {tuple(source.shape)}"
                )
            if source.is_meta:
                lacking[name] = Box.of(target)
            else:
                copy_part(target, source)
        return lacking

    lacking = ranks.each(copy_what_is_here)
    for peer, boxes in enumerate(lacking) if ranks.rank == 0 else ():
        for name, piece in ((name, piece) for name, box in boxes.items() for piece in box.pieces()):
            ranks.send(sources[name][piece.within()], peer)
    for name, box in lacking[ranks.rank].items():
        for piece in box.pieces():
            held(targets[name])[piece.within(box)].copy_(ranks.receive(piece.shape, sources[name].dtype, 0))


def completed(params: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    """Returns the params with values for those that this rank could not map. Every rank has to call it."""
    made = {name: torch.empty_like(it, device="cpu") for name, it in params.items() if getattr(it, "is_meta", False)}
    fill(made, params, ranks)
    return {**params, **made}


def copy_part(target: Any, source: Any) -> None:
    """Copies from a whole tensor the part that this rank holds of the target."""
    box, own = Box.of(target), held(target)
    for piece in box.pieces():
        own[piece.within(box)].copy_(source[piece.within()])
