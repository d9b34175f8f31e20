"""The server's one record of what the sites hold, and the step from one round's copy to the next.

For each tensor the server has the exact value G and one replica R. A round encodes one step, R -> R', for all sites,
and writes R' over R. What the step loses stays in G - R', and so is part of the next one. A site that holds R gets the
step, and one that sat out gets those that it missed. Any other gets R' exactly, and is in step again.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...codecs import PLANES, RAW, Target, codec_for, encoder_for
from ...codecs.base import Readable, Values
from ...codecs.zeros import count_zeros
from ...options import Options
from ...policy.bounds import Bounds
from ...policy.plan import ReplicaFacts, Wanted, plan_download, plan_replica
from ...policy.steps import Trend, norm
from ...scratch.blobs import Blob, Checked, Extent, Hashed, LastingSpace, Space, copy, is_intact
from ...scratch.folder import Folder, keeping_files_open
from ...scratch.snapshots import Snapshot
from ...system.workers import workers
from ...tensors.spec import WEIGHTS_PREFIX
from ...wire.records import Method, Plan, Reason, Terms
from ..encoding import Encoding, Loss
from . import step_log
from .sources import Source
from .step_log import Step

log = logging.getLogger(__name__)

# With fewer zeros than this share of its values, a mask of them costs a result next to nothing.
_SPARSE_SHARE = 1 / 1024


class Key(NamedTuple):
    owners: frozenset[str]  # the only sites that may see this replica; empty if every site may
    name: str
    layout: Hashable


class Recipient(NamedTuple):
    """What is the same for all the tensors of one download."""

    client: str
    audience: Collection[str]  # the sites that are sent the same model
    bounds: Bounds
    space: Space  # for the steps that it is the first to need


class Answer(NamedTuple):
    """What one site is sent of one tensor."""

    plan: Plan
    digest: bytes  # of what the site will then hold
    terms: Terms = Terms()
    steps: Sequence[Step] = ()
    whole: Readable | None = None  # what to send raw, if it has frames but no steps
    loss: Loss | None = None


class _Reader:
    """While a site is being sent a replica through one of these, the next replica goes to another place."""

    def __init__(self, extent: Extent) -> None:
        self.read = extent.read


@dataclass(kw_only=True)
class _Replica(ReplicaFacts):
    extent: Extent
    trend: Trend | None = None
    sketch: Values | None = None
    same_zeros: bool = True  # it is known to be zero only where G is
    steps: Sequence[Step] = ()  # oldest first
    # What each site may hold of this tensor: one digest once it has said so, and more while a download is unfinished.
    holders: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    exact_results: int = 0  # how many sites trained it, and sent their result exactly
    readers: weakref.WeakSet[_Reader] | None = field(default=None, repr=False)


class Replicas:
    def __init__(self, folder: Folder, options: Options) -> None:
        self.folder = folder
        self._bits, self._workers = options.bits or 0.0, workers(options.threads)
        self._space = LastingSpace(folder)
        self._replicas: dict[Key, _Replica] = {}
        self.slow: dict[str, bool] = {}  # what each site last said of its link
        self._evaluated: dict[str, set[bytes]] = {}  # the digests that a site holds from a task other than training
        self._planes: weakref.WeakValueDictionary[Hashable, Step] = weakref.WeakValueDictionary()
        self._locks = [threading.Lock() for _ in range(256)]

    def __contains__(self, key: Key) -> bool:
        return key in self._replicas

    def advance_ahead(self, key: Key, source: Source, tensor: Wanted, to: Recipient) -> None:
        """Does the slow part of `answer`, unless another site's download is already doing it."""
        if (lock := self._lock(key)).acquire(blocking=False):
            try:
                with keeping_files_open():
                    self._advance(key, source, tensor, to)
            finally:
                lock.release()

    def answer(self, key: Key, source: Source, tensor: Wanted, to: Recipient) -> Answer:
        with self._lock(key):
            replica = self._advance(key, source, tensor, to)
            plan = plan_download(replica, tensor)
            if replica and _reads(plan, replica, tensor) and not is_intact(replica.extent, replica.digest, source.form):
                _warn_of_damage(key)
                replica = self._restart(key, source, tensor.quantisable) if tensor.training else None
                plan = plan_download(replica, tensor)
            answer = self._carry_out(plan, replica, source, tensor, to.space)
            if replica and tensor.training:
                replica.holders[to.client] = (answer.digest, *tensor.holds)
            if replica and replica.trend and tensor.quantisable:
                answer = answer._replace(
                    terms=replica.trend.terms(len(to.audience))._replace(same_zeros=replica.same_zeros)
                )
        return answer

    def commit(self, client: str, held: Mapping[Key, bytes], *, training: bool) -> None:
        """The site has said that it holds these. After training it holds no others, and a replica that is then of no
        use to anyone is deleted.
        """
        self._evaluated[client] = set() if training else set(held.values())
        for key in self._replicas.copy() if training else ():
            with self._lock(key):
                if not (replica := self._replicas.get(key)):
                    continue
                if key in held:
                    replica.holders[client] = (held[key],)
                    continue
                replica.holders.pop(client, None)
                if not replica.holders or client in key.owners:
                    del self._replicas[key]
        self._space.find_gaps()

    def note_unchanged(self, client: str, key: Key, source: Source, quantisable: bool) -> None:
        """A site kept this tensor as it was, so the server keeps it too, as the base of the next one."""
        with self._lock(key):
            replica = self._replicas.get(key)
            if replica is None or replica.source != source.facts.digest:
                replica = self._restart(key, source, quantisable)
            replica.spared = True
            replica.holders.setdefault(client, (replica.digest,))

    def keep_exactly(self, client: str, key: Key, source: Source) -> None:
        """A site has found its link slow only since this tensor was sent, and keeps it as the base of the next one."""
        with self._lock(key):
            if key not in self._replicas:
                self._restart(key, source, False).holders[client] = (source.facts.digest,)

    def note_changed(self, key: Key, exactly: bool) -> None:
        if replica := self._replicas.get(key):
            replica.changed = True
            replica.exact_results += exactly

    def note_needed_exactly(self, key: Key) -> None:
        if replica := self._replicas.get(key):
            replica.quantisable = False

    def held_by(self, client: str) -> dict[bytes, Blob]:
        """They may be written over at any time, so whoever reads one checks its digest."""
        held = (each for each in self._replicas.copy().values() if each.digest in each.holders.get(client, ()))
        return {replica.digest: Blob(replica.extent, replica.digest) for replica in held}

    def start_over(self) -> None:
        """The next model may be unrelated to this one, so it is sent exactly."""
        for replica in self._replicas.copy().values():
            replica.quantisable = False

    def clear(self) -> None:
        self._replicas.clear()

    def _lock(self, key: Key) -> threading.Lock:
        return self._locks[hash(key) % len(self._locks)]

    def _advance(self, key: Key, source: Source, tensor: Wanted, to: Recipient) -> _Replica | None:
        old, facts = self._replicas.get(key), tensor.facts
        if not tensor.training:
            return old
        trend, held_by_all = None, False
        if old and old.source != facts.digest and old.quantisable and old.trend and facts.sketch is not None:
            trend = old.trend.after(facts.sketch)
            others = (self._evaluated.get(site, ()) for site in to.audience if site != to.client)
            held_by_all = all(facts.digest in digests for digests in (tensor.holds, *others))
        plan = plan_replica(old, tensor, trend.kind if trend else Reason.NO_BASE, held_by_all=held_by_all)
        if plan is None:
            self._replicas.pop(key, None)
            return None
        if plan.method == Method.HELD:
            return old
        new = None
        if old and plan.base and not (new := self._step(old, plan, source, self._target(old, trend, to.bounds), to)):
            _warn_of_damage(key)
        new = self._replicas[key] = new or self._restart(key, source, tensor.quantisable)
        new.quantisable, new.reason = tensor.quantisable, Reason.JUMP if plan.reason == Reason.JUMP else Reason.NO_BASE
        new.trend = trend if trend and plan.reason != Reason.FROZEN else _first_trend(source)
        return new

    def _target(self, old: _Replica, trend: Trend | None, bounds: Bounds) -> Target | None:
        if trend is None or old.sketch is None:
            return None
        exact = 4 * old.exact_results >= max(len(old.holders), 1)
        return Target(
            bounds.download_error(trend.step, norm(trend.sketch - old.sketch), exact_results=exact), self._bits
        )

    def _step(self, old: _Replica, plan: Plan, source: Source, target: Target | None, to: Recipient) -> _Replica | None:
        """One pass encodes the step and writes the new replica. None if the old one turns out to be damaged."""
        form, facts = source.form, source.facts
        held = {digest for digests in old.holders.values() for digest in digests}
        older = step_log.still_needed(old.steps, held) if old.quantisable else ()
        old.steps = old.bases = ()  # so that their files go before the new step's are made
        extent = self._place(old, form.nbytes)
        base, applied = Checked(old.extent, old.digest, form), Hashed(extent, form)
        # Only a snapshot cannot have been written to since its facts were taken.
        data = None if isinstance(source.data, Snapshot) else Checked(source.data, facts.digest, form)
        encoding = Encoding(encoder_for(plan.codec, form, target), data or source.data, base, applied=applied)
        try:
            step = Step(plan, encoding, to.space, self._workers)
        except FileNotFoundError:
            return None
        if not (encoding.complete and base.intact() and (data is None or data.intact())):
            return None
        new = _Replica(facts.digest, applied.digest.value(), True, extent=extent, holders=old.holders)
        new.sketch = encoding.sketch if plan.lossy else facts.sketch
        if new.digest != new.source:
            sparse = encoding.zeros > _SPARSE_SHARE * form.count
            new.same_zeros = sparse and count_zeros(extent, form) == encoding.zeros
        new.steps = step_log.extended(older, step, form.nbytes)
        new.bases = [each.plan.base for each in new.steps]
        return new

    def _restart(self, key: Key, source: Source, quantisable: bool) -> _Replica:
        """The replica becomes G itself."""
        old, facts = self._replicas.pop(key, None), source.facts
        extent = self._place(old, source.form.nbytes)
        try:
            copy(source.data, extent, source.form)
        except FileNotFoundError:
            copy(source.data, extent := self._space.take(source.form.nbytes), source.form)
        new = self._replicas[key] = _Replica(facts.digest, facts.digest, quantisable, extent=extent)
        new.trend, new.sketch = _first_trend(source), facts.sketch
        return new

    def _place(self, old: _Replica | None, nbytes: int) -> Extent:
        return old.extent if old and not old.readers else self._space.take(nbytes)

    def _carry_out(self, plan: Plan, replica: _Replica | None, source: Source, tensor: Wanted, space: Space) -> Answer:
        digest = tensor.facts.digest
        if plan.method != Method.FRAMES:
            return Answer(plan, plan.base or digest)
        if replica and tensor.training and plan.base:
            steps = step_log.since(replica.steps, plan.base)
            plan = steps[-1].plan._replace(base=plan.base)
            plan = plan._replace(reason=Reason.CATCH_UP) if len(steps) > 1 else plan
            return Answer(plan, replica.digest, steps=steps, loss=steps[-1].loss)
        if plan.codec != RAW:
            return Answer(plan, digest, steps=[self._planes_step(plan, source, replica, space)])
        if replica and _reads(plan, replica, tensor):
            replica.readers = replica.readers or weakref.WeakSet()
            replica.readers.add(reader := _Reader(replica.extent))
            return Answer(plan, replica.digest, whole=reader, loss=replica.steps[-1].loss if replica.steps else None)
        return Answer(plan, digest, whole=source.data)

    def _planes_step(self, plan: Plan, source: Source, replica: _Replica | None, space: Space) -> Step:
        """It lasts for as long as a download that was sent it is open."""
        key = (source.form, source.facts.digest, plan.base)
        if (step := self._planes.get(key)) is None:
            encoding = Encoding(
                codec_for(PLANES, source.form), source.data, replica.extent if replica and plan.base else None
            )
            step = self._planes[key] = Step(plan, encoding, space, self._workers)
        return step


def _reads(plan: Plan, replica: _Replica, tensor: Wanted) -> bool:
    """Whether this download is made from the replica's own bytes, and not from G's or from kept steps."""
    if plan.method != Method.FRAMES:
        return False
    return (not plan.base and replica.digest != replica.source) if tensor.training else bool(plan.base)


def _first_trend(source: Source) -> Trend | None:
    return None if (sketch := source.facts.sketch) is None else Trend(sketch)


def _warn_of_damage(key: Key) -> None:
    log.warning(
        "the server's copy of %r is damaged, so the tensor is sent exactly", key.name.removeprefix(WEIGHTS_PREFIX)
    )
