"""Swaps a task's or a result's tensors for their places in the site's working folder, and back."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from nvflare.apis.shareable import ReservedHeaderKey, Shareable

from ....codecs.base import spans
from ....errors import PeerError
from ....options import Options
from ....scratch.blobs import Extent, Space
from ....scratch.folder import DiskFile, Folder, Use, keeping_files_open
from ....scratch.views import extents_behind
from ....system.workers import Workers
from ....tensors.spec import TensorBytes
from ....wire.calls import Count
from ....wire.manifest import Manifest
from ....wire.message import decode, encode, expect
from ...messages.envelope import HANDOVER, replace_content

_WRITE_BYTES = 4 << 20
# No limits apply here, since the job process holds a payload to the site's limits where it crosses the network.
_NO_LIMITS = Options(max_bytes=1 << 60, max_tensors=1 << 30)


def put_in_files(
    manifest: Manifest, tensors: Sequence[TensorBytes], folder: Folder, workers: Workers
) -> dict[int, Extent]:
    """Returns each distinct tensor's place in the folder, after writing the tensors that are not there unchanged."""
    distinct = list(manifest.distinct)
    found = extents_behind([tensors[index].flat for index in distinct], folder)
    extents = {index: extent for index, extent in zip(distinct, found, strict=True) if extent}
    unwritten = [index for index in distinct if index not in extents]

    def write(index: int) -> None:
        with keeping_files_open():
            for offset, length in spans(tensors[index].nbytes, _WRITE_BYTES):
                extents[index].write(offset, tensors[index].read(offset, length))

    with folder.needing(sum(tensors[index].nbytes for index in unwritten)):
        extents |= allocate({index: tensors[index].nbytes for index in unwritten}, folder)
        for _ in workers.map(write, unwritten, lambda index: tensors[index].nbytes):
            pass
    return extents


def allocate(sizes: dict[int, int], folder: Folder) -> dict[int, Extent]:
    """Returns a place of each size, in new files."""
    folder.check_room(sum(sizes.values()))
    space = Space(folder, Use.KEPT)
    return {index: space.take_aligned(nbytes) for index, nbytes in sizes.items()}


def references(manifest: Manifest, extents: dict[int, Extent]) -> dict[str, Any]:
    """Returns the content that replaces the payload. It is not a DXO, so nothing can take it for an empty model."""
    places = [(extents[index].file.name, extents[index].start) for index in manifest.distinct]
    return {HANDOVER: {"manifest": manifest.pack(), "places": encode(places)}}


def resolve(shareable: Shareable, folder: Folder) -> tuple[Manifest, dict[int, Extent]]:
    """Reads what `references` made, and returns the manifest and the place of each distinct tensor."""
    packed = expect(shareable[HANDOVER], dict, "the hand-over")
    manifest = Manifest.parse(packed.get("manifest"), _NO_LIMITS)
    places = decode(packed.get("places"), list[tuple[str, Count]], "the hand-over's list of places")
    distinct = list(manifest.distinct)
    if len(places) != len(distinct):
        raise PeerError("the hand-over does not have one place for each tensor")

    file_named, extents = cache(partial(_file, folder=folder)), {}
    for index, (name, start) in zip(distinct, places, strict=True):
        extents[index] = Extent(file_named(name), start, manifest.specs[index].nbytes)
    return manifest, extents


def _file(name: str, folder: Folder) -> DiskFile:
    if not is_file_name(name):
        raise PeerError("the hand-over names a file outside the working folder")
    return DiskFile(folder.path / name, (folder.path / name).stat().st_size)


def is_file_name(name: Any) -> bool:
    return isinstance(name, str) and name.isascii() and name.isalnum()


def with_content(shareable: Shareable, content: dict[Any, Any] | None = None) -> Shareable:
    """Returns a copy with its own headers, and with `content` if given. The original's maker may still be using it."""
    twin = copy.copy(shareable)
    twin[ReservedHeaderKey.HEADERS] = dict(shareable.get(ReservedHeaderKey.HEADERS) or {})
    if content is not None:
        replace_content(twin, content)
    return twin
