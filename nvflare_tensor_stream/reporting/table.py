"""Prints a summary in the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ..system.text import printable
from . import verdict, wording
from .advice import advise
from .grid import GAP, Grid, as_table
from .metrics import of_the_model, ranked
from .summary import Summary

_STATUS_STYLES = {"finished": "green", "running": "yellow"}
_MAX_ROWS = 40


def print_summary(summary: Summary, console: Console, wanted: Sequence[str] = (), link: float | None = None) -> None:
    """Prints the report. `wanted` are the metrics to show, in place of those that say how good the model is."""

    # Everything is passed as `Text`: rich would read a plain string as markup.
    def say(*parts: str | tuple[str, str]) -> None:
        console.print(Text.assemble(*parts), soft_wrap=True)

    def show(grid: Grid) -> None:
        if grid.rows:
            console.print()
            console.print(as_table(_shortened(grid)))

    metrics = list(wanted) or of_the_model(summary.metric_names, summary.key_metrics)
    style = _STATUS_STYLES.get(summary.status, "red")
    say((printable(summary.workspace), "bold"), ": ", (wording.headline(summary), style))
    for entry in (*verdict.failures(summary), *verdict.alarms(summary.outliers)):
        say((entry, "red"))
    for line in verdict.findings(summary, metrics, link):
        say(line)
    for line in advise(summary, link):
        say(("Next: ", "bold"), printable(line))

    too_many = _columns_too_many(wording.rounds_grid(summary, metrics), console.width)
    fitting = metrics[: max(len(metrics) - too_many, 1)]
    show(wording.rounds_grid(summary, fitting))
    if others := ranked(summary.metric_names.difference(fitting)):
        say((f"Other metrics, for --metric: {printable(', '.join(others))}", "dim"))
    for name in wanted or metrics[:1]:
        show(wording.metric_grid(summary, name))
    show(wording.updates_grid(summary))
    if summary.total.transfers:
        for grid in (wording.time_grid(summary), wording.reasons_grid(summary), wording.sites_grid(summary)):
            show(grid)
        console.print()
    for line in wording.details(summary):
        say(line)


def _shortened(grid: Grid) -> Grid:
    if len(grid.rows) > _MAX_ROWS and grid.headers[0] == "Round":
        grid.rows[_MAX_ROWS // 4 : -_MAX_ROWS // 2] = [["..."]]
    return grid


def _columns_too_many(grid: Grid, width: int) -> int:
    used = -GAP
    for index, cells in enumerate(zip(grid.headers, *grid.rows, strict=True)):
        used += GAP + max(map(cell_len, cells))
        if used > width:
            return len(grid.headers) - index
    return 0
