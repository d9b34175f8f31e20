"""Describes a model's size in the terms that its costs depend on, and guesses it for a typical transformer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..policy.plan import MIN_LOSSY_VALUES

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8}
ALL_LINEAR = "all-linear"
# A typical transformer has 12 d² parameters in a layer of width d, and a width of 128 times its depth.
_LAYER_SQUARES, _WIDTH_OVER_DEPTH, _TENSORS_A_LAYER = 12, 128, 12
_LARGEST_SHARE = 0.1


class TensorSize(NamedTuple):
    values: int
    dtype: str
    nbytes: int
    names: int = 1  # how many names the tensor has; a tied one has several
    zero: bool = False  # whether the tensor starts as zeros, as half of a LoRA adapter does

    def converted(self, dtype: str | None) -> TensorSize:
        if dtype is None or self.dtype not in DTYPE_BYTES:
            return self
        return self._replace(dtype=dtype, nbytes=self.values * DTYPE_BYTES[dtype])


@dataclass(frozen=True)
class ModelSize:
    """The sizes of the tensors that travel, which are a whole model or an adapter."""

    tensors: Sequence[TensorSize]
    rewritten: bool = False  # the server cannot use its checkpoint where it lies, and writes it out once
    guessed: bool = False  # it is an adapter, and its base was taken to be a typical transformer
    of_transformers: bool = False  # it is a transformers model, so the server has to import that library
    start_bytes: int = 0  # the size of the checkpoint that the server starts from; for an adapter, of its base

    @property
    def values(self) -> int:
        return sum(tensor.values for tensor in self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def named_bytes(self) -> int:
        """The size with a tied tensor counted once for each name, as NVFlare sends it and as a checkpoint has it."""
        return sum(tensor.nbytes * tensor.names for tensor in self.tensors)

    @property
    def dtype(self) -> str:
        counts: Counter[str] = Counter()
        for tensor in self.tensors:
            counts[tensor.dtype] += tensor.values
        return counts.most_common(1)[0][0]

    @property
    def quantisable(self) -> ModelSize:
        """The part that a lossy codec can take."""
        return ModelSize(
            [t for t in self.tensors if DTYPE_BYTES.get(t.dtype) in (2, 4) and t.values >= MIN_LOSSY_VALUES]
        )

    def converted(self, dtype: str | None) -> ModelSize:
        tensors = [tensor.converted(dtype) for tensor in self.tensors]
        return replace(self, tensors=tensors, rewritten=self.rewritten or tensors != list(self.tensors))


def typical_model(values: int, dtype: str) -> ModelSize:
    largest, count = round(_LARGEST_SHARE * values), _TENSORS_A_LAYER * _depth(values)
    each, rest = divmod(values - largest, count)
    return ModelSize([TensorSize(n, dtype, n * DTYPE_BYTES[dtype]) for n in (largest + rest, *[each] * count)])


def typical_adapter(base_values: int, rank: int, targets: Sequence[str]) -> ModelSize:
    """Guesses the size of a LoRA adapter on a typical transformer of `base_values` parameters.

    PEFT's default targets are the attention's query and value. Adapting all of a layer's matrices costs nine times as
    much as adapting one of those two.
    """
    matrices = 9 if list(targets) == [ALL_LINEAR] else len(targets) or 2
    values = rank * _WIDTH_OVER_DEPTH * _depth(base_values)
    pair = [TensorSize(values, "float32", 4 * values, zero=zero) for zero in (False, True)]
    return ModelSize(pair * matrices * _depth(base_values), rewritten=True, guessed=True)


def _depth(values: int) -> int:
    return max(round(float((values / (_LAYER_SQUARES * _WIDTH_OVER_DEPTH**2)) ** (1 / 3))), 1)
