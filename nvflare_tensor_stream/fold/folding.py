"""The pass that writes a round's new model, and with it the optimiser's state and what rounding has lost."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ..checkpoint.files import ModelFile
from ..checkpoint.weights import MappedWeights
from ..codecs.base import Bytes
from ..scratch.folder import Folder, keeping_files_open
from ..scratch.snapshots import Snapshot
from ..system.workers import Workers
from ..tensors.spec import Spec
from ..transfer.server.sources import Source
from . import arithmetic
from .optimizers import Optimizer, OptimizerStep
from .pieces import can_overflow, folded, optimized, settled
from .remainders import Rounding
from .samples import UpdateSamples
from .slots import Piece, Slot, in_parallel

Batch = list[tuple[tuple[str, Slot], Piece]]


class Output(NamedTuple):
    """How a round's mean becomes its new model."""

    metadata: Mapping[str, str] | None  # if given, the model's file is a checkpoint that is ready to publish
    optimizer: Optimizer | None = None
    parameters: Collection[str] = ()  # the tensors that the optimizer may step
    state_metadata: Mapping[str, str] | None = None  # if given, the optimizer's state and remainders are checkpoints


class Layout(NamedTuple):
    """Says which tensors each of the pass's files has: the model, the remainders and the optimizer's state."""

    specs: dict[str, Spec]
    rounded: set[str]  # the bf16 and fp16 tensors that have changed, now or before, and so have a remainder
    trained: set[str]  # the tensors that the optimizer steps


class Folding:
    """One pass that writes a round's new model. Its tensors can be written in any order, and at different times."""

    def __init__(
        self,
        layout: Layout,
        output: Output,
        remainders: Mapping[str, Any],
        samples: UpdateSamples,
        folder: Folder,
        workers: Workers,
    ) -> None:
        self.layout = layout
        self.samples = samples  # filled in as the pieces are folded
        self.sources: dict[str, Source] = {}  # the written tensors whose facts are already known
        optimizer, kept = output.optimizer, output.state_metadata
        self._step = optimizer and OptimizerStep(optimizer, layout.specs, layout.trained, folder, kept)
        self.file = ModelFile(folder, layout.specs, output.metadata)
        self._rounding = Rounding(remainders, layout.specs, layout.rounded, folder, None if kept is None else {})
        self._workers = workers

    def write(self, batches: Iterable[Batch], unsettled: Collection[str] = ()) -> None:
        @keeping_files_open()
        def work_out(batch: Batch) -> list[tuple[str, int, Bytes]]:
            return [
                (name, first * slot.current.spec.itemsize, self._piece(name, slot, first, count, name in unsettled))
                for (name, slot), (first, count) in batch
            ]

        # This thread does all the writing. The kernel lets one write to a file at a time, and the others would spin.
        with keeping_files_open(), contextlib.closing(in_parallel(self._workers, work_out, batches)) as results:
            for pieces in results:
                self.file.write(pieces)

    def finish(self) -> tuple[MappedWeights, Mapping[str, Any]]:
        """Gives the optimizer its new state, and returns the model and its remainders."""
        if self._step:
            self._step.finish()
        places = self.file.places()
        for name, source in self.sources.items():
            source.note_place(Snapshot(places[name].file, places[name].offset, source.form.nbytes))
        return MappedWeights.of(places), self._rounding.remainders()

    def _piece(self, name: str, slot: Slot, first: int, count: int, is_unsettled: bool) -> Bytes:
        old, step = slot.current.read(first, count), self._step if name in self.layout.trained else None
        window = partial(self.samples.window, name, first, count)
        if step:
            values = optimized(name, slot, step, old, first, count, window)
        else:
            values = (settled if is_unsettled else folded)(slot, old, first, count, window)
        if values is None:
            self._rounding.unchanged(name, first, count)
            return old
        new = self._rounding.rounded(name, first, slot.current.spec, values)
        if step or can_overflow(slot):
            arithmetic.check_finite(name, slot.current.spec, old, new)
        return new
