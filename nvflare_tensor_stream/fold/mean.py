"""A weighted mean of models, worked out in one pass that writes the new global model.

What is summed is each result's difference from the global model. Differences are small, so the sum loses almost
nothing in fp32, and a piece that nobody changed is copied as it is. No sum is ever stored: each result stays where it
is, packed if it came so, until the pass reads one piece of every result and writes one piece of the model.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint import names
from ..checkpoint.ties import Ties, left_out, still_tied
from ..checkpoint.weights import MappedWeights
from ..codecs.base import PIECE_VALUES, spans
from ..errors import PayloadError
from ..scratch.blobs import Extent, Space, copy
from ..scratch.folder import DiskFile, Folder, keeping_files_open
from ..scratch.snapshots import Snapshot, same_bytes, snapshots
from ..system import collector
from ..system.workers import Workers, workers
from ..tensors.facts import Detail, Zeros
from ..tensors.spec import NUMPY, SCALAR, TORCH, Spec, TensorBytes, is_tensor, numpy_dtype
from ..transfer.server.results import PackedParams
from ..transfer.server.sources import Source
from .folding import Folding, Layout, Output
from .optimizers import Optimizer
from .parameters import is_float
from .pieces import changed_names, is_moved
from .placeholders import fits
from .samples import Sampling, UpdateSamples
from .slots import Operand, Slot, Term, in_batches, in_parallel


class CheckedResult(NamedTuple):
    """A result that is known to fit the model: the tensors that it covers, and what it adds to the ones it changes."""

    slots: dict[str, Slot]
    changes: list[tuple[Slot, Term]]
    unsettled: set[str]  # the tensors with a placeholder in a piece that the result changes
    weight: float


class Begun(NamedTuple):
    """A fold that was started before its results were accepted, and the slots whose tensors it has written."""

    folding: Folding
    slots: dict[str, Slot]


class Mean:
    """One round's weighted mean. Each result goes through `check` and `add`, and then `result` writes the new model."""

    @collector.paused()
    def __init__(
        self, model: Mapping[str, Any], folder: Folder, ties: Ties | None = None, threads: int | None = None
    ) -> None:
        self._workers = workers(threads)
        model = _with_numbers_as_tensors(model)
        for name, value in model.items():
            if not is_tensor(value):
                raise PayloadError(
                    f"DiskAggregator needs a flat dict of tensors, but {name!r} is a {type(value).__name__}"
                )
        self._folder = folder
        self._space = Space(folder)
        self._slots = {name: Slot(tensor) for name, tensor in _ordinary(model).items()}
        self._unsettled: set[str] = set()
        self.ties = still_tied(ties or [], model)
        for tied in self.ties:
            for name in tied:
                self._slots[name].twins = [self._slots[twin].current.data for twin in tied]
        self.remainders: Mapping[str, Any] = {}  # what the last round's rounding lost; `result` replaces them
        self.layout: Layout | None = None  # the new model's layout, set by `result`
        self.samples = UpdateSamples(Sampling({}, []))  # samples of the sites' updates, set by `result`

    @collector.paused()
    def check(
        self, params: Mapping[str, Any], wanted: Callable[[str], bool], is_difference: bool, weight: float
    ) -> CheckedResult:
        """Checks that a result fits the model, and returns it ready for `add`. Changes nothing.

        A packed result is judged by what was noted as it arrived, and any other is read whole.
        """
        if packed := params.packed() if isinstance(params, PackedParams) else None:
            tensors = {k: Operand(spec, at.data, at, at.peak) for k, (spec, at) in packed.items() if wanted(k)}
        else:
            tensors = _ordinary(_with_numbers_as_tensors({k: value for k, value in params.items() if wanted(k)}))
        tensors |= {name: tensors[given] for name, given in left_out(self.ties, tensors) if wanted(name)}
        new, slots, terms = self._new_slots(tensors, is_difference), {}, []
        for name, tensor in tensors.items():
            if tensor.spec.kind != TORCH and numpy_dtype(tensor.spec.dtype).kind not in "biufc":
                raise PayloadError(f"{name!r} has the dtype {tensor.spec.dtype}, which is not numeric")
            slot, term = self._slots.get(name) or new.get(name), Term(tensor, is_difference, weight)
            if not (slot := slot and _fitting(name, slot, tensor.spec, is_difference, self._slots)):
                continue
            slots[name] = slot
            terms.append((name, slot, term))
        return CheckedResult(slots, *self.sift(terms), weight)

    def sift(self, terms: Iterable[tuple[str, Slot, Term]]) -> tuple[list[tuple[Slot, Term]], set[str]]:
        """Returns the terms that change their tensors, and the tensors with a placeholder in a changed piece."""
        changes, doubtful = [], []
        for name, slot, term in terms:
            if self.is_unchanged(slot, term):
                continue
            if self.is_safe(slot, term):
                changes.append((slot, term))
            else:
                doubtful.append((name, slot, term))
        pieces = ((each, piece) for each in doubtful for piece in each[1].pieces())
        found = list(in_parallel(self._workers, changed_names, in_batches(pieces)))
        changed = {term for terms, _ in found for term in terms}
        changes += [(slot, term) for name, slot, term in doubtful if (name, term.site) in changed]
        return changes, {name for _, unsettled in found for name in unsettled}

    @staticmethod
    def is_unchanged(slot: Slot, term: Term) -> bool:
        """Tells whether a term is known to add nothing, without being read."""
        data = term.tensor.data
        return isinstance(data, Zeros) if term.is_difference else data in (slot.current.data, *slot.twins)

    def is_safe(self, slot: Slot, term: Term) -> bool:
        """Tells whether a term is known to be small enough to sum, without being read."""
        peak = term.tensor.peak
        return peak < math.inf and fits(
            peak + (0 if term.is_difference else _peak(slot.current, self._workers)), term.weight
        )

    def add(self, update: CheckedResult, site: str = "") -> None:
        """Adds a checked result. A tensor that its owner could still change, or that is in memory, is copied to disk.

        Results are summed in the order of their sites' names, so the mean's bits do not depend on which came first.
        """
        changes = [(slot, term._replace(tensor=self._on_disk(term.tensor), site=site)) for slot, term in update.changes]
        self._slots.update(update.slots)
        self._unsettled |= update.unsettled
        for slot in update.slots.values():
            slot.weights.append(update.weight)
        for slot, term in changes:
            bisect.insort(slot.terms, term, key=lambda each: each.site)

    @collector.paused()
    def result(self, output: Output, begun: Begun | None = None) -> MappedWeights:
        """Returns the new global model, in the old one's dtypes.

        The fold in `begun` is finished if it was made from these very results. Otherwise a new one is made.
        """
        slots = self._slots
        changed = {name for name, slot in slots.items() if slot.terms}
        with keeping_files_open():
            known = (name for name in changed - self._unsettled if slots[name].is_trained and name in output.parameters)
            self.layout = self._layout(changed, {name for name in known if is_moved(slots[name], slots[name].pieces())})
        alike = begun and begun.folding.layout == self.layout
        if not (begun and alike and all(slots[name].gives_the_same(slot) for name, slot in begun.slots.items())):
            begun = Begun(self.begin(self.layout, output), {})
        left = ((name, slot) for name, slot in slots.items() if name not in begun.slots)
        begun.folding.write(in_batches((each, piece) for each in left for piece in each[1].pieces()), self._unsettled)
        (weights, self.remainders), self.samples = begun.folding.finish(), begun.folding.samples
        return weights

    def begin(self, layout: Layout, output: Output) -> Folding:
        counts = {name: spec.count for name, spec in layout.specs.items() if "float" in spec.dtype}
        samples = UpdateSamples(Sampling(counts, self.ties))
        return Folding(layout, output, self.remainders, samples, self._folder, self._workers)

    def specs(self) -> dict[str, Spec]:
        specs = {name: slot.current.spec for name, slot in self._slots.items()}
        return {name: replace(spec, kind=NUMPY) if spec.kind == SCALAR else spec for name, spec in specs.items()}

    def expected_layout(self, output: Output, last: Layout | None) -> Layout:
        """Returns the layout that results if the sites change the same tensors as `last` time, or at first all."""
        held = set(self._slots)
        if last:
            return self._layout(last.rounded & held, last.trained & held)
        return self._layout(held, held & {*output.parameters})

    def room_for(self, optimizer: Optimizer | None = None) -> int:
        """Returns roughly the most bytes of disk that the fold takes."""
        nbytes = sum(slot.current.spec.nbytes for slot in self._slots.values())
        return 2 * nbytes * (1 + len(optimizer.buffers if optimizer else ()))

    def empty_slot(self, name: str, weights: list[float]) -> Slot:
        return replace(self._slots[name], weights=weights, terms=[])

    def changed_floats(self) -> list[str]:
        return [
            name
            for name, slot in self._slots.items()
            if is_float(slot.current.spec.dtype) and is_moved(slot, slot.pieces())
        ]

    def _layout(self, changed: set[str], trained: set[str]) -> Layout:
        specs = self.specs()
        narrow = (name for name, spec in specs.items() if spec.dtype in ("bfloat16", "float16"))
        return Layout(specs, {name for name in narrow if name in changed or name in self.remainders}, trained)

    def _new_slots(self, tensors: Mapping[str, Operand], is_difference: bool) -> dict[str, Slot]:
        """Returns new slots for the buffers that a result has and the checkpoint lacked."""
        if tensors.keys() <= self._slots.keys():
            return {}
        known, slots = [tensor for name, tensor in tensors.items() if name in self._slots], {}
        model = {name: slot.current.spec for name, slot in self._slots.items()}
        specs = {name: tensor.spec for name, tensor in tensors.items()}
        for name in names.joining(model, specs, lambda name: _repeats(tensors[name], known)):
            if is_difference and "float" in specs[name].dtype:
                raise names.OtherNames(f"{name!r} is not in the global model, so its difference has no base")
            slots[name] = Slot(Operand(tensors[name].spec, Zeros(), None, 0), is_trained=False)
        return slots

    def _on_disk(self, tensor: Operand) -> Operand:
        if isinstance(data := tensor.data, Snapshot) and isinstance(data.file.file, DiskFile):
            # A mapping would hold descriptors for each of a round's sites.
            return tensor._replace(data=Extent(data.file.file, data.start, data.nbytes), identity=None)
        if not isinstance(tensor.data, TensorBytes):
            return tensor
        extent = self._space.take(tensor.spec.nbytes)
        copy(tensor.data, extent, tensor.spec.form)
        return tensor._replace(data=extent, identity=None)


def _with_numbers_as_tensors(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(value) if type(value) in (int, float) else value for name, value in params.items()}


def _fitting(name: str, slot: Slot, spec: Spec, is_difference: bool, model: Collection[str]) -> Slot | None:
    """Returns the slot for a tensor of this shape, or raises. A placeholder takes the shape that a site gives it.

    Returns None for a tensor that still has the placeholder's shape, once another site has given it a new one.
    """
    if spec.shape == slot.current.spec.shape:
        return slot
    if slot.replaces and spec.shape == slot.replaces.shape:
        return None
    if is_difference or slot.replaces or not names.awaits_its_shape(name, slot.current.spec, slot.current.data, model):
        raise PayloadError(f"{name!r} has shape {spec.shape}, not {slot.current.spec.shape}")
    zeros = Operand(replace(slot.current.spec, shape=spec.shape), Zeros(), None, 0)
    return Slot(zeros, replaces=slot.current.spec, is_trained=False)


def _ordinary(params: Mapping[str, Any]) -> dict[str, Operand]:
    for name, value in params.items():
        if not is_tensor(value):
            raise PayloadError(f"{name!r} is a {type(value).__name__}, not a tensor")
    tensors = [TensorBytes(str(name), value) for name, value in params.items()]
    found = zip(params, tensors, snapshots([tensor.flat for tensor in tensors]), strict=True)
    return {name: Operand(tensor.spec, snapshot or tensor, tensor.memory()) for name, tensor, snapshot in found}


def _repeats(tensor: Operand, others: list[Operand]) -> bool:
    """Tells whether a tensor equals one of `others`. Tied names arrive in separate memory, unless still packed."""
    alike = [other for other in others if other.spec.layout == tensor.spec.layout]
    pieces = list(spans(tensor.spec.count, PIECE_VALUES))
    return any(other.identity == tensor.identity for other in alike) or any(
        all(same_bytes(tensor.read(*piece), other.read(*piece)) for piece in pieces) for other in alike
    )


def _peak(current: Operand, workers: Workers) -> float:
    """Returns a snapshot's largest magnitude, which is known from when it was sent, or infinity for other data."""
    known = isinstance(current.data, Snapshot) and Source.of_snapshot(
        current.data, current.spec.form, Detail.RANGE, workers
    )
    return known.facts.peak if known else math.inf
