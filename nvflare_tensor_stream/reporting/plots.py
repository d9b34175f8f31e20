"""The page's plots, each as an SVG element."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..system.text import printable
from .summary import Summary

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_MUTED = "#c3c8cf"
_MARKERS = "osD^vP"
_STYLE = {
    "svg.fonttype": "none",  # text stays text, which can be searched and copied
    "text.parse_math": False,  # a name with two dollar signs is not a formula
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919b",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaee",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class _Line:
    label: str
    colour: str
    points: Sequence[tuple[float, float]]
    linestyle: str = "-"


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def metric_by_bytes(jobs: Mapping[str, Summary], name: str) -> str:
    scale, unit = _unit(max(sum(totals.wire_bytes for totals in job.rounds.values()) for job in jobs.values()))
    lines = []
    for index, (label, job) in enumerate(jobs.items()):
        sent = accumulate(totals.wire_bytes / scale for totals in job.rounds.values())
        means = (totals.metrics.get(name) for totals in job.rounds.values())
        lines.append(_Line(label, colour(index), [(x, y) for x, y in zip(sent, means, strict=True) if y is not None]))
    with _axes(f"{unit} sent so far", printable(name)[:45]) as axes:
        _draw(axes, lines, legend=len(jobs) > 1)
        axes.set_xlim(left=0)
        return _svg(axes)


def bytes_by_round(jobs: Mapping[str, Summary]) -> str:
    rounds = [totals for job in jobs.values() for totals in job.rounds.values()]
    scale, unit = _unit(max(max(totals.raw_bytes, totals.wire_bytes) for totals in rounds))
    lines = [
        _Line(
            label if len(jobs) > 1 else "sent",
            colour(index),
            [(n, t.wire_bytes / scale) for n, t in job.rounds.items()],
        )
        for index, (label, job) in enumerate(jobs.items())
    ]
    if len(jobs) == 1:
        (job,) = jobs.values()
        lines.append(_Line("tensors", "#8a919b", [(n, t.raw_bytes / scale) for n, t in job.rounds.items()], "--"))
    return _by_round(lines, unit)


def error_by_round(jobs: Mapping[str, Summary]) -> str:
    lines = [
        _Line(
            f"{label}, {direction}" if len(jobs) > 1 else direction,
            colour(index),
            [(n, part.error) for n, totals in job.rounds.items() if (part := totals.direction(direction)).transfers],
            linestyle,
        )
        for index, (label, job) in enumerate(jobs.items())
        if job.total.error
        for direction, linestyle in (("up", "-"), ("down", "--"))
    ]
    return _by_round(lines, "relative error", percent=True)


def time_by_site(job: Summary) -> str:
    """With more sites than colours, the slowest few are named and the rest are grey."""
    points: dict[str, list[tuple[float, float]]] = {}
    for number, totals in job.rounds.items():
        for site, own in totals.by_site().items():
            points.setdefault(site, []).append((number, own.seconds))
    sites = {site: own for site, own in job.total.by_site().items() if site in points}
    named = list(sites)
    if len(sites) > len(COLOURS):
        named = sorted(sites, key=lambda site: -sites[site].seconds_per_round)[:3]
    others = [site for site in sites if site not in named]
    lines = [_Line(site, colour(index), points[site]) for index, site in enumerate(named)]
    lines += [_Line("" if i else f"{len(others)} others", _MUTED, points[site]) for i, site in enumerate(others)]
    return _by_round(lines, "seconds, down and up")


def time_by_part(job: Summary) -> str:
    rounds = {number: parts for number, totals in job.rounds.items() if (parts := totals.time_by_part)}
    with _axes("round", "seconds") as axes:
        bottoms = [0.0] * len(rounds)
        for part, fill in zip(job.time_by_part or (), (_MUTED, *COLOURS), strict=False):
            heights = [parts.get(part, 0) for parts in rounds.values()]
            axes.bar(list(rounds), heights, bottom=bottoms, color=fill, label=part)
            bottoms = [bottom + height for bottom, height in zip(bottoms, heights, strict=True)]
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend(ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.18))
        return _svg(axes)


def _by_round(lines: Sequence[_Line], y_label: str, percent: bool = False) -> str:
    with _axes("round", y_label) as axes:
        _draw(axes, lines, legend=True)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_ylim(0, axes.get_ylim()[1] * 1.06)
        if percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _svg(axes)


@contextmanager
def _axes(x_label: str, y_label: str) -> Iterator[Any]:
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure(figsize=(5.6, 3.1)).add_subplot(xlabel=x_label, ylabel=y_label)


def _draw(axes: Any, lines: Sequence[_Line], legend: bool) -> None:
    handles, labels = [], []
    for index, line in enumerate(line for line in lines if line.points):
        muted = line.colour == _MUTED
        (handle,) = axes.plot(
            *zip(*line.points, strict=True),
            color=line.colour,
            linestyle=line.linestyle,
            linewidth=1 if muted else 1.8,
            marker=_MARKERS[index % len(_MARKERS)] if len(line.points) <= (1 if muted else 30) else None,
            markersize=4,
            zorder=2 if muted else 3,
        )
        if line.label:
            label = printable(line.label)
            handles.append(handle)
            labels.append(label if len(label) <= 48 else f"{label[:22]}...{label[-23:]}")
    if legend and labels:
        columns = max(1, 58 // (max(map(len, labels)) + 7))
        box = axes.legend(handles, ["-"] * len(labels), ncols=columns, loc="upper center", bbox_to_anchor=(0.5, -0.18))
        # Set afterwards, because `legend` drops a label that begins with an underscore.
        for text, label in zip(box.get_texts(), labels, strict=True):
            text.set_text(label)


def _svg(axes: Any) -> str:
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(text, format="svg", bbox_inches="tight", metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _unit(largest: float) -> tuple[int, str]:
    power = max((power for power in range(5) if largest >= 2 * 1024**power), default=0)
    return 1024**power, ("bytes", "KiB", "MiB", "GiB", "TiB")[power]
