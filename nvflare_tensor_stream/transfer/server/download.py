"""The server's side of one client's download."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from ...codecs import RAW, TABLE
from ...codecs.differences import Loss
from ...errors import PeerError
from ...options import Options
from ...policy.choice import MIN_HELD_BYTES, Need, exact_reason, lossy_tensors, objection
from ...scratch.blobs import Space, copy
from ...scratch.snapshots import Snapshot
from ...wire.calls import HASH_BYTES, Chunk, Hashes, Identify, Pull
from ...wire.message import MESSAGE_OVERHEAD, expect_row
from ...wire.records import NO_REF, Entry, Method, Reason, count_fallbacks
from ..link.meter import Meter
from ..sending import Parcel, Sender
from .replicas import Answer, Key, Replicas, raw_frames
from .sources import Assignment, Source, TaskData, sources_of
from .step_log import Step
from .whole import Whole

# A client asks for a tensor a second time if its own copy turns out to be damaged.
_MOST_WANTS = 2


class Sent(NamedTuple):
    """A tensor of the task, as a base for the result. `source` is exact even where the client got a replica."""

    key: Key
    source: Source
    given: bytes  # the digest of what the client got
    quantisable: bool


class Offer:
    def __init__(self, task: Assignment, data: TaskData, replicas: Replicas, options: Options, meter: Meter) -> None:
        self.manifest = data.manifest
        self.meter = meter
        self.sent: dict[int, Sent] = {}
        self._client, self._training, self._round = task.client, task.training, task.round
        self._sources = sources_of(data.tensors, data.notes, with_peak=TABLE[options.codec].lossy)
        self._audience, self._filtered = data.audience, data.filtered
        self._replicas = replicas
        self._options = options
        self._lossy = lossy_tensors(data.manifest, options) if task.training and data.weights else set()
        self._sender = Sender(meter)
        self._wanted: Counter[int] = Counter()
        self._firsts: dict[Hashable, int] = {}  # by the digest of what the client gets
        self._twins: dict[Hashable, Answer] = {}  # by the digest of G, where the client gets something else
        self._steps: list[Step] = []  # held so that other clients find them already encoded
        self._losses: dict[int, Loss] = {}
        self._slow = False
        self._whole: Whole | None = None  # the last such tensor
        self._reasons: dict[int, Reason] = {}
        meter.advance(data.manifest.raw_bytes - data.manifest.distinct_bytes, skipped=True)

    def identify(self, call: Identify) -> Hashes:
        if HASH_BYTES * len(call.indices) > self._options.chunk_bytes - MESSAGE_OVERHEAD:
            raise PeerError("more than a chunk was asked for at once")
        if any(type(index) is not int or not 0 <= index < len(self._sources) for index in call.indices):
            raise PeerError("a tensor was asked about that the task does not have")
        return Hashes([self._sources[index].content_hash for index in call.indices])

    def pull(self, call: Pull) -> Chunk:
        self._slow = call.slow
        if not 0 < call.room <= self._options.chunk_bytes - MESSAGE_OVERHEAD:
            raise PeerError("more than a chunk was asked for at once")
        for want in call.wants:
            index, holds = expect_row(want, (int, list), "a wanted tensor")
            if not 0 <= index < len(self._sources) or self._wanted[index] == _MOST_WANTS:
                raise PeerError("a tensor was asked for that the task does not have, or too often")
            self._wanted[index] += 1
            digests = [digest for digest in holds if isinstance(digest, bytes)]
            self._sender.add(partial(self._parcel, index, digests, again=self._wanted[index] > 1))
        data, drained = self._sender.cut(call.room)
        return Chunk(drained, data)

    def finish(self, space: Space) -> None:
        """The client has it all. What a filter made for it moves to disk, so memory does not grow with the clients."""
        loss = Loss()
        for each in self._losses.values():
            loss.add(each)
        self.meter.error = loss.relative
        if TABLE[self._options.codec].lossy:
            self.meter.fallbacks = count_fallbacks(self._reasons.values())
        self.close()
        for index in self._filtered:
            source = self.sent[index].source if index in self.sent else None
            if source and source.form.nbytes >= MIN_HELD_BYTES and not isinstance(source.data, Snapshot):
                extent = space.take(source.form.nbytes)
                copy(source.data, extent, source.form)
                source.data = extent
        if self._training:
            self._replicas.note_holdings(self._client, {sent.key for sent in self.sent.values()})

    def close(self) -> None:
        self._sender.close()
        self._sources, self._steps, self._twins, self._whole = [], [], {}, None

    def _parcel(self, index: int, holds: list[bytes], *, again: bool) -> Parcel:
        if self._whole and self._whole.given_up:
            return self._whole.parcel()
        spec, source = self.manifest.specs[index], self._sources[index]
        form, facts = source.form, source.facts
        shared = bool(self._audience) and index not in self._filtered
        key = Key("" if shared else self._client, spec.name, spec.layout)
        against = objection(facts, form)
        quantisable, audience = index in self._lossy and against is None, self._audience if shared else (self._client,)
        need = Need(facts, quantisable, holds, self._training, audience, self._options.codec, self._round)
        if spec.nbytes < MIN_HELD_BYTES:
            answer, first = (
                Answer(Method.FRAMES, facts.digest, Reason.SMALL, frames=raw_frames(source.data, form)),
                index,
            )
        else:
            answer = self._answer(key, source, need, again)
            first = index if again else self._firsts.setdefault((answer.digest, spec.nbytes), index)
        self.sent[index] = Sent(key, source, answer.digest, quantisable)
        keep = need.keeps and spec.nbytes >= MIN_HELD_BYTES
        terms = keep, answer.terms
        if first != index and answer.method in (Method.FRAMES, Method.COPY):
            entry = Entry(index, form, Method.COPY, Reason.SPARED, "", b"", b"", first, *terms)
            return Parcel(entry, (), lambda: answer.digest)
        if answer.loss:
            self._losses[index] = answer.loss
        reason = exact_reason(need.codec, index in self._lossy, against) if answer.reason is None else answer.reason
        masked = reason == Reason.CODED and any(step.masked for step in answer.steps)
        self._reasons[index] = Reason.ZEROS if masked else reason
        self._steps += answer.steps
        *earlier, last = [(step.codec, step.preamble) for step in answer.steps] or [(RAW, b"")]
        entry = Entry(index, form, answer.method, reason, *last, answer.base, NO_REF, *terms, tuple(earlier))
        parcel = Parcel(entry, answer.frames, lambda: answer.digest)
        self._whole = Whole(parcel, answer.whole, lambda: self._slow) if answer.whole else None
        return self._whole.parcel() if self._whole else parcel

    def _answer(self, key: Key, source: Source, need: Need, again: bool) -> Answer:
        """A tensor that has no replica and equals an earlier one follows that one's.

        So tied weights stay equal at the clients, and cross once, even when an aggregator has parted them.
        """
        same = need.facts.digest, key.owner, key.layout, need.quantisable
        if same in self._twins and key not in self._replicas and not again:
            twin = self._twins[same]
            answer = Answer(Method.COPY, twin.digest, terms=twin.terms)
            return answer._replace(method=Method.HELD, base=twin.digest) if twin.digest in need.holds else answer
        answer = self._replicas.answer(self._client, key, source, need)
        if answer.digest != need.facts.digest and not again:
            self._twins.setdefault(same, answer)
        return answer
