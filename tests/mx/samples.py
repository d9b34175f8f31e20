"""Values that stress the MX arithmetic, and comparison by bits."""

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st

from nvflare_tensor_stream.mx.formats import BLOCK

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
seeds = st.integers(0, 2**32 - 1)


def awkward(seed, count, dtype, special=False):
    """Blocks from all over the dtype's range: smooth ones, ties, raw bit patterns, zeros and the extremes."""
    rng, info = np.random.default_rng(seed), torch.finfo(getattr(torch, dtype))
    shape = (count // BLOCK + 1, BLOCK)
    low, high = np.log2(info.tiny * info.eps), np.log2(info.max)
    sign = rng.choice([-1.0, 1.0], shape)
    kinds = [
        rng.normal(size=shape),
        sign * rng.integers(0, 2 ** rng.integers(1, 10, shape)) * 2.0 ** -rng.integers(0, 3, shape),
        sign * rng.integers(16, 32, shape) * 2.0 ** -rng.integers(0, 40, shape),
        sign * (rng.integers(0, 64, shape) + rng.choice([-1, 0, 1], shape) * info.eps * 32),
        sign * rng.choice([0, 1, 2 - info.eps], shape),
        sign * 0.0,
    ]
    blocks = np.choose(rng.integers(0, len(kinds), (shape[0], 1)), kinds)
    exponents = [
        rng.integers(low - 2, high + 2, shape[0]),
        rng.integers(-8, 8, shape[0]),
        int(high),
        np.log2(info.tiny),
    ]
    blocks = blocks * 2.0 ** np.choose(rng.choice(4, shape[0], p=[0.5, 0.3, 0.1, 0.1]), exponents)[:, None]
    values = np.clip(blocks, info.min, info.max).ravel()[:count]
    if special and count:
        values[rng.integers(0, count, 3)] = np.nan, np.inf, -np.inf
    return torch.from_numpy(values).to(getattr(torch, dtype))


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def floats(tensor):
    return tensor.float().numpy()


def assert_same_bits(actual, expected):
    """Of float32 values. Zeros differ by sign; all NaNs are alike."""
    actual, expected = (np.where(np.isnan(values), np.float32("nan"), values) for values in (actual, expected))
    assert actual.dtype == expected.dtype == np.float32
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
