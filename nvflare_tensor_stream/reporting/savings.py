"""How long a job's bytes take on a link, and how long its tensors would have taken as they are."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from ..journal import Transfer
from ..system.units import seconds_on_link


class Savings(NamedTuple):
    link_bits_per_second: float
    sent_seconds: float
    tensor_seconds: float


def savings(transfers: Iterable[Transfer], link: float) -> Savings:
    own = list(transfers)
    sent, whole = (_along_the_longest(own, of) for of in (lambda each: each.wire_bytes, lambda each: each.raw_bytes))
    return Savings(link, seconds_on_link(sent, link), seconds_on_link(whole, link))


def _along_the_longest(transfers: Iterable[Transfer], nbytes: Callable[[Transfer], int]) -> int:
    """Sites work side by side, each on its own link, so a round or a task waits for the one with the most bytes."""
    turns: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for transfer in transfers:
        turns[transfer.task, transfer.round][transfer.site] += nbytes(transfer)
    return sum(max(sites.values()) for sites in turns.values())
