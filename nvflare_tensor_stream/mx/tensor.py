"""Defines `quantize`, which packs a torch tensor in an MX format, and its result, `MXTensor`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from . import torch_ops
from .formats import BLOCK, Dtype, block_count, check_rule, get_dtype, get_format

_MAX_DIMENSIONS = 64
# At most this many values are copied at once from a tensor that is not contiguous.
_PIECE = 1 << 18


@dataclass(frozen=True, eq=False)
class MXTensor:
    """A tensor in an MX format. `elements` has a row of bytes for each block, and `scales` an E8M0 byte."""

    format: str
    shape: torch.Size
    dtype: torch.dtype
    elements: torch.Tensor = field(repr=False)
    scales: torch.Tensor = field(repr=False)

    def __post_init__(self) -> None:
        spec = get_format(self.format)
        _kind(self.dtype)
        object.__setattr__(self, "format", spec.name)
        object.__setattr__(self, "shape", checked_shape(self.shape))
        blocks = block_count(self.shape.numel())
        for name, shape in (("elements", (blocks, spec.block_bytes)), ("scales", (blocks,))):
            part = getattr(self, name)
            if not isinstance(part, torch.Tensor) or part.dtype != torch.uint8 or part.shape != shape:
                raise ValueError(
                    f"{spec.name} data of shape {tuple(self.shape)} needs {name} that are a uint8 tensor of shape "
                    f"{shape}, not {_describe(part)}"
                )
        if self.elements.device != self.scales.device:
            raise ValueError(f"the elements are on {self.elements.device} but the scales on {self.scales.device}")

    @property
    def nbytes(self) -> int:
        return self.elements.numel() + self.scales.numel()

    @property
    def device(self) -> torch.device:
        return self.scales.device

    def to(self, device: torch.device | str) -> MXTensor:
        device = torch.device(device)
        return replace(self, elements=self.elements.to(device), scales=self.scales.to(device))

    def dequantize(
        self, dtype: torch.dtype | None = None, *, out: torch.Tensor | None = None, kernels: bool = True
    ) -> torch.Tensor:
        """Returns the values, in the original dtype unless another is given. Passing `out` saves an allocation."""
        if out is None:
            out = _empty(self.shape, dtype or self.dtype, self.device)
        elif (out.shape, out.device, out.dtype) != (self.shape, self.device, dtype or out.dtype):
            raise ValueError(
                f"out must be a {dtype or 'float'} tensor of shape {tuple(self.shape)} on {self.device}, "
                f"not {_describe(out)} on {out.device}"
            )
        elif not out.is_contiguous():
            raise ValueError("out must be contiguous")
        kind, flat = _kind(out.dtype), out.detach().view(-1)
        if self.device.type != "cpu" or not kernels:
            torch_ops.decode(get_format(self.format), self.elements, self.scales, flat)
        elif flat.numel():
            from .kernels import decode

            decode(self.format, kind.name, _bytes(self.elements), _bytes(self.scales), _bytes(flat))
        return out


def quantize(
    tensor: torch.Tensor, format: str = "mxfp4", *, scale_rule: str = "floor", kernels: bool = True
) -> MXTensor:
    """Packs a float32, bfloat16 or float16 tensor on its own device, in blocks of 32 along the flattened tensor.

    `scale_rule` is "floor", the OCP specification's, or "best", which doubles a block's scale if that loses less.
    Without `kernels`, a CPU packs with the torch operations of any other device, and nothing is compiled.
    """
    spec = get_format(format)
    check_rule(scale_rule)
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        raise ValueError(f"quantize needs a dense torch.Tensor, not {getattr(tensor, 'layout', _describe(tensor))}")
    kind, blocks = _kind(tensor.dtype), block_count(tensor.numel())
    elements = _empty((blocks, spec.block_bytes), torch.uint8, tensor.device)
    scales = _empty((blocks,), torch.uint8, tensor.device)
    start = 0
    for piece in _pieces(tensor.detach()):
        stop = start + block_count(piece.numel())
        if tensor.device.type == "cpu" and kernels:
            from .kernels import encode

            parts = _bytes(elements[start:stop]), _bytes(scales[start:stop])
            encode(spec.name, kind.name, _bytes(piece), *parts, scale_rule)
        else:
            torch_ops.encode(spec, kind, piece, elements[start:stop], scales[start:stop], scale_rule)
        start = stop
    return MXTensor(spec.name, tensor.shape, tensor.dtype, elements, scales)


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields the flattened tensor in order, in whole blocks until the last piece, without copying all of it."""
    rest = None
    for run in _runs(tensor):
        run = run if rest is None else torch.cat((rest, run))
        spare = run.numel() % BLOCK
        rest = run[-spare:] if spare else None
        if run.numel() > spare:
            yield run[:-spare] if spare else run
    if rest is not None:
        yield rest


def _runs(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.is_contiguous() or tensor.numel() <= _PIECE:
        yield tensor.resolve_neg().reshape(-1)
    else:
        rows = _PIECE // tensor[0].numel()
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _runs(part)


def _kind(dtype: torch.dtype) -> Dtype:
    return get_dtype(str(dtype).removeprefix("torch."))


def checked_shape(shape: Any) -> torch.Size:
    if not (
        isinstance(shape, list | tuple)
        and len(shape) <= _MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in shape)
    ):
        raise ValueError(f"a shape is a list of at most {_MAX_DIMENSIONS} whole numbers, not {shape!r:.60}")
    # Zeros count as ones, because torch's strides overflow even when a tensor is empty.
    if math.prod(max(size, 1) for size in shape) >= 1 << 60:
        raise ValueError(f"the shape {shape!r:.60} is too large for any tensor")
    return torch.Size(shape)


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    nbytes = math.prod(shape) * dtype.itemsize
    if device.type == "cpu" and nbytes >= 4 << 20:
        # NumPy asks the kernel for huge pages at this size and torch does not, which makes the first write much slower.
        return torch.from_numpy(np.empty(nbytes, np.uint8)).view(dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device=device)


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    flat = tensor.contiguous().view(-1)
    # A tensor of one value counts as contiguous whatever its stride, but a view as bytes needs a stride of 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return type(value).__name__
