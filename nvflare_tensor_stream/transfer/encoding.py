"""The encode loop, which serves both directions and every codec."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from ..codecs.base import Codec, Form, Readable, Span, Values, Writable, run_bytes, runs_of
from ..codecs.differences import MODERATE_BELOW, Coded, difference, quantise
from ..codecs.zeros import has_mask
from ..scratch.folder import keeping_files_open
from ..system.workers import Workers
from ..tensors.facts import sketch_of


@dataclass
class Loss:
    """Two sums of squares: of what quantisation lost, and of the differences that were quantised."""

    lost: float = 0.0
    total: float = 0.0

    def add(self, other: Loss) -> None:
        self.lost += other.lost
        self.total += other.total

    @property
    def relative(self) -> float:
        return math.sqrt(self.lost / self.total) if 0 < self.total < math.inf else 0.0


class Encoding:
    """One pass over a tensor, which makes its frames. It touches only that tensor, so any thread can run it.

    A lossy pass stops early, and `complete` stays false, at a piece that is not finite or is near overflow, or once
    the step has outgrown `most_step`. The tensor then needs another plan.
    """

    def __init__(
        self,
        codec: Codec,
        source: Readable,
        base: Readable | None,
        *,
        applied: Writable | None = None,  # gets what the receiver will hold, and may lie where the base does
        most_step: float = math.inf,
        same_zeros: bool = True,  # the tensor that the receiver adds the frames to is zero wherever the base is
    ) -> None:
        self.codec = codec
        self.complete = False
        self.loss = Loss()
        self.masked = False
        self.zeros = 0
        self.sketch: Any = 0.0  # the sketch of what was written to `applied`, if the codec is lossy
        self._source, self._base, self._applied = source, base, applied
        self._most_step, self._same_zeros = most_step, same_zeros
        with keeping_files_open():
            codec.prepare(self._sample)

    @property
    def step(self) -> float:
        """The norm of the difference, as far as the pass has come."""
        return math.sqrt(self.loss.total)

    def frames(self, workers: Workers, batches: Iterable[Iterable[Span]] | None = None) -> Iterator[Any]:
        """Yields each piece's frame. For a tensor that is still being made, `batches` gives its pieces as they come."""
        encoded = (
            workers.map(self._encode_run, runs_of(batch), run_bytes) for batch in batches or [self.codec.form.pieces()]
        )
        for run in chain.from_iterable(encoded):
            share = 0.0
            for coded, sketch in run:
                if coded is None:
                    return
                if self.codec.lossy:
                    if coded.lost is not None and 0 < coded.step < math.inf:
                        share = coded.lost / coded.step
                    self.loss.add(Loss(share * coded.step if coded.lost is None else coded.lost, coded.step))
                    self.masked = self.masked or has_mask(coded.frame)
                    self.zeros, self.sketch = self.zeros + coded.zeros, self.sketch + sketch
                    if self.step > self._most_step:
                        return
                yield coded.frame
        self.complete = True

    def _encode_run(self, run: list[Span]) -> list[tuple[Coded | None, Any]]:
        """Encodes a run of pieces, and returns each piece's frame and sketch.

        An upload's loss is only reported, so it is estimated for the run from the first piece that has moved.
        """
        results, measure = [], True
        with keeping_files_open():
            for span in run:
                results.append(result := self._encode(*span, measure))
                measure = measure and not (result[0] and result[0].step)
        return results

    def _encode(self, offset: int, length: int, measure: bool) -> tuple[Coded | None, Any]:
        codec, piece = self.codec, self._source.read(offset, length)
        base = self._base.read(offset, length) if self._base else None
        if not codec.lossy:
            coded: Coded | None = Coded(codec.encode_exactly(piece, base))
        elif not self._applied:
            coded = quantise(codec, offset, piece, base, None, same_zeros=self._same_zeros, measure=measure)
        else:
            held = np.empty(length, np.uint8)
            coded, piece = quantise(codec, offset, piece, base, held, same_zeros=self._same_zeros), held
        if not (coded and self._applied):
            return coded, 0.0
        self._applied.write(offset, piece)
        return coded, sketch_of(codec.form, offset, piece) if codec.lossy else 0.0

    def _sample(self, first: int, count: int) -> Values:
        span = first * self.codec.form.width, count * self.codec.form.width
        return difference(self.codec, self._source.read(*span), self._base.read(*span) if self._base else None)


def step_size(form: Form, source: Readable, base: Readable | None, workers: Workers) -> float | None:
    """Returns the `step` of a whole lossy pass without encoding anything, or None if it would meet an extreme value."""
    from ..mx import kernels

    @keeping_files_open()
    def survey(run: list[Span]) -> list[kernels.Survey]:
        out = np.empty(run[0][1] // form.width, np.float32)
        pieces = ((source.read(*span), base.read(*span) if base else None) for span in run)
        return [kernels.subtract(form.element, new, old, out[: len(new) // form.width]) for new, old in pieces]

    found = list(chain.from_iterable(workers.map(survey, form.runs(), run_bytes)))
    moderate = all(each.peak < MODERATE_BELOW[form.element] for each in found)
    return math.sqrt(sum(each.step for each in found)) if moderate else None
