"""Plans and encodes one tensor of a result, from only that tensor and what the task brought for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...codecs import RAW, Target, encoder_for
from ...codecs.base import Form, Readable
from ...codecs.differences import as_base
from ...options import Options
from ...policy.plan import MIN_HELD_BYTES, SMALL, Returned, plan_upload
from ...policy.steps import kind_of_step
from ...scratch.blobs import Checked
from ...system.workers import Workers
from ...tensors.facts import Digest, inspect
from ...wire.records import Entry, Method, Reason, Terms, entry_checksum
from ..encoding import Encoding, Loss, step_size
from .download import Received

# A tensor up to this size is encoded whole before any of it is sent, so a plan that fails costs no bytes.
_MOST_BUFFERED_BYTES = 8 << 20


class Settings(NamedTuple):
    options: Options
    target: Target
    workers: Workers
    final: bool = False  # the server folds frames as they arrive, so none is sent whose plan could yet fail


class ResultTensor(NamedTuple):
    position: int
    form: Form
    source: Readable
    given: Received | None  # the task's tensor of the same name
    known: Returned
    damaged_base: bool = False


def start_pass(tensor: ResultTensor, settings: Settings) -> Pass:
    """Returns a pass that is ready to send. Only a large tensor's pass may yet need another plan."""
    while True:
        current = Pass(tensor, settings)
        if current.entry.plan.codec == RAW:
            return current
        if tensor.form.nbytes <= _MOST_BUFFERED_BYTES:
            current.frames = iter(list(current.frames))
            again = current.plan_again()
        else:
            again = current.foresee(settings.workers) if settings.final else None
        if again is None:
            return current
        tensor = again


class Pass:
    """Carries out one plan. It changes nothing outside itself, so any thread can run it."""

    def __init__(self, tensor: ResultTensor, settings: Settings) -> None:
        position, form, source, given, known, _ = tensor
        plan = SMALL if form.nbytes < MIN_HELD_BYTES else plan_upload(known, settings.options.codec)
        if known.facts is None and not plan.lossy:
            tensor = tensor._replace(known=known._replace(facts=inspect(source, form, settings.workers)))
        self.tensor, self.entry, self.loss = tensor, Entry(position, form, plan), Loss()
        self.frames: Iterable[Any] = ()
        self._terms = terms = given.terms if given else Terms()
        self._sent = Digest(form)
        self._base: Checked | None = None
        self._encoding: Encoding | None = None
        self._widened: Readable | None = None  # the base, in the result's type
        if plan.method == Method.FRAMES:
            if plan.base and given and given.copy:
                self._base = Checked(*given.copy, given.spec.form)
                self._widened = as_base(self._base, given.spec.form, form)
            self._most_step = terms.most_large_step if plan.reason == Reason.LARGE else terms.most_step
            codec = encoder_for(plan.codec, form, settings.target)
            self._encoding = Encoding(
                codec, source, self._widened, most_step=self._most_step, same_zeros=terms.same_zeros
            )
            self.entry, self.loss = self.entry._replace(preamble=codec.preamble), self._encoding.loss
            frames = self._encoding.frames(settings.workers)
            self.frames = _hashed(frames, form, self._sent) if plan.lossy else frames

    def plan_again(self) -> ResultTensor | None:
        """Returns the tensor with what the pass has learnt, or None if the plan held. Call it after the last frame."""
        if (encoding := self._encoding) and not encoding.complete:
            return self._after_step(encoding.step if encoding.step > self._most_step else None)
        return self._without_base() if self._base and not self._base.intact() else None

    def foresee(self, workers: Workers) -> ResultTensor | None:
        """Returns before the first frame what `plan_again` would after the last, by reading the tensor once more."""
        form, source = self.tensor.form, self.tensor.source
        if self.entry.plan.lossy:
            if (step := step_size(form, source, self._widened, workers)) is None or step > self._most_step:
                return self._after_step(step)
        elif self._widened:
            for span in form.pieces():
                self._widened.read(*span)
        return self._without_base() if self._base and not self._base.intact() else None

    def _after_step(self, step: float | None) -> ResultTensor:
        """Returns the tensor with the reason that a step of this size gives. None stands for an extreme value."""
        reason = Reason.EXTREME if step is None else kind_of_step(step, self._terms)
        return self.tensor._replace(known=self.tensor.known._replace(reason=reason))

    def _without_base(self) -> ResultTensor:
        known = self.tensor.known._replace(reason=Reason.NO_BASE, stored=False, exact_base=False)
        return self.tensor._replace(known=known, damaged_base=True)

    def checksum(self) -> bytes:
        plan, facts = self.entry.plan, self.tensor.known.facts
        if plan.lossy:
            return entry_checksum(self.entry, self._sent.value())
        if plan.method == Method.FRAMES and facts:
            return facts.digest
        return plan.base or entry_checksum(self.entry)


def _hashed(frames: Iterator[Any], form: Form, digest: Digest) -> Iterator[Any]:
    for frame, (offset, _) in zip(frames, form.pieces(), strict=False):
        digest.add(offset, frame)
        yield frame
