"""Gives each round its value of the scalars that trainers logged to TensorBoard.

A trainer's steps may count rounds from 0 or from 1, count batches, start over every round, or all be 0. So the clock
decides: a round gets the last point logged between its start and the site's next. The clock alone would misplace a
point that reached the server late, so a tag with one point a round goes by its steps or its order if the clock allows.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..data.event_log import find_event_files, read_scalars
from ..journal import Transfer

_OWN_TAGS = "tensor_stream/"
_LATE_SECONDS = 10.0


class _Series:
    """Collects the points of one tag of one run, in memory that grows only with the rounds."""

    def __init__(self, starts: dict[int, float]) -> None:
        self.rounds = sorted(starts, key=starts.__getitem__)
        self.starts = sorted(starts.values())
        self.first_points: list[tuple[float, int, float]] = []
        self.by_clock: dict[int, float] = {}

    def add(self, wall_time: float, step: int, value: float) -> None:
        if len(self.first_points) <= len(self.rounds):
            self.first_points.append((wall_time, step, value))
        self.by_clock[self.rounds[self._position(wall_time)]] = value

    def by_round(self) -> dict[int, float]:
        times, steps, values = zip(*self.first_points, strict=True)
        positions = {number: position for position, number in enumerate(self.rounds)}
        for guess in (steps, [step - 1 for step in steps], self.rounds):
            if (
                len(set(guess)) == len(times)
                and all(number in positions for number in guess)
                and all(self._plausible(positions[n], time) for n, time in zip(guess, times, strict=True))
            ):
                return dict(zip(guess, values, strict=True))
        return self.by_clock

    def _position(self, wall_time: float) -> int:
        return max(bisect_right(self.starts, wall_time) - 1, 0)

    def _plausible(self, position: int, wall_time: float) -> bool:
        """Tells whether a point can belong to a round. It may arrive a little after the round, but never before it."""
        return self._position(wall_time - _LATE_SECONDS) <= position <= self._position(wall_time)


def tensorboard_metrics(root: Path, transfers: Iterable[Transfer]) -> Iterator[tuple[int, str, str, float]]:
    """Yields `(round, site, name, value)` from the event files that lie under a folder named after a site."""
    starts: dict[str, dict[int, float]] = {}
    for transfer in transfers:
        if transfer.round is not None:
            own, start = starts.setdefault(transfer.site, {}), transfer.time - transfer.seconds
            own[transfer.round] = min(start, own.get(transfer.round, start))

    series: dict[tuple[str, Path, str], _Series] = {}
    for file in find_event_files(root):
        run = file.parent.relative_to(root)
        if site := next((part for part in reversed(run.parts) if part in starts), None):
            for tag, wall_time, step, value in read_scalars(file):
                if not tag.startswith(_OWN_TAGS):
                    if (site, run, tag) not in series:
                        series[site, run, tag] = _Series(starts[site])
                    series[site, run, tag].add(wall_time, step, value)

    for (site, run, tag), points in series.items():
        # `add_scalars(tag, {key: ...})` writes each key under the same tag, in a folder named after both.
        prefix = tag.replace("/", "_") + "_"
        name = f"{tag}/{run.name.removeprefix(prefix)}" if run.name != site and run.name.startswith(prefix) else tag
        if not name.startswith(_OWN_TAGS):
            for number, value in points.by_round().items():
                yield number, site, name, value
