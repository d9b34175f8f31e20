"""The server's copy of what clients hold, and the step from one round's copy to the next.

For each tensor the server has the exact value G and one replica R. A round encodes one step, R -> R', for all
clients. A client that holds R gets the step. Any other gets R' exactly, and is in step again.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..codecs.differences import DifferenceCodec, Loss
from ..options import Options
from ..store.blobs import Blob, BlobWriter, Checked, Spool, store_blob
from ..store.folder import Folder
from ..wire.plan import NO_REF, Entry, Facts, Method, element_of, piece_size, spans
from ..wire.tensors import Readable, Spec
from .outgoing import Frames, spool_planes

log = logging.getLogger(__name__)

# The owner, which is "" for the replica that all clients share, and the tensor's name.
Key = tuple[str, str]


@dataclass(frozen=True)
class Request:
    """One client's need of one tensor."""

    client: str
    key: Key
    spec: Spec
    source: Readable
    facts: Facts
    holds: Sequence[bytes]
    training: bool
    audience: Collection[str]  # the clients that are sent this same value


@dataclass(frozen=True)
class Answer:
    entry: Entry
    frames: Frames = None
    loss: Loss = field(default_factory=Loss)


@dataclass(eq=False)
class _Step:
    method: Method
    base: bytes | None
    spool: Spool
    blob: Blob | None = None  # where an MX step leads
    loss: Loss = field(default_factory=Loss)


@dataclass
class _Replica:
    spec: Spec
    source: bytes  # the digest of the G that it was made from
    blob: Blob
    quantisable: bool
    step: _Step | None = None
    holders: set[str] = field(default_factory=set)
    spared: bool = False  # a client returned it unchanged
    changed: bool = False  # a client trained it

    def stale(self, facts: Facts) -> bool:
        """It approximates a value that now has to travel exactly."""
        return self.blob.digest != self.source and not (self.quantisable and facts.quantisable)

    @property
    def frozen(self) -> bool:
        """Then the next G differs only by the rounding of an average, which XOR carries exactly in few bytes."""
        return self.spared and not self.changed and self.blob.digest == self.source


class Replicas:
    def __init__(self, folder: Folder, options: Options) -> None:
        self._folder = folder
        self._codec = options.codec
        self._piece_bytes = piece_size(options.chunk_bytes)
        self._replicas: dict[Key, _Replica] = {}
        # Found by content, so equal tensors are stored and encoded once, under whatever names and for whomever.
        self._blobs: weakref.WeakValueDictionary[bytes, Blob] = weakref.WeakValueDictionary()
        self._steps: weakref.WeakValueDictionary[Hashable, _Step] = weakref.WeakValueDictionary()
        self._spools: weakref.WeakValueDictionary[Hashable, Spool] = weakref.WeakValueDictionary()
        self._locks = [threading.Lock() for _ in range(64)]

    def answer(self, request: Request) -> Answer:
        with self._lock(request.key):
            replica = self._replicas.get(request.key)
            if replica and replica.spec.layout != request.spec.layout:
                replica = None
            if not request.training:
                return self._exact(request, replica)
            if replica is None or replica.source != request.facts.digest or replica.stale(request.facts):
                replica = self._advance(request, replica)
            answer = replica and self._from_replica(request, replica)
            if replica and answer is None:
                log.warning("the replica of %r is damaged, so it is sent exactly", request.spec.key)
                replica = self._restart(request, None)
            answer = answer or self._exact(request, None)
            if replica:
                in_step = answer.entry.digest == replica.blob.digest
                (replica.holders.add if in_step else replica.holders.discard)(request.client)
        keep = self._codec == "zstd" or request.facts.quantisable
        return replace(answer, entry=replace(answer.entry, replica=keep))

    def note_unchanged(self, client: str, key: Key, spec: Spec, source: Readable, facts: Facts) -> None:
        """A client kept this tensor as it was, so the server keeps it too, as the base of the next one."""
        with self._lock(key):
            replica = self._replicas.get(key)
            if replica is None or replica.source != facts.digest:
                replica = _Replica(spec, facts.digest, self.store(source, facts.digest), facts.quantisable)
                self._replicas[key] = replica
            replica.spared = True
            replica.holders.add(client)

    def note_changed(self, key: Key) -> None:
        if replica := self._replicas.get(key):
            replica.changed = True

    def note_holdings(self, client: str, keys: Collection[Key]) -> None:
        """The client holds no other tensors now. A replica that nobody holds is deleted."""
        for key in self._replicas.copy().keys() - keys:
            with self._lock(key):
                if (replica := self._replicas.get(key)) and client in replica.holders:
                    replica.holders.remove(client)
                    if not replica.holders:
                        del self._replicas[key]

    def held_by(self, client: str) -> dict[bytes, tuple[Key, Blob]]:
        replicas = self._replicas.copy().items()
        return {replica.blob.digest: (key, replica.blob) for key, replica in replicas if client in replica.holders}

    def store(self, source: Readable, digest: bytes) -> Blob:
        blob = self._blobs.get(digest)
        if blob is None or not blob.intact(self._piece_bytes):
            blob = store_blob(self._folder, source, self._piece_bytes, temporary=True)
            self._blobs[blob.digest] = blob
        return blob

    def start_over(self) -> None:
        """The next model may be unrelated to this one, so it is sent exactly."""
        for replica in self._replicas.copy().values():
            replica.quantisable = False

    def clear(self) -> None:
        self._replicas.clear()

    def _lock(self, key: Key) -> threading.Lock:
        return self._locks[hash(key) % len(self._locks)]

    def _advance(self, request: Request, old: _Replica | None) -> _Replica | None:
        facts = request.facts
        # R' is G plus a trace of R. That is right only if R was this audience's model, and not another group's.
        if old and facts.quantisable and old.quantisable and not old.frozen and old.holders & {*request.audience}:
            if facts.digest in request.holds:
                return old
            if step := self._quantise(request, Checked(old.blob, self._piece_bytes)):
                assert step.blob is not None
                new = self._replicas[request.key] = _Replica(request.spec, facts.digest, step.blob, True, step)
                return new
        if facts.quantisable or self._codec == "zstd" or (old and old.frozen):
            return self._restart(request, old)
        self._replicas.pop(request.key, None)
        return None

    def _restart(self, request: Request, old: _Replica | None) -> _Replica:
        """The replica becomes G itself."""
        facts = request.facts
        new = _Replica(request.spec, facts.digest, self.store(request.source, facts.digest), facts.quantisable)
        if old and facts.digest not in request.holds and self._worth_xor(old):
            new.step = self._planes(request, old.blob)
        self._replicas[request.key] = new
        return new

    def _worth_xor(self, replica: _Replica) -> bool:
        return (self._codec == "zstd" or replica.frozen) and replica.blob.intact(self._piece_bytes)

    def _from_replica(self, request: Request, replica: _Replica) -> Answer | None:
        """None if the replica is needed and damaged."""
        digest, step = replica.blob.digest, replica.step
        if digest in request.holds and replica.source == request.facts.digest:
            return _answer(request, Method.HELD, digest, digest)
        if request.facts.digest in request.holds:
            return self._exact(request, None)
        loss = step.loss if step else Loss()
        if step and step.base in request.holds:
            return replace(_answer(request, step.method, digest, step.base, step.spool), loss=loss)
        if digest == request.facts.digest:
            return self._exact(request, None)
        if not replica.blob.intact(self._piece_bytes):
            return None
        return replace(_answer(request, Method.RAW, digest, None, replica.blob), loss=loss)

    def _exact(self, request: Request, replica: _Replica | None) -> Answer:
        digest = request.facts.digest
        if digest in request.holds:
            return _answer(request, Method.HELD, digest, digest)
        if request.facts.zero:
            return _answer(request, Method.ZERO, digest)
        base = replica.blob if replica and replica.blob.digest in request.holds and self._worth_xor(replica) else None
        if base or self._codec == "zstd":
            step = self._planes(request, base)
            return _answer(request, Method.ZSTD, digest, step.base, step.spool)
        return _answer(request, Method.RAW, digest, None, request.source)

    def _planes(self, request: Request, base: Blob | None) -> _Step:
        element, base_digest = element_of(request.spec), base.digest if base else None
        key = (element, base_digest, request.facts.digest)
        if (spool := self._spools.get(key)) is None:
            spool = self._spools[key] = spool_planes(self._folder, request.source, element, base, self._piece_bytes)
        return _Step(Method.ZSTD, base_digest, spool)

    def _quantise(self, request: Request, base: Checked) -> _Step | None:
        """None if the base is damaged."""
        source, element = request.source, request.spec.dtype
        key = (element, base.digest, request.facts.digest)
        if (step := self._steps.get(key)) is not None:
            return step
        codec, pieces = DifferenceCodec(self._codec), list(spans(source.nbytes, self._piece_bytes))
        step = _Step(Method.MX, base.digest, Spool(self._folder, sum(codec.bound(n, element) for _, n in pieces)))
        writer = BlobWriter(self._folder, source.nbytes, self._piece_bytes, temporary=True)
        for offset, length in pieces:
            applied = np.empty(length, np.uint8)
            frame, loss = codec.encode(source.read(offset, length), element, base.read(offset, length), applied=applied)
            step.spool.append(frame)
            step.loss.add(loss)
            writer.write(offset, applied)
        if not base.intact():
            return None
        step.blob = writer.close()
        self._steps[key] = step
        return step


def _answer(
    request: Request, method: Method, digest: bytes, base: bytes | None = None, frames: Frames = None
) -> Answer:
    ref = NO_REF if base is None else request.holds.index(base)
    return Answer(Entry(method, element_of(request.spec), request.spec.nbytes, digest, ref), frames)
