"""Decides how each tensor travels. `transfer/` finds out the facts for these functions, and does the work.

G is a tensor's exact value on the server, and R is its replica: the copy that sites hold and train from.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..codecs import FINE, LOSSLESS, PLANES, RAW, TABLE
from ..codecs.base import FLOATS, Form
from ..options import Options, matcher
from ..tensors.facts import Facts
from ..tensors.spec import WEIGHTS_PREFIX
from ..wire.manifest import Manifest
from ..wire.records import NO_REF, Method, Plan, Reason

WEIGHTS, DIFFERENCES = "WEIGHTS", "WEIGHT_DIFF"
# Naming a smaller tensor by its digest saves too little to pay for storing it.
MIN_HELD_BYTES = 256
MIN_LOSSY_VALUES = 1024
# Statistics are not trained, so nothing would make up for an error in them.
ALWAYS_EXACT = ("*running_mean*", "*running_var*", "*moving_mean*", "*moving_var*", "*variance*", "*exp_avg_sq*")

SMALL = Plan(Method.FRAMES, Reason.SMALL, RAW)
ZERO = Plan(Method.ZERO)


def lossy_tensors(manifest: Manifest, options: Options) -> set[int]:
    """Returns the indices of a training payload's tensors that may be quantised, unless their values rule it out."""
    if not TABLE[options.codec].lossy:
        return set()
    exact = matcher((*ALWAYS_EXACT, *options.exact))
    lossy = {
        index
        for index, spec in enumerate(manifest.specs)
        if spec.name.startswith(WEIGHTS_PREFIX)
        and spec.dtype in FLOATS
        and spec.count >= MIN_LOSSY_VALUES
        and not exact(spec.key)
    }
    # A tied tensor is exact if any of its names is.
    return lossy - {first for index, first in manifest.ties.items() if index not in lossy}


def objection(facts: Facts, form: Form) -> Reason:
    """Returns the reason for which a tensor's values rule out quantising it, or CODED if they do not."""
    if not facts.moderate(form):
        return Reason.EXTREME
    return Reason.CODED if facts.signed or facts.zero else Reason.SIGN


def _coded(job_codec: str, reason: Reason, base: bytes = b"", ref: int = NO_REF) -> Plan:
    """Returns a plan for frames: in the job's codec, unless there is a reason against it."""
    if not TABLE[job_codec].lossy:
        reason = Reason.CODED
    codec = {Reason.CODED: job_codec, Reason.LARGE: FINE}.get(reason, LOSSLESS)
    return Plan(Method.FRAMES, reason, codec, base, ref)


class Returned(NamedTuple):
    """What a site knows about one tensor of its result."""

    facts: Facts | None  # None if the tensor's first bytes show that it is new and is not zero
    reason: Reason  # what rules out the job's lossy codec, or CODED
    given: bytes = b""  # the digest of the task's tensor that this one was trained from
    ref: int = NO_REF  # the given tensor's index in the task
    stored: bool = False  # the site has the given tensor on disk, as a base for the lossy codec
    replica: bytes = b""  # the digest of the site's replica, where the task did not carry one
    exact_base: bool = False  # the site has the given tensor on disk, and it is G itself


def plan_upload(tensor: Returned, job_codec: str) -> Plan:
    if facts := tensor.facts:
        if facts.digest == tensor.given:
            return Plan(Method.HELD, base=tensor.given, ref=tensor.ref)
        if facts.digest == tensor.replica:
            return Plan(Method.HELD, base=tensor.replica)
        if facts.zero:
            return ZERO
    plan = _coded(job_codec, tensor.reason)
    has_base = tensor.stored if plan.lossy else tensor.exact_base and job_codec != RAW
    return plan._replace(base=tensor.given, ref=tensor.ref) if has_base else plan


@dataclass
class ReplicaFacts:
    """What the server knows about one tensor's replica."""

    source: bytes  # the digest of the G that the replica was made from
    digest: bytes  # the replica's own digest
    quantisable: bool  # the next G may be sent as a lossy step from the replica
    reason: Reason = Reason.NO_BASE  # the reason that is given when a site is sent the whole replica
    bases: Sequence[bytes] = ()  # the digests of the earlier replicas from which all steps are kept, oldest first
    spared: bool = False  # a site returned the tensor unchanged
    changed: bool = False  # a site trained the tensor

    @property
    def frozen(self) -> bool:
        """Whether the replica is G itself, and the sites have only returned it unchanged.

        The next G then differs only by the rounding of an average, which XOR carries exactly in few bytes.
        """
        return self.spared and not self.changed and self.digest == self.source


class Wanted(NamedTuple):
    """What the server knows about one tensor that one site asks for."""

    facts: Facts  # the facts about G
    reason: Reason  # what rules out the job's lossy codec, or CODED
    holds: Collection[bytes]  # the digests of the site's copies
    training: bool
    codec: str  # the job's codec
    has_room: bool = True  # the server has the disk for exact replicas and their steps

    @property
    def quantisable(self) -> bool:
        return self.reason == Reason.CODED

    @property
    def by_exact_steps(self) -> bool:
        """Whether the tensor's changes are coded exactly, against what the sites hold."""
        return self.codec != RAW and self.has_room and not self.quantisable

    @property
    def keeps(self) -> bool:
        """Whether this tensor has a replica even while sites change it."""
        return self.training and (self.quantisable or self.by_exact_steps)


def plan_replica(old: ReplicaFacts | None, tensor: Wanted, step: Reason, *, held_by_all: bool) -> Plan | None:
    """Returns how a training task's G reaches the replica, or None if there is to be no replica.

    Only the first site to ask for a new G changes the replica. `step` is the kind of G's last step, and `held_by_all`
    says that every site of the round has G already, as after an evaluation.
    """
    reset = Plan(Method.FRAMES, Reason.NO_BASE, RAW)  # R becomes G, with no step; `plan_download` picks how it travels
    if old is None:
        return reset if tensor.keeps else None
    lossy = old.quantisable and tensor.quantisable
    if old.source == tensor.facts.digest and (lossy or old.digest == old.source):
        return Plan(Method.HELD, base=old.digest)
    if lossy and not old.frozen:
        plan = _coded(tensor.codec, step, old.digest)
        return reset if held_by_all else plan if plan.lossy else reset._replace(reason=plan.reason)
    if old.frozen or tensor.by_exact_steps:
        return reset if tensor.facts.digest in tensor.holds else _exact_step(old, tensor)
    return reset if tensor.keeps else None


def plan_download(replica: ReplicaFacts | None, tensor: Wanted) -> Plan:
    """Returns how a tensor is sent to a site. In training a site gets R even if it has G, so that all start alike.

    Frames from a base stand for all the replica's steps since that base.
    """
    current = replica if replica and tensor.training and replica.source == tensor.facts.digest else None
    digest = current.digest if current else tensor.facts.digest
    if digest in tensor.holds:
        return Plan(Method.HELD, base=digest)
    if current and (base := next((base for base in reversed(current.bases) if base in tensor.holds), None)):
        return Plan(Method.FRAMES, Reason.CODED, tensor.codec, base)
    if digest == tensor.facts.digest and tensor.facts.zero:
        return ZERO
    if replica and not tensor.training and replica.digest in tensor.holds and (replica.frozen or tensor.by_exact_steps):
        return _exact_step(replica, tensor)
    if not tensor.quantisable:
        return _coded(tensor.codec, tensor.reason)
    return _coded(tensor.codec, current.reason if current else Reason.NO_BASE)


def _exact_step(replica: ReplicaFacts, tensor: Wanted) -> Plan:
    if replica.frozen:
        return Plan(Method.FRAMES, Reason.FROZEN, PLANES, replica.digest)
    return _coded(tensor.codec, tensor.reason, replica.digest)
