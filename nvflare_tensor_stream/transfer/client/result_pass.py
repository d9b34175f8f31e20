"""One tensor of a result, planned and encoded. It depends only on that tensor and on what the task brought for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ...codecs import RAW, Target, encoder_for
from ...codecs.base import Form, Readable
from ...codecs.differences import as_base
from ...options import Options
from ...policy.plan import MIN_HELD_BYTES, SMALL, Returned, plan_upload
from ...policy.steps import kind_of_step
from ...scratch.blobs import Checked, Unchecked
from ...system.workers import Workers
from ...tensors.facts import Digest, inspect
from ...wire.records import Entry, Method, Reason, Terms, entry_checksum
from ..encoding import Encoding, Loss, RawFrames
from .download import Received

# A tensor up to this size is encoded whole before any of it is sent, so a plan that fails costs no bytes.
_MOST_AHEAD_BYTES = 8 << 20


class Settings(NamedTuple):
    options: Options
    target: Target
    workers: Workers
    is_slow: Callable[[], bool]


class ResultTensor(NamedTuple):
    position: int
    form: Form
    source: Readable
    given: Received | None  # the task's tensor of the same name
    known: Returned
    damaged_base: bool = False


def start_pass(tensor: ResultTensor, settings: Settings) -> Pass:
    """A pass that is ready to send. Only that of a large or a raw tensor may yet need another plan."""
    while True:
        current = Pass(tensor, settings)
        if tensor.form.nbytes > _MOST_AHEAD_BYTES or isinstance(current.frames, RawFrames):
            return current
        current.frames = iter(list(current.frames))
        if (again := current.plan_again()) is None:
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
        base: Readable | None = None
        if plan.codec == RAW:
            if known.exact_base and given and given.copy:
                base = as_base(Unchecked(given.copy.extent), given.spec.form, form)
            self.frames = RawFrames(source, form, base, bool if plan == SMALL else settings.is_slow)
        elif plan.method == Method.FRAMES:
            if plan.base and given and given.copy:
                self._base = Checked(*given.copy, given.spec.form)
                base = as_base(self._base, given.spec.form, form)
            self._most_step = terms.most_large_step if plan.reason == Reason.LARGE else terms.most_step
            codec = encoder_for(plan.codec, form, settings.target)
            self._encoding = Encoding(codec, source, base, most_step=self._most_step, same_zeros=terms.same_zeros)
            self.entry, self.loss = self.entry._replace(preamble=codec.preamble), self._encoding.loss
            frames = self._encoding.frames(settings.workers)
            self.frames = _hashed(frames, form, self._sent) if plan.lossy else frames

    def plan_again(self) -> ResultTensor | None:
        """After the last frame: the tensor with what the pass has learnt of it, if its plan has failed."""
        known, encoding = self.tensor.known, self._encoding
        if encoding and not encoding.complete:
            too_large = encoding.step > self._most_step
            known = known._replace(reason=kind_of_step(encoding.step, self._terms) if too_large else Reason.EXTREME)
        elif self._base and not self._base.intact():
            known = known._replace(reason=Reason.NO_BASE, stored=False, exact_base=False)
            return self.tensor._replace(known=known, damaged_base=True)
        elif isinstance(self.frames, RawFrames) and self.frames.abandoned:
            known = known._replace(slow=True)
        else:
            return None
        return self.tensor._replace(known=known)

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
