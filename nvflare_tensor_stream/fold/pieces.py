"""The mean's arithmetic, for one piece of one tensor."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..codecs.base import FLOATS, Bytes, Values
from ..errors import PayloadError
from ..scratch.snapshots import same_bytes
from ..tensors.facts import is_zero
from ..tensors.spec import Spec
from ..transfer.server.results import Packed
from . import arithmetic, placeholders
from .optimizers import OptimizerStep
from .placeholders import fits
from .samples import Window
from .slots import Piece, Slot, Term

# A value that shrinks to this share of its old size is lost in the rounding of a sum of differences.
_CANCELLED = 2.0**-19


def changed_names(batch: list[tuple[tuple[str, Slot, Term], Piece]]) -> tuple[set[tuple[str, str]], set[str]]:
    """Returns the (tensor, site) pairs with a change, and the tensors with a placeholder in a changed piece.

    Raises `PayloadError` for a value that cannot be summed. A value that is left as it was may be anything.
    """
    changed, unsettled = set(), set()
    for (name, slot, term), piece in batch:
        data, spec, dtype = term.tensor.read(*piece), term.tensor.spec, arithmetic.sum_dtype(slot.current.spec)
        old = None if term.is_difference else slot.current.read(*piece)
        if _is_unchanged(term, data, slot.current.spec, old):
            continue
        if "float4" in spec.dtype + slot.current.spec.dtype:
            raise PayloadError(f"{name!r} has changed, and fp4 values cannot be averaged; train it in a wider dtype")
        changed.add((name, term.site))
        before = 0 if old is None else arithmetic.peak(slot.current.spec, old, dtype)
        if fits(arithmetic.peak(spec, data, dtype) + before, term.weight):
            continue
        if old is None or not placeholders.are_sound(
            arithmetic.numbers(slot.current.spec, old, dtype), arithmetic.numbers(spec, data, dtype), term.weight
        ):
            raise PayloadError(f"{name!r} has a value that is not finite, or too large to sum")
        unsettled.add(name)
    return changed, unsettled


def _is_unchanged(term: Term, data: Bytes, spec: Spec, old: Bytes | None) -> bool:
    return is_zero(data) if old is None else term.tensor.spec.dtype == spec.dtype and same_bytes(data, old)


def folded(slot: Slot, old: Bytes, first: int, count: int, window: Window) -> Values | None:
    """Returns the mean of a piece, or None if no site changed it."""
    if not slot.terms:
        return None
    spec, (total, moved, exact) = slot.current.spec, _mean_change(slot, old, first, count, window)
    if not moved:
        return None
    if exact and "float" in spec.dtype:
        old = _mend_cancelled(slot, old, total, first, count)
    return arithmetic.moved(spec, old, total)


def settled(slot: Slot, old: Bytes, first: int, count: int, window: Window) -> Values | None:
    """Returns what `folded` does, but with each placeholder replaced by the mean of the values that sites gave it."""
    with np.errstate(all="ignore"):
        if (mean := folded(slot, old, first, count, window)) is None:
            return None
        whole = ((term.weight, term.tensor) for term in slot.terms if not term.is_difference)
        results = ((weight, arithmetic.numbers(it.spec, it.read(first, count), mean.dtype)) for weight, it in whole)
        return placeholders.filled(arithmetic.numbers(slot.current.spec, old, mean.dtype), mean, results)


def optimized(
    name: str, slot: Slot, step: OptimizerStep, old: Bytes, first: int, count: int, window: Window
) -> Values | None:
    change = _mean_change(slot, old, first, count, window)[0]
    return step.apply(name, first, arithmetic.numbers(slot.current.spec, old, change.dtype), change)


def can_overflow(slot: Slot) -> bool:
    """Tells whether the mean could leave the dtype's range. A mean of finite values in that same dtype cannot."""
    dtype = slot.current.spec.dtype
    return "float" in dtype and any(term.is_difference or term.tensor.spec.dtype != dtype for term in slot.terms)


def is_moved(slot: Slot, pieces: Iterable[Piece]) -> bool:
    """Tells whether any site changed a value in these pieces. Usually only the first piece has to be read."""
    changes = (_change(slot, term, slot.current.read(*piece), *piece) for piece in pieces for term in slot.terms)
    return any(change is not None and change.any() for change in changes)


def _mean_change(slot: Slot, old: Bytes, first: int, count: int, window: Window) -> tuple[Values, bool, bool]:
    """Returns the sites' mean minus the global model, whether any site changed the piece, and whether all could cancel.

    A result could cancel a weight, taking it to zero, unless it is lossy and has no mask. Each site's change is also
    sampled, through `window`.
    """
    total, moved, could_cancel = np.zeros(count, arithmetic.sum_dtype(slot.current.spec)), False, True
    for term in slot.terms:
        sampled, sample = window(term.site)
        if packed := _packed_difference(slot, term):
            # A packed difference is decoded straight into the sum. To sample it, the sum so far is set aside at the
            # sampled places.
            others, total[sampled] = total[sampled].copy(), 0
            masked = _add_packed(slot, term, packed, old, first, total)
            sample[:] = total[sampled] / term.weight
            total[sampled] += others
            moved, could_cancel = True, could_cancel and masked
        elif (change := _change(slot, term, old, first, count)) is not None:
            total += change * term.weight
            moved = True
            if sample.size:
                with np.errstate(over="ignore"):
                    sample[:] = change[sampled]
    total /= slot.weight
    return total, moved, could_cancel


def _mend_cancelled(slot: Slot, old: Bytes, total: Values, first: int, count: int) -> Bytes:
    """Recomputes the mean where the sites took a weight to zero, or nearly, and returns the base to add `total` to.

    At such a place, the global value plus the mean difference may leave a trace of either sign. So there `total`
    becomes the mean of the values themselves, and the base is zero.
    """
    spec = slot.current.spec
    before = arithmetic.numbers(spec, old, total.dtype)
    with np.errstate(all="ignore"):
        (at,) = np.nonzero(np.abs(before + total) < _CANCELLED * np.abs(before))
    if not len(at):
        return old
    start, mean, covered = before[at].astype(np.float64), np.zeros(len(at)), 0.0
    for term in slot.terms:
        values = arithmetic.numbers(term.tensor.spec, term.tensor.read(first, count), total.dtype)[at]
        mean += term.weight * (values + (start if term.is_difference else np.zeros(len(at))))
        covered += term.weight
    total[at] = (mean + (slot.weight - covered) * start) / slot.weight
    base = old.copy()
    base.reshape(count, spec.itemsize)[at] = 0
    return base


def _packed_difference(slot: Slot, term: Term) -> Packed | None:
    """Returns a result's lossy frames, if they are its difference from a global tensor that is summed in fp32."""
    data, bases = term.tensor.data, [None] if term.is_difference else [slot.current.data, *slot.twins]
    narrow = slot.current.spec.dtype in FLOATS
    return data if narrow and isinstance(data, Packed) and data.lossy and data.base in bases else None


def _add_packed(slot: Slot, term: Term, packed: Packed, old: Bytes, first: int, total: Values) -> bool:
    """Adds a piece of a result to `total` straight from its frame, and tells whether the frame has a mask.

    Rounding each result to bf16 or fp16 first would drop whatever part of it is under half of a weight's last place.
    """
    zeroed = packed.add_difference(first * term.tensor.spec.itemsize, term.weight, total)
    if zeroed is not None and not term.is_difference:
        spec = slot.current.spec
        before = old.view(f"<u{spec.itemsize}")[zeroed].view(np.uint8)
        total[zeroed] -= term.weight * arithmetic.numbers(spec, before, total.dtype)
    return zeroed is not None


def _change(slot: Slot, term: Term, old: Bytes, first: int, count: int) -> Values | None:
    """Returns one result's difference from the global model in one piece, or None if there is none."""
    tensor, spec = term.tensor, slot.current.spec
    data, dtype = tensor.read(first, count), arithmetic.sum_dtype(spec)
    if _is_unchanged(term, data, spec, None if term.is_difference else old):
        return None
    with np.errstate(all="ignore"):
        if term.is_difference:
            return arithmetic.numbers(tensor.spec, data, dtype)
        return arithmetic.subtract(tensor.spec, data, spec, old, dtype)
