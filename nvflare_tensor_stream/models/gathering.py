"""Makes whole tensors of a result's shards. A rank that sees the result's files writes its shards into them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..errors import ConfigError
from ..scratch.blobs import Extent
from ..scratch.folder import DiskFile, keeping_files_open
from ..scratch.snapshots import MappedFile
from ..tensors.spec import TORCH, Spec, TensorBytes, is_sharded
from .boxes import Box, held
from .ranks import Ranks
from .scattering import Location, machine

# Such a function returns a place in the site's working folder for each size, or None if the trainer has no folder.
Allocate = Callable[[dict[int, int]], dict[int, Extent] | None]


class _Whole:
    """Where one tensor is put together: in a file, or without one in rank 0's memory."""

    def __init__(self, spec: Spec, location: Location | None) -> None:
        self.spec, self._location, self._memory = spec, location, None

    def write(self, piece: Box, values: Any) -> None:
        spec, location = self.spec, self._location
        if location is None:
            self.tensor()[piece.within()].copy_(values)
        elif (first := piece.run_in(spec.shape)) is not None:
            data = TensorBytes("", values).read(0, piece.count * spec.itemsize)
            DiskFile(location.path, 0).write(location.offset + first * spec.itemsize, data)
        else:  # a block of columns would take a call for each row
            spec.wrap(np.memmap(location.path, np.uint8, "r+", location.offset, spec.nbytes))[piece.within()].copy_(
                values
            )

    def tensor(self) -> Any:
        if self._location:
            view = MappedFile(DiskFile(self._location.path, self.spec.nbytes), hold=False).view()
            return self.spec.wrap(view[self._location.offset : self._location.offset + self.spec.nbytes])
        if self._memory is None:
            self._memory = self.spec.wrap(np.empty(self.spec.nbytes, np.uint8))
        return self._memory


def gather(state: Mapping[str, Any], ranks: Ranks, allocate: Allocate, minus: Mapping[str, Any]) -> dict[str, Any]:
    """Returns on rank 0 each `DTensor` of a state, whole. Every rank has to call it.

    From each tensor that `minus` also has, rank 0 subtracts the value in `minus`.
    """
    sharded = {name: tensor for name, tensor in state.items() if is_sharded(tensor)}
    firsts = {id(tensor): name for name, tensor in reversed(sharded.items())}  # a tied tensor is written once
    names = [name for name, tensor in sharded.items() if firsts[id(tensor)] == name]
    specs = [
        Spec(name, str(state[name].dtype).removeprefix("torch."), tuple(state[name].shape), TORCH) for name in names
    ]
    locations = ranks.first(lambda: _locations(specs, allocate))
    wholes = {spec.name: _Whole(spec, location) for spec, location in zip(specs, locations, strict=True)}
    sees = ranks.rank == 0 or all(
        location.is_seen() if location else not spec.nbytes for spec, location in zip(specs, locations, strict=True)
    )
    holdings = ranks.each(lambda: (sees, {name: Box.of(state[name]) for name in names}))
    duties = _duties(specs, holdings)

    def write_own() -> None:
        with keeping_files_open():
            for name, box in duties[ranks.rank] if sees else ():
                for piece in box.pieces():
                    wholes[name].write(piece, held(state[name])[piece.within(box)])

    ranks.each(write_own)
    for peer in (peer for peer, (can_write, _) in enumerate(holdings) if not can_write and ranks.rank in (0, peer)):
        for name, box in duties[peer]:
            for piece in box.pieces():
                if ranks.rank:
                    ranks.send(held(state[name])[piece.within(box)], 0)
                else:
                    wholes[name].write(piece, ranks.receive(piece.shape, state[name].dtype, peer))
    if ranks.rank:
        return {}
    for name in (name for name in names if name in minus):
        result, task = wholes[name].tensor(), torch.as_tensor(minus[name])
        for piece in Box.of(result).pieces():
            wholes[name].write(piece, (result[piece.within()] - task[piece.within()]).to(result.dtype))
    tensors = {name: whole.tensor() for name, whole in wholes.items()}
    return {name: tensors[firsts[id(tensor)]] for name, tensor in sharded.items()}


def _locations(specs: list[Spec], allocate: Allocate) -> list[Location | None]:
    extents = allocate({index: spec.nbytes for index, spec in enumerate(specs) if spec.nbytes}) or {}
    found = (extents.get(index) for index in range(len(specs)))
    return [Location(machine(), extent.file.path, extent.start) if extent else None for extent in found]


def _duties(specs: list[Spec], holdings: list[tuple[bool, dict[str, Box]]]) -> list[list[tuple[str, Box]]]:
    """Returns the blocks that each rank gives. Among a block's holders, one that sees the files is preferred."""
    duties: list[list[tuple[str, Box]]] = [[] for _ in holdings]
    order = sorted(range(len(holdings)), key=lambda rank: holdings[rank][0])
    for spec in specs:
        owners = {box: rank for rank in order if (box := holdings[rank][1][spec.name]).count}
        if sum(box.count for box in owners) != math.prod(spec.shape):
            raise ConfigError(f"the ranks' shards of {spec.name!r} are not blocks that together make the tensor")
        for box, rank in owners.items():
            duties[rank].append((spec.name, box))
    # Writes to one file wait for each other, so each rank starts at a different tensor.
    return [own[(cut := len(own) * rank // len(duties)) :] + own[:cut] for rank, own in enumerate(duties)]
