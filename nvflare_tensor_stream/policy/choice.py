"""How each tensor travels. These functions only decide; `exchange/` finds out the facts and does the work.

G is a tensor's exact value on the server, and R is its replica: the copy that clients hold and train from.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from ..codecs import PLANES, RAW, TABLE
from ..codecs.base import FLOATS, Form
from ..options import Options, matcher
from ..tensors.facts import Facts
from ..tensors.spec import WEIGHTS_PREFIX
from ..wire.manifest import Manifest
from ..wire.records import Reason

WEIGHTS, DIFFERENCES = "WEIGHTS", "WEIGHT_DIFF"
# Naming a smaller tensor by its digest saves too little to pay for storing it.
MIN_HELD_BYTES = 256
MIN_LOSSY_VALUES = 1024
# Statistics are not trained, so nothing would make up for an error in them.
ALWAYS_EXACT = ("*running_mean*", "*running_var*", "*moving_mean*", "*moving_var*", "*variance*", "*exp_avg_sq*")


def lossy_tensors(manifest: Manifest, options: Options) -> set[int]:
    """The tensors of a training payload that may be quantised, unless their values object."""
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


def exact_codec(job_codec: str) -> str:
    return RAW if TABLE[job_codec].lossy else job_codec


def objection(facts: Facts, form: Form) -> Reason | None:
    """What rules out quantising a tensor, by its values."""
    if not facts.moderate(form):
        return Reason.EXTREME
    return None if facts.signed or facts.zero else Reason.SIGN


def exact_reason(job_codec: str, eligible: bool, objection: Reason | None) -> Reason:
    if not TABLE[job_codec].lossy:
        return Reason.CODED
    return (objection or Reason.NO_BASE) if eligible else Reason.INELIGIBLE


@dataclass
class ReplicaState:
    source: bytes  # the digest of the G that it was made from
    digest: bytes  # its own
    quantisable: bool
    bases: Collection[bytes] = ()  # the digests of the earlier replicas from which all steps are kept
    holders: set[str] = field(default_factory=set)
    spared: bool = False  # a client returned it unchanged
    changed: bool = False  # a client trained it
    exact_results: int = 0  # how many of those that did sent their result exactly
    round: int | None = None  # the last in which it was sent
    forked: bool = False  # one round has had two values of this tensor, so the workflow has several models

    @property
    def frozen(self) -> bool:
        """Then the next G differs only by the rounding of an average, which XOR carries exactly in few bytes."""
        return self.spared and not self.changed and self.digest == self.source

    @property
    def leaks_error(self) -> bool:
        """An exact result has in it whatever R lacks of G, and so the next G will, where no later step mends it."""
        return self.digest != self.source and 4 * self.exact_results >= max(len(self.holders), 1)


class Need(NamedTuple):
    """One client's need of one tensor."""

    facts: Facts  # of G
    quantisable: bool
    holds: Sequence[bytes]  # the digests of the client's copies
    training: bool
    audience: Collection[str]  # the clients that are sent this same G
    codec: str  # the job's
    round: int | None

    @property
    def keeps(self) -> bool:
        """Whether this tensor has a replica even while clients change it."""
        return self.training and (self.quantisable or self.codec == PLANES)


class Advance(Enum):
    STAY = auto()
    QUANTISE = auto()  # R becomes R + Q(G - R), or G if that step turns out to be a jump
    FOLLOW = auto()  # R becomes G, and the step is only judged
    XOR = auto()  # R becomes G, and the XOR between them is kept for the clients that hold R
    RESTART = auto()  # R becomes G
    DROP = auto()


def advance(old: ReplicaState | None, need: Need) -> Advance:
    """What becomes of a replica when a client asks for G. Only the first client to ask for a new G changes it."""
    if not need.training:
        return Advance.STAY
    if old is None:
        return Advance.RESTART if need.keeps else Advance.STAY
    approximable, held = old.quantisable and need.quantisable, need.facts.digest in need.holds
    if old.source == need.facts.digest and (approximable or old.digest == old.source):
        return Advance.STAY
    # The new R is G plus a trace of the old. That is right only if it was this audience's model, and not another's.
    if approximable and not old.frozen:
        return Advance.QUANTISE if is_their_model(old, need) else Advance.FOLLOW
    if old.frozen or need.codec == PLANES:
        return Advance.RESTART if held else Advance.XOR
    return Advance.RESTART if need.keeps else Advance.DROP


def is_their_model(old: ReplicaState, need: Need) -> bool:
    """Some of this audience hold it, or the workflow has one model, and has only sampled other clients."""
    later = old.round is not None and need.round is not None and need.round > old.round
    return not old.holders.isdisjoint(need.audience) or (later and not old.forked)


class Route(Enum):
    HELD_REPLICA = auto()
    HELD = auto()  # the client has G
    STEP = auto()  # the steps that led from the client's copy to R
    REPLICA = auto()  # R, whole
    ZERO = auto()
    XOR = auto()  # G, exactly, against R
    WHOLE = auto()  # G, exactly


def route_down(replica: ReplicaState | None, need: Need) -> Route:
    """What a client is sent, once the replica has advanced."""
    current = replica if replica and need.training and replica.source == need.facts.digest else None
    if current and current.digest in need.holds:
        return Route.HELD_REPLICA
    if need.facts.digest in need.holds:
        return Route.HELD
    if current and any(digest in current.bases for digest in need.holds):
        return Route.STEP
    if current and current.digest != current.source:
        return Route.REPLICA
    if need.facts.zero:
        return Route.ZERO
    if replica and not need.training and replica.digest in need.holds and (replica.frozen or need.codec == PLANES):
        return Route.XOR
    return Route.WHOLE


class Outcome(NamedTuple):
    """What a client knows about one tensor of its result."""

    facts: Facts | None  # None if its first bytes show that it is new, is not zero, and repeats no other
    given: bytes | None  # the digest of the tensor that it was trained from
    kept: bytes | None  # the digest of the site's replica, where the task did not carry one
    quantisable: bool  # it is eligible


class Way(Enum):
    UNCHANGED = auto()
    REPLICA = auto()  # it equals the replica, which the server has too
    ZERO = auto()
    QUANTISED = auto()
    EXACT = auto()


def route_up(outcome: Outcome) -> Way:
    if facts := outcome.facts:
        if facts.digest == outcome.given:
            return Way.UNCHANGED
        if facts.digest == outcome.kept:
            return Way.REPLICA
        if facts.zero:
            return Way.ZERO
    return Way.QUANTISED if outcome.quantisable else Way.EXACT
