"""A weighted mean of models, worked out in one pass that writes the new global model.

What is summed is each result's difference from the global model. Differences are small, so the sum loses almost
nothing in fp32, and a piece that nobody changed is copied as it is. No sum is ever stored: each result stays where it
is, packed if it came so, until the pass reads one piece of every result and writes one piece of the model.
"""

from __future__ import annotations

import bisect
import contextlib
import math
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..checkpoint import names
from ..checkpoint.files import ModelFile
from ..checkpoint.ties import Ties, left_out, still_tied
from ..checkpoint.weights import MappedWeights
from ..codecs.base import PIECE_VALUES, RUN_PIECES, Bytes, Readable, Values, spans
from ..errors import PayloadError
from ..scratch.blobs import Extent, Space, copy
from ..scratch.folder import DiskFile, Folder, keeping_files_open
from ..scratch.snapshots import Snapshot, same_bytes, snapshots
from ..system import collector
from ..system.workers import Workers, workers
from ..tensors.facts import Detail, Zeros, is_zero
from ..tensors.spec import NUMPY, SCALAR, TORCH, Spec, TensorBytes, is_tensor, numpy_dtype
from ..transfer.server.results import Packed, PackedParams
from ..transfer.server.sources import Source
from . import arithmetic, placeholders
from .optimizers import Optimizer, OptimizerStep
from .parameters import is_float
from .placeholders import fits
from .remainders import Rounding

_BATCH_VALUES = RUN_PIECES * PIECE_VALUES
# With smaller tensors, threads would spend more on passing the GIL than they gain without it.
_LEAST_MEAN_PIECE_BYTES = 64 << 10
# A value that shrinks to this share of the old is lost in the rounding of a sum of differences.
_CANCELLED = 2.0**-19

T = TypeVar("T")
R = TypeVar("R")
Piece = tuple[int, int]  # its first value, and how many it has


class _Tensor(NamedTuple):
    spec: Spec
    data: Readable
    identity: Hashable  # equal for the names of a tied tensor
    peak: float = math.inf  # no less than its largest magnitude

    def read(self, first: int, count: int) -> Bytes:
        return self.data.read(first * self.spec.itemsize, count * self.spec.itemsize)


class _Term(NamedTuple):
    """What one result adds to one tensor."""

    tensor: _Tensor
    is_difference: bool
    weight: float
    site: str = ""


@dataclass
class _Slot:
    current: _Tensor
    weight: float = 0.0
    terms: list[_Term] = field(default_factory=list)
    twins: list[Readable] = field(default_factory=list)  # the current tensor under its tied names
    replaces: Spec | None = None  # the placeholder of another shape that the global model has
    is_trained: bool = True  # if not, an optimizer has nothing to step from


class Update(NamedTuple):
    """A result that is known to fit: the tensors that it covers, and those of them that it changes."""

    slots: dict[str, _Slot]
    changes: list[tuple[_Slot, _Term]]
    unsettled: set[str]  # it changes a piece of these that has placeholders
    weight: float


class Mean:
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
        self._slots = {name: _Slot(tensor) for name, tensor in _ordinary(model).items()}
        self._unsettled: set[str] = set()
        self.ties = still_tied(ties or [], model)
        for tied in self.ties:
            for name in tied:
                self._slots[name].twins = [self._slots[twin].current.data for twin in tied]
        self.remainders: Mapping[str, Any] = {}  # of the last round; `result` replaces them
        self.disk_bytes = 2 * sum(slot.current.spec.nbytes for slot in self._slots.values())

    @collector.paused()
    def check(
        self, params: Mapping[str, Any], wanted: Callable[[str], bool], is_difference: bool, weight: float
    ) -> Update:
        """Changes nothing. A packed result is judged by what was noted as it arrived, and any other is read whole."""
        if packed := params.packed() if isinstance(params, PackedParams) else None:
            tensors = {k: _Tensor(spec, at.data, at, at.peak) for k, (spec, at) in packed.items() if wanted(k)}
        else:
            tensors = _ordinary(_with_numbers_as_tensors({k: value for k, value in params.items() if wanted(k)}))
        tensors |= {name: tensors[given] for name, given in left_out(self.ties, tensors) if wanted(name)}
        new, slots, changes, doubtful = self._new_slots(tensors, is_difference), {}, [], []
        for name, tensor in tensors.items():
            if tensor.spec.kind != TORCH and numpy_dtype(tensor.spec.dtype).kind not in "biufc":
                raise PayloadError(f"{name!r} has the dtype {tensor.spec.dtype}, which is not numeric")
            slot, term = self._slots.get(name) or new.get(name), _Term(tensor, is_difference, weight)
            if not (slot := slot and _fitting(name, slot, tensor.spec, is_difference, self._slots)):
                continue
            slots[name] = slot
            if isinstance(tensor.data, Zeros) if is_difference else tensor.data in (slot.current.data, *slot.twins):
                continue
            if tensor.peak < math.inf and fits(
                tensor.peak + (0 if is_difference else _peak(slot.current, self._workers)), weight
            ):
                changes.append((slot, term))
            else:
                doubtful.append((name, slot, term))
        batches = _batches(doubtful, lambda each: each[1].current.spec.count)
        found = list(_in_parallel(self._workers, _changed_names, batches))
        changed, unsettled = (set[str]().union(*(each[kind] for each in found)) for kind in (0, 1))
        changes += [(slot, term) for name, slot, term in doubtful if name in changed]
        return Update(slots, changes, unsettled, weight)

    def add(self, update: Update, site: str = "") -> None:
        """A tensor that its owner could still change, or that takes up memory, is copied to disk.

        Results are summed in the order of their sites' names, so the mean's bits do not depend on which came first.
        """
        changes = [(slot, term._replace(tensor=self._on_disk(term.tensor), site=site)) for slot, term in update.changes]
        self._slots.update(update.slots)
        self._unsettled |= update.unsettled
        for slot in update.slots.values():
            slot.weight += update.weight
        for slot, term in changes:
            bisect.insort(slot.terms, term, key=lambda each: each.site)

    @collector.paused()
    def result(
        self, metadata: Mapping[str, str] | None, step: OptimizerStep | None = None, *, kept: bool = False
    ) -> MappedWeights:
        """The new global model, in the old one's dtypes. With `metadata`, its file is a checkpoint ready to publish.

        So is that of the remainders, if they are to be `kept`.
        """
        specs = {name: slot.current.spec for name, slot in self._slots.items()}
        specs = {name: replace(spec, kind=NUMPY) if spec.kind == SCALAR else spec for name, spec in specs.items()}
        file = ModelFile(self._folder, specs, metadata)
        changed = {name for name, slot in self._slots.items() if slot.terms}
        rounding = Rounding(self.remainders, specs, changed, self._folder, {} if kept else None)
        may_overflow = {name for name in changed if _may_overflow(self._slots[name])}

        def piece(name: str, slot: _Slot, first: int, count: int) -> Bytes:
            old = slot.current.read(first, count)
            if stepped := step and name in step.trained:
                values = _optimized(name, slot, step, old, first, count)
            else:
                values = (_settled if name in self._unsettled else _folded)(slot, old, first, count)
            if values is None:
                rounding.unchanged(name, first, count)
                return old
            new = rounding.rounded(name, first, slot.current.spec, values)
            if stepped or name in may_overflow:
                arithmetic.check_finite(name, slot.current.spec, old, new)
            return new

        @keeping_files_open()
        def work_out(batch: list[tuple[tuple[str, _Slot], Piece]]) -> list[tuple[str, int, Bytes]]:
            return [
                (name, first * slot.current.spec.itemsize, piece(name, slot, first, count))
                for (name, slot), (first, count) in batch
            ]

        # This thread does all the writing. The kernel lets one write to a file at a time, and the others would spin.
        batches = _batches(self._slots.items(), lambda each: each[1].current.spec.count)
        with keeping_files_open(), contextlib.closing(_in_parallel(self._workers, work_out, batches)) as results:
            for pieces in results:
                file.write(pieces)
        if step:
            step.finish()
        self.remainders = rounding.remainders()
        return MappedWeights.of(file.places())

    @collector.paused()
    @keeping_files_open()
    def step_of(
        self, optimizer: Optimizer, parameters: Collection[str], metadata: Mapping[str, str] | None
    ) -> OptimizerStep:
        """For `result`. With `metadata`, the new state's file is ready to publish."""
        specs = {name: slot.current.spec for name, slot in self._slots.items()}
        settled = {name: slot for name, slot in self._slots.items() if slot.is_trained and name not in self._unsettled}
        trained = {name for name, slot in settled.items() if name in parameters and _is_moved(slot)}
        return OptimizerStep(optimizer, specs, trained, self._folder, metadata)

    def changed_floats(self) -> list[str]:
        return [name for name, slot in self._slots.items() if is_float(slot.current.spec.dtype) and _is_moved(slot)]

    def _new_slots(self, tensors: Mapping[str, _Tensor], is_difference: bool) -> dict[str, _Slot]:
        """For the buffers that the checkpoint lacked."""
        if tensors.keys() <= self._slots.keys():
            return {}
        known, slots = [tensor for name, tensor in tensors.items() if name in self._slots], {}
        model = {name: slot.current.spec for name, slot in self._slots.items()}
        specs = {name: tensor.spec for name, tensor in tensors.items()}
        for name in names.joining(model, specs, lambda name: _repeats(tensors[name], known)):
            if is_difference and "float" in specs[name].dtype:
                raise names.OtherNames(f"{name!r} is not in the global model, so its difference has no base")
            slots[name] = _Slot(_Tensor(tensors[name].spec, Zeros(), None, 0), is_trained=False)
        return slots

    def _on_disk(self, tensor: _Tensor) -> _Tensor:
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


def _fitting(name: str, slot: _Slot, spec: Spec, is_difference: bool, model: Collection[str]) -> _Slot | None:
    """A placeholder takes the shape that a site gives it. None for a site that left it so."""
    if spec.shape == slot.current.spec.shape:
        return slot
    if slot.replaces and spec.shape == slot.replaces.shape:
        return None
    if is_difference or slot.replaces or not names.is_placeholder(name, slot.current.spec, slot.current.data, model):
        raise PayloadError(f"{name!r} has shape {spec.shape}, not {slot.current.spec.shape}")
    zeros = _Tensor(replace(slot.current.spec, shape=spec.shape), Zeros(), None, 0)
    return _Slot(zeros, replaces=slot.current.spec, is_trained=False)


def _ordinary(params: Mapping[str, Any]) -> dict[str, _Tensor]:
    for name, value in params.items():
        if not is_tensor(value):
            raise PayloadError(f"{name!r} is a {type(value).__name__}, not a tensor")
    tensors = [TensorBytes(str(name), value) for name, value in params.items()]
    found = zip(params, tensors, snapshots([tensor.flat for tensor in tensors]), strict=True)
    return {name: _Tensor(tensor.spec, snapshot or tensor, tensor.memory()) for name, tensor, snapshot in found}


def _repeats(tensor: _Tensor, others: list[_Tensor]) -> bool:
    """Tied names arrive in separate memory, unless they stayed packed."""
    alike = [other for other in others if other.spec.layout == tensor.spec.layout]
    pieces = list(spans(tensor.spec.count, PIECE_VALUES))
    return any(other.identity == tensor.identity for other in alike) or any(
        all(same_bytes(tensor.read(*piece), other.read(*piece)) for piece in pieces) for other in alike
    )


def _peak(current: _Tensor, workers: Workers) -> float:
    """A snapshot's is known from when it was sent."""
    known = isinstance(current.data, Snapshot) and Source.of_snapshot(
        current.data, current.spec.form, Detail.RANGE, workers
    )
    return known.facts.peak if known else math.inf


def _changed_names(batch: list[tuple[tuple[str, _Slot, _Term], Piece]]) -> tuple[set[str], set[str]]:
    """And those of them with a placeholder in a changed piece. What is left as it was may hold anything."""
    changed, unsettled = set(), set()
    for (name, slot, term), piece in batch:
        data, spec, dtype = term.tensor.read(*piece), term.tensor.spec, arithmetic.sum_dtype(slot.current.spec)
        old = None if term.is_difference else slot.current.read(*piece)
        if _is_unchanged(term, data, slot.current.spec, old):
            continue
        if "float4" in spec.dtype + slot.current.spec.dtype:
            raise PayloadError(f"{name!r} has changed, and fp4 values cannot be averaged; train it in a wider dtype")
        changed.add(name)
        before = 0 if old is None else arithmetic.peak(slot.current.spec, old, dtype)
        if fits(arithmetic.peak(spec, data, dtype) + before, term.weight):
            continue
        if old is None or not placeholders.are_sound(
            arithmetic.numbers(slot.current.spec, old, dtype), arithmetic.numbers(spec, data, dtype), term.weight
        ):
            raise PayloadError(f"{name!r} has a value that is not finite, or too large to sum")
        unsettled.add(name)
    return changed, unsettled


def _is_unchanged(term: _Term, data: Bytes, spec: Spec, old: Bytes | None) -> bool:
    return is_zero(data) if old is None else term.tensor.spec.dtype == spec.dtype and same_bytes(data, old)


def _folded(slot: _Slot, old: Bytes, first: int, count: int) -> Values | None:
    """The mean of a piece, or None if no site changed it."""
    if not slot.terms:
        return None
    spec, (total, moved, exact) = slot.current.spec, _mean_change(slot, old, first, count)
    if not moved:
        return None
    if exact and "float" in spec.dtype:
        old = _mend_cancelled(slot, old, total, first, count)
    return arithmetic.moved(spec, old, total)


def _settled(slot: _Slot, old: Bytes, first: int, count: int) -> Values | None:
    with np.errstate(all="ignore"):
        if (mean := _folded(slot, old, first, count)) is None:
            return None
        whole = ((term.weight, term.tensor) for term in slot.terms if not term.is_difference)
        results = ((weight, arithmetic.numbers(it.spec, it.read(first, count), mean.dtype)) for weight, it in whole)
        return placeholders.filled(arithmetic.numbers(slot.current.spec, old, mean.dtype), mean, results)


def _optimized(name: str, slot: _Slot, step: OptimizerStep, old: Bytes, first: int, count: int) -> Values | None:
    change = _mean_change(slot, old, first, count)[0]
    return step.apply(name, first, arithmetic.numbers(slot.current.spec, old, change.dtype), change)


def _may_overflow(slot: _Slot) -> bool:
    """Tells whether the mean could leave the dtype's range. That of finite values in that dtype cannot."""
    dtype = slot.current.spec.dtype
    return "float" in dtype and any(term.is_difference or term.tensor.spec.dtype != dtype for term in slot.terms)


def _is_moved(slot: _Slot) -> bool:
    """Whether any site changed a value of the tensor. Its first piece usually tells."""
    pieces = spans(slot.current.spec.count, PIECE_VALUES)
    changes = (_change(slot, term, slot.current.read(*piece), *piece) for piece in pieces for term in slot.terms)
    return any(change is not None and change.any() for change in changes)


def _mean_change(slot: _Slot, old: Bytes, first: int, count: int) -> tuple[Values, bool, bool]:
    """The sites' mean less the global model, whether any site changed the piece, and whether all were exact."""
    total, moved, exact = np.zeros(count, arithmetic.sum_dtype(slot.current.spec)), False, True
    for term in slot.terms:
        if _add_packed(slot, term, first, total):
            moved, exact = True, False
        elif (change := _change(slot, term, old, first, count)) is not None:
            total += change * term.weight
            moved = True
    total /= slot.weight
    return total, moved, exact


def _mend_cancelled(slot: _Slot, old: Bytes, total: Values, first: int, count: int) -> Bytes:
    """Where the sites took a weight to zero, or nearly, G plus their mean difference may be a trace of either sign.

    There `total` becomes the mean of the values themselves, and the base that is returned is zero.
    """
    spec = slot.current.spec
    before = arithmetic.numbers(spec, old, total.dtype)
    with np.errstate(all="ignore"):
        (at,) = np.nonzero(np.abs(before + total) < _CANCELLED * np.abs(before))
    if not len(at):
        return old
    start, mean, covered = before[at].astype(np.float64), np.zeros(len(at)), 0.0
    for term in slot.terms:
        values = arithmetic.numbers(term.tensor.spec, term.tensor.read(first, count), total.dtype)[at]
        mean += term.weight * (values + (start if term.is_difference else np.zeros(len(at))))
        covered += term.weight
    total[at] = (mean + (slot.weight - covered) * start) / slot.weight
    base = old.copy()
    base.reshape(count, spec.itemsize)[at] = 0
    return base


def _add_packed(slot: _Slot, term: _Term, first: int, total: Values) -> bool:
    """Adds a piece of a lossy result straight from its frame, if that is its difference from the global model."""
    tensor, bases = term.tensor, [None] if term.is_difference else [slot.current.data, *slot.twins]
    # A narrower tensor is first rounded to its dtype, as it is for any other aggregator.
    straight = tensor.spec.dtype == slot.current.spec.dtype == "float32"
    if straight and isinstance(tensor.data, Packed) and tensor.data.base in bases:
        return tensor.data.add_difference(4 * first, term.weight, total)
    return False


def _change(slot: _Slot, term: _Term, old: Bytes, first: int, count: int) -> Values | None:
    """One result's difference from the global model in one piece, or None if there is none."""
    tensor, spec = term.tensor, slot.current.spec
    data, dtype = tensor.read(first, count), arithmetic.sum_dtype(spec)
    if _is_unchanged(term, data, spec, None if term.is_difference else old):
        return None
    with np.errstate(all="ignore"):
        if term.is_difference:
            return arithmetic.numbers(tensor.spec, data, dtype)
        return arithmetic.subtract(tensor.spec, data, spec, old, dtype)


def _batches(items: Iterable[T], count_of: Callable[[T], int]) -> Iterator[list[tuple[T, Piece]]]:
    """Every piece of every item, in runs that are worth a thread's turn."""
    batch: list[tuple[T, Piece]] = []
    values = 0
    for item in items:
        for piece in spans(count_of(item), PIECE_VALUES):
            batch.append((item, piece))
            values += piece[1]
            if values >= _BATCH_VALUES:
                yield batch
                batch, values = [], 0
    if batch:
        yield batch


def _in_parallel(
    workers: Workers, work: Callable[[list[tuple[T, Piece]]], R], batches: Iterable[list[tuple[T, Piece]]]
) -> Generator[R, None, None]:
    def size(batch: list[tuple[T, Piece]]) -> int:
        nbytes = 4 * sum(count for _, (_, count) in batch)
        return nbytes if nbytes >= len(batch) * _LEAST_MEAN_PIECE_BYTES else 0

    return workers.map(work, batches, size)
