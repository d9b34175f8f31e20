"""Tied tensors: names under which a model has one tensor, such as its embedding and its head."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

from ..codecs.base import Readable, spans
from ..errors import PayloadError
from ..scratch.snapshots import same_bytes
from ..tensors.spec import TensorBytes, is_tensor

_COMPARED_BYTES = 512 << 10
Ties = list[list[str]]  # the names of each tied tensor


def ties_of(weights: Mapping[str, Any]) -> Ties:
    """Returns each group of names whose tensors are the same view of the same memory."""
    names: dict[Hashable, list[str]] = defaultdict(list)
    for name, value in weights.items():
        try:
            names[TensorBytes(name, value).memory() if is_tensor(value) else object()].append(name)
        except PayloadError:  # a tensor without plain memory, such as a sharded one
            names[id(value)].append(name)
    return [tied for tied in names.values() if len(tied) > 1]


def still_tied(ties: Ties, weights: Mapping[str, Any]) -> Ties:
    """Returns the ties, cut down to the names whose tensors are still equal, whether or not they share memory."""
    found = []
    for names in ties:
        present = [name for name in names if is_tensor(weights.get(name))]
        found.append([name for name in present if are_equal(weights[present[0]], weights[name])])
    return [names for names in found if len(names) > 1]


def left_out(ties: Iterable[list[str]], present: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields each tied name that is not in `present`, with another name of the same tensor that is."""
    for names in ties:
        if given := next((name for name in names if name in present), None):
            yield from ((name, given) for name in names if name not in present)


def tied_to(is_chosen: Callable[[str], bool], ties: Ties) -> list[str]:
    """Returns the other names of the chosen tensors."""
    return [name for names in ties if any(map(is_chosen, names)) for name in names if not is_chosen(name)]


def same_content(first: Readable, second: Readable, nbytes: int) -> bool:
    return all(same_bytes(first.read(*span), second.read(*span)) for span in spans(nbytes, _COMPARED_BYTES))


def are_equal(one: Any, other: Any) -> bool:
    first, second = TensorBytes("", one), TensorBytes("", other)
    alike = first.spec.layout == second.spec.layout
    return alike and (first.memory() == second.memory() or same_content(first, second, first.nbytes))
