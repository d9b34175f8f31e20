"""The server's one record of what the sites hold, and the step from one round's copy to the next.

For each tensor the server has the exact value G, and one replica R of what the sites hold. A round encodes one step,
R -> R', for all sites. A site that holds R gets the step, and a site that sat out gets the steps that it missed. Any
other gets R' exactly, and is up to date again.

With an exact codec, R is the last round's G, and that model's file serves as the replica if it has one. With a lossy
codec, R is only near G and has a file of its own. What the step loses stays in G - R', and joins the next step.

A step that was made to be sent ahead is a draft. It changes nothing here until a task turns out to need that very step.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...codecs import RAW, TABLE, Target
from ...codecs.base import Form, Readable, Values
from ...options import Options
from ...policy.bounds import Bounds
from ...policy.plan import ReplicaFacts, Wanted, plan_download, plan_replica
from ...policy.steps import Trend, norm
from ...scratch.blobs import Checked, Extent, LastingSpace, Space, copy, is_intact
from ...scratch.folder import Folder, keeping_files_open
from ...scratch.snapshots import Snapshot
from ...system.workers import workers
from ...tensors.spec import WEIGHTS_PREFIX
from ...wire.records import Method, Plan, Reason, Terms
from ..encoding import Loss
from . import step_log
from .sources import Source
from .step_log import Step, Stride

log = logging.getLogger(__name__)


class Key(NamedTuple):
    owners: frozenset[str]  # the only sites that may see this replica; empty if every site may
    name: str
    layout: Hashable


class Recipient(NamedTuple):
    """What is the same for all the tensors of one download."""

    client: str
    audience: Collection[str]  # the sites that are sent the same model
    bounds: Bounds
    space: Space  # for the frames that last only as long as the downloads that are sent them


class Delivery(NamedTuple):
    """What one site is sent of one tensor."""

    plan: Plan
    digest: bytes  # the digest of what the site will then hold
    terms: Terms = Terms()
    steps: Sequence[Step] = ()
    whole: Readable | None = None  # what to encode, if the tensor has frames but no steps
    loss: Loss | None = None


class _Reader:
    """Reads a replica that a site is being sent. While a reader exists, the next replica goes to another place."""

    def __init__(self, extent: Readable) -> None:
        self.read = extent.read


@dataclass(kw_only=True)
class _Replica(ReplicaFacts):
    extent: Extent | Snapshot
    trend: Trend | None = None
    sketch: Values | None = None
    loss: Loss | None = None  # the loss of the step that made the replica
    same_zeros: bool = True  # the replica is known to be zero only where G is
    steps: Sequence[Step] = ()  # oldest first
    # Each site has one digest here once it has said what it holds, and may have more while a download is unfinished.
    holders: dict[str, tuple[bytes, ...]] = field(default_factory=dict)
    exact_results: int = 0  # how many sites trained the tensor, and sent their result exactly
    readers: weakref.WeakSet[_Reader] | None = field(default=None, repr=False)

    def needed_steps(self) -> Sequence[Step]:
        return step_log.still_needed(self.steps, {digest for digests in self.holders.values() for digest in digests})

    def keep_steps(self, steps: Sequence[Step]) -> None:
        self.steps, self.bases = steps, [step.plan.base for step in steps]


class Replicas:
    def __init__(self, folder: Folder, options: Options) -> None:
        self.folder = folder
        self._bits, self._workers = options.bits or 0.0, workers(options.threads)
        self._space = LastingSpace(folder)
        self._replicas: dict[Key, _Replica] = {}
        self._drafts: dict[Key, tuple[bytes, Stride | None]] = {}  # the G's digest, and the draft that leads to it
        self._evaluated: dict[str, set[bytes]] = {}  # the digests that a site holds from a task other than training
        self._shared_steps: weakref.WeakValueDictionary[Hashable, Step] = weakref.WeakValueDictionary()
        self._locks = [threading.Lock() for _ in range(256)]

    def __contains__(self, key: Key) -> bool:
        return key in self._replicas

    def prepare_answer(self, key: Key, source: Source, tensor: Wanted, to: Recipient) -> None:
        """Does the slow part of `answer`, unless another site's download is already doing it."""
        if (lock := self._lock(key)).acquire(blocking=False):
            try:
                with keeping_files_open():
                    self._advance(key, source, tensor, to)
            finally:
                lock.release()

    def answer(self, key: Key, source: Source, tensor: Wanted, to: Recipient) -> Delivery:
        """Returns what a site is sent of a tensor. In training, the replica is first brought up to date."""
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
        """Records that a site has confirmed that it holds the tensors in `held`.

        After a training task the site holds no others, and a replica that is then of no use to any site is deleted.
        """
        self._evaluated[client] = set() if training else set(held.values())
        for key in self._replicas.copy() if training else ():
            with self._lock(key):
                if not (replica := self._replicas.get(key)):
                    continue
                if key in held:
                    replica.holders[client] = (held[key],)
                    replica.keep_steps(replica.needed_steps())
                    continue
                replica.holders.pop(client, None)
                if not replica.holders or client in key.owners:
                    del self._replicas[key]
        if training:
            self._drafts.clear()
        self._space.find_gaps()

    def foresee(
        self, key: Key, tensor: Wanted, to: Recipient, results: Sequence[Plan]
    ) -> tuple[Plan | None, Target | None]:
        """Returns how the next G will reach the replica, once results that travel by these plans are taken."""
        if old := self._replicas.get(key):
            framed = [plan for plan in results if plan.method == Method.FRAMES]
            old = replace(
                old,
                changed=old.changed or bool(framed),
                spared=old.spared or any(plan.method == Method.HELD for plan in results),
                exact_results=old.exact_results + sum(not plan.lossy for plan in framed),
                quantisable=old.quantisable and all(plan.reason != Reason.MASK for plan in framed),
            )
        return self._decide(old, tensor, to)[:2]

    def draft(self, key: Key, plan: Plan, target: Target | None, form: Form, data: Readable) -> Stride:
        """Returns the pass that makes a step of this plan, and leaves the replica as it is."""
        base = self._replicas[key].extent if plan.base else None
        return Stride(
            plan, target, form, data, base, self._space.take(form.nbytes) if plan.lossy else None, self._space
        )

    def note_draft(self, key: Key, source: Source, stride: Stride | None) -> None:
        """Notes that this G has gone ahead: by `stride`, or whole if that is None."""
        self._drafts[key] = source.facts.digest, stride

    def note_unchanged(self, client: str, key: Key, source: Source, quantisable: bool) -> None:
        """Notes that a site returned this tensor unchanged. The server keeps it too, as the base of its next value."""
        with self._lock(key):
            replica = self._replicas.get(key)
            if replica is None or replica.source != source.facts.digest:
                replica = self._restart(key, source, quantisable)
            replica.spared = True
            replica.holders.setdefault(client, (replica.digest,))

    def note_changed(self, key: Key, exactly: bool) -> None:
        if replica := self._replicas.get(key):
            replica.changed = True
            replica.exact_results += exactly

    def note_needed_exactly(self, key: Key) -> None:
        if replica := self._replicas.get(key):
            replica.quantisable = False

    def held_by(self, client: str) -> dict[bytes, Extent | Snapshot]:
        """Returns a site's replicas, by digest. They may be written over at any time, so a reader checks the digest."""
        held = (each for each in self._replicas.copy().values() if each.digest in each.holders.get(client, ()))
        return {replica.digest: replica.extent for replica in held}

    def start_over(self) -> None:
        """Rules out lossy steps from the current replicas, since the next model may be unrelated to this one."""
        for replica in self._replicas.copy().values():
            replica.quantisable = False

    def clear(self) -> None:
        self._replicas.clear()
        self._drafts.clear()

    def _lock(self, key: Key) -> threading.Lock:
        return self._locks[hash(key) % len(self._locks)]

    def _advance(self, key: Key, source: Source, tensor: Wanted, to: Recipient) -> _Replica | None:
        """Brings the replica up to date with a training task's G, and returns it. Other tasks leave it as it is."""
        old, stride = self._replicas.get(key), None
        if not tensor.training:
            return old
        if key in self._drafts and self._drafts[key][0] == tensor.facts.digest:
            # What a site holds only because it went ahead must change no decision.
            stride, tensor = self._drafts.pop(key)[1], tensor._replace(holds=())
        plan, target, trend = self._decide(old, tensor, to)
        if plan is None:
            self._replicas.pop(key, None)
            return None
        if old and plan.method == Method.HELD:
            if isinstance(old.extent, Snapshot):  # so that the earlier model's file can go
                old.extent = self._exact_place(key, source, old)
            return old
        new = None
        if old and plan.base and not (new := self._step(key, old, plan, target, source, stride)):
            _warn_of_damage(key)
        new = self._replicas[key] = new or self._restart(key, source, tensor.quantisable)
        new.quantisable, new.reason = tensor.quantisable, Reason.JUMP if plan.reason == Reason.JUMP else Reason.NO_BASE
        new.trend = trend if trend and plan.reason != Reason.FROZEN else _first_trend(source)
        return new

    def _decide(
        self, old: _Replica | None, tensor: Wanted, to: Recipient
    ) -> tuple[Plan | None, Target | None, Trend | None]:
        facts, trend, held_by_all = tensor.facts, None, False
        if old and old.source != facts.digest and old.quantisable and old.trend and facts.sketch is not None:
            trend = old.trend.after(facts.sketch)
            others = (self._evaluated.get(site, ()) for site in to.audience if site != to.client)
            held_by_all = all(facts.digest in digests for digests in (tensor.holds, *others))
        step = trend.kind if trend else Reason.NO_BASE if facts.digest else Reason.CODED
        plan = plan_replica(old, tensor, step, held_by_all=held_by_all)
        takes_target = plan and plan.lossy and TABLE[plan.codec].takes_target
        return plan, self._target(old, trend, to.bounds) if old and takes_target else None, trend

    def _target(self, old: _Replica, trend: Trend | None, bounds: Bounds) -> Target | None:
        if trend is None or old.sketch is None:
            return None
        exact = 4 * old.exact_results >= max(len(old.holders), 1)
        return Target(
            bounds.download_error(trend.step, norm(trend.sketch - old.sketch), exact_results=exact), self._bits
        )

    def _step(
        self, key: Key, old: _Replica, plan: Plan, target: Target | None, source: Source, stride: Stride | None
    ) -> _Replica | None:
        """Returns the replica after a step, which a draft may have made, or None if the old replica is damaged."""
        form, facts = source.form, source.facts
        older = old.needed_steps() if old.quantisable else ()
        old.keep_steps(())  # so that unneeded steps' files go before the new step's are made
        if not (stride and stride.follows(plan, target)):
            # Only a snapshot cannot have been written to since its facts were taken.
            data = None if isinstance(source.data, Snapshot) else Checked(source.data, facts.digest, form)
            place = self._place(old, form.nbytes) if plan.lossy or not _can_serve(key, source) else None
            stride = Stride(plan, target, form, data or source.data, old.extent, place, self._space)
            if not (stride.run(self._workers) and (data is None or data.intact())):
                return None
        stride.step.plan, extent = plan, stride.place or self._exact_place(key, source, old)
        new = _Replica(facts.digest, stride.digest or facts.digest, True, extent=extent, holders=old.holders)
        new.sketch, new.loss = stride.sketch if plan.lossy else facts.sketch, stride.step.loss
        new.same_zeros = stride.same_zeros or new.digest == new.source
        new.keep_steps(step_log.extended(older, stride.step, form.nbytes))
        return new

    def _restart(self, key: Key, source: Source, quantisable: bool) -> _Replica:
        """Replaces the replica with G itself, and returns the new replica."""
        extent, facts = self._exact_place(key, source, self._replicas.pop(key, None)), source.facts
        new = self._replicas[key] = _Replica(facts.digest, facts.digest, quantisable, extent=extent)
        new.trend, new.sketch = _first_trend(source), facts.sketch
        return new

    def _exact_place(self, key: Key, source: Source, old: _Replica | None) -> Extent | Snapshot:
        """Returns where a replica that is G itself lies: in G's own file, or else in a copy."""
        if isinstance(source.data, Snapshot) and _can_serve(key, source):
            return source.data
        extent = self._place(old, source.form.nbytes)
        try:
            copy(source.data, extent, source.form)
        except FileNotFoundError:
            copy(source.data, extent := self._space.take(source.form.nbytes), source.form)
        return extent

    def _place(self, old: _Replica | None, nbytes: int) -> Extent:
        return old.extent if old and isinstance(old.extent, Extent) and not old.readers else self._space.take(nbytes)

    def _carry_out(
        self, plan: Plan, replica: _Replica | None, source: Source, tensor: Wanted, space: Space
    ) -> Delivery:
        digest = tensor.facts.digest
        if plan.method != Method.FRAMES:
            return Delivery(plan, plan.base or digest)
        if replica and tensor.training and plan.base:
            steps = step_log.since(replica.steps, plan.base)
            plan = steps[-1].plan._replace(base=plan.base)
            plan = plan._replace(reason=Reason.CATCH_UP) if len(steps) > 1 else plan
            return Delivery(plan, replica.digest, steps=steps, loss=steps[-1].loss)
        if replica and _reads(plan, replica, tensor) and not plan.base:
            replica.readers = replica.readers or weakref.WeakSet()
            replica.readers.add(reader := _Reader(replica.extent))
            return Delivery(plan, replica.digest, whole=reader, loss=replica.loss)
        if plan.base or (plan.codec != RAW and tensor.has_room):
            return Delivery(plan, digest, steps=[self._shared_step(plan, source, replica, space)])
        return Delivery(plan, digest, whole=source.data)

    def _shared_step(self, plan: Plan, source: Source, replica: _Replica | None, space: Space) -> Step:
        """Encodes G exactly, once for all the downloads that are open."""
        key = (source.form, source.facts.digest, plan.codec, plan.base)
        if (step := self._shared_steps.get(key)) is None:
            base = replica.extent if replica and plan.base else None
            stride = Stride(plan, None, source.form, source.data, base, None, space)
            if not stride.run(self._workers):
                raise OSError("a working file has been changed or deleted")
            step = self._shared_steps[key] = stride.step
        return step


def _can_serve(key: Key, source: Source) -> bool:
    """Tells whether G's own file can be the replica. A replica for a few sites would pin it while they are away."""
    return isinstance(source.data, Snapshot) and not key.owners


def _reads(plan: Plan, replica: _Replica, tensor: Wanted) -> bool:
    """Tells whether this download is made from the replica's own bytes, and not from G's or from kept steps."""
    if plan.method != Method.FRAMES:
        return False
    return (not plan.base and replica.digest != replica.source) if tensor.training else bool(plan.base)


def _first_trend(source: Source) -> Trend | None:
    return None if (sketch := source.facts.sketch) is None else Trend(sketch)


def _warn_of_damage(key: Key) -> None:
    log.warning(
        "the server's copy of %r is damaged, so the tensor is sent exactly", key.name.removeprefix(WEIGHTS_PREFIX)
    )
