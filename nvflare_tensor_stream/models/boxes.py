"""The part of a tensor that one rank holds, and the pieces in which such a part is moved."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..errors import ConfigError
from ..tensors.spec import is_sharded

MOST_PIECE_VALUES = 1 << 22


class Box(NamedTuple):
    """A block of a tensor."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> Box:
        """Returns the block that this rank holds: its shard of a `DTensor`, or all of a plain tensor."""
        if not is_sharded(tensor):
            return cls((0,) * tensor.ndim, tuple(tensor.shape))
        if any(placement.is_partial() for placement in tensor.placements):
            raise ConfigError("the model has a DTensor with a Partial placement; redistribute it first")
        (chunk,) = tensor.__create_chunk_list__()  # the call that torch's distributed checkpoints use
        return cls(tuple(chunk.offsets), tuple(chunk.sizes))

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    def within(self, outer: Box | None = None) -> tuple[slice, ...]:
        """Returns the slices that select this block from the whole tensor, or from an `outer` block that holds it."""
        origin = outer.starts if outer else (0,) * len(self.starts)
        return tuple(slice(a - o, a - o + n) for a, n, o in zip(self.starts, self.shape, origin, strict=True))

    def pieces(self) -> Iterator[Box]:
        """Yields blocks of at most `MOST_PIECE_VALUES` that together are this one."""
        if self.count <= MOST_PIECE_VALUES:
            yield from [self] if self.count else []
            return
        axis = next(axis for axis, length in enumerate(self.shape) if length > 1)
        length = self.shape[axis]
        step = max(MOST_PIECE_VALUES // (self.count // length), 1)
        for first in range(0, length, step):
            starts = _with(self.starts, axis, self.starts[axis] + first)
            yield from Box(starts, _with(self.shape, axis, min(step, length - first))).pieces()

    def run_in(self, shape: tuple[int, ...]) -> int | None:
        """Returns where this block starts in the flattened tensor, or None unless its values are contiguous there."""
        axis = next((axis for axis, length in enumerate(self.shape) if length > 1), len(shape))
        if self.shape[axis + 1 :] != shape[axis + 1 :]:
            return None
        return sum(start * math.prod(shape[axis + 1 :]) for axis, start in enumerate(self.starts))


def held(tensor: Any) -> Any:
    """Returns the values that this rank holds. They share the tensor's memory."""
    with torch.no_grad():
        return (tensor.to_local() if is_sharded(tensor) else tensor).detach()


def _with(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
