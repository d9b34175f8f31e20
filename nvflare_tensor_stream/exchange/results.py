"""A result on the server: its tensors as they were stored, and how they become ordinary ones."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codecs.base import PIECE_VALUES, Bytes, Codec, Form, Readable, Values
from ..codecs.differences import difference, restore
from ..protocol.manifest import Manifest
from ..protocol.tensors import Spec
from ..store.blobs import Extent, Spool, copy
from ..store.folder import DiskFile, Folder
from ..store.mapping import MappedFile, Snapshot

ALIGNMENT = 64


class Packed:
    """A lossy tensor as its frames, and the snapshot that they are a difference from. It is read by whole pieces."""

    def __init__(self, codec: Codec, frames: Spool, base: Snapshot | None) -> None:
        self.base = base
        self._codec = codec
        self._frames = frames

    def read(self, offset: int, length: int) -> Bytes:
        piece = np.empty(length, np.uint8)
        restore(self._codec, offset, self._frame(offset), self.base.read(offset, length) if self.base else None, piece)
        return piece

    def difference(self, offset: int, length: int) -> Values:
        """The piece's difference from the base. It lasts until this thread next codes a piece."""
        return difference(self._codec, offset, self._frame(offset), length)

    def _frame(self, offset: int) -> Bytes:
        return self._frames[offset // (PIECE_VALUES * self._codec.form.width)]


@dataclass(eq=False)
class Stored:
    """One tensor of a result. The names of a tied tensor share one of these."""

    form: Form
    data: Readable
    peak: float  # no less than its largest magnitude, and infinite if that is not known
    changed: bool  # it came as frames


class Result:
    """`file` has every tensor, dense, unless the result was kept packed."""

    def __init__(self, manifest: Manifest, stored: list[Stored], file: DiskFile | None, folder: Folder) -> None:
        self.manifest = manifest
        self.stored = stored
        self._file = file
        self._folder = folder

    @property
    def packed(self) -> bool:
        return self._file is None

    def tensors(self, indices: Sequence[int]) -> list[Any]:
        """Ordinary tensors, which are copy-on-write views of a file."""
        if not indices:
            return []
        wanted = list(dict.fromkeys(self.stored[index] for index in indices))
        with self._folder.needing(sum(each.form.nbytes for each in wanted)):
            file = self._file or self._folder.create(sum(aligned(each.form.nbytes) for each in wanted))
            starts = dict(zip(wanted, _starts(wanted, file), strict=True))
            data = MappedFile(file).view()
        specs = ((self.manifest.specs[index], starts[self.stored[index]]) for index in indices)
        return [spec.wrap(data[start : start + spec.nbytes]) for spec, start in specs]


def _starts(tensors: Iterable[Stored], file: DiskFile) -> Iterable[int]:
    """Where each tensor lies in `file`. One that is not there yet is written."""
    end = 0
    for tensor in tensors:
        if isinstance(tensor.data, Extent) and tensor.data.file is file:
            yield tensor.data.start
        else:
            copy(tensor.data, Extent(file, end, tensor.form.nbytes), tensor.form)
            yield end
            end += aligned(tensor.form.nbytes)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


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
        """None once the values have been handed out, since they may then have been changed."""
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
