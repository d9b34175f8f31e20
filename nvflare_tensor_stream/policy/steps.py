"""Whether a step is harmless to quantise. It holds for every lossy codec and both directions, and only decides.

A codec loses a share of a step. That is harmless if the step is small beside its tensor, or is no more than the
training that this tensor usually gets, as when it starts from scratch. Any other step is a jump, and travels exactly.
All sizes here are Euclidean norms over a whole tensor.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..codecs import MOST_BITS
from ..codecs.base import Form, Readable, Values, spans
from ..codecs.differences import as_float32

# A step up to this share of its tensor is always harmless.
_SMALL = 1 / 8
# A larger step of the global model may be this many times the one before.
_FASTER = 4
# It must also keep this share of the old value, which a new model or a rollback does not.
_KEPT = 0.75
# Nor may it undo a jump just before it. Steps between models that take turns have a cosine of -0.5 or less.
_UNDOING = -0.35
# The steps of N sites that agree on nothing are each √N times their mean. A site may go this many times as far.
_SPREAD = 3
# For a coarse codec, a step of this many times the usual is a surge. The usual is the median of this many before it.
_SURGE, _RECENT = 3, 3
_SAMPLE_RUNS, _RUN_VALUES = 8, 512
# Rounding alone makes far fewer of a bf16 tensor's sums zero.
_MASKED_SHARE = 1 / 64


class Pace(NamedTuple):
    """How a tensor of the global model has been moving."""

    size: float
    usual: float | None = None  # its step in ordinary training, once there has been a step
    ordinary: bool = False  # the last step was no jump
    direction: Values | None = None  # a sample of the last step, if it was a jump

    def after(self, size: float, step: float, direction: Values) -> Pace:
        if step <= _SMALL * min(size, self.size) < math.inf:
            return Pace(size, step, ordinary=True)
        if not (self._keeps_the_old_value(size, step) and _cosine(direction, self.direction) > _UNDOING):
            return Pace(size, self.usual, False, direction)
        if self.usual is None:
            return Pace(size, step, False, direction)
        most = max(_SMALL * self.size, _FASTER * self.usual)
        return Pace(size, min(step, most), step <= most, None if step <= most else direction)

    def allowance(self, sites: int) -> float:
        """The largest step that a site may quantise.

        A personal layer, or a mask that cancels between sites, is as large in each round, so a site's own history
        says nothing. But the global model does not move with it.
        """
        usual = self.usual if self.ordinary and self.usual else 0.0
        most = max(_SMALL * self.size, _SPREAD * math.sqrt(sites) * usual)
        return most if most < math.inf else 0.0

    def of_a_site(self, sites: int) -> float:
        return math.sqrt(sites) * (self.usual or 0.0)

    def _keeps_the_old_value(self, size: float, step: float) -> bool:
        overlap = (size * size + self.size * self.size - step * step) / 2
        return math.isfinite(overlap) and (not self.size or overlap >= _KEPT * self.size * self.size)


def surge_from(recent: Sequence[float]) -> float:
    """A coarse codec may lose most of a step until later rounds, which is harmless only if they are about as large."""
    return _SURGE * statistics.median_low(recent) if recent else math.inf


def with_step(recent: Sequence[float], step: float) -> list[float]:
    return [*recent, step][-_RECENT:] if step else list(recent)


def is_borne_out(doubt: float, pace: float) -> bool:
    """Whether the global model has moved as if it had taken an update of this norm."""
    return doubt <= 2 * pace


def most_owed(bits: float) -> float:
    """In updates, about three times the residual that a coarse codec settles at when every update is the same."""
    lost = 2 ** (-0.75 * bits)
    return max(3 * lost / (1 - lost), 1.0)


def last_bits(bits: float, rounds: int) -> float:
    """The rate of a job's last upload, which no later round mends. It adds at most a tenth to the job's mean rate."""
    return min(bits * min(1 + (rounds - 1) / 5, 3), MOST_BITS)


def lands_on_zero(difference: Readable, form: Form, base: Readable, base_form: Form) -> bool:
    """Whether, by a sample, a `WEIGHT_DIFF` masks its tensor or leaves it with no negative value.

    The server adds it to the exact tensor, and not to this base, so it is right only once the two are equal.
    """
    old = _sample(base, base_form)
    with np.errstate(all="ignore"):
        new = old + _sample(difference, form)
    return bool(np.mean((new == 0) & (old != 0)) > _MASKED_SHARE or new.min() >= 0 < new.max())


def _sample(source: Readable, form: Form) -> Values:
    stride = max(form.count // _SAMPLE_RUNS, _RUN_VALUES)
    runs = [source.read(at * form.width, min(n, _RUN_VALUES) * form.width) for at, n in spans(form.count, stride)]
    return as_float32(np.concatenate(runs), form.element)


def _cosine(first: Values, second: Values | None) -> float:
    if second is None:
        return 0.0
    a, b = first.astype(np.float64), second.astype(np.float64)
    return float(a @ b) / (math.sqrt(float(a @ a) * float(b @ b)) or 1.0)
