"""A payload's tensors as copy-on-write views of working files, and the way back from such a view to its file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..codecs.base import Bytes
from ..system import collector
from ..wire.manifest import Manifest
from .blobs import Extent
from .folder import DiskFile, Folder
from .snapshots import MappedFile, snapshots


def bytes_of(manifest: Manifest, extents: Mapping[int, Extent], memory: Sequence[Bytes] = ()) -> dict[int, Bytes]:
    """Returns the bytes of each tensor that is an object of its own. No two share memory, as with plain NVFlare.

    Each distinct tensor lies in `extents` or else in `memory`, which then also has room for the names tied to it.
    """
    firsts = {i: manifest.ties.get(i, i) for i in range(len(manifest.specs)) if i not in manifest.aliases}
    data = _views({index: extents[first] for index, first in firsts.items() if first in extents})
    for index, first in firsts.items():
        if first not in extents:
            data[index] = memory[index]
            if index != first:
                data[index][:] = memory[first]
    return data


@collector.paused()
def tensors_of(manifest: Manifest, data: Mapping[int, Bytes]) -> list[Any]:
    tensors = {index: manifest.specs[index].wrap(own) for index, own in data.items()}
    return [tensors[manifest.aliases.get(index, index)] for index in range(len(manifest.specs))]


def extents_behind(arrays: Sequence[Bytes | None], folder: Folder) -> list[Extent | None]:
    """Returns each array's extent, or None unless the array is an unchanged view of a file still in the folder."""
    found = snapshots(arrays)
    files = {snapshot.file: snapshot.file.file for snapshot in found if snapshot}
    present = {
        mapped: file
        for mapped, file in files.items()
        if isinstance(file, DiskFile) and file.path.parent == folder.path and file.path.exists()
    }
    return [Extent(present[at.file], at.start, at.nbytes) if at and at.file in present else None for at in found]


def _views(extents: Mapping[int, Extent]) -> dict[int, Bytes]:
    """Returns a view of each extent. Mappings are limited, so a file gets another one only for extents that overlap."""
    data: dict[int, Bytes] = {}
    mappings: defaultdict[DiskFile, list[tuple[Bytes, int]]] = defaultdict(list)  # each view, with its used end
    for index, extent in sorted(extents.items(), key=lambda item: item[1].start):
        if not extent.nbytes:
            data[index] = np.empty(0, np.uint8)
            continue
        known, end = mappings[extent.file], extent.start + extent.nbytes
        if known and known[0][1] <= extent.start:
            view, _ = known.pop(0)
        else:
            view = MappedFile(extent.file, hold=False).view()
        if len(view) < end:
            raise OSError(f"{extent.file.name} has been cut short")
        known.append((view, end))
        data[index] = view[extent.start : end]
    return data
