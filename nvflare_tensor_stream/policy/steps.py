"""Decides whether a step is ordinary training, which any lossy codec may carry. All sizes are Euclidean norms.

A codec loses a share of a step. That is harmless if the step is small beside its tensor, or is no more than that
tensor's usual step, as when it is trained from scratch. A step that is somewhat larger travels in `mxint8`, which loses
under a hundredth of it. Any other is a jump, and travels exactly.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..codecs.base import Form, Readable, Values, spans
from ..codecs.differences import as_float32
from ..wire.records import Reason, Terms

# A step up to this share of its tensor is always ordinary.
_SMALL = 1 / 8
# A larger step of the global model may be this many times the one before.
_FASTER = 4
# Such a step must also keep this share of the old value, which a new model or a rollback does not.
_KEPT = 0.75
# A step may not undo a large step just before it. Steps between models that take turns have a cosine of -0.5 or less.
_UNDOING = -0.35
# The steps of N sites that agree on nothing are each √N times their mean. A site may go this many times as far.
_SPREAD = 3
# mxint8 carries a step of this many times the limit with less error than mxfp4 has at the limit.
_FINER = 8
# Until a tensor has a usual step, mxint8 carries a step of this many times the tensor, as a young adapter takes.
_FIRST = 3
_SAMPLE_RUNS, _RUN_VALUES = 8, 512
# A difference that zeroes over this share of the values is a mask. Rounding alone zeroes far fewer, even in bf16.
_MASKED_SHARE = 1 / 64


class Trend(NamedTuple):
    """How a tensor of the global model has been moving. Only the server has it."""

    sketch: Values
    step: float = 0.0  # the size of the last step
    kind: Reason = Reason.JUMP  # CODED if the last step was ordinary, and else LARGE or JUMP
    usual: float | None = None  # the size of the tensor's step in ordinary training, once there has been one
    direction: Values | None = None  # the sketch of the last step, unless it was ordinary

    def after(self, sketch: Values) -> Trend:
        """Returns the trend once the tensor has moved to the value that has this sketch."""
        with np.errstate(all="ignore"):
            change = sketch - self.sketch
            old, new, step = norm(self.sketch), norm(sketch), norm(change)
            if step <= _SMALL * min(old, new) < math.inf:
                return Trend(sketch, step, Reason.CODED, step)
            keeps_the_old_value = _dot(sketch, self.sketch) >= _KEPT * old * old
            undoes = self.direction is not None and _dot(change, self.direction) < _UNDOING * step * norm(
                self.direction
            )
        if undoes or not (keeps_the_old_value and step < math.inf):
            # A usual step that is large for the new value is forgotten, since this may roll back a model that diverged.
            return Trend(sketch, step, Reason.JUMP, self.usual if (self.usual or 0) <= _SMALL * new else None, change)
        most = math.inf if self.usual is None else max(_SMALL * old, _FASTER * self.usual)
        if step <= most < math.inf:
            return Trend(sketch, step, Reason.CODED, step)
        kind = Reason.LARGE if step <= self._most_for_mxint8(_FASTER) else Reason.JUMP
        return Trend(sketch, step, kind, min(step, most), change)

    def terms(self, sites: int) -> Terms:
        """Returns the limits on a site's step, which come from how the global model moves.

        A site's own history would say nothing: a personal layer, or a mask that cancels between sites, makes as large a
        step in each round. But the global model does not move with that step.
        """
        size, spread = norm(self.sketch), _SPREAD * math.sqrt(sites)
        if not size < math.inf:
            return Terms()
        most = max(_SMALL * size, spread * self.step if self.kind == Reason.CODED else 0.0)
        return Terms(most, max(most, self._most_for_mxint8(spread)))

    def _most_for_mxint8(self, usual_steps: float) -> float:
        if not (size := norm(self.sketch)):
            return math.inf  # a tensor that starts at zero has nothing to be judged by
        return _FIRST * size if self.usual is None else _FINER * usual_steps * self.usual


def kind_of_step(step: float, terms: Terms) -> Reason:
    """Returns CODED, LARGE or JUMP for a site's step of this size, by the limits in `terms`."""
    return Reason.CODED if step <= terms.most_step else Reason.LARGE if step <= terms.most_large_step else Reason.JUMP


def norm(sketch: Values) -> float:
    return math.sqrt(_dot(sketch, sketch))


def lands_on_zero(difference: Readable, form: Form, base: Readable, base_form: Form) -> bool:
    """Tells whether, by a sample, a `WEIGHT_DIFF` masks its tensor or leaves it with no negative value.

    The server adds the difference to its exact tensor, so the sum is right only once that tensor equals this base.
    """
    old = _sample(base, base_form)
    with np.errstate(all="ignore"):
        new = old + _sample(difference, form)
    return bool(np.mean((new == 0) & (old != 0)) > _MASKED_SHARE or new.min() >= 0 < new.max())


def _sample(source: Readable, form: Form) -> Values:
    stride = max(form.count // _SAMPLE_RUNS, _RUN_VALUES)
    runs = [source.read(at * form.width, min(n, _RUN_VALUES) * form.width) for at, n in spans(form.count, stride)]
    return as_float32(np.concatenate(runs), form.element)


def _dot(first: Values, second: Values) -> float:
    return float(first.astype(np.float64) @ second.astype(np.float64))
