"""The server's tensors as it sends them, with the facts about each worked out once for all sites."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from ...codecs.base import Form, Readable
from ...policy.bounds import AVERAGING, Bounds
from ...scratch.snapshots import Snapshot, snapshots
from ...system import collector
from ...system.workers import Workers, workers
from ...tensors.facts import Detail, Facts, content_hash, inspect
from ...tensors.spec import SCALAR, TensorBytes
from ...wire.manifest import Manifest


@dataclass(frozen=True)
class Assignment:
    client: str
    address: str  # the name of the client's cell; its job cells are named below it
    task_id: str
    task_name: str
    round: int | None
    training: bool
    packed: bool = False  # the result is expected to go straight to an aggregator that takes it packed
    bounds: Bounds = AVERAGING
    one_model: bool = False  # the workflow is known to have only one model, whichever sites it samples
    hub_model: str = ""  # the Hugging Face Hub name of the model that the job started from, or empty


@dataclass(frozen=True)
class TaskData:
    manifest: Manifest
    tensors: Sequence[TensorBytes]
    weights: bool = False  # whether the payload is a model that may be quantised
    audience: Collection[str] = ()  # the clients of the task's broadcast; none if the task is for this client alone
    filtered: Collection[int] = ()  # tensors that a filter replaced for this client
    notes: dict[Any, Any] | None = None  # tensors' facts, shared in a broadcast that no filter can change in place
    # If the task has filters, `unfiltered` has the digest that each tensor had before them, by the tensor's memory.
    unfiltered: dict[Any, bytes] | None = None
    shared_turn: Callable[[], bool] = lambda: False  # whether another site's filters have run since this site's began


class _Known:
    __slots__ = ("content", "detail", "facts", "lock")

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.facts: Facts | None = None
        self.detail = Detail.DIGEST
        self.content = b""


class Source:
    """A tensor's exact value. If `data` is not a snapshot, a component may yet change it in place."""

    __slots__ = ("_detail", "_note", "_workers", "data", "form")

    def __init__(
        self, data: Readable, form: Form, detail: Detail, workers: Workers, note: _Known | None = None
    ) -> None:
        self.data = data
        self.form = form
        self._detail = detail
        self._workers = workers
        self._note = note or _Known()

    @classmethod
    def of_snapshot(cls, snapshot: Snapshot, form: Form, detail: Detail, workers: Workers) -> Source:
        """Returns the source for a snapshot. Its range is always worked out, since the fold needs it."""
        note = snapshot.file.notes.setdefault((snapshot.start, form), _Known())
        return cls(snapshot, form, max(detail, Detail.RANGE), workers, note)

    def note_place(self, snapshot: Snapshot) -> None:
        """Lets the snapshot of these same bytes share what is known about them."""
        snapshot.file.notes[snapshot.start, self.form] = self._note

    @property
    def facts(self) -> Facts:
        note = self._note
        with note.lock:
            if note.facts is None or note.detail < self._detail:
                note.facts, note.detail = inspect(self.data, self.form, self._workers, self._detail), self._detail
            return note.facts

    @property
    def busy(self) -> bool:
        """Whether another thread is working out the tensor's facts or its content hash."""
        return self._note.lock.locked()

    @property
    def content_hash(self) -> bytes:
        with self._note.lock:
            self._note.content = self._note.content or content_hash(self.data, self.form.nbytes)
            return self._note.content


@collector.paused()
def sources_of(
    tensors: Sequence[TensorBytes], notes: dict[Any, Any] | None, sketched: Collection[int], workers: Workers
) -> list[Source]:
    sources = []
    for index, snapshot in enumerate(snapshots([tensor.flat for tensor in tensors])):
        tensor, detail = tensors[index], Detail.SKETCH if index in sketched else Detail.DIGEST
        if snapshot:
            sources.append(Source.of_snapshot(snapshot, tensor.spec.form, detail, workers))
        else:
            sources.append(Source(tensor, tensor.spec.form, detail, workers, _shared_note(tensor, notes)))
    return sources


def digests_of(tensors: Sequence[TensorBytes], threads: int | None) -> dict[Any, bytes]:
    """Returns each tensor's digest, by the tensor's memory, for `TaskData.unfiltered`."""
    sources = sources_of(tensors, None, (), workers(threads))
    return {tensor.memory(): source.facts.digest for tensor, source in zip(tensors, sources, strict=True)}


def _shared_note(tensor: TensorBytes, notes: dict[Any, Any] | None) -> _Known | None:
    """Returns the note of a tensor's facts that the sites of a broadcast share, or None if it cannot be shared.

    The reference is weak so that it pins no model, and shows that the id has not passed to another tensor.
    """
    if notes is None or tensor.spec.kind == SCALAR:
        return None
    owner, note = notes.setdefault(id(tensor.tensor), (weakref.ref(tensor.tensor), _Known()))
    return note if owner() is tensor.tensor else None
