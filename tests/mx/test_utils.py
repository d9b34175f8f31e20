import logging
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nvflare_tensor_stream import mx

from .samples import seeded, seeds


def test_nibble_order():
    pair = torch.tensor([1, 2], dtype=torch.uint8)
    assert mx.pack_uint4(pair).tolist() == [0x12]
    assert mx.pack_uint4(pair, low_first=True).tolist() == [0x21]
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6] * 4)
    assert mx.unpack_uint4(mx.quantize(values).elements, low_first=True).tolist() == [list(range(8)) * 4]


@seeded
@given(seed=seeds, shape=st.lists(st.integers(0, 4), min_size=1, max_size=4), dim=st.integers(-4, 3), low=st.booleans())
def test_neighbours_along_any_dimension_share_a_byte(seed, shape, dim, low):
    dim = dim % len(shape) - (len(shape) if dim < 0 else 0)
    size = mx.tensor_size_fp4x2_to_hp(shape, dim)
    data = np.random.default_rng(seed).integers(0, 16, size, np.uint8)
    first, second = (np.moveaxis(np.moveaxis(data, dim, 0)[start::2], 0, dim) for start in (0, 1))
    packed = mx.pack_uint4(torch.from_numpy(data), dim, low_first=low)
    assert list(packed.shape) == mx.tensor_size_hp_to_fp4x2(size, dim) == shape
    np.testing.assert_array_equal(packed, first + 16 * second if low else 16 * first + second)
    np.testing.assert_array_equal(mx.unpack_uint4(packed, dim, low_first=low), data)


def test_an_odd_size_is_rounded_up_but_cannot_be_packed():
    assert mx.tensor_size_hp_to_fp4x2(torch.Size([3, 5]), -1) == [3, 3]
    with pytest.raises(AssertionError, match="odd length 3") as raised:
        mx.pack_uint4(torch.zeros(3, 2, dtype=torch.uint8), 0)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("data", "dim", "message"),
    [([1, 16], 0, "there is a 16"), ([-1, 1], 0, "there is a -1"), ([1.0, 2.0], 0, "integers"), ([1, 2], 1, "no dim")],
)
def test_what_cannot_be_packed_is_refused(data, dim, message):
    with pytest.raises(ValueError, match=message):
        mx.pack_uint4(torch.tensor(data), dim)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, -2), (0.1, 0.7), (-60000, 60000)])
def test_samples_are_uniform_and_below_the_upper_bound(dtype, low, high):
    mx.set_seed(0)
    samples = mx.get_uniform_random_number(low, high, (200, 200), dtype)
    assert (samples.dtype, samples.shape) == (dtype, (200, 200))
    assert low <= samples.min().item() and samples.max().item() < high
    assert samples.double().histc(4, low, high).tolist() == pytest.approx([10_000] * 4, rel=0.05)


def test_each_value_of_a_coarse_dtype_is_equally_likely():
    mx.set_seed(0)
    values, counts = mx.get_uniform_random_number(256, 262, (9000,), torch.bfloat16).unique(return_counts=True)
    assert values.tolist() == [256, 258, 260] and counts.tolist() == pytest.approx([3000] * 3, rel=0.06)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(1, 1, torch.float32), (0, 1e6, torch.float16), (256.5, 257, torch.bfloat16), (0, 9, torch.int32)],
)
def test_an_impossible_range_is_refused(low, high, dtype):
    with pytest.raises(ValueError, match=str(dtype)):
        mx.get_uniform_random_number(low, high, (2,), dtype)


def test_one_seed_sets_three_generators():
    def draw(seed):
        mx.set_seed(seed)
        return np.array([random.random(), np.random.rand(), torch.rand(1).item()])

    assert (draw(1) == draw(np.int64(1))).all() and (draw(1) != draw(2**40)).all()


def test_a_logger_prints_each_line_once_in_the_latest_format(capsys, caplog):
    own = logging.NullHandler()
    mx.get_logger("mx test").addHandler(own)
    logger = mx.get_logger("mx test", "%(name)s: %(message)s")
    logger.info("one")
    assert capsys.readouterr().err == "mx test: one\n" and own in logger.handlers
    caplog.clear()
    mx.get_logger("mx test", console_output=False).info("two")
    assert capsys.readouterr().err == "" and caplog.messages == ["two"]
