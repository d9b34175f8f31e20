"""What the loops of `codecs/compact/` compute, in plain NumPy. Tests hold each pair bit-equal."""

from __future__ import annotations

import numpy as np

from nvflare_tensor_stream.codecs.base import Bytes, Values
from nvflare_tensor_stream.codecs.compact.kernels import ESCAPE, HASH_SHIFT, KEPT_BITS, SKIP, SKIPPED, SPREAD, WIDTH


def keys(values: Values) -> Values:
    mixed = np.arange(len(values), dtype=np.uint32) * np.uint32(SPREAD)
    return values.view(np.uint32) & KEPT_BITS | mixed * mixed >> HASH_SHIFT


def pack(values: Values, edge_key: int) -> tuple[Bytes, Bytes, Values, np.float32, np.float32, np.float32]:
    places = np.flatnonzero(keys(values) >= edge_key)
    edge, sizes = np.uint32(edge_key).view(np.float32), np.abs(values[places])
    step = min(edge, np.float32(2.0**126)) * np.float32(WIDTH)
    with np.errstate(over="ignore"):
        above = np.minimum((sizes - edge) * (np.float32(1) / step), ESCAPE + 1).astype(np.int32)
    skips, gaps = np.divmod(np.diff(places, prepend=-1) - 1, SKIPPED)
    tokens = np.full(len(places) + skips.sum(), SKIP, np.uint8)
    tokens[np.cumsum(skips + 1) - 1] = 4 * gaps + 2 * (above > 0) + (values[places] < 0)
    middling = (above > 0) & (above <= ESCAPE)
    one, two = _mean(sizes[above == 0]), _mean(sizes[middling] - (above[middling] - 1).astype(np.float32) * step)
    return tokens, (above[above > 0] - 1).astype(np.uint8), sizes[above > ESCAPE], one, two, step


def unpack(tokens: Bytes, levels: Bytes, exact: Values, one: float, two: float, step: float, out: Values) -> None:
    places = (np.cumsum(np.where(tokens == SKIP, SKIPPED, (tokens >> 2) + 1), dtype=np.int64) - 1)[tokens != SKIP]
    tokens = tokens[tokens != SKIP]
    with np.errstate(over="ignore"):
        large = np.float32(two) + levels * np.float32(step)
    large[levels == ESCAPE] = exact
    sizes = np.full(len(tokens), one, np.float32)
    sizes[tokens & 2 > 0] = large
    out[places] += np.where(tokens & 1, -sizes, sizes)


def product(weights: Values, vectors: Values, scale: float = 1.0) -> Values:
    """`combine`, and with the vectors transposed `project`, for integers."""
    return (weights.astype(np.int64) @ vectors.astype(np.int64)).astype(np.float32) * np.float32(scale)


def _mean(values: Values) -> np.float32:
    """Summed in order."""
    return np.float32(np.cumsum(values, dtype=np.float64)[-1] / len(values) if len(values) else 0)
