"""A site pushes a result's tensors."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ...codecs import RAW
from ...codecs.base import Readable, spans
from ...codecs.differences import can_be_base
from ...errors import PayloadError, PeerError
from ...policy.plan import DIFFERENCES, MIN_HELD_BYTES, Returned, lossy_tensors
from ...policy.steps import lands_on_zero
from ...scratch.blobs import Blob, Unchecked, copy
from ...scratch.copies import Copies
from ...system import collector
from ...tensors.facts import first_bytes, inspect, is_signed
from ...tensors.spec import Spec, TensorBytes
from ...wire.calls import MOST_OUTLINE_BYTES, Opening, Outline, Push, Taken, Verdict
from ...wire.manifest import Manifest
from ...wire.message import encode, expect
from ...wire.records import Entry, Method, Plan, Reason
from ...wire.ticket import Ticket
from ..encoding import Loss
from ..link.caller import Caller
from ..link.meter import Meter
from ..sending import Attempt, Sender
from .download import Received
from .result_pass import Pass, ResultTensor, Settings, start_pass

log = logging.getLogger(__name__)

# A larger result is not read until the server has accepted its size.
_MOST_UNANNOUNCED_BYTES = 1 << 30


class Outgoing(NamedTuple):
    """A result, ready to send."""

    manifest: Manifest
    tensors: Sequence[TensorBytes]
    kind: str | None  # WEIGHTS or DIFFERENCES for a model that may be quantised, and None for anything else
    steps: float = 1.0  # NVFlare's NUM_STEPS_CURRENT_ROUND: the count by which the server weighs the result
    metrics: dict[str, float] | None = None


class _Uploaded(NamedTuple):
    plan: Plan
    checksum: bytes
    loss: Loss


class Upload:
    """Pushes one result's tensors, and then updates the site's copies."""

    def __init__(
        self, result: Outgoing, received: Mapping[str, Received], ticket: Ticket, copies: Copies, settings: Settings
    ) -> None:
        self._manifest = manifest = result.manifest
        self._tensors = result.tensors
        self._differences = result.kind == DIFFERENCES
        self._eligible = lossy_tensors(manifest, settings.options) if ticket.training and result.kind else set()
        self._received = received
        self._training = ticket.training
        self._copies = copies
        self._settings = settings
        sizes = len(result.tensors), manifest.distinct_bytes, manifest.raw_bytes
        self._outline = _outline_of(result) if ticket.outlined and result.kind else b""
        self._opening: Opening | None = Opening(manifest.tag, *sizes, len(self._outline))
        self._sent: dict[int, _Uploaded] = {}
        self._refused: set[int] = set()  # the tensors to send with no base, because the server's has changed
        self._lookalikes: dict[Hashable, int] = {}  # the first tensor with each form and first bytes
        self._digests: dict[int, bytes] = {}
        self._originals: dict[Hashable, int] = {}  # the first tensor with each digest, form and lossy base

    def push(self, indices: Sequence[int], caller: Caller, meter: Meter) -> None:
        if self._opening and self._manifest.raw_bytes > _MOST_UNANNOUNCED_BYTES:
            self._push([], caller)
            expect(caller.receive(), Taken, "the reply to a push")
        outline, self._outline = memoryview(self._outline), b""
        for start, length in spans(len(outline), caller.room):
            self._push([outline[start : start + length]], caller)
        sender, drained = Sender(meter, self._settings.workers), False
        for index in indices:
            sender.add(partial(self._prepare, index), self._manifest.specs[index].nbytes)
        try:
            while not drained:
                chunk, drained = sender.cut(caller.room)
                self._push(chunk, caller)
        finally:
            sender.close()
        while caller.in_flight:
            expect(caller.receive(), Taken, "the reply to a push")
        loss = Loss()
        for sent in self._sent.values():
            loss.add(sent.loss)
        meter.error = loss.relative

    def left_to_send(self, verdict: Verdict) -> list[int]:
        if any(index not in self._sent for index in (*verdict.wrong, *verdict.again)):
            raise PeerError("the server's verdict is on a tensor that was not sent")
        if verdict.wrong:
            key = self._manifest.specs[verdict.wrong[0]].key
            raise PayloadError(f"{key!r} changed while it was being sent; do not change a result after returning it")
        if self._refused.intersection(verdict.again):
            raise PeerError("the server declined tensors that need no base")
        self._refused.update(verdict.again)
        return verdict.again

    @collector.paused()
    def commit(self) -> None:
        """Keeps on disk only the tensors that can save bytes in the next round."""
        copies, manifest, space = self._copies, self._manifest, self._copies.space()
        copies.changing = set()
        for index, spec in enumerate(manifest.specs):
            name, sent = spec.name, self._sent[manifest.ties.get(index, index)]
            if sent.plan.method == Method.HELD:
                tied = index in manifest.ties or (name in self._received and self._received[name].spec.name != name)
                if name not in copies.trained and not tied:
                    copies.trained[name] = Blob(space.take(spec.nbytes), sent.checksum)
                    copy(self._tensors[index], copies.trained[name].extent, spec.form)
            elif not (sent.plan.method == Method.ZERO and self._differences):
                copies.changing.add(name)
                given = self._received.get(name)
                if not (given and (given.lossy_base or (given.exact_base and self._settings.options.codec != RAW))):
                    copies.trained.pop(name, None)
        copies.save()

    def _push(self, chunk: list[memoryview], caller: Caller) -> None:
        while caller.has_reply() or not caller.has_room():
            expect(caller.receive(), Taken, "the reply to a push")
        caller.send(Push(self._opening, chunk), sum(map(len, chunk)))
        self._opening = None

    def _prepare(self, index: int) -> Iterator[Attempt]:
        """Plans a tensor and starts its pass, on any thread. Returns the attempts to send it."""
        spec, source = self._manifest.specs[index], self._tensors[index].on_host()
        given, start = self._received.get(spec.name), first_bytes(source, spec.form)
        usable = index not in self._refused and not self._differences and given and _lines_up(given.spec, spec)
        base = given if usable else None
        reason = self._objection(spec, source, base) if index in self._eligible else Reason.INELIGIBLE
        # Most trained tensors show in their first bytes that they are new. Then the encoder's is the only pass.
        new = reason == Reason.CODED and any(start) and not (base and base.first_bytes == start)
        facts = None if new else inspect(source, spec.form, self._settings.workers)
        known = Returned(facts, reason)
        if base:
            stored, exact = base.lossy_base is not None, base.exact_base is not None
            known = known._replace(given=base.digest, ref=base.position, stored=stored, exact_base=exact)
        if not (self._training or index in self._refused) and (kept := self._copies.trained.get(spec.name)):
            known = known._replace(replica=kept.digest)
        return self._attempts(start_pass(ResultTensor(index, spec.form, source, given, known), self._settings), start)

    def _objection(self, spec: Spec, source: Readable, base: Received | None) -> Reason:
        """Returns what rules out quantising an eligible tensor, as far as is known before a pass over it, or CODED."""
        given = self._received.get(spec.name)
        if self._differences and given and given.lossy_base and given.spec.shape == spec.shape:
            base = given
            if lands_on_zero(source, spec.form, Unchecked(given.lossy_base.extent), given.spec.form):
                return Reason.MASK
        if not is_signed(source, spec.form):
            return Reason.SIGN
        return Reason.CODED if base and base.lossy_base else Reason.NO_BASE

    def _attempts(self, current: Pass, start: bytes) -> Iterator[Attempt]:
        """Yields attempts to send a tensor until one holds. It runs on the sending thread, in the stream's order."""
        index, form, _, given, *_ = current.tensor
        if (first := self._original(current, start)) is not None:
            self._sent[index] = sent = self._sent[first]._replace(loss=Loss())
            yield Attempt(Entry(index, form, Plan(Method.COPY, ref=first)), (), lambda: sent.checksum)
            return
        while True:
            yield Attempt(current.entry, current.frames, partial(_checksum_unless_failed, current))
            if (again := current.plan_again()) is None:
                break
            current = start_pass(again, self._settings)
        self._sent[index] = _Uploaded(current.entry.plan, current.checksum(), current.loss)
        if given and current.tensor.damaged_base:
            log.warning("the stored copy of %r is damaged, so the result is sent without it", given.spec.key)
            self._copies.trained.pop(given.spec.name, None)

    def _original(self, current: Pass, start: bytes) -> int | None:
        """Returns the index of an earlier tensor whose frames serve for this one too, or None."""
        index, form, plan = current.entry[:3]
        if plan.method != Method.FRAMES or form.nbytes < MIN_HELD_BYTES or index in self._refused:
            return None
        if facts := current.tensor.known.facts:
            self._digests[index] = facts.digest
        if (lookalike := self._lookalikes.setdefault((form, start), index)) == index:
            return None
        self._originals.setdefault(self._content(lookalike, self._sent[lookalike].plan), lookalike)
        same = self._content(index, plan)
        first = self._originals.setdefault(same, index)
        return first if first != index and self._content(first, self._sent[first].plan) == same else None

    def _content(self, index: int, plan: Plan) -> Hashable:
        tensor = self._tensors[index]
        if index not in self._digests:
            self._digests[index] = inspect(tensor, tensor.spec.form, self._settings.workers).digest
        return self._digests[index], tensor.spec.form, plan.base if plan.lossy else None


def _outline_of(result: Outgoing) -> bytes:
    """Returns a result's outline, or nothing if it would be too long."""
    outline = encode(
        Outline(result.manifest.pack()["tensors"], result.kind == DIFFERENCES, result.steps, result.metrics)
    )
    return outline if len(outline) <= MOST_OUTLINE_BYTES else b""


def _lines_up(given: Spec, spec: Spec) -> bool:
    return given.layout == spec.layout or (given.form != spec.form and can_be_base(given.form, spec.form))


def _checksum_unless_failed(current: Pass) -> bytes | None:
    return None if current.plan_again() else current.checksum()
