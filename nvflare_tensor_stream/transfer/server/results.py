"""A result on the server: its tensors as they were stored, and how they become ordinary ones."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...codecs.base import Bytes, Codec, Form, Readable, Values
from ...codecs.differences import add_difference, restore
from ...scratch.blobs import Extent, Spool, aligned, copy
from ...scratch.folder import DiskFile, Folder, keeping_files_open
from ...scratch.snapshots import MappedFile, Snapshot
from ...tensors.spec import WEIGHTS_PREFIX, Spec
from ...wire.manifest import Manifest

_SMALL_BYTES, _MOST_COPIED_BYTES = 64 << 10, 16 << 20


class Packed:
    """A tensor kept as its frames, and the snapshot that they are a difference from. It is read by whole pieces."""

    def __init__(self, codec: Codec, frames: Spool, base: Snapshot | None) -> None:
        self.base = base
        self.lossy = codec.lossy
        self._codec = codec
        self._frames = frames

    def read(self, offset: int, length: int) -> Bytes:
        piece = np.empty(length, np.uint8)
        restore(self._codec, offset, self._frame(offset), self.base.read(offset, length) if self.base else None, piece)
        return piece

    def add_difference(self, offset: int, weight: float, total: Values) -> Values | None:
        """Adds `weight` times the piece's difference from the base to `total`. Returns the masked places it skips."""
        return add_difference(self._codec, offset, self._frame(offset), weight, total)

    def _frame(self, offset: int) -> Bytes:
        return self._frames[self._codec.form.piece_number(offset)]


@dataclass(eq=False)
class Stored:
    """One tensor of a result. The names of a tied tensor share one `Stored`."""

    form: Form
    data: Readable
    peak: float  # no less than the tensor's largest magnitude, and infinite if that is not known
    changed: bool  # the tensor came as frames


class Result:
    """An uploaded result. `file` has every tensor, dense, and is None if the result was kept packed."""

    def __init__(self, manifest: Manifest, stored: list[Stored], file: DiskFile | None, folder: Folder) -> None:
        self.manifest = manifest
        self.stored = stored
        self._file = file
        self._folder = folder

    @property
    def packed(self) -> bool:
        return self._file is None

    @keeping_files_open()
    def tensors(self, indices: Sequence[int]) -> list[Any]:
        """Returns ordinary tensors, of which no two share memory unless they were sent as one object."""
        specs, aliases, wanted = self.manifest.specs, self.manifest.aliases, set(indices)
        owners = [index for index in indices if aliases.get(index) not in wanted]
        with self._folder.needing(sum(specs[index].nbytes for index in owners)):
            memory = {index: self._copy(index) for index in _small(owners, specs)}
            memory.update(self._views([index for index in owners if index not in memory]))
        tensors = {index: specs[index].wrap(data) for index, data in memory.items()}
        return [tensors[index if index in tensors else aliases[index]] for index in indices]

    def _copy(self, index: int) -> Bytes:
        stored = self.stored[index]
        return np.array(stored.data.read(0, stored.form.nbytes) if stored.form.nbytes else (), np.uint8)

    def _views(self, indices: Sequence[int]) -> dict[int, Bytes]:
        """Returns copy-on-write views of files. A packed tensor, or a tied one's other name, is first written out."""
        extents, taken = {}, set()
        for index in indices:
            stored = self.stored[index]
            if self._file and isinstance(stored.data, Extent) and stored not in taken:
                extents[index] = stored.data
                taken.add(stored)
        if unwritten := {index: self.stored[index] for index in indices if index not in extents}:
            nbytes = sum(aligned(stored.form.nbytes) for stored in unwritten.values())
            file, end = self._folder.create(nbytes), 0
            for index, stored in unwritten.items():
                extents[index] = Extent(file, end, stored.form.nbytes)
                copy(stored.data, extents[index], stored.form)
                end += aligned(stored.form.nbytes)
        views = {file: MappedFile(file).view() for file in {extent.file for extent in extents.values()}}
        return {index: views[at.file][at.start : at.start + at.nbytes] for index, at in extents.items()}


def _small(indices: Sequence[int], specs: Sequence[Spec]) -> Iterator[int]:
    """Yields the tensors that get memory of their own, so that whoever keeps one does not keep the result's file."""
    left = _MOST_COPIED_BYTES
    small = (index for index in indices if specs[index].nbytes <= _SMALL_BYTES)
    for index in sorted(small, key=lambda index: (specs[index].name.startswith(WEIGHTS_PREFIX), specs[index].nbytes)):
        if (left := left - specs[index].nbytes) < 0:
            return
        yield index


class PackedParams(OrderedDict[Any, Any]):
    """A result's weights, which stay packed until anything reads or changes a value, and are a plain dict after.

    Only `DiskAggregator` asks for `packed()`. Whatever else looks, such as a component that handles an event or a
    workflow that screens results, gets ordinary tensors.
    """

    _waiting: tuple[Result, dict[Any, int]] | None = None
    _lock: threading.Lock

    @classmethod
    def of(cls, result: Result, indices: dict[Any, int]) -> PackedParams:
        params = cls(dict.fromkeys(indices))
        params._lock, params._waiting = threading.Lock(), (result, indices)
        return params

    def packed(self) -> dict[Any, tuple[Spec, Stored]] | None:
        """Returns the stored tensors, or None once the values have been handed out and so may have been changed."""
        if (waiting := self._waiting) is None:
            return None
        result, indices = waiting
        return {key: (result.manifest.specs[index], result.stored[index]) for key, index in indices.items()}

    def unpack(self) -> None:
        if self._waiting is None:
            return
        with self._lock:
            if waiting := self._waiting:
                result, indices = waiting
                for key, tensor in zip(indices, result.tensors(list(indices.values())), strict=True):
                    OrderedDict.__setitem__(self, key, tensor)
                self._waiting = None

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (list(self.items()),)


def _unpacking(method: Callable[..., Any]) -> Callable[..., Any]:
    def unpack_first(self: PackedParams, *args: Any, **kwargs: Any) -> Any:
        self.unpack()
        return method(self, *args, **kwargs)

    return unpack_first


for _name in (
    *("get", "items", "values", "copy", "pop", "popitem", "setdefault", "update", "clear", "move_to_end"),
    *(f"__{name}__" for name in ("getitem", "setitem", "delitem", "eq", "ne", "or", "ror", "ior", "repr")),
):
    setattr(PackedParams, _name, _unpacking(getattr(OrderedDict, _name)))
