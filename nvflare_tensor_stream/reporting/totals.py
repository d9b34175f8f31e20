"""The sum of some transfers: those of a round, a site, a task or a whole job."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..journal import (
    Bypass,
    Closed,
    Handover,
    Timing,
    Transfer,
    Update,
)
from . import accounts
from .metrics import mean_of


@dataclass
class Totals:
    """Sums some transfers, and what the sites reported with them. It caches figures, so fill it before reading."""

    transfers: list[Transfer] = field(default_factory=list)
    site_metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    timings: list[Timing] = field(default_factory=list)  # several if workflows share a round's number
    handovers: list[Handover] = field(default_factory=list)
    bypasses: list[Bypass] = field(default_factory=list)
    updates: dict[str, Update] = field(default_factory=dict)  # a round's updates, by site
    closed: Closed | None = None
    not_ahead: str | None = None  # why the model that this round made, or the rest of it, was not sent ahead

    @property
    def bytes_by_reason(self) -> dict[str, int]:
        return accounts.bytes_by_reason(self.transfers)

    @cached_property
    def time_by_part(self) -> dict[str, float] | None:
        sent = self.transfers, self.bypasses, self.handovers
        return accounts.summed(accounts.time_by_part(timing, *sent) for timing in self.timings)

    @property
    def round_seconds(self) -> float | None:
        return sum(timing.time - timing.started for timing in self.timings) if self.timings else None

    @property
    def raw_bytes(self) -> int:
        return sum(transfer.raw_bytes for transfer in self.transfers)

    @property
    def wire_bytes(self) -> int:
        return sum(transfer.wire_bytes for transfer in self.transfers)

    @property
    def unstreamed_bytes(self) -> int:
        return sum(bypass.nbytes for bypass in self.bypasses)

    @property
    def ahead_bytes(self) -> int:
        return sum(transfer.ahead_bytes for transfer in self.transfers)

    @property
    def skipped_bytes(self) -> int:
        return sum(transfer.skipped_bytes for transfer in self.transfers)

    @property
    def retries(self) -> int:
        return sum(transfer.retries for transfer in self.transfers)

    @property
    def seconds(self) -> float:
        return sum(transfer.seconds for transfer in self.transfers)

    @property
    def seconds_per_round(self) -> float:
        """The mean transfer time a round (or a task, with no rounds), to compare sites sampled unequally often."""
        transfers = [transfer for transfer in self.transfers if transfer.round is not None] or self.transfers
        turns = {transfer.task if transfer.round is None else transfer.round for transfer in transfers}
        return sum(transfer.seconds for transfer in transfers) / max(len(turns), 1)

    @property
    def error(self) -> float:
        return max((transfer.error for transfer in self.transfers), default=0.0)

    @property
    def site_peak_bytes(self) -> int:
        return max((transfer.site_peak_bytes for transfer in self.transfers), default=0)

    @property
    def site_disk_bytes(self) -> int:
        return max((transfer.site_disk_bytes for transfer in self.transfers), default=0)

    @property
    def bits(self) -> float | None:
        """The mean bits spent on each value that travelled in the job's lossy codec."""
        values = sum(transfer.values.get(accounts.CODED, 0) for transfer in self.transfers)
        return 8 * self.bytes_by_reason.get(accounts.CODED, 0) / values if values > 0 else None

    @property
    def trainer_peak_bytes(self) -> int:
        return max((handover.trainer_peak_bytes for handover in self.handovers), default=0)

    @property
    def handover_ways(self) -> list[str]:
        return sorted({handover.way for handover in self.handovers})

    @property
    def server_peak_bytes(self) -> int:
        return max((transfer.server_peak_bytes for transfer in self.transfers), default=0)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Each metric's plain mean over the sites that reported it."""
        values = defaultdict(list)
        for reported in self.site_metrics.values():
            for name, value in reported.items():
                values[name].append(value)
        return {name: mean_of(numbers) for name, numbers in values.items()}

    def direction(self, direction: str) -> Totals:
        return Totals([transfer for transfer in self.transfers if transfer.direction == direction])

    def by_site(self) -> dict[str, Totals]:
        sites: dict[str, Totals] = defaultdict(Totals)
        for transfer in self.transfers:
            sites[transfer.site].transfers.append(transfer)
        for handover in self.handovers:
            sites[handover.site].handovers.append(handover)
        for bypass in self.bypasses:
            sites[bypass.site].bypasses.append(bypass)
        for site, update in self.updates.items():
            sites[site].updates[site] = update
        for site, metrics in self.site_metrics.items():
            sites[site].site_metrics[site] = metrics
        return {site: sites[site] for site in in_order(sites)}

    def to_json(self) -> dict[str, Any]:
        names = ("raw_bytes", "wire_bytes", "skipped_bytes", "retries", "error", "site_peak_bytes", "server_peak_bytes")
        return {
            **{name: finite(getattr(self, name)) for name in names},
            "unstreamed_bytes": self.unstreamed_bytes,
            "ahead_bytes": self.ahead_bytes,
            "down_seconds": self.direction("down").seconds,
            "up_seconds": self.direction("up").seconds,
            "handover_seconds": sum(handover.seconds for handover in self.handovers),
            "handover_ways": self.handover_ways,
            "trainer_peak_bytes": self.trainer_peak_bytes,
            "site_disk_bytes": self.site_disk_bytes,
            "bits_per_value": self.bits,
            "bytes_by_reason": self.bytes_by_reason,
        }


def in_order(sites: Iterable[str]) -> list[str]:
    """Returns the sites' names sorted by length first, which puts site-2 before site-10."""
    return sorted(sites, key=lambda name: (len(name), name))


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
