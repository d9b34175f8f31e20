"""Where a download puts each tensor: in a file, of which the trainer gets a view, or in memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import psutil

from ...codecs.base import Memory
from ...errors import TensorStreamError
from ...scratch.blobs import OWN_FILE_BYTES, Extent, Space
from ...scratch.buffers import Buffers
from ...scratch.folder import DiskFile, Folder, Use
from ...scratch.views import bytes_of, tensors_of
from ...system import memory
from ...system.units import size
from ...wire.manifest import Manifest

Place = Memory | Extent


class TaskUse(NamedTuple):
    external: bool  # the task is for a trainer in a process of its own
    present_bytes: int  # the size of the task's tensors that came ahead, and so need no more room


class Destinations:
    """The places of one download's tensors. For a trainer in another process, every tensor goes to a file.

    A trainer in this process gets memory for a small tensor, for a tensor that it will write to, and for all tensors if
    the folder has no room for another copy of the model.
    """

    def __init__(self, manifest: Manifest, folder: Folder, buffers: Buffers, recipient: TaskUse) -> None:
        specs, ties = manifest.specs, manifest.ties
        in_files = set(manifest.distinct)
        if recipient.external:
            folder.check_room(max((spec.nbytes for spec in specs), default=0))
        else:
            _check_memory(sum(spec.nbytes for index, spec in enumerate(specs) if index not in manifest.aliases))
            large = (index for index in in_files if specs[index].nbytes >= OWN_FILE_BYTES)
            in_files = {index for index in large if specs[index].name not in buffers.written}
            if in_files and not folder.has_room(manifest.distinct_bytes - recipient.present_bytes):
                in_files = set()
        self._manifest = manifest
        self._buffers = buffers
        self._in_files = in_files
        self._space = Space(folder, Use.KEPT)
        self._memory = buffers.take(
            [0 if i in manifest.aliases or ties.get(i, i) in in_files else spec.nbytes for i, spec in enumerate(specs)]
        )
        self._new: dict[int, Extent] = {}
        self._extents: dict[int, Extent] = {}

    def new(self, index: int) -> Place:
        """Returns where to write this tensor, which is never a place that an earlier task's trainer was given."""
        if index not in self._in_files:
            return Memory(self._memory[index])
        if index not in self._new:
            self._new[index] = self._space.take_aligned(self._manifest.specs[index].nbytes)
        self._extents[index] = self._new[index]
        return self._new[index]

    def is_copy(self, index: int) -> bool:
        """Tells whether a tensor's place can also be the site's copy. Small copies share files that are reused."""
        return index in self._in_files and self._manifest.specs[index].nbytes >= OWN_FILE_BYTES

    def adopt(self, index: int, copy: Extent) -> None:
        self._extents[index] = copy

    def current(self, index: int) -> Place:
        return self._extents.get(index) or self.new(index)

    def files(self) -> Iterable[DiskFile]:
        return {extent.file for extent in self._extents.values()}

    def tensors(self) -> list[Any]:
        data = bytes_of(self._manifest, self._extents, self._memory)
        self._buffers.note_given(self._manifest.specs, data)
        return tensors_of(self._manifest, data)


def _check_memory(nbytes: int) -> None:
    if nbytes > (most := memory.limit_bytes() + psutil.swap_memory().total):
        raise TensorStreamError(
            f"the task's tensors take {size(nbytes)}; this site has {size(most)}. Give it more memory, or "
            "raise its container's memory limit"
        )
