"""The page's plots, each as an SVG element."""

from __future__ import annotations

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any

from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..system.text import printable
from .outliers import LARGE, OPPOSED
from .summary import Summary
from .totals import Totals

# The colours are from Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_MUTED, _INK, _ALARM = "#c3c8cf", "#1d2430", "#c0392b"
# A plot shows no more than this many stretches of rounds, and this many bars.
_MOST_STRETCHES, _MOST_BARS = 400, 60
# Values that differ by this factor get a logarithmic axis.
_WIDE = 30
# matplotlib's arithmetic on an axis overflows well before a float does, so larger values are drawn at this limit.
_LARGEST = 1e300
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
        _draw(axes, lines)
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
    lossy = _by_direction(jobs, lambda part: part.error if part.transfers else None)
    return _by_round([line for line in lossy if any(y for _, y in line.points)], "relative error", percent=True)


def bits_by_round(jobs: Mapping[str, Summary]) -> str:
    return _by_round(_by_direction(jobs, lambda part: part.bits), "bits")


def metric_by_site(job: Summary, name: str) -> str:
    points = job.by_site_and_round(name)
    means = [(number, totals.metrics[name]) for number, totals in job.rounds.items() if name in totals.metrics]
    lines = _of_sites(points, lambda site: abs(points[site][-1][1] - means[-1][1]))
    return _by_round([*lines, _Line("mean", _INK, means, "--")], printable(name)[:45], from_zero=False)


def updates_by_site(job: Summary, figure: str) -> str:
    """Plots one field of the sites' updates, with a ring around each point that the verdict names for it."""
    points, kind = job.updates_by_site(figure), {"update_norm": LARGE, "agreement": OPPOSED}.get(figure)
    named = {(each.site, each.round) for each in job.outliers if each.kind == kind}
    alarms = Counter(each.site for each in job.outliers)
    values = [y for own in points.values() for _, y in own]
    with _axes("round", {"update_norm": "norm", "agreement": "cosine"}.get(figure, "share")) as axes:
        _draw(axes, _of_sites(points, lambda site: (alarms[site], points[site][-1][1])))
        if rings := [point for site, own in points.items() for point in own if (site, point[0]) in named]:
            axes.plot(*zip(*_thinned(rings), strict=True), "o", color=_ALARM, fillstyle="none", markersize=11, zorder=4)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if figure == "agreement":
            axes.set_ylim(-1.1, 1.1)
        elif figure == "update_norm" and max(values) > _WIDE * min(values) > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        else:
            axes.set_ylim(0, 1.1 * max(values) or 1)
        if figure == "weight":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return _svg(axes)


def time_by_site(job: Summary) -> str:
    points: dict[str, list[tuple[int, float]]] = {site: [] for site in job.total.by_site()}
    for number, totals in job.rounds.items():
        for site, own in totals.by_site().items():
            points.setdefault(site, []).append((number, own.seconds))
    points = {site: own for site, own in points.items() if own}
    return _by_round(_of_sites(points, lambda site: fmean(y for _, y in points[site])), "seconds, down and up")


def _by_direction(jobs: Mapping[str, Summary], figure: Callable[[Totals], float | None]) -> list[_Line]:
    return [
        _Line(
            f"{label}, {direction}" if len(jobs) > 1 else direction,
            colour(index),
            [(n, y) for n, totals in job.rounds.items() if (y := figure(totals.direction(direction))) is not None],
            linestyle,
        )
        for index, (label, job) in enumerate(jobs.items())
        for direction, linestyle in (("up", "-"), ("down", "--"))
    ]


def _of_sites(points: Mapping[str, Sequence[tuple[int, float]]], standing_out: Callable[[str], Any]) -> list[_Line]:
    """Returns a line for each site. With more sites than colours, three that stand out are named and the rest grey."""
    named = list(points) if len(points) <= len(COLOURS) else sorted(points, key=standing_out, reverse=True)[:3]
    others = [site for site in points if site not in named]
    lines = [_Line(site, colour(index), points[site]) for index, site in enumerate(named)]
    return lines + [_Line("" if i else f"{len(others)} others", _MUTED, points[site]) for i, site in enumerate(others)]


def time_by_part(job: Summary) -> str:
    """Plots a bar for each round. In a long job a bar is the mean of several."""
    rounds = [(number, parts) for number, totals in job.rounds.items() if (parts := totals.time_by_part)]
    step = -(-len(rounds) // _MOST_BARS)
    bars = [rounds[start : start + step] for start in range(0, len(rounds), step)]
    with _axes("round", "seconds") as axes:
        middles, bottoms = [fmean(number for number, _ in bar) for bar in bars], [0.0] * len(bars)
        for part, fill in zip(job.time_by_part or (), (_MUTED, *COLOURS), strict=False):
            heights = [fmean(parts.get(part, 0) for _, parts in bar) for bar in bars]
            axes.bar(middles, heights, [0.8 * len(bar) for bar in bars], bottoms, color=fill, label=part)
            bottoms = [bottom + height for bottom, height in zip(bottoms, heights, strict=True)]
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend(ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.18))
        return _svg(axes)


def _by_round(lines: Sequence[_Line], y_label: str, percent: bool = False, from_zero: bool = True) -> str:
    with _axes("round", y_label) as axes:
        _draw(axes, lines)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if from_zero:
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


def _draw(axes: Any, lines: Sequence[_Line]) -> None:
    handles, labels = [], []
    for index, line in enumerate(line for line in lines if line.points):
        muted = line.colour == _MUTED
        (handle,) = axes.plot(
            *zip(*_thinned(line.points), strict=True),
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
    if labels:
        columns = max(1, 58 // (max(map(len, labels)) + 7))
        box = axes.legend(handles, ["-"] * len(labels), ncols=columns, loc="upper center", bbox_to_anchor=(0.5, -0.18))
        # The labels are set afterwards, because `legend` drops a label that begins with an underscore.
        for text, label in zip(box.get_texts(), labels, strict=True):
            text.set_text(label)


def _thinned(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Returns the points to draw: of a long line, the lowest and highest of each stretch, so no spike is lost."""
    step = -(-len(points) // _MOST_STRETCHES)
    stretches = (points[start : start + step] for start in range(0, len(points), step))
    kept = (point for each in stretches for point in sorted({min(each, key=_height), max(each, key=_height)}))
    return [(x, math.copysign(_LARGEST, y) if abs(y) > _LARGEST else y) for x, y in kept]


def _height(point: tuple[float, float]) -> float:
    return point[1]


def _svg(axes: Any) -> str:
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(text, format="svg", bbox_inches="tight", metadata=no_metadata)
    return text.getvalue()[text.getvalue().index("<svg") :]


def _unit(largest: float) -> tuple[int, str]:
    power = max((power for power in range(5) if largest >= 2 * 1024**power), default=0)
    return 1024**power, ("bytes", "KiB", "MiB", "GiB", "TiB")[power]
