"""A model whose tensors are views of files."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..errors import PayloadError, StorageError
from ..scratch.snapshots import MappedFile, files_under, snapshots
from ..system import collector
from ..tensors.spec import Spec, TensorBytes, is_tensor


class Place(NamedTuple):
    """Where a tensor's bytes lie in a mapped file, and the tensor's description."""

    file: MappedFile
    offset: int
    spec: Spec


class MappedWeights(dict[str, Any]):
    """A state dict whose tensors are copy-on-write views of files.

    NVFlare deep-copies the model for each broadcast. A deep copy of this dict only makes new views of the same files.
    """

    @classmethod
    def of(cls, places: Mapping[str, Place]) -> MappedWeights:
        return cls(_views(places))

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        # A component may have replaced a tensor or written to it. Such a tensor is really copied.
        fresh = _views({name: place for name, place in zip(self, places_of(self.values()), strict=True) if place})
        return {name: fresh[name] if name in fresh else copy.deepcopy(value, memo) for name, value in self.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@collector.paused()
def places_of(values: Iterable[Any]) -> list[Place | None]:
    """Returns where each value lies, or None unless it is a tensor that still equals the part of a file it views."""
    tensors = [_readable(value) for value in values]
    found = snapshots([tensor.flat if tensor else None for tensor in tensors])
    return [
        Place(snapshot.file, snapshot.start, tensor.spec) if tensor and snapshot else None
        for tensor, snapshot in zip(tensors, found, strict=True)
    ]


def check_unchanged(values: Iterable[Any]) -> None:
    """Raises if a checkpoint that any of these tensors views has been written to, which changed them too."""
    for file in files_under([tensor.flat for tensor in map(_readable, values) if tensor]):
        if file.has_changed():
            raise StorageError(
                f"the file {file.path} was written to while the job's model was in it, so the model is no longer "
                "right. To replace a checkpoint that a job uses, write a new file and rename it"
            )


def _readable(value: Any) -> TensorBytes | None:
    with contextlib.suppress(PayloadError):
        return TensorBytes("", value) if is_tensor(value) else None
    return None


@collector.paused()
def _views(places: Mapping[str, Place]) -> dict[str, Any]:
    """Returns a view of each place. As in a state dict, tied names get separate objects that share their memory."""
    data = {file: file.view() for file in {place.file for place in places.values()}}
    return {name: p.spec.wrap(data[p.file][p.offset : p.offset + p.spec.nbytes]) for name, p in places.items()}
