"""What a command shows of a running job: a line a round, and on a terminal what each site is doing now."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass, field

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from ...journal import (
    Bypass,
    Closed,
    Failure,
    Gone,
    KeyMetrics,
    Metrics,
    Progress,
    Record,
    Resumed,
    StopRequest,
    Transfer,
    Updates,
)
from ...reporting import verdict, wording
from ...reporting.metrics import mean_of, of_the_model
from ...reporting.outliers import Outlier, Outliers
from ...reporting.totals import in_order
from ...system.text import printable
from ...system.units import duration, size

_PLAIN_PROGRESS_SECONDS = 10.0
_MAX_SITE_ROWS = 12
_BAR_WIDTH = 12  # a row has to fit 80 columns


@dataclass
class _RoundLine:
    number: int
    began: float
    last_heard: float
    raw_bytes: int = 0
    wire_bytes: int = 0
    unstreamed_bytes: int = 0
    left_out: list[str] = field(default_factory=list)
    outliers: list[Outlier] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class Display:
    """Shows a job's journal records as they arrive, and prints a command's other messages."""

    def __init__(self, console: Console, name: str) -> None:
        self.console = console
        self.name = name
        self.rounds: int | None = None
        self.stage = "starting"
        self._round: _RoundLine | None = None
        self._rounds_done = 0
        self._last_failure = ""
        self._key_metrics: list[str] = []
        self._outliers = Outliers()
        self._sites: dict[str, str | Progress] = {}
        self._progress_printed: dict[str, float] = {}
        self._began = time.monotonic()
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_interactive else None

    def __enter__(self) -> Display:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def say(self, text: str, style: str = "") -> None:
        self.console.print(Text("\n".join(map(printable, text.split("\n"))), style), soft_wrap=True)

    def announce(self, stage: str) -> None:
        """Sets a stage that may last, and prints it once, since a terminal may be showing a round in its place."""
        if stage != self.stage:
            self.stage = stage
            self.say(f"{stage[0].upper()}{stage[1:]}", "dim")

    def interrupt(self, text: str) -> None:
        """Forgets the round under way, which is lost, and prints `text` as a warning."""
        self._round, self._sites = None, {}
        self.say(text, "yellow")

    def begin_round(self, number: int, when: float) -> None:
        if self._round is None or self._round.number != number:
            self.end_round(when)
            self._round = _RoundLine(number, when, when)

    def end_round(self, when: float | None = None) -> None:
        done, self._round = self._round, None
        if done is None:
            return
        self._rounds_done += 1
        parts = [f"round {done.number}", duration(max(0.0, (when or done.last_heard) - done.began))]
        if done.raw_bytes:
            parts.append(f"sent {size(done.wire_bytes)} for {size(done.raw_bytes)}")
        if done.unstreamed_bytes:
            parts.append(f"{size(done.unstreamed_bytes)} unstreamed")
        for name in of_the_model(done.metrics, self._key_metrics):
            parts.append(f"{printable(name)} {wording.number(mean_of(done.metrics[name]))}")
        if done.left_out:
            parts.append(f"without {', '.join(done.left_out)}")
        self.say("  ".join(parts))
        for line in verdict.alarms(done.outliers):
            self.say(f"  {line}", "red")

    def add(self, record: Record) -> None:
        if isinstance(record, Progress):
            self._sites[record.site] = record
            unmentioned = min(record.seconds, record.time - self._progress_printed.get(record.site, 0))
            if not self._live and unmentioned >= _PLAIN_PROGRESS_SECONDS:
                self._progress_printed[record.site] = record.time
                self.say(f"  {record.site} {_verb(record)} {_figures(record)}")
        elif isinstance(record, Failure):
            self._sites[record.site] = "failed"
            if record.message != self._last_failure:  # the server stops the job in the site's words
                self._last_failure = f"{record.site}: {record.message}"
                self.say(self._last_failure, "red")
        elif isinstance(record, Gone):
            self._sites[record.site] = "gone"
            self.say(f"{record.site} has gone: {record.reason}", "yellow")
        elif isinstance(record, Closed) and self._round:
            self._round.left_out = record.left_out
        elif isinstance(record, Updates) and self._round:
            self._round.outliers = self._outliers.among(record.round, record.sites)
        elif isinstance(record, KeyMetrics):
            self._key_metrics = record.names
        elif isinstance(record, StopRequest):
            self.say("An admin has asked the job to stop after this round.", "yellow")
        elif isinstance(record, Resumed):
            self._rounds_done, self._outliers.is_under_way = record.round, record.round > 0
            self.say(f"Resuming at round {record.round}")
        elif isinstance(record, Transfer | Bypass | Metrics):
            if isinstance(record, Transfer):
                doing = "training" if record.task == "train" else record.task
                self._sites[record.site] = doing if record.direction == "down" else "waiting"
            if record.round is not None:
                self._count(record, record.round)

    def _count(self, record: Transfer | Bypass | Metrics, number: int) -> None:
        """Adds a record's bytes or metrics to the line of round `number`, unless that round is over."""
        # Some workflows log no rounds. A late result belongs to a round whose line has been printed already.
        if (self._round is None and not self._rounds_done) or (self._round and number > self._round.number):
            self.begin_round(number, record.time - (record.seconds if isinstance(record, Transfer) else 0))
        current = self._round
        if current is None or current.number != number:
            return
        current.last_heard = record.time
        if isinstance(record, Transfer):
            current.raw_bytes += record.raw_bytes
            current.wire_bytes += record.wire_bytes
        elif isinstance(record, Bypass):
            current.unstreamed_bytes += record.nbytes
        else:
            for name, value in record.values.items():
                current.metrics[name].append(value)

    def refresh(self) -> None:
        if self._live:
            self._live.update(self._render(), refresh=True)

    def _render(self) -> RenderableType:
        grid = Table.grid(padding=(0, 1))
        for _ in range(5):
            grid.add_column(no_wrap=True, overflow="ellipsis")
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        clock = f"{minutes}:{seconds:02}"
        name = Text(printable(self.name), "bold")
        if self._round and self.rounds:
            bar = ProgressBar(self.rounds, self._rounds_done, width=_BAR_WIDTH)
            tally = Text(f"{self._rounds_done} of {self.rounds} rounds done, {clock}")
            grid.add_row(self._spinner, name, Text(f"round {self._round.number}"), bar, tally)
        else:
            stage = f"round {self._round.number}" if self._round else self.stage
            grid.add_row(self._spinner, name, Text(stage), "", Text(clock, "dim"))
        # Transfers come first, so that they are the ones in view when there are many sites.
        sites = sorted(self._sites, key=lambda site: isinstance(self._sites[site], str))
        for site in in_order(sites[:_MAX_SITE_ROWS]):
            if isinstance(state := self._sites[site], str):
                grid.add_row("", Text(printable(site)), Text(printable(state), "red" if state == "failed" else "dim"))
            else:
                bar = ProgressBar(state.raw_bytes, state.done_bytes, width=_BAR_WIDTH)
                grid.add_row("", Text(printable(site)), Text(_verb(state)), bar, Text(_figures(state)))
        hidden = len(sites) - _MAX_SITE_ROWS
        return Group(grid, Text(f"  and {hidden} more sites", "dim")) if hidden > 0 else grid


def _verb(progress: Progress) -> str:
    return "receiving" if progress.direction == "down" else "sending"


def _figures(progress: Progress) -> str:
    text = f"{progress.done_bytes / max(progress.raw_bytes, 1):.0%} of {size(progress.raw_bytes)}"
    if not progress.done_bytes or progress.seconds <= 0:
        return text
    rate = progress.done_bytes / progress.seconds
    return f"{text}, {size(rate)}/s, {duration((progress.raw_bytes - progress.done_bytes) / rate)} left"
