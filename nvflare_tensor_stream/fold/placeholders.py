"""Handles placeholders: values that no sum of differences can hold.

Examples are a mask's infinities, and those of a quantisation observer before it has seen any data.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..codecs.base import Values

# A weighted difference beyond this could overflow the sum.
_LARGEST_TERM = 1e34


def fits(peak: float, weight: float) -> bool:
    """Tells whether values of up to `peak` in magnitude can be summed with this weight, without overflow."""
    return peak * max(weight, 1) < _LARGEST_TERM


def are_sound(old: Values, new: Values, weight: float) -> bool:
    """Tells whether each value can be summed, is left as it was, or takes a placeholder's place."""
    with np.errstate(all="ignore"):
        peaks = np.abs(new) + np.where(_is_placeholder(old), 0, np.abs(old))
        return bool(((peaks * max(weight, 1) < _LARGEST_TERM) | _same(old, new)).all())


def filled(old: Values, mean: Values, results: Iterable[tuple[float, Values]]) -> Values:
    """Returns `mean`, with each placeholder replaced by the mean of the sites that gave it a value, if any did."""
    (at,) = np.nonzero(_is_placeholder(old))
    total, weights = np.zeros(len(at), np.result_type(old, np.float64)), np.zeros(len(at))
    for weight, values in results:
        given = ~_same(old[at], values[at])
        total[given] += weight * values[at][given]
        weights[given] += weight
    mean[at] = np.divide(total, weights, out=old[at].astype(total.dtype), where=weights > 0)
    return mean


def _is_placeholder(values: Values) -> Values:
    return ~(np.abs(values) < _LARGEST_TERM)


def _same(old: Values, new: Values) -> Values:
    return (old == new) | (np.isnan(old) & np.isnan(new))
