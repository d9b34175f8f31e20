"""A weighted mean of models, kept in a file and worked out a step at a time.

What is summed is each result's difference from the global model. Differences are small, so the sum loses almost
nothing in fp32, and a part that nobody changed is never touched.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import PayloadError
from ..store.folder import DiskFile, Folder, MappedFile
from ..wire.plan import spans
from ..wire.tensors import NUMPY, SCALAR, TORCH, Bytes, Spec, TensorBytes, is_tensor, numpy_dtype
from .mapped import STEP_BYTES, MappedWeights, Place, in_parallel, same_bytes

_STEP = STEP_BYTES // 4
_BATCH_STEPS = 16
_ALIGNMENT = 64
# A weighted difference beyond this could overflow the sum.
_LARGEST_TERM = 1e34

Step = tuple[int, int]  # its first element, and how many it has


@dataclass
class _Slot:
    current: TensorBytes
    sum_dtype: np.dtype[Any]
    offset: int
    weight: float = 0.0
    # Steps go by their first element.
    summed: set[int] = field(default_factory=set)
    peaks: dict[int, float] = field(default_factory=dict)  # of the current values

    def batches(self) -> list[list[Step]]:
        """A thread takes one at a time."""
        steps = list(spans(self.current.spec.count, _STEP))
        return [steps[at : at + _BATCH_STEPS] for at in range(0, len(steps), _BATCH_STEPS)]


@dataclass(frozen=True)
class Update:
    """A result that is known to fit: its tensors, and the steps in which they differ from the global model."""

    slots: list[_Slot]
    changes: list[tuple[_Slot, TensorBytes, list[Step]]]
    differences: bool
    weight: float


class Mean:
    def __init__(self, model: Mapping[str, Any], folder: Folder) -> None:
        self._folder = folder
        self._slots: dict[str, _Slot] = {}
        self._sum_bytes = 0
        self._sums: DiskFile | None = None
        for name, value in model.items():
            if not is_tensor(value):
                raise PayloadError(
                    f"DiskAggregator needs a flat dict of tensors, but {name!r} is a {type(value).__name__}"
                )
            current = TensorBytes(name, value)
            dtype = current.spec.dtype
            narrow = dtype.startswith(("float", "bfloat")) and current.spec.itemsize <= 4
            slot = _Slot(current, np.dtype("f4" if narrow else "c16" if "complex" in dtype else "f8"), self._sum_bytes)
            self._slots[name] = slot
            self._sum_bytes += current.spec.count * slot.sum_dtype.itemsize
        self.disk_bytes = self._sum_bytes + sum(slot.current.nbytes for slot in self._slots.values())

    def check(self, params: Mapping[str, Any], differences: bool, weight: float) -> Update:
        """Reads a whole result, and leaves the sum as it is."""
        sources = {}
        for name, value in params.items():
            if not is_tensor(value):
                raise PayloadError(f"{name!r} is a {type(value).__name__}, not a tensor")
            sources[name] = TensorBytes(str(name), value)
        known = {source.memory() for name, source in sources.items() if name in self._slots}
        slots, work = [], []
        for name, source in sources.items():
            if name not in self._slots:
                if source.memory() in known:  # another name of a tied tensor, which checkpoints often leave out
                    continue
                raise PayloadError(f"{name!r} is not in the global model")
            slot = self._slots[name]
            if source.spec.shape != slot.current.spec.shape:
                raise PayloadError(f"{name!r} has shape {source.spec.shape}, not {slot.current.spec.shape}")
            if source.spec.kind != TORCH and numpy_dtype(source.spec.dtype).kind not in "biufc":
                raise PayloadError(f"{name!r} has the dtype {source.spec.dtype}, which is not numeric")
            slots.append(slot)
            work += [(slot, source, steps) for steps in slot.batches()]

        def changed(batch: tuple[_Slot, TensorBytes, list[Step]]) -> tuple[_Slot, TensorBytes, list[Step]]:
            slot, source, steps = batch
            return slot, source, [step for step in steps if _differs(slot, source, *step, differences, weight)]

        return Update(slots, [batch for batch in in_parallel(changed, work) if batch[2]], differences, weight)

    def add(self, update: Update) -> None:
        if update.changes and self._sums is None:
            self._sums = self._folder.create(self._sum_bytes)
        for slot in update.slots:
            slot.weight += update.weight
        in_parallel(lambda batch: self._fold(update, *batch), update.changes)

    def result(self) -> MappedWeights:
        """The new global model, in the old one's dtypes."""
        offsets, end = {}, 0
        for name, slot in self._slots.items():
            offsets[name] = end
            end += -(-slot.current.nbytes // _ALIGNMENT) * _ALIGNMENT
        file = self._folder.create(end)
        work = [(slot, steps, offsets[name]) for name, slot in self._slots.items() for steps in slot.batches()]
        in_parallel(lambda batch: self._write(file, *batch), work)
        mapped = MappedFile(file)
        specs = {name: slot.current.spec for name, slot in self._slots.items()}
        specs = {name: replace(spec, kind=NUMPY) if spec.kind == SCALAR else spec for name, spec in specs.items()}
        return MappedWeights.of({name: Place(mapped, offsets[name], spec) for name, spec in specs.items()})

    def _fold(self, update: Update, slot: _Slot, source: TensorBytes, steps: list[Step]) -> None:
        assert self._sums is not None
        for first, count in steps:
            term = _difference(slot, source, first, count, update.differences)
            # A difference as it was sent may be the sender's own memory.
            term = np.multiply(term, update.weight, out=None if update.differences else term)
            if first in slot.summed:
                term += self._read_sum(slot, first, count)
            self._sums.write(slot.offset + first * slot.sum_dtype.itemsize, term.view(np.uint8))
            slot.summed.add(first)

    def _write(self, file: DiskFile, slot: _Slot, steps: list[Step], offset: int) -> None:
        spec = slot.current.spec
        for first, count in steps:
            data = _bytes(slot.current, first, count)
            if first in slot.summed:
                mean = self._read_sum(slot, first, count)
                mean /= slot.weight
                data = _moved(spec, data, mean)
            file.write(offset + first * spec.itemsize, data)

    def _read_sum(self, slot: _Slot, first: int, count: int) -> NDArray[Any]:
        assert self._sums is not None
        width = slot.sum_dtype.itemsize
        return self._sums.read(slot.offset + first * width, count * width).view(slot.sum_dtype)


def _differs(slot: _Slot, source: TensorBytes, first: int, count: int, differences: bool, weight: float) -> bool:
    data = _bytes(source, first, count)
    if differences:
        if not (data[:64].any() or data.any()):
            return False
    elif source.spec.dtype == slot.current.spec.dtype and same_bytes(data, _bytes(slot.current, first, count)):
        return False
    if not differences and first not in slot.peaks:
        slot.peaks[first] = _peak(slot.current.spec, _bytes(slot.current, first, count), slot.sum_dtype)
    largest = _peak(source.spec, data, slot.sum_dtype) + (0 if differences else slot.peaks[first])
    if not largest * max(weight, 1) < _LARGEST_TERM:
        raise PayloadError(f"{source.spec.name!r} has a value that is not finite, or too large to sum")
    return True


def _peak(spec: Spec, data: Bytes, dtype: np.dtype[Any]) -> float:
    """The largest magnitude, or NaN if there is one."""
    with np.errstate(all="ignore"):
        values = _numbers(spec, data, dtype)
        values = np.abs(values) if dtype.kind == "c" else values
        return max(float(values.max()), -float(values.min()))


def _difference(slot: _Slot, source: TensorBytes, first: int, count: int, differences: bool) -> NDArray[Any]:
    whole = not differences and all("int" in each.spec.dtype for each in (source, slot.current))
    exact = np.dtype(np.int64) if whole else slot.sum_dtype  # fp64 has too few digits for a large counter
    with np.errstate(all="ignore"):
        new = _numbers(source.spec, _bytes(source, first, count), exact)
        if differences:
            return new
        difference: NDArray[Any] = new - _numbers(slot.current.spec, _bytes(slot.current, first, count), exact)
        return difference.astype(slot.sum_dtype, copy=False)


def _bytes(source: TensorBytes, first: int, count: int) -> Bytes:
    return source.read(first * source.spec.itemsize, count * source.spec.itemsize)


def _torch_only(spec: Spec) -> bool:
    return spec.kind == TORCH and spec.dtype.startswith(("bfloat", "float8"))


def _numbers(spec: Spec, data: Bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    if _torch_only(spec):
        return torch.frombuffer(data, dtype=getattr(torch, spec.dtype)).float().numpy().astype(dtype, copy=False)
    return data.view(numpy_dtype(spec.dtype)).astype(dtype, copy=False)


def _moved(spec: Spec, data: Bytes, mean: NDArray[Any]) -> Bytes:
    """The bytes of the tensor in `data` plus `mean`, rounded once to its dtype."""
    if _torch_only(spec):
        total = torch.from_numpy(_numbers(spec, data, mean.dtype) + mean)
        return total.to(getattr(torch, spec.dtype)).view(torch.uint8).numpy()
    old = data.view(numpy_dtype(spec.dtype))
    if old.dtype.kind in "iu":  # added as integers, so that a large counter keeps its last digits
        new = old + np.rint(mean).astype(np.int64).astype(old.dtype)
    else:
        new = old + mean >= 0.5 if old.dtype.kind == "b" else old + mean
    moved: Bytes = new.astype(old.dtype, copy=False).view(np.uint8)
    return moved
