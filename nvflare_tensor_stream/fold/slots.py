"""What a mean is made of: a slot for each tensor of the model, with a term for each result that changes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ..codecs.base import PIECE_VALUES, RUN_PIECES, Bytes, Readable, spans
from ..system.workers import Workers
from ..tensors.spec import Spec

_BATCH_VALUES = RUN_PIECES * PIECE_VALUES
# With smaller tensors, threads would spend more on passing the GIL than they gain without it.
_LEAST_MEAN_PIECE_BYTES = 64 << 10

T = TypeVar("T")
R = TypeVar("R")
Piece = tuple[int, int]  # the index of its first value, and its count of values


class Operand(NamedTuple):
    """A tensor that the fold reads a piece at a time: one of the global model's, or one of a result's."""

    spec: Spec
    data: Readable
    identity: Hashable  # equal for the names of a tied tensor
    peak: float = math.inf  # an upper bound on the tensor's largest magnitude

    def read(self, first: int, count: int) -> Bytes:
        return self.data.read(first * self.spec.itemsize, count * self.spec.itemsize)


class Term(NamedTuple):
    """What one result adds to one tensor."""

    tensor: Operand
    is_difference: bool
    weight: float
    site: str = ""


@dataclass
class Slot:
    """One tensor of the global model, with the terms that the round's results add to it."""

    current: Operand
    weights: list[float] = field(default_factory=list)  # the weight of each result that has the tensor
    terms: list[Term] = field(default_factory=list)
    twins: list[Readable] = field(default_factory=list)  # the current tensor under its tied names
    replaces: Spec | None = None  # the placeholder of another shape that the global model has
    is_trained: bool = True  # False if an optimizer has no old value to step from

    @property
    def weight(self) -> float:
        return math.fsum(self.weights)  # an exact sum, so the order does not matter

    def pieces(self) -> Iterator[Piece]:
        return spans(self.current.spec.count, PIECE_VALUES)

    def gives_the_same(self, other: Slot) -> bool:
        """Tells whether this slot and `other` are made of the very same stored tensors, with the same weights."""
        return self._makeup() == other._makeup()

    def _makeup(self) -> tuple[Any, ...]:
        terms = [(term.tensor.data, term.tensor.spec.layout, *term[1:]) for term in self.terms]
        return self.current.data, self.weight, terms


def in_batches(pieces: Iterable[tuple[T, Piece]]) -> Iterator[list[tuple[T, Piece]]]:
    """Yields the pieces in batches that are large enough to be worth handing to a thread."""
    batch: list[tuple[T, Piece]] = []
    values = 0
    for each in pieces:
        batch.append(each)
        values += each[1][1]
        if values >= _BATCH_VALUES:
            yield batch
            batch, values = [], 0
    if batch:
        yield batch


def in_parallel(
    workers: Workers, work: Callable[[list[tuple[T, Piece]]], R], batches: Iterable[list[tuple[T, Piece]]]
) -> Generator[R, None, None]:
    def size(batch: list[tuple[T, Piece]]) -> int:
        nbytes = 4 * sum(count for _, (_, count) in batch)
        return nbytes if nbytes >= len(batch) * _LEAST_MEAN_PIECE_BYTES else 0

    return workers.map(work, batches, size)
