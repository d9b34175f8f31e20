"""The server's side of one site's download."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from ...codecs import TABLE, codec_for
from ...codecs.base import Readable
from ...errors import PayloadError, PeerError
from ...options import Options
from ...policy.plan import MIN_HELD_BYTES, SMALL, Wanted, lossy_tensors, objection
from ...scratch.blobs import Extent, Space, copy
from ...scratch.snapshots import Snapshot
from ...system.workers import workers
from ...tensors.facts import Detail, Facts
from ...wire.calls import HASH_BYTES, Chunk, Hashes, Identify, Pull
from ...wire.records import Entry, Method, Plan, Reason, count_fallbacks
from ..encoding import Encoding, Loss
from ..link.meter import Meter
from ..sending import Attempt, Sender, check_room
from . import step_log
from .feed import Stream
from .replicas import Delivery, Key, Recipient, Replicas
from .sources import Assignment, Source, TaskData, sources_of

# A site asks for a tensor a second time if its own copy turns out to be damaged.
_MOST_WANTS = 2
# Beside its results a round may yet write this many models: the new one, the best one, a replica and its step.
_MODELS_A_ROUND = 4
# These facts are assumed of a tensor that does not exist yet. No tensor has this digest.
_USUAL = Facts(digest=b"", zero=False, peak=1.0, signed=True)


class Sent(NamedTuple):
    """A tensor of the task, as a base for the result. `source` is exact even where the site got a replica."""

    key: Key
    source: Source
    given: bytes  # the digest of what the site got
    quantisable: bool


class ServedDownload:
    def __init__(self, task: Assignment, data: TaskData, replicas: Replicas, options: Options, meter: Meter) -> None:
        self.manifest = data.manifest
        self.meter = meter
        self.sent: dict[int, Sent] = {}
        self._training = task.training
        self._replicas = replicas
        self._options = options
        self._workers = workers(options.threads)
        self._lossy = lossy_tensors(data.manifest, options) if task.training and data.weights else set()
        self._sources = sources_of(data.tensors, data.notes, self._lossy, self._workers)
        self.recipient = Recipient(task.client, data.audience or (task.client,), task.bounds, Space(replicas.folder))
        self._own = self.recipient._replace(audience=(task.client,))
        # A lossy replica has traces of its earlier values, so only sites that were sent those values may share it.
        open_to_all = data.audience and (task.one_model or not TABLE[options.codec].lossy)
        self._owners = frozenset(() if open_to_all else self.recipient.audience), frozenset(self._own.audience)
        self._filtered = {*data.filtered, *self._written_in_place(data)}
        self._sender = Sender(meter, self._workers)
        self._wanted: Counter[int] = Counter()
        self._firsts: dict[Hashable, int] = {}  # the first tensor's index, by the digest of what the site gets
        self._twins: dict[Hashable, Delivery] = {}  # deliveries of something other than G, by the digest of G
        self._steps: list[step_log.Step] = []  # held so that other sites find the steps already encoded
        self._losses: dict[int, Loss] = {}
        self._reasons: dict[int, Reason] = {}
        meter.advance(data.manifest.raw_bytes - data.manifest.distinct_bytes, skipped=True)

    def identify(self, call: Identify) -> Hashes:
        check_room(HASH_BYTES * len(call.indices), self._options)
        if any(index >= len(self._sources) for index in call.indices):
            raise PeerError("a tensor was asked about that the task does not have")
        return Hashes([self._sources[index].content_hash for index in call.indices])

    def pull(self, call: Pull) -> Chunk:
        check_room(call.room, self._options)
        for index, digests in call.wants:
            if index >= len(self._sources) or self._wanted[index] == _MOST_WANTS:
                raise PeerError("a tensor was asked for that the task does not have, or too often")
            self._wanted[index] += 1
            source = self._sources[index]
            self._sender.add(
                partial(self._prepare, index, source, digests, self._wanted[index] > 1), source.form.nbytes
            )
        data, drained = self._sender.cut(call.room)
        return Chunk(drained, data)

    def finish(self, ahead: Stream | None) -> None:
        """Records that the site has every tensor.

        What a filter made for the site moves to disk, so that memory does not grow with the number of sites.
        """
        if ahead:
            self._count_what_came(ahead)
        loss = Loss()
        for each in self._losses.values():
            loss.add(each)
        self.meter.error = loss.relative
        if TABLE[self._options.codec].lossy:
            self.meter.fallbacks = count_fallbacks(self._reasons.values())
        self.close()
        space = Space(self._replicas.folder)
        for index in self._filtered.intersection(self.sent):
            if (source := self.sent[index].source).form.nbytes >= MIN_HELD_BYTES:
                _move_to_disk(source, space)
        held = {sent.key: sent.given for sent in self.sent.values()}
        self._replicas.commit(self.recipient.client, held, training=self._training)

    def close(self) -> None:
        self._sender.close()
        self._sources, self._steps, self._twins = [], [], {}

    def key_of(self, index: int) -> Key:
        spec = self.manifest.specs[index]
        return Key(self._owners[index in self._filtered], spec.name, spec.layout)

    def wanted(self, index: int, source: Source | None, holds: Sequence[bytes]) -> Wanted:
        """Returns what decides how a tensor travels. With no `source`, a usual tensor is assumed."""
        facts, form = source.facts if source else _USUAL, self.manifest.specs[index].form
        reason = objection(facts, form) if index in self._lossy else Reason.INELIGIBLE
        return Wanted(facts, reason, holds, self._training, self._options.codec, self.has_room)

    def next_source(self, index: int, data: Readable) -> Source:
        """Returns the next value of a tensor, as the next task's download would look at it."""
        detail = Detail.SKETCH if index in self._lossy else Detail.RANGE
        return Source(data, self.manifest.specs[index].form, detail, self._workers)

    def given(self, index: int) -> bytes:
        """Returns the digest of what the site got."""
        return self.sent[self.manifest.ties.get(index, index)].given

    def _count_what_came(self, ahead: Stream) -> None:
        used_bytes = 0
        for index, sent in self.sent.items():
            offer = ahead.offers.get(sent.key.name)
            if offer and offer.frames and offer.digest == sent.given and self._reasons.get(index) == Reason.SPARED:
                self._reasons[index], self._losses[index] = offer.reason, offer.loss or Loss()
                used_bytes += sent.source.form.nbytes
        self.meter.absorb(ahead.meter, used_bytes)

    @cached_property
    def has_room(self) -> bool:
        """Whether the disk has room for exact replicas and steps. Saving bytes must not fill it and fail a job."""
        a_site = 3 if self._filtered else 1  # a site's result and, with a filter, its own replica and step
        models = a_site * len(self.recipient.audience) + _MODELS_A_ROUND
        return self._replicas.folder.has_room(models * self.manifest.distinct_bytes)

    def _written_in_place(self, data: TaskData) -> set[int]:
        """Returns the tensors that a filter has written to, and copies them before the next site's filters run."""
        if data.unfiltered is None:
            return set()
        space, written = Space(self._replicas.folder), set()
        for index in data.manifest.distinct:
            source, before = self._sources[index], data.unfiltered.get(data.tensors[index].memory())
            if source.facts.digest != before and index not in data.filtered:
                _move_to_disk(source, space)
                written.add(index)
        if written and data.shared_turn():
            key = data.manifest.specs[min(written)].key
            raise PayloadError(
                f"a filter wrote to {key!r} in place while the filters ran for several sites; return new tensors"
            )
        return written

    def _prepare(self, index: int, source: Source, holds: list[bytes], again: bool) -> Iterator[Attempt]:
        """Advances a tensor's replica, on any thread, and returns the attempts to send the tensor.

        It leaves alone a tensor that another site's download is working on, so as not to hold a thread.
        """
        if self._workers.takes(source.form.nbytes) and not source.busy:
            key, tensor, to = self._request(index, source, holds)
            if key in self._replicas:
                self._replicas.prepare_answer(key, source, tensor, to)
        return self._attempts(index, source, holds, again)

    def _request(self, index: int, source: Source, holds: list[bytes]) -> tuple[Key, Wanted, Recipient]:
        key, tensor, own = self.key_of(index), self.wanted(index, source, holds), index in self._filtered
        if not (self._training or key in self._replicas):
            key = key._replace(owners=frozenset())  # the shared replica is only an exact base, if the site holds it
        return key, tensor, self._own if own else self.recipient

    def _attempts(self, index: int, source: Source, holds: list[bytes], again: bool) -> Iterator[Attempt]:
        """Yields the one attempt that sends a tensor. It runs on the sending thread, in the stream's order."""
        (key, tensor, to), form = self._request(index, source, holds), source.form
        if small := form.nbytes < MIN_HELD_BYTES:
            answer = Delivery(SMALL, tensor.facts.digest, whole=source.data)
        else:
            answer = self._answer(key, source, tensor, to, again)
        self.sent[index] = Sent(key, source, answer.digest, tensor.quantisable)
        keep = self._training and tensor.quantisable and not small
        terms = answer.terms._replace(exact=answer.digest == tensor.facts.digest)
        entry = Entry(index, form, answer.plan, keep=keep, terms=terms)
        first = index if small or again else self._firsts.setdefault((answer.digest, form.nbytes), index)
        if first != index and answer.plan.method in (Method.FRAMES, Method.COPY):
            yield Attempt(entry._replace(plan=Plan(Method.COPY, ref=first)), (), lambda: answer.digest)
            return
        if answer.loss:
            self._losses[index] = answer.loss
        self._reasons[index] = answer.plan.final_reason(any(step.masked for step in answer.steps))
        self._steps += answer.steps
        if answer.whole:  # encoded for this site alone, as it is sent, so that the frames take no disk
            encoding = Encoding(codec_for(answer.plan.codec, form), answer.whole, None)
            yield Attempt(entry, encoding.frames(self._workers), lambda: answer.digest)
            return
        if answer.steps:
            *earlier, (_, preamble) = [(step.plan.codec, step.preamble) for step in answer.steps]
            entry = entry._replace(preamble=preamble, earlier=tuple(earlier))
        yield Attempt(entry, step_log.frames_of(answer.steps), lambda: answer.digest)

    def _answer(self, key: Key, source: Source, tensor: Wanted, to: Recipient, again: bool) -> Delivery:
        """Returns what the site is sent of a tensor.

        A tensor that has no replica and equals an earlier tensor follows the earlier tensor's replica. So tied weights
        stay equal at the sites, and cross once, even when an aggregator has parted them.
        """
        same = tensor.facts.digest, key.owners, key.layout, tensor.quantisable
        if same in self._twins and key not in self._replicas and not again:
            twin = self._twins[same]
            plan = Plan(Method.HELD, base=twin.digest) if twin.digest in tensor.holds else Plan(Method.COPY)
            return Delivery(plan, twin.digest, twin.terms)
        answer = self._replicas.answer(key, source, tensor, to)
        if answer.digest != tensor.facts.digest and not again:
            self._twins.setdefault(same, answer._replace(whole=None))
        return answer


def _move_to_disk(source: Source, space: Space) -> None:
    if not isinstance(source.data, Snapshot | Extent):
        extent = space.take(source.form.nbytes)
        copy(source.data, extent, source.form)
        source.data = extent
