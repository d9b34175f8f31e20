"""Samples of the sites' updates, from which the server estimates each one's size and direction.

Every site is sampled at the same places, which are evenly spaced through each tensor. A small model is taken whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..checkpoint.ties import Ties
from ..codecs.base import Values
from ..options import matcher
from ..policy.plan import ALWAYS_EXACT
from ..tensors.spec import is_tensor, is_torch

# A model's sample takes about one value in `_ONE_IN`, and aims for between `_FEWEST` and `_MOST` values. Each tensor
# gives about `_OF_A_TENSOR` values or more, or all that it has.
_ONE_IN, _FEWEST, _MOST, _OF_A_TENSOR = 256, 1 << 13, 1 << 16, 64
# A site's direction is remembered as this many sums of its values, with random signs. A cosine is then good to 0.02.
_SUMS = 4096
# Statistics such as BatchNorm's are not trained, and differ between honest sites by more than their updates do.
_is_statistic = matcher(ALWAYS_EXACT)


# A window takes a site's name, and returns `UpdateSamples.window` for the piece that is being folded.
Window = Callable[[str], tuple[slice, Values]]


class _Places(NamedTuple):
    """Which of a tensor's values are sampled, and where they lie in the model's sample."""

    stride: int
    start: int
    stop: int


class Sampling:
    """The places at which a model is sampled. `counts` has the number of values in each of its tensors of floats."""

    def __init__(self, counts: Mapping[str, int], ties: Ties) -> None:
        self.counts = counts
        repeated = {name for names in ties for name in names[1:]}
        counts = {name: n for name, n in counts.items() if n and name not in repeated and not _is_statistic(str(name))}
        total = sum(counts.values())
        wanted = min(max(total // _ONE_IN, _FEWEST), _MOST)
        least = max(wanted // max(len(counts), 1), _OF_A_TENSOR)
        self.places: dict[str, _Places] = {}
        self.length = 0
        for name, count in counts.items():
            stride = max(min(count // least, total // wanted), 1)
            while math.gcd(stride, count) > 1:  # with a common factor, some columns would never be sampled
                stride += 1
            self.places[name] = _Places(stride, self.length, self.length + -(-count // stride))
            self.length = self.places[name].stop
        lengths = np.array([each.stop - each.start for each in self.places.values()], np.int64)
        # With these factors, a sample has about the norm of the whole.
        self.factors = np.repeat(np.sqrt(list(counts.values()) / lengths), lengths)

    def take(self, tensors: Mapping[str, Any], sample: Values) -> Values | None:
        """Writes the tensors' values into `sample`, and returns it. Returns None if none of them is the model's."""
        is_found = False
        for name, (stride, start, stop) in self.places.items():
            if count_floats(tensor := tensors.get(name)) == self.counts[name]:
                values, is_found = _flat(tensor)[::stride], True
                sample[start:stop] = values.float().numpy(force=True) if is_torch(values) else values
        return sample if is_found else None


def count_floats(value: Any) -> int:
    """Returns the number of values in a tensor of floats, and 0 for anything else."""
    name = str(value.dtype) if is_tensor(value) else ""
    return math.prod(value.shape) if "float" in name and "float4" not in name else 0


def _flat(tensor: Any) -> Any:
    """Returns a tensor in one dimension: as an array if that is quicker to read and needs no copy."""
    if is_torch(tensor) and not (tensor.is_cpu and tensor.itemsize >= 4):
        return tensor.reshape(-1)
    return (tensor.numpy(force=True) if is_torch(tensor) else np.asarray(tensor)).reshape(-1)


class UpdateSamples:
    """The sample of each site's update in one round. Threads may fill different pieces at once."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.by_site: dict[str, Values] = {}

    def of(self, site: str) -> Values:
        """Returns a site's sample, which is zero until it is written."""
        if site not in self.by_site:
            self.by_site.setdefault(site, np.zeros(self.sampling.length, np.float32))
        return self.by_site[site]

    @np.errstate(all="ignore")
    def take(self, site: str, tensors: Mapping[str, Any], base: Values) -> None:
        """Samples a result that is in ordinary tensors. Its update is its difference from the sample `base`."""
        if (sample := self.sampling.take(tensors, base.copy())) is not None:
            np.subtract(sample, base, out=self.of(site), where=np.isfinite(base))

    def window(self, name: str, first: int, count: int, site: str) -> tuple[slice, Values]:
        """Returns which values of a tensor's piece are sampled, and the part of the site's sample that takes them."""
        sample = self.of(site)
        if (places := self.sampling.places.get(name)) is None:
            return slice(0), sample[:0]
        stride, start, _ = places
        within = sample[start + -(-first // stride) : start + -(-(first + count) // stride)]
        return slice(-first % stride, None, stride), within


class Bearing(NamedTuple):
    """The size of one site's update, and its cosines. A cosine is None where there is nothing to compare with."""

    norm: float | None = None
    agreement: float | None = None  # the cosine with the weighted mean of the other sites' updates
    likeness: float | None = None  # the plain mean of the cosines with each other site's update
    consistency: float | None = None  # the cosine with the same site's previous update


class Bearings:
    """Compares the updates of each round with one another, and with each site's last."""

    def __init__(self) -> None:
        self._counts: Mapping[str, int] = {}
        self._signs = np.empty(0)
        self._last: dict[str, Values] = {}

    @np.errstate(all="ignore")
    def of(self, samples: UpdateSamples, weights: Mapping[str, float]) -> dict[str, Bearing]:
        """Returns the bearing of each site in `weights` that has a finite sample."""
        sampling = samples.sampling
        if sampling.counts != self._counts:
            self._counts, self._last = sampling.counts, {}
            self._signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), sampling.length)
        norms, mean, directions = {}, np.zeros(sampling.length), np.zeros(sampling.length)
        for site in sorted(weights.keys() & samples.by_site.keys()):
            update = samples.by_site[site] * sampling.factors
            if (norm := math.sqrt(_dot(update, update))) < math.inf:
                norms[site] = norm
                mean += weights[site] * update
                directions += update / (norm or 1)
        bearings, others = {}, sum(map(bool, norms.values())) - 1
        for site, norm in norms.items():
            if not norm:
                bearings[site] = Bearing(norm)
                continue
            update = samples.by_site[site] * sampling.factors
            agreement = _cosine(update, mean - weights[site] * update) if others else None
            likeness = (_dot(update, directions) / norm - 1) / others if others else None
            last, self._last[site] = self._last.get(site), _sums(update * self._signs)
            bearings[site] = Bearing(
                norm, agreement, likeness, None if last is None else _cosine(last, self._last[site])
            )
        return bearings


def _sums(values: Values) -> Values:
    whole = len(values) - len(values) % _SUMS
    sums: Values = values[:whole].reshape(-1, _SUMS).sum(0)
    sums[: len(values) - whole] += values[whole:]
    return sums


def _cosine(first: Values, second: Values) -> float | None:
    norms = math.sqrt(_dot(first, first)) * math.sqrt(_dot(second, second))
    return max(-1.0, min(_dot(first, second) / norms, 1.0)) if 0 < norms < math.inf else None


def _dot(first: Values, second: Values) -> float:
    return float(np.einsum("i,i", first, second))  # `dot` would wake the threads of BLAS
