"""Files for the tensors that a checkpoint does not hold in the form in which they are sent."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..codecs.base import PIECE_VALUES, Bytes, spans
from ..scratch.blobs import aligned
from ..scratch.snapshots import MappedFile
from ..tensors.spec import TORCH, TensorBytes
from .weights import Place


class Converted:
    """An unnamed file of tensors, which lasts as long as any tensor in it. Its unwritten part takes no disk."""

    def __init__(self, scratch: Path, most_bytes: int) -> None:
        self._end, self._most_bytes = 0, most_bytes
        self._writer = scratch.open("wb")
        try:
            os.truncate(scratch, most_bytes)
            self._file = MappedFile(scratch)
        finally:
            scratch.unlink()

    def close(self) -> None:
        self._writer.close()

    def has_room(self, nbytes: int) -> bool:
        return self._end + nbytes <= self._most_bytes

    def put(self, name: str, tensor: Any, dtype: str | None = None) -> Place:
        source = TensorBytes(name, tensor)
        spec = replace(source.spec, dtype=dtype or source.spec.dtype, kind=TORCH)
        start, self._end = self._end, self._end + aligned(spec.nbytes)
        self._writer.seek(start)
        for first, count in spans(spec.count, PIECE_VALUES):
            piece = source.read(first * source.spec.itemsize, count * source.spec.itemsize)
            self._writer.write(cast(piece, source.spec.dtype, spec.dtype).data)
        self._writer.flush()
        return Place(self._file, start, spec)

    def tensor(self, place: Place) -> Any:
        return place.spec.wrap(self._view[place.offset : place.offset + place.spec.nbytes])

    @cached_property
    def _view(self) -> Bytes:
        return self._file.view()


def put_all(tensors: Mapping[str, Any], scratch: Path, dtype: str | None = None) -> dict[str, Place]:
    """Writes tensors to a new unnamed file, and returns their places. The names of a tied tensor get one place."""
    sources = {name: TensorBytes(name, tensor) for name, tensor in tensors.items()}
    memories = {name: source.memory() for name, source in sources.items()}
    distinct = {memory: sources[name] for name, memory in memories.items()}
    specs = {memory: replace(it.spec, dtype=dtype or it.spec.dtype, kind=TORCH) for memory, it in distinct.items()}
    file = Converted(scratch, sum(aligned(spec.nbytes) for spec in specs.values()))
    try:
        places = {memory: file.put(spec.name, distinct[memory].tensor, spec.dtype) for memory, spec in specs.items()}
    finally:
        file.close()
    return {name: places[memory] for name, memory in memories.items()}


def cast(piece: Bytes, dtype: str, wanted: str) -> Bytes:
    if dtype == wanted:
        return piece
    values = torch.from_numpy(piece.copy()).view(getattr(torch, dtype))
    return values.to(getattr(torch, wanted)).view(torch.uint8).numpy()
