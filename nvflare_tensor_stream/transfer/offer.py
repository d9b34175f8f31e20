"""The server's side of one client's download."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..codecs.differences import Loss, lossy_tensors
from ..errors import PeerError
from ..options import Options
from ..transport.meter import Meter
from ..wire.manifest import Manifest
from ..wire.message import expect
from ..wire.plan import MIN_HELD_BYTES, Entry, Facts, Method, element_of, inspect
from ..wire.tensors import Bytes, Readable
from .outgoing import Outgoing
from .replicas import Answer, Key, Replicas, Request


@dataclass(frozen=True)
class TaskData:
    manifest: Manifest
    sources: Sequence[Readable]
    weights: bool = False  # whether it is a model that may be quantised
    audience: Collection[str] = ()  # the clients of its broadcast; none if it is for this client alone
    filtered: Collection[int] = field(default_factory=set)  # tensors that a filter made for this client


@dataclass
class Sent:
    """A tensor of the task, as a base for the result. `source` is exact even where the client got a replica."""

    key: Key
    source: Readable
    facts: Facts


class Offer:
    def __init__(
        self, client: str, data: TaskData, training: bool, replicas: Replicas, options: Options, meter: Meter
    ) -> None:
        self.manifest = data.manifest
        self.meter = meter
        self.sent: list[Sent] = []
        self._client = client
        self._sources = list(data.sources)
        self._audience, self._filtered = data.audience, data.filtered
        self._training = training
        self._replicas = replicas
        self._options = options
        self._lossy = lossy_tensors(data.manifest, options) if training and data.weights else set()
        self._outgoing: Outgoing | None = Outgoing(options)
        self._piece_bytes = self._outgoing.pieces.piece_bytes
        self._entries: list[Entry] = []
        self._seen: dict[Hashable, int] = {}
        self._loss = Loss()

    def plan(self, first: Any, holds: Any, check: Callable[[], None]) -> list[Any]:
        """Decides how the next tensors travel, given the digests that the client holds for each."""
        outgoing = self._open()
        if first != len(self.sent) or first + len(expect(holds, list, "a page")) > len(self._sources):
            raise PeerError("a page of the plan was asked for out of order")
        for index, digests in enumerate(holds, first):
            check()
            answer = self._answer(index, expect(digests, list, "the held digests"))
            self._entries.append(answer.entry)
            self._loss.add(answer.loss)
            outgoing.add(answer.entry, answer.frames)
            if not answer.entry.method.has_pieces:
                self.meter.advance(answer.entry.nbytes, skipped=True)
        return [entry.pack() for entry in self._entries[first:]]

    def read(self, first: int, count: int) -> list[Bytes]:
        frames, raw_bytes = self._open().read(first, count)
        self.meter.advance(raw_bytes)
        return frames

    def close(self) -> None:
        """The client has it all. What a filter made for it moves to disk, so memory does not grow with the clients."""
        self._open()
        self.meter.error = self._loss.relative
        self._outgoing, self._sources = None, []
        for index, sent in enumerate(self.sent):
            if index in self._filtered and sent.source.nbytes >= MIN_HELD_BYTES:
                sent.source = self._replicas.store(sent.source, sent.facts.digest)
        if self._training:
            self._replicas.note_holdings(self._client, {sent.key for sent in self.sent})

    def _open(self) -> Outgoing:
        if self._outgoing is None:
            raise PeerError("the download is already complete")
        return self._outgoing

    def _answer(self, index: int, holds: list[bytes]) -> Answer:
        spec, source = self.manifest.specs[index], self._sources[index]
        if (first := self.manifest.ties.get(index)) is not None:
            self.sent.append(replace(self.sent[first]))
            return Answer(replace(self._entries[first], method=Method.TIED, ref=first))
        element = element_of(spec)
        facts = inspect(source, self._piece_bytes, element if index in self._lossy else None)
        shared = bool(self._audience) and index not in self._filtered
        key = ("" if shared else self._client, spec.name)
        self.sent.append(Sent(key, source, facts))
        if spec.nbytes < MIN_HELD_BYTES:
            return Answer(Entry(Method.RAW, element, spec.nbytes, facts.digest), source)
        audience = self._audience if shared else (self._client,)
        answer = self._replicas.answer(Request(self._client, key, spec, source, facts, holds, self._training, audience))
        first = self._seen.setdefault((answer.entry.digest, spec.nbytes), index)
        if first != index and answer.entry.method.has_pieces:
            return Answer(replace(answer.entry, method=Method.COPY, ref=first))
        return answer
