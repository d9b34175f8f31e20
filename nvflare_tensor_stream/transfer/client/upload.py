"""A client pushes a result's tensors."""

from __future__ import annotations

import logging
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ...codecs import PLANES, RAW, TABLE, encoder_for
from ...codecs.differences import Encoding, Feedback, Loss, residual_size
from ...errors import PayloadError, PeerError
from ...options import Options
from ...policy.choice import (
    DIFFERENCES,
    MIN_HELD_BYTES,
    Outcome,
    Way,
    exact_codec,
    exact_reason,
    lossy_tensors,
    route_up,
)
from ...policy.steps import is_borne_out, lands_on_zero, last_bits, most_owed, surge_from, with_step
from ...scratch.blobs import Blob, Checked, Hashed, Space, Unchecked, copy
from ...scratch.copies import Holdings
from ...scratch.folder import Use
from ...system import collector
from ...tensors.facts import Facts, Hash, glimpse, inspect, is_signed
from ...tensors.spec import Spec, TensorBytes
from ...wire.calls import Opening, Push, Taken, Verdict
from ...wire.manifest import Manifest
from ...wire.message import expect
from ...wire.records import Entry, Method, Reason
from ...wire.ticket import Ticket
from ..link.caller import Caller
from ..link.meter import Meter
from ..sending import Parcel, Sender
from .ahead import Received

log = logging.getLogger(__name__)


class Outgoing(NamedTuple):
    """A result, ready to send."""

    manifest: Manifest
    tensors: Sequence[TensorBytes]
    kind: str | None  # WEIGHTS or DIFFERENCES for a model that may be quantised, and None for anything else


@dataclass(frozen=True)
class _Done:
    """How a tensor was sent."""

    way: Way
    seal: bytes
    base: bytes = b""
    residual: Blob | None = None
    loss: Loss | None = None
    update: float = 0.0  # its norm, if it was quantised


class Upload:
    def __init__(
        self, result: Outgoing, received: Mapping[str, Received], ticket: Ticket, holdings: Holdings, options: Options
    ) -> None:
        self._manifest, self._tensors = result.manifest, result.tensors
        self._differences = result.kind == DIFFERENCES
        self._eligible = lossy_tensors(result.manifest, options) if ticket.training and result.kind else set()
        self._received = {} if self._differences else dict(received)
        self._given = received
        self._training = ticket.training
        self._holdings = holdings
        self._codec, self._finer, self._usual_bits = options.codec, TABLE[options.codec].finer, options.rate
        self._bits = last_bits(options.rate, ticket.last_of) if ticket.last_of > 0 else options.rate
        self._residual_space = Space(holdings.folder, Use.KEPT)
        self._opening = vars(
            Opening(result.manifest.tag, len(result.tensors), result.manifest.distinct_bytes, result.manifest.raw_bytes)
        )
        self._done: dict[int, _Done] = {}
        self._objections: dict[int, Reason] = {}  # what the encoder met, so that these are sent exactly
        self._forgiven: set[int] = set()  # these are sent again without their residual
        self._surges: set[int] = set()  # these are sent again in the finer codec
        self._refused: set[int] = set()  # the server's base has changed, so these are sent with none
        self._facts: dict[int, Facts] = {}
        self._lookalikes: dict[Hashable, int] = {}  # by their first bytes
        self._originals: dict[Hashable, int] = {}  # by their digest, and what their frames are a difference from

    def push(self, indices: Sequence[int], caller: Caller, meter: Meter) -> None:
        sender, drained = Sender(meter), False
        for index in indices:
            sender.add(partial(self._parcel, index))
        try:
            while not drained:
                chunk, drained = sender.cut(caller.room)
                while caller.has_reply() or not caller.has_room():
                    expect(caller.receive(), Taken, "the reply to a push")
                caller.send(Push(self._opening, chunk), sum(map(len, chunk)))
                self._opening = {}
        finally:
            sender.close()
        while caller.in_flight:
            expect(caller.receive(), Taken, "the reply to a push")
        loss = Loss()
        for done in self._done.values():
            loss.add(done.loss or Loss())
        meter.error = loss.relative

    def left_to_send(self, verdict: Verdict) -> list[int]:
        if any(type(index) is not int or index not in self._done for index in (*verdict.wrong, *verdict.again)):
            raise PeerError("the server's verdict is on a tensor that was not sent")
        if verdict.wrong:
            key = self._manifest.specs[verdict.wrong[0]].key
            raise PayloadError(f"{key!r} changed while it was being sent; do not change a result after returning it")
        if self._refused.intersection(verdict.again):
            raise PeerError("the server declined tensors that need no base")
        self._refused.update(verdict.again)
        return verdict.again

    @collector.paused()
    def remember(self) -> None:
        """Stages the residuals, and keeps on disk only the tensors that can save bytes in the next round."""
        holdings, manifest, space = self._holdings, self._manifest, Space(self._holdings.folder, Use.KEPT)
        holdings.staged, holdings.staged_for = dict(holdings.residuals), manifest.tag
        holdings.changing = set()
        for index, spec in enumerate(manifest.specs):
            name, done = spec.name, self._done[manifest.ties.get(index, index)]
            unchanged = done.way == Way.UNCHANGED or (done.way == Way.ZERO and self._differences)
            if done.residual and index not in manifest.ties:
                holdings.staged[name] = done.residual
                if self._finer:
                    recent = holdings.updates.get(name, [])
                    holdings.updates[name] = with_step(recent, done.update)
                    if index in self._surges or not recent:
                        holdings.doubts[done.residual.digest] = done.update
            elif not (unchanged or done.way == Way.QUANTISED):
                holdings.staged.pop(name, None)
            if not unchanged:
                holdings.changing.add(name)
                if not (name in self._given and self._given[name].base):
                    holdings.trained.pop(name, None)
            elif done.way == Way.UNCHANGED and name not in holdings.trained and index not in manifest.ties:
                holdings.trained[name] = Blob(space.take(spec.nbytes), done.seal)
                copy(self._tensors[index], holdings.trained[name].extent, spec.form)
        holdings.staged = {
            name: blob for name, blob in holdings.staged.items() if name in self._given or name in holdings.changing
        }
        holdings.save()

    def _parcel(self, index: int) -> Parcel:
        spec = self._manifest.specs[index]
        entry = Entry(index, spec.form, Method.FRAMES, Reason.CODED)
        if spec.nbytes < MIN_HELD_BYTES:
            return self._coded(entry._replace(reason=Reason.SMALL, codec=RAW), None)
        given, kept = self._bases(index, spec)
        base = given.base if given else None
        quantisable = index in self._eligible
        start = glimpse(self._tensors[index], entry.form)
        lookalike = self._lookalikes.setdefault((entry.form, start), index)
        # Most trained tensors show in their first bytes that they are new. Then the encoder's is the only pass.
        new = quantisable and any(start) and lookalike == index and not (given and given.glimpse == start)
        way = route_up(Outcome(None if new else self._inspect(index), given.seen if given else None, kept, quantisable))
        if way == Way.UNCHANGED and given:
            return self._frameless(entry._replace(method=Method.HELD, base=given.digest, ref=given.position), way)
        if way == Way.REPLICA and kept:
            return self._frameless(entry._replace(method=Method.HELD, base=kept), way)
        if way == Way.ZERO:
            return self._frameless(entry._replace(method=Method.ZERO), way)
        against = self._objection(index, base) if way == Way.QUANTISED else None
        if way == Way.QUANTISED and against is None and self._finer and index in self._surges:
            entry = entry._replace(codec=self._finer, reason=Reason.FINER)
        elif way == Way.QUANTISED and against is None:
            entry = entry._replace(
                codec=self._codec, reason=Reason.RESIDUAL if index in self._forgiven else Reason.CODED
            )
        else:
            way, reason = Way.EXACT, exact_reason(self._codec, quantisable, against)
            entry = entry._replace(codec=exact_codec(self._codec), reason=reason)
        if given and base and (way == Way.QUANTISED or entry.codec == PLANES):
            entry = entry._replace(base=base.digest, ref=given.position)
        if lookalike != index and (first := self._original(entry, way, lookalike)) is not None:
            self._done[index] = done = replace(self._done[first], residual=None, loss=None)
            return Parcel(Entry(index, entry.form, Method.COPY, Reason.SPARED, ref=first), (), lambda: done.seal)
        return self._coded(entry, base if entry.base else None)

    def _objection(self, index: int, base: Blob | None) -> Reason | None:
        """What rules out quantising an eligible tensor, as far as is known before a pass over it."""
        if index in self._objections:
            return self._objections[index]
        tensor, spec = self._tensors[index], self._manifest.specs[index]
        given = self._given.get(spec.name)
        if self._differences and given and given.spec.shape == spec.shape:
            base = given.base
            if base and lands_on_zero(tensor, spec.form, Unchecked(base.extent), given.spec.form):
                return Reason.MASK
        if not is_signed(tensor, spec.form):
            return Reason.SIGN
        return None if base else Reason.NO_BASE

    def _bases(self, index: int, spec: Spec) -> tuple[Received | None, bytes | None]:
        """The tensor that this one was trained from, and the digest of a replica that the server has too."""
        if index in self._refused:
            return None, None
        given, kept = self._received.get(spec.name), None if self._training else self._holdings.trained.get(spec.name)
        return given if given and given.spec.layout == spec.layout else None, kept.digest if kept else None

    def _inspect(self, index: int) -> Facts:
        if index not in self._facts:
            self._facts[index] = inspect(self._tensors[index], self._manifest.specs[index].form)
        return self._facts[index]

    def _original(self, entry: Entry, way: Way, lookalike: int) -> int | None:
        """An earlier tensor whose frames serve for this one too."""
        if entry.position in self._refused:
            return None
        if done := self._done.get(lookalike):
            self._originals.setdefault((self._inspect(lookalike).digest, entry.form, done.way, done.base), lookalike)
        same = self._inspect(entry.position).digest, entry.form, way, entry.base
        first = self._originals.setdefault(same, entry.position)
        done = self._done.get(first)
        return first if first != entry.position and done and (done.way, done.base) == (way, entry.base) else None

    def _frameless(self, entry: Entry, way: Way) -> Parcel:
        entry = entry._replace(reason=Reason.SPARED)
        self._done[entry.position] = done = _Done(way, entry.base or Hash(entry.pack()).digest())
        return Parcel(entry, (), lambda: done.seal)

    def _coded(self, entry: Entry, stored: Blob | None) -> Parcel:
        index, spec, lossy = entry.position, self._manifest.specs[entry.position], entry.lossy
        base = Checked(*stored) if stored else None
        residual, left = self._residuals(spec) if lossy else (None, None)
        given = self._received.get(spec.name)
        ahead = Checked(*given.ahead) if lossy and given and given.ahead else None
        feedback = self._feedback(entry, residual, left, ahead) if left else None
        encoding = Encoding(encoder_for(entry.codec, entry.form, self._bits), self._tensors[index], base, feedback)
        entry = entry._replace(preamble=encoding.codec.preamble)
        # The server adds a lossy difference to its own, exact model, so the client can vouch only for the frames.
        digest, sent = None if lossy else self._inspect(index).digest, Hash(entry.pack())

        def frames() -> Iterator[Any]:
            for frame in encoding.frames():
                if lossy:
                    sent.update(frame)
                yield frame

        def seal() -> bytes | None:
            if feedback and encoding.too_large and feedback.allowance < self._given[spec.name].terms.allowance:
                self._surges.add(index)
            elif not encoding.complete:
                self._objections[index] = Reason.JUMP if encoding.too_large else Reason.EXTREME
            elif base and not base.intact():
                log.warning("the stored copy of %r is damaged, so the result is sent without it", spec.key)
                self._received[spec.name] = self._received[spec.name]._replace(base=None)
                self._holdings.trained.pop(spec.name, None)
            elif any(stored and not stored.intact() for stored in (residual, ahead)):
                log.warning("the stored residual of %r is damaged, so the result is sent without it", spec.key)
                self._holdings.residuals.pop(spec.name, None)
                if given:
                    self._received[spec.name] = given._replace(ahead=None)
            elif residual and encoding.movement.owed > self._most_owed(spec.name) ** 2 * encoding.movement.step:
                # It is what was lost of an outlier, which the workflow may have dropped without telling us.
                del self._holdings.residuals[spec.name]
                self._forgiven.add(index)
            else:
                way, blob = (Way.QUANTISED, left.blob()) if left else (Way.EXACT, None)
                update = math.sqrt(encoding.movement.step)
                self._done[index] = _Done(way, digest or sent.digest(), entry.base, blob, encoding.loss, update)
                return self._done[index].seal
            return None

        return Parcel(entry, frames(), seal)

    def _feedback(self, entry: Entry, residual: Checked | None, left: Hashed, ahead: Checked | None) -> Feedback:
        name = self._manifest.specs[entry.position].name
        terms = self._given[name].terms
        surge = surge_from(self._holdings.updates.get(name, ())) if TABLE[entry.codec].finer else math.inf
        return Feedback(residual, left, min(terms.allowance, surge), ahead, terms.same_zeros)

    def _most_owed(self, name: str) -> float:
        """In updates. A coarse codec leaves more than one, but that is believed only of a result that was used."""
        doubt = self._holdings.doubts.get(self._holdings.residuals[name].digest, 0.0)
        return most_owed(self._usual_bits) if self._finer and is_borne_out(doubt, self._given[name].terms.pace) else 1.0

    def _residuals(self, spec: Spec) -> tuple[Checked | None, Hashed]:
        """The old residual, if there is one, and a place for the new."""
        old, nbytes = self._holdings.residuals.get(spec.name), residual_size(spec.form)
        return Checked(*old) if old and old.extent.nbytes == nbytes else None, Hashed(self._residual_space.take(nbytes))
