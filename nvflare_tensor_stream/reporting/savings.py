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
    """Returns the time on the link of the bytes sent, and of the plain tensors. Unstreamed bytes count in both."""
    own = list(transfers)
    # Bytes that were sent ahead crossed during the site's last upload, so only those beyond that upload's size count.
    uploads, sent = Counter[str](), []
    for each in own:
        sent.append(each.wire_bytes - min(each.ahead_bytes, uploads[each.site]))
        uploads[each.site] = each.wire_bytes if each.direction == "up" else 0
    raw, unstreamed = [each.raw_bytes for each in own], [each.nbytes for each in bypasses]
    seconds = (seconds_on_link(_along_the_longest([*own, *bypasses], of + unstreamed), link) for of in (sent, raw))
    return Savings(link, *seconds)


def _along_the_longest(transfers: Sequence[Transfer | Bypass], sizes: Sequence[int]) -> int:
    """Adds up the bytes of the busiest site in each round or task. Sites work side by side, so it sets the time."""
    turns: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for transfer, nbytes in zip(transfers, sizes, strict=True):
        turns[transfer.task, transfer.round][transfer.site] += nbytes
    return sum(max(sites.values()) for sites in turns.values())
