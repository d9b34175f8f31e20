"""The server's copy of what clients hold, and the step from one round's copy to the next.

For each tensor the server has the exact value G and one replica R. A round encodes one step, R -> R', for all
clients, and writes R' over R. A client that holds R gets the step. Any other gets R' exactly, and is in step again.
"""

from __future__ import annotations

import itertools
import logging
import math
import threading
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..codecs import PLANES, RAW, codec_for
from ..codecs.base import Bytes, Form, Readable, Writable
from ..codecs.differences import Encoding, Loss, norm
from ..protocol.choice import Advance, Need, ReplicaState, Route, advance, exact_codec, route_down
from ..protocol.records import Method, Reason
from ..protocol.steps import Pace
from ..protocol.tensors import WEIGHTS_PREFIX
from ..store.blobs import Blob, Checked, Extent, Hashed, Space, Spool, copy, is_intact
from ..store.folder import Folder
from .sources import Source

log = logging.getLogger(__name__)

_UNKNOWN_PACE = Pace(0.0)  # which allows a site no step


class Key(NamedTuple):
    owner: str  # "" for the replica that all clients share
    name: str
    layout: Hashable

    @property
    def label(self) -> str:
        return self.name.removeprefix(WEIGHTS_PREFIX)


class Step:
    """A tensor's frames, encoded once for every client that needs them."""

    def __init__(self, codec: str, encoding: Encoding, space: Space, applied: Writable | None = None) -> None:
        self.codec = codec
        self.preamble = encoding.codec.preamble
        self._spool = Spool(space, encoding.codec)
        for frame in encoding.frames(applied):
            self._spool.append(frame)
        self.loss, self.masked = encoding.loss, encoding.masked

    def __iter__(self) -> Iterator[Bytes]:
        return (self._spool[number] for number in range(len(self._spool)))


class Answer(NamedTuple):
    """What one client is sent of one tensor."""

    method: Method
    digest: bytes  # of what the client will then hold
    reason: Reason | None = Reason.SPARED  # None for G in whole, where the reason is not the replica's
    codec: str = ""
    preamble: bytes = b""
    base: bytes = b""
    frames: Iterable[Any] = ()
    loss: Loss | None = None
    era: int = 0
    allowance: float = 0.0


class _Reader:
    """While a client is being sent a replica through one of these, the next replica goes to another place."""

    def __init__(self, extent: Extent) -> None:
        self.read = extent.read


@dataclass(kw_only=True)
class _Replica(ReplicaState):
    extent: Extent
    step: Step | None = None
    pace: Pace = _UNKNOWN_PACE
    era: int = 0  # the same for replicas with no jump between them
    jumped: bool = False
    readers: weakref.WeakSet[_Reader] | None = field(default=None, repr=False)


class Replicas:
    def __init__(self, folder: Folder) -> None:
        self._replica_space, self._step_space = Space(folder), Space(folder)
        self._replicas: dict[Key, _Replica] = {}
        self._planes: weakref.WeakValueDictionary[Hashable, Step] = weakref.WeakValueDictionary()
        self._locks = [threading.Lock() for _ in range(64)]
        self._eras = itertools.count(1)

    def __contains__(self, key: Key) -> bool:
        return key in self._replicas

    def answer(self, client: str, key: Key, source: Source, need: Need) -> Answer:
        with self._lock(key):
            replica = self._advance(key, source, need)
            route = route_down(replica, need)
            if replica and route in (Route.REPLICA, Route.XOR) and not _is_intact(replica, source.form):
                log.warning("the replica of %r is damaged, so it is sent exactly", key.label)
                replica = self._restart(key, source, need.quantisable) if need.training else None
                route = route_down(replica, need)
            answer = self._by_route(route, replica, source, need)
            if replica and need.training:
                (replica.holders.add if answer.digest == replica.digest else replica.holders.discard)(client)
            if replica and need.quantisable:
                answer = answer._replace(era=replica.era, allowance=replica.pace.allowance(len(need.audience)))
        return answer

    def note_unchanged(self, client: str, key: Key, source: Source, quantisable: bool) -> None:
        """A client kept this tensor as it was, so the server keeps it too, as the base of the next one."""
        with self._lock(key):
            replica = self._replicas.get(key)
            if replica is None or replica.source != source.facts.digest:
                replica = self._restart(key, source, quantisable)
            replica.spared = True
            replica.holders.add(client)

    def note_changed(self, key: Key) -> None:
        if replica := self._replicas.get(key):
            replica.changed = True

    def note_needed_exactly(self, key: Key) -> None:
        if replica := self._replicas.get(key):
            replica.quantisable = False

    def note_holdings(self, client: str, keys: Collection[Key]) -> None:
        """The client holds no other tensors now. A replica that nobody holds is deleted."""
        for key in self._replicas.copy().keys() - keys:
            with self._lock(key):
                if replica := self._replicas.get(key):
                    replica.holders.discard(client)
                    if not replica.holders:
                        del self._replicas[key]

    def held_by(self, client: str) -> dict[bytes, Blob]:
        """They may be written over at any time, so whoever reads one checks its digest."""
        held = (replica for replica in self._replicas.copy().values() if client in replica.holders)
        return {replica.digest: Blob(replica.extent, replica.digest) for replica in held}

    def start_over(self) -> None:
        """The next model may be unrelated to this one, so it is sent exactly."""
        for replica in self._replicas.copy().values():
            replica.quantisable = False

    def clear(self) -> None:
        self._replicas.clear()

    def _lock(self, key: Key) -> threading.Lock:
        return self._locks[hash(key) % len(self._locks)]

    def _advance(self, key: Key, source: Source, need: Need) -> _Replica | None:
        old = self._replicas.get(key)
        move = advance(old, need)
        if move == Advance.STAY:
            return old
        if move == Advance.DROP:
            del self._replicas[key]
            return None
        if old and move != Advance.RESTART:
            if new := self._step(old, move, source, need):
                self._replicas[key] = new
                return new
            log.warning("the replica of %r is damaged, so it is sent exactly", key.label)
        return self._restart(key, source, need.quantisable)

    def _step(self, old: _Replica, move: Advance, source: Source, need: Need) -> _Replica | None:
        """One pass encodes the step and writes the new replica. None if the old one turns out to be damaged."""
        codec = PLANES if move == Advance.XOR else need.codec
        old.step = old.step_base = None  # so that its file can serve the new step
        extent = self._replica_space.take(source.form.nbytes) if old.readers else old.extent
        base, applied = Checked(old.extent, old.digest), Hashed(extent)
        encoding = Encoding(codec_for(codec, source.form), source.data, base)
        try:
            step = Step(codec, encoding, self._step_space, applied)
        except FileNotFoundError:
            return None
        if not (encoding.complete and base.intact()):
            return None
        digest = need.facts.digest
        new = _Replica(digest, digest, need.quantisable, old.digest, extent=extent, step=step)
        if not encoding.codec.lossy:
            return self._in_a_new_era(new, source)
        moved = encoding.movement
        pace = old.pace.after(math.sqrt(moved.new), math.sqrt(moved.step), np.concatenate(encoding.direction))
        if pace.ordinary and move == Advance.QUANTISE:
            new.digest, new.pace, new.era = applied.blob().digest, pace, old.era
            return new
        copy(source.data, extent, source.form)
        era = old.era if pace.ordinary else next(self._eras)
        return _Replica(digest, digest, True, extent=extent, pace=pace, era=era, jumped=not pace.ordinary)

    def _restart(self, key: Key, source: Source, quantisable: bool) -> _Replica:
        """The replica becomes G itself."""
        self._replicas.pop(key, None)
        extent, digest = self._replica_space.take(source.form.nbytes), source.facts.digest
        copy(source.data, extent, source.form)
        new = self._replicas[key] = self._in_a_new_era(_Replica(digest, digest, quantisable, extent=extent), source)
        return new

    def _in_a_new_era(self, replica: _Replica, source: Source) -> _Replica:
        if replica.quantisable:
            replica.pace, replica.era = Pace(norm(source.data, source.form)), next(self._eras)
        return replica

    def _by_route(self, route: Route, replica: _Replica | None, source: Source, need: Need) -> Answer:
        digest = need.facts.digest
        if route == Route.HELD:
            return Answer(Method.HELD, digest, base=digest)
        if route == Route.ZERO:
            return Answer(Method.ZERO, digest)
        if replica is None or route == Route.WHOLE:
            if exact_codec(need.codec) == RAW:
                reason = Reason.JUMP if replica and replica.jumped and need.quantisable else None
                return Answer(Method.FRAMES, digest, reason, RAW, frames=raw_frames(source.data, source.form))
            return _with_step(self._planes_step(source, None), digest, b"", None)
        if route == Route.HELD_REPLICA:
            return Answer(Method.HELD, replica.digest, base=replica.digest)
        if route == Route.REPLICA:
            reader = _Reader(replica.extent)
            replica.readers = replica.readers or weakref.WeakSet()
            replica.readers.add(reader)
            frames, loss = raw_frames(reader, source.form), replica.step.loss if replica.step else None
            return Answer(Method.FRAMES, replica.digest, Reason.NO_BASE, RAW, frames=frames, loss=loss)
        if route == Route.STEP and replica.step and replica.step_base:
            step, digest, base = replica.step, replica.digest, replica.step_base
        else:
            step, base = self._planes_step(source, replica), replica.digest
        return _with_step(step, digest, base, Reason.CODED if step.codec == need.codec else Reason.FROZEN)

    def _planes_step(self, source: Source, base: _Replica | None) -> Step:
        """It lasts for as long as a download that was sent it is open."""
        key = (source.form, source.facts.digest, base and base.digest)
        if (step := self._planes.get(key)) is None:
            encoding = Encoding(codec_for(PLANES, source.form), source.data, base.extent if base else None)
            step = self._planes[key] = Step(PLANES, encoding, self._step_space)
        return step


def raw_frames(source: Readable, form: Form) -> Iterator[Any]:
    return Encoding(codec_for(RAW, form), source, None).frames()


def _with_step(step: Step, digest: bytes, base: bytes, reason: Reason | None) -> Answer:
    return Answer(Method.FRAMES, digest, reason, step.codec, step.preamble, base, step, step.loss)


def _is_intact(replica: _Replica, form: Form) -> bool:
    return is_intact(replica.extent, replica.digest, form)
