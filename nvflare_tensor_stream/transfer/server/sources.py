"""The server's tensors as it sends them, with the facts about each worked out once for all clients."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...codecs.base import Form, Readable
from ...scratch.snapshots import Snapshot, snapshots
from ...system import collector
from ...tensors.facts import Facts, content_hash, inspect
from ...tensors.spec import SCALAR, TensorBytes
from ...wire.manifest import Manifest


@dataclass(frozen=True)
class Assignment:
    client: str
    address: str  # the client's cell; its job cells are named below it
    task_id: str
    task_name: str
    round: int | None
    training: bool
    packed: bool = False  # the result is expected to go straight to an aggregator that takes it packed
    last_of: int = 0  # as in the ticket


@dataclass(frozen=True)
class TaskData:
    manifest: Manifest
    tensors: Sequence[TensorBytes]
    weights: bool = False  # whether it is a model that may be quantised
    audience: Collection[str] = ()  # the clients of its broadcast; none if it is for this client alone
    filtered: Collection[int] = ()  # tensors that a filter made for this client
    notes: dict[Any, Any] | None = None  # shared by the clients of a broadcast that no filter can change in place


class _Note:
    __slots__ = ("content", "facts", "lock")

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.facts: Facts | None = None
        self.content = b""


class Source:
    """A tensor's exact value. If `data` is not a snapshot, a component may yet change it in place."""

    __slots__ = ("_note", "_with_peak", "data", "form")

    def __init__(self, data: Readable, form: Form, with_peak: bool, note: _Note | None = None) -> None:
        self.data = data
        self.form = form
        self._with_peak = with_peak
        self._note = note or _Note()

    @classmethod
    def of_snapshot(cls, snapshot: Snapshot, form: Form) -> Source:
        note = snapshot.file.notes.setdefault((snapshot.start, snapshot.nbytes, form.element), _Note())
        return cls(snapshot, form, True, note)

    @property
    def facts(self) -> Facts:
        if self._note.facts:
            return self._note.facts
        with self._note.lock:
            self._note.facts = self._note.facts or inspect(self.data, self.form, with_peak=self._with_peak)
            return self._note.facts

    @property
    def content_hash(self) -> bytes:
        with self._note.lock:
            self._note.content = self._note.content or content_hash(self.data, self.form.nbytes)
            return self._note.content


@collector.paused()
def sources_of(tensors: Sequence[TensorBytes], notes: dict[Any, Any] | None, *, with_peak: bool) -> list[Source]:
    found = snapshots([tensor.flat for tensor in tensors])
    return [
        Source.of_snapshot(snapshot, tensor.spec.form)
        if snapshot
        else Source(tensor, tensor.spec.form, with_peak, _shared_note(tensor, notes))
        for tensor, snapshot in zip(tensors, found, strict=True)
    ]


def _shared_note(tensor: TensorBytes, notes: dict[Any, Any] | None) -> _Note | None:
    """The reference is weak so that it pins no model, and shows that the id has not passed to another tensor."""
    if notes is None or tensor.spec.kind == SCALAR:
        return None
    owner, note = notes.setdefault(id(tensor.tensor), (weakref.ref(tensor.tensor), _Note()))
    return note if owner() is tensor.tensor else None
