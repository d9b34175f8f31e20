"""Turns tensors of any numeric dtype into numbers that can be summed, and back, a piece at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..codecs.base import Bytes, Values
from ..tensors.finite import check_values
from ..tensors.spec import TORCH, Spec, numpy_dtype


def sum_dtype(spec: Spec) -> np.dtype[Any]:
    narrow = spec.dtype.startswith(("float", "bfloat")) and spec.itemsize <= 4
    return np.dtype("f4" if narrow else "c16" if "complex" in spec.dtype else "f8")


def numbers(spec: Spec, data: Bytes, dtype: np.dtype[Any]) -> Values:
    """Returns a piece's values as an array of `dtype`, which may be a view of `data`."""
    if _torch_only(spec):
        values: Values = torch.from_numpy(data.copy()).view(getattr(torch, spec.dtype)).float().numpy()
        return values.astype(dtype, copy=False)
    return data.view(numpy_dtype(spec.dtype)).astype(dtype, copy=False)


def peak(spec: Spec, data: Bytes, dtype: np.dtype[Any]) -> float:
    """Returns a piece's largest magnitude, or NaN if the piece has a NaN."""
    with np.errstate(all="ignore"):
        values = numbers(spec, data, dtype)
        values = np.abs(values) if dtype.kind == "c" else values
        return max(float(values.max()), -float(values.min()))


def check_finite(name: str, spec: Spec, old: Bytes, new: Bytes) -> None:
    """Raises `PayloadError` if the `new` piece has a NaN or an infinity that the `old` one did not have."""
    if not np.isfinite(values := numbers(spec, new, dtype := sum_dtype(spec))).all():
        check_values(name, numbers(spec, old, dtype), values)


def subtract(new_spec: Spec, new: Bytes, old_spec: Spec, old: Bytes, dtype: np.dtype[Any]) -> Values:
    whole = "int" in new_spec.dtype and "int" in old_spec.dtype
    exact = np.dtype(np.int64) if whole else dtype  # fp64 has too few digits for a large counter
    with np.errstate(all="ignore"):
        difference: Values = numbers(new_spec, new, exact) - numbers(old_spec, old, exact)
        return difference.astype(dtype, copy=False)


def moved(spec: Spec, data: Bytes, mean: Values) -> Values:
    """Returns the piece in `data` plus `mean`, not yet rounded to its dtype. May overwrite `mean`."""
    if _torch_only(spec):
        mean += numbers(spec, data, mean.dtype)
        return mean
    old = data.view(numpy_dtype(spec.dtype))
    if old.dtype.kind in "iu":  # added as integers, so that a large counter keeps its last digits
        new: Values = old + np.rint(mean).astype(np.int64).astype(old.dtype)
    else:
        mean += old
        new = mean >= 0.5 if old.dtype.kind == "b" else mean
    return new


def rounded(spec: Spec, values: Values) -> Bytes:
    if _torch_only(spec):
        return torch.from_numpy(values).to(getattr(torch, spec.dtype)).view(torch.uint8).numpy()
    result: Bytes = values.astype(numpy_dtype(spec.dtype), copy=False).view(np.uint8)
    return result


def _torch_only(spec: Spec) -> bool:
    return spec.kind == TORCH and spec.dtype.startswith(("bfloat", "float8"))
