"""Puts MX tensors into a flat dict of ordinary tensors, which any NVFlare exchange format carries, and back.

An `MXTensor` becomes one uint8 tensor under a key such as "fc.weight#mxfp4:float32:256x64". A nested dict would not
do: NVFlare's conversion to NumPy drops what is not a tensor. Nor would the plain name: that conversion reshapes the
next global model to the shapes that were last sent under the same names.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .formats import block_count, get_dtype, get_format, packed_size
from .tensor import MXTensor, checked_shape

_LABEL = re.compile(r"(mx\w*):(\w*):([^:]*)")
_SHAPE = re.compile(r"([0-9]{1,18}(x[0-9]{1,18}){0,63})?")


def to_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each `MXTensor` by its bytes on the CPU. Other values stay as they are."""
    flat = {}
    for name, value in params.items():
        if isinstance(value, MXTensor):
            label = f"{value.format}:{str(value.dtype).removeprefix('torch.')}:{'x'.join(map(str, value.shape))}"
            flat[f"{name}#{label}"] = torch.cat((value.elements.reshape(-1), value.scales)).cpu()
        else:
            flat[name] = value
    return flat


def from_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `to_params`. It is safe on untrusted input, and accepts bytes that became NumPy arrays."""
    restored = {}
    for key, value in params.items():
        name, mark, label = key.rpartition("#") if isinstance(key, str) else ("", "", "")
        if mark and (fields := _LABEL.fullmatch(label)):
            try:
                key, value = name, _restore(value, *fields.groups())
            except ValueError as error:
                raise ValueError(f"tensor {name!r:.200}: {error}") from None
        if key in restored:
            raise ValueError(f"tensor {key!r:.200} is there twice")
        restored[key] = value
    return restored


def _restore(packed: Any, format: str, dtype: str, sizes: str) -> MXTensor:
    spec, kind = get_format(format), get_dtype(dtype)
    if not _SHAPE.fullmatch(sizes):
        raise ValueError(f"{sizes!r:.60} is not a shape such as 256x64")
    shape = checked_shape([int(size) for size in sizes.split("x") if size])
    if isinstance(packed, np.ndarray) and packed.dtype == np.uint8:
        packed = torch.from_numpy(np.require(packed, requirements=("C", "W")))
    size, blocks = packed_size(format, shape.numel()), block_count(shape.numel())
    if not isinstance(packed, torch.Tensor) or packed.dtype != torch.uint8 or packed.shape != (size,):
        found = f"{packed.dtype} of shape {tuple(packed.shape)}" if hasattr(packed, "shape") else type(packed).__name__
        raise ValueError(f"{spec.name} data of shape {tuple(shape)} is a row of {size} bytes, not {found}")
    elements, scales = packed.split((size - blocks, blocks))
    return MXTensor(spec.name, shape, getattr(torch, kind.name), elements.reshape(blocks, spec.block_bytes), scales)
