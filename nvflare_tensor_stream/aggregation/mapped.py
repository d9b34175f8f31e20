"""A model whose tensors are views of files."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..store.folder import MappedFile
from ..wire.plan import spans
from ..wire.tensors import Bytes, Spec, TensorBytes, is_tensor

# Bytes of a tensor that are worked on at a time. It fits the processor's cache.
STEP_BYTES = 512 << 10
_MOST_THREADS = 8

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Place:
    file: MappedFile
    offset: int
    spec: Spec


class MappedWeights(dict[str, Any]):
    """NVFlare deep-copies the model for each broadcast. A copy of this is another copy-on-write view of its files."""

    places: dict[str, Place]

    @classmethod
    def of(cls, places: Mapping[str, Place]) -> MappedWeights:
        weights = cls(_views(places))
        weights.places = dict(places)
        return weights

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        fresh = _views(self.places)
        # A component may have replaced a tensor or written to it. That one is really copied.
        same = in_parallel(lambda name: name in fresh and same_tensor(self[name], fresh[name]), self)
        return {
            name: fresh[name] if unchanged else copy.deepcopy(value, memo)
            for (name, value), unchanged in zip(self.items(), same, strict=True)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def same_tensor(first: Any, second: Any) -> bool:
    if not is_tensor(first):
        return False
    left, right = TensorBytes("", first), TensorBytes("", second)
    return left.spec == right.spec and all(
        same_bytes(left.read(*span), right.read(*span)) for span in spans(left.nbytes, STEP_BYTES)
    )


def same_bytes(first: Bytes, second: Bytes) -> bool:
    word = np.uint8 if len(first) % 8 else np.uint64
    return first[:64].tobytes() == second[:64].tobytes() and bool(np.array_equal(first.view(word), second.view(word)))


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """NumPy and file calls release the GIL. No thread is still working when this returns or raises."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "tensor_stream") as pool:
        return list(pool.map(work, items))


def _views(places: Mapping[str, Place]) -> dict[str, Any]:
    """Names that share a place share a tensor."""
    data = {file: file.view() for file in {place.file for place in places.values()}}
    tensors = {p: p.spec.wrap(data[p.file][p.offset : p.offset + p.spec.nbytes]) for p in places.values()}
    return {name: tensors[place] for name, place in places.items()}
