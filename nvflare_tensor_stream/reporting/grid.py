"""A table of plain text, and its form in the terminal."""

from __future__ import annotations

from dataclasses import dataclass

from rich import box
from rich.table import Table
from rich.text import Text

GAP = 2


@dataclass(frozen=True)
class Grid:
    headers: list[str]
    rows: list[list[str]]


def as_table(grid: Grid) -> Table:
    # The box's divider is one column of the gap. Cells are `Text`, since rich would read a plain string as markup.
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, GAP - 1))
    for index, header in enumerate(grid.headers):
        table.add_column(Text(header), justify="right" if index else "left", overflow="fold")
    for row in grid.rows:
        table.add_row(*map(Text, row))
    return table
