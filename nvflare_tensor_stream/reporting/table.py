"""A summary in the terminal."""

from __future__ import annotations

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..system.text import printable
from . import wording
from .summary import Summary
from .wording import Grid

_STATUS_STYLES = {"finished": "green", "running": "yellow"}
_MAX_ROWS = 40
_GAP = 2


def print_summary(summary: Summary, console: Console) -> None:
    # Everything is passed as `Text`: rich would read a plain string as markup.
    def say(*parts: str | tuple[str, str]) -> None:
        console.print(Text.assemble(*parts), soft_wrap=True)

    style = _STATUS_STYLES.get(summary.status, "red")
    say((printable(summary.workspace), "bold"), ": ", (wording.headline(summary), style))
    if summary.rounds or summary.tasks:
        metrics = wording.metric_names([summary])
        rounds = wording.rounds_grid(summary, metrics)
        hidden = min(_columns_too_many(rounds, console.width), max(len(metrics) - 1, 0))
        rounds = wording.rounds_grid(summary, metrics[: len(metrics) - hidden])
        console.print()
        console.print(_table(_shortened(rounds)))
        if hidden:
            say((f"Also in --json and --html: {printable(', '.join(metrics[-hidden:]))}", "dim"))
    if summary.total.transfers:
        grids = _shortened(wording.time_grid(summary)), wording.reasons_grid(summary), wording.sites_grid(summary)
        for grid in (grid for grid in grids if grid.rows):
            console.print()
            console.print(_table(grid))
    console.print()
    for line in wording.conclusions(summary):
        say(line)
    for entry in wording.failures(summary):
        say((entry, "red"))
    for line in summary.advice:
        say(("Advice: ", "bold"), printable(line))


def _shortened(grid: Grid) -> Grid:
    if len(grid.rows) > _MAX_ROWS:
        grid.rows[_MAX_ROWS // 4 : -_MAX_ROWS // 2] = [["..."]]
    return grid


def _columns_too_many(grid: Grid, width: int) -> int:
    used = -_GAP
    for index, cells in enumerate(zip(grid.headers, *grid.rows, strict=True)):
        used += _GAP + max(map(cell_len, cells))
        if used > width:
            return len(grid.headers) - index
    return 0


def _table(grid: Grid) -> Table:
    # The box's divider is one column of the gap.
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, _GAP - 1))
    for index, header in enumerate(grid.headers):
        table.add_column(Text(header), justify="right" if index else "left", overflow="fold")
    for row in grid.rows:
        table.add_row(*map(Text, row))
    return table
