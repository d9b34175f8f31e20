"""Nibble packing, sampling, seeding and logging, under the names and arguments of `torchmx.utils`."""

from __future__ import annotations

import logging
import math
import operator
import random
from collections.abc import Sequence

import numpy as np
import torch

_CONSOLE = "nvflare_tensor_stream.console"


class OddLengthError(AssertionError, ValueError):
    """A `ValueError` that code written for torchmx, which asserts, also catches."""


def pack_uint4(
    uint8_data: torch.Tensor, packing_dim: int = -1, *, low_first: bool = False, check: bool = True
) -> torch.Tensor:
    """Puts two values of 0 to 15 in each byte along `packing_dim`, the first in the high nibble.

    `low_first` gives the other order, that of `MXTensor`, torchao and `torch.float4_e2m1fn_x2`. Without `check` the
    values' range is not checked, which on a GPU saves waiting for the device.
    """
    if check:
        _check_integers(uint8_data, 15)
    dim = _dimension(packing_dim, uint8_data.ndim)
    if uint8_data.shape[dim] % 2:
        raise OddLengthError(f"dimension {packing_dim} has the odd length {uint8_data.shape[dim]}; pad it by one")
    pairs = tensor_size_hp_to_fp4x2(uint8_data.shape, dim)[dim]
    first, second = uint8_data.to(torch.uint8).unflatten(dim, (pairs, 2)).unbind(dim + 1)
    return (first | (second << 4) if low_first else (first << 4) | second).contiguous()


def unpack_uint4(uint8_data: torch.Tensor, packing_dim: int = -1, *, low_first: bool = False) -> torch.Tensor:
    """Undoes `pack_uint4`, given the same `packing_dim` and `low_first`."""
    _check_integers(uint8_data, 255)
    dim = _dimension(packing_dim, uint8_data.ndim)
    packed = uint8_data.to(torch.uint8)
    high, low = packed >> 4, packed & 15
    pairs = torch.stack((low, high) if low_first else (high, low), dim + 1)
    return pairs.reshape(tensor_size_fp4x2_to_hp(packed.shape, dim))


def tensor_size_hp_to_fp4x2(orig_size: Sequence[int], packing_dim: int) -> list[int]:
    """Returns the size after packing: `packing_dim` is halved, and rounded up."""
    size = list(orig_size)
    dim = _dimension(packing_dim, len(size))
    size[dim] = (size[dim] + 1) // 2
    return size


def tensor_size_fp4x2_to_hp(orig_size: Sequence[int], unpacking_dim: int) -> list[int]:
    """Returns the size after unpacking: `unpacking_dim` is doubled."""
    size = list(orig_size)
    size[_dimension(unpacking_dim, len(size))] *= 2
    return size


def get_uniform_random_number(
    min_val: float, max_val: float, shape: int | Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Returns a tensor of random values, uniform on [min_val, max_val) however coarse `dtype` is."""
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
        raise ValueError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype}")
    limit = torch.finfo(dtype).max
    if not -limit <= min_val < max_val <= limit:
        raise ValueError(f"min_val must be below max_val, both within {dtype}'s range; got {min_val} and {max_val}")
    lowest = -_round_down(torch.tensor(-min_val, dtype=torch.float64), dtype)
    highest = _round_down(torch.tensor(math.nextafter(max_val, -math.inf), dtype=torch.float64), dtype)
    if lowest > highest:
        raise ValueError(f"{dtype} has no value in [{min_val}, {max_val})")
    share = torch.rand(shape, dtype=torch.float64)
    return _round_down(float(min_val) * (1 - share) + float(max_val) * share, dtype).clamp(lowest, highest)


def set_seed(seed: int) -> None:
    """Seeds `random`, NumPy, and torch on every device."""
    seed = operator.index(seed)
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def get_logger(
    logger_name: str = "TORCHMX",
    format_string: str = "%(asctime)s - %(name)s - %(levelname)s - %(message)s",
    console_output: bool = True,
) -> logging.Logger:
    """Returns a logger that prints each line once, to stderr, in `format_string`. The latest call for a name decides.

    Without `console_output`, lines go to the root logger's handlers instead: in an NVFlare job, the site's log.
    """
    formatter = logging.Formatter(format_string)
    logger = logging.getLogger(logger_name)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    handlers = [handler for handler in logger.handlers if handler.name != _CONSOLE]
    if console_output:
        handlers.append(logging.StreamHandler())
        handlers[-1].name = _CONSOLE
        handlers[-1].setFormatter(formatter)
    # The handlers are set in one assignment, so that threads asking at once still leave a single console handler.
    logger.handlers = handlers
    logger.propagate = not console_output
    return logger


def _round_down(exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    nearest = exact.to(dtype)
    return torch.where(nearest.double() > exact, nearest.nextafter(nearest.new_tensor(-math.inf)), nearest)


def _dimension(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise ValueError(f"there is no dimension {dim} in a shape of {ndim} dimensions")
    return dim % ndim


def _check_integers(data: torch.Tensor, largest: int) -> None:
    if not isinstance(data, torch.Tensor) or data.is_floating_point() or data.is_complex():
        raise ValueError(f"expected a tensor of integers, not {getattr(data, 'dtype', '')} {type(data).__name__}")
    if data.numel() and not (data.dtype == torch.uint8 and largest == 255):
        low, high = (int(end) for end in data.aminmax())
        if low < 0 or high > largest:
            raise ValueError(f"values must be from 0 to {largest}, but there is a {low if low < 0 else high}")
