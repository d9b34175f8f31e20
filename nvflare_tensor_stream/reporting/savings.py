"""How long a job's bytes take on a link, and how long its tensors would have taken as they are."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ..journal import Bypass, Transfer
from ..system.units import seconds_on_link


class Savings(NamedTuple):
    link_bits_per_second: float
    sent_seconds: float
    tensor_seconds: float


def savings(transfers: Iterable[Transfer], link: float, bypasses: Sequence[Bypass] = ()) -> Savings:
    """Returns the two times. What was not streamed counts in both."""
    own = list(transfers)
    # What went ahead crossed beside the site's last upload, so it took time only as far as it was the longer.
    uploads, sent = Counter[str](), []
    for each in own:
        sent.append(each.wire_bytes - min(each.ahead_bytes, uploads[each.site]))
        uploads[each.site] = each.wire_bytes if each.direction == "up" else 0
    raw, unstreamed = [each.raw_bytes for each in own], [each.nbytes for each in bypasses]
    seconds = (seconds_on_link(_along_the_longest([*own, *bypasses], of + unstreamed), link) for of in (sent, raw))
    return Savings(link, *seconds)


def _along_the_longest(transfers: Sequence[Transfer | Bypass], sizes: Sequence[int]) -> int:
    """Adds up bytes as they cost time. Sites work side by side, so a round or a task waits for the one with most."""
    turns: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for transfer, nbytes in zip(transfers, sizes, strict=True):
        turns[transfer.task, transfer.round][transfer.site] += nbytes
    return sum(max(sites.values()) for sites in turns.values())
