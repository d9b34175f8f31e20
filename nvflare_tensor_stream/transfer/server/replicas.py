"""The server's copy of what clients hold, and the step from one round's copy to the next.

For each tensor the server has the exact value G and one replica R. A round encodes one step, R -> R', for all
clients, and writes R' over R. A client that holds R gets the step, and one that sat out gets those that it missed.
Any other gets R' exactly, and is in step again.
"""

from __future__ import annotations

import itertools
import logging
import math
import threading
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...codecs import PLANES, RAW, TABLE, codec_for, encoder_for
from ...codecs.base import Form, Readable
from ...codecs.differences import Encoding, Loss, count_zeros, norm
from ...policy.choice import Advance, Need, ReplicaState, Route, advance, exact_codec, is_their_model, route_down
from ...policy.steps import Pace, surge_from, with_step
from ...scratch.blobs import Blob, Checked, Extent, Hashed, Space, copy, is_intact
from ...scratch.folder import Folder
from ...tensors.spec import WEIGHTS_PREFIX
from ...wire.records import Method, Reason, Terms
from . import step_log
from .sources import Source
from .step_log import Step

log = logging.getLogger(__name__)

_UNKNOWN_PACE = Pace(0.0)  # which allows a site no step
# With fewer zeros than this share of its values, a mask of them costs a result next to nothing.
_SPARSE_SHARE = 1 / 1024


class Key(NamedTuple):
    owner: str  # "" for the replica that all clients share
    name: str
    layout: Hashable

    @property
    def label(self) -> str:
        return self.name.removeprefix(WEIGHTS_PREFIX)


class Answer(NamedTuple):
    """What one client is sent of one tensor."""

    method: Method
    digest: bytes  # of what the client will then hold
    reason: Reason | None = Reason.SPARED  # None for G in whole, where the reason is not the replica's
    base: bytes = b""
    steps: Sequence[Step] = ()
    frames: Iterable[Any] = ()  # of the steps, or raw ones if there are none
    loss: Loss | None = None
    terms: Terms = Terms()
    whole: Readable | None = None  # what the frames are, if they are raw and could as well be compressed


class _Reader:
    """While a client is being sent a replica through one of these, the next replica goes to another place."""

    def __init__(self, extent: Extent) -> None:
        self.read = extent.read


@dataclass(kw_only=True)
class _Replica(ReplicaState):
    extent: Extent
    steps: Sequence[Step] = ()  # oldest first
    absent: dict[str, bytes] = field(default_factory=dict)  # clients that hold an earlier replica, and its digest
    recent: Sequence[float] = ()  # with a coarse codec, the norms of the last few steps
    same_zeros: bool = False  # it is known to be zero only where G is
    pace: Pace = _UNKNOWN_PACE
    era: int = 0  # the same for replicas with no jump between them
    jumped: bool = False
    readers: weakref.WeakSet[_Reader] | None = field(default=None, repr=False)


class Replicas:
    def __init__(self, folder: Folder, bits: float) -> None:
        self._bits = bits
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
            if replica and route in (Route.REPLICA, Route.XOR) and not is_intact(replica.extent, replica.digest):
                log.warning("the replica of %r is damaged, so it is sent exactly", key.label)
                replica = self._restart(key, source, need.quantisable) if need.training else None
                route = route_down(replica, need)
            answer = self._by_route(route, replica, source, need)
            if replica and need.training:
                (replica.holders.add if answer.digest == replica.digest else replica.holders.discard)(client)
                replica.absent.pop(client, None)
                replica.round = need.round
            if replica and need.quantisable:
                answer = answer._replace(terms=_terms(replica, answer.digest, need))
        return answer

    def note_unchanged(self, client: str, key: Key, source: Source, quantisable: bool) -> None:
        """A client kept this tensor as it was, so the server keeps it too, as the base of the next one."""
        with self._lock(key):
            replica = self._replicas.get(key)
            if replica is None or replica.source != source.facts.digest:
                replica = self._restart(key, source, quantisable)
            replica.spared = True
            replica.holders.add(client)

    def note_changed(self, key: Key, exactly: bool) -> None:
        if replica := self._replicas.get(key):
            replica.changed = True
            replica.exact_results += exactly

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
            replica.quantisable, replica.round, replica.forked = False, None, False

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
        new = None
        if old and need.round is not None and need.round == old.round and need.facts.digest != old.source:
            old.forked = True
        if old and move != Advance.RESTART and not (new := self._step(old, move, source, need)):
            log.warning("the replica of %r is damaged, so it is sent exactly", key.label)
        new = self._replicas[key] = new or self._restart(key, source, need.quantisable)
        new.forked = bool(old and old.forked)
        return new

    def _step(self, old: _Replica, move: Advance, source: Source, need: Need) -> _Replica | None:
        """One pass encodes the step and writes the new replica. None if the old one turns out to be damaged."""
        # Older steps would show a client every model in between, so they are kept only where all are its own.
        logged = TABLE[need.codec].lossy and not old.forked and is_their_model(old, need)
        older = step_log.still_needed(old.steps, set(old.absent.values())) if logged else ()
        old.steps = old.bases = ()  # so that their files can serve the new step
        extent = self._replica_space.take(source.form.nbytes) if old.readers else old.extent
        codec = PLANES if move == Advance.XOR else need.codec
        if not (made := self._encode(codec, source, Blob(old.extent, old.digest), extent)):
            return None
        step, encoding, reached = made
        digest, steps = need.facts.digest, [step]
        new = _Replica(digest, reached, need.quantisable, extent=extent)
        if encoding.codec.lossy:
            size, moved = math.sqrt(encoding.movement.new), math.sqrt(encoding.movement.step)
            new.pace = old.pace.after(size, moved, np.concatenate(encoding.direction))
            new.era, new.jumped = (old.era, False) if new.pace.ordinary else (next(self._eras), True)
            finer = TABLE[codec].finer
            new.recent = with_step(old.recent, moved) if finer and not new.jumped else old.recent
            if new.jumped or move == Advance.FOLLOW:
                copy(source.data, extent, source.form)
                new.digest = digest
                return new
            if finer and (moved >= surge_from(old.recent) or old.leaks_error):
                if not (made := self._encode(finer, source, Blob(extent, reached), extent)):
                    return None
                mending, _, new.digest = made
                mending.loss.total = step.loss.total
                steps.append(mending)
            if finer and encoding.zeros > _SPARSE_SHARE * source.form.count:
                new.same_zeros = count_zeros(extent, source.form) == encoding.zeros
        else:
            self._in_a_new_era(new, source)
        new.steps = step_log.extended(older, steps, source.form.nbytes)
        new.bases = [each.base for each in new.steps]
        held = {**old.absent, **dict.fromkeys(old.holders, old.digest)}
        new.absent = {client: base for client, base in held.items() if base in new.bases}
        return new

    def _encode(self, codec: str, source: Source, old: Blob, extent: Extent) -> tuple[Step, Encoding, bytes] | None:
        """The step from `old` towards G, and the digest of where it leads, which is written to `extent`."""
        base, applied = Checked(*old), Hashed(extent)
        encoding = Encoding(encoder_for(codec, source.form, self._bits), source.data, base)
        try:
            step = Step(codec, encoding, old.digest, self._step_space, applied)
        except FileNotFoundError:
            return None
        return (step, encoding, applied.blob().digest) if encoding.complete and base.intact() else None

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
                return Answer(
                    Method.FRAMES, digest, reason, frames=raw_frames(source.data, source.form), whole=source.data
                )
            return _with_steps([self._planes_step(source, None)], digest, None)
        if route == Route.HELD_REPLICA:
            return Answer(Method.HELD, replica.digest, base=replica.digest)
        if route == Route.REPLICA:
            reader = _Reader(replica.extent)
            replica.readers = replica.readers or weakref.WeakSet()
            replica.readers.add(reader)
            frames, loss = raw_frames(reader, source.form), replica.steps[-1].loss if replica.steps else None
            return Answer(Method.FRAMES, replica.digest, Reason.NO_BASE, frames=frames, loss=loss, whole=reader)
        if route == Route.STEP:
            steps = step_log.since(replica.steps, need.holds)
            return _with_steps(steps, replica.digest, _reason(steps, need.codec))
        steps = [self._planes_step(source, replica)]
        return _with_steps(steps, digest, _reason(steps, need.codec))

    def _planes_step(self, source: Source, base: _Replica | None) -> Step:
        """It lasts for as long as a download that was sent it is open."""
        key = (source.form, source.facts.digest, base and base.digest)
        if (step := self._planes.get(key)) is None:
            encoding = Encoding(codec_for(PLANES, source.form), source.data, base.extent if base else None)
            step = self._planes[key] = Step(PLANES, encoding, base.digest if base else b"", self._step_space)
        return step


def raw_frames(source: Readable, form: Form) -> Iterator[Any]:
    return Encoding(codec_for(RAW, form), source, None).frames()


def _with_steps(steps: Sequence[Step], digest: bytes, reason: Reason | None) -> Answer:
    return Answer(Method.FRAMES, digest, reason, steps[0].base, steps, step_log.frames_of(steps), steps[-1].loss)


def _reason(steps: Sequence[Step], job_codec: str) -> Reason:
    mending = sum(step.codec == TABLE[job_codec].finer for step in steps)
    if len(steps) - mending > 1:
        return Reason.CATCH_UP
    return Reason.FINER if mending else Reason.CODED if steps[0].codec == job_codec else Reason.FROZEN


def _terms(replica: _Replica, given: bytes, need: Need) -> Terms:
    sites = len(need.audience)
    terms = Terms(replica.era, replica.pace.allowance(sites))
    if not TABLE[need.codec].finer:
        return terms
    return terms._replace(
        pace=replica.pace.of_a_site(sites), same_zeros=replica.same_zeros or given == need.facts.digest
    )
