"""Renders one or several summaries as a single HTML page that loads nothing and runs no script."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import takewhile

from ..system.text import printable
from ..system.units import duration, size
from . import plots, verdict, wording
from .advice import advise
from .grid import Grid
from .metrics import of_the_model, ranked
from .summary import Summary

_PLOTTED_METRICS = 4
_OPEN_ROWS = 25
_OF_UPDATES = {
    "update_norm": ("Size of each site's update", "A red ring marks one that was far larger than the others."),
    "agreement": (
        "Agreement with the other sites",
        "The cosine with the others' mean. It falls as training converges. A red ring marks a reversed update.",
    ),
    "weight": ("Weight of each site", "Its share of the round's mean."),
}
_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Tensor stream report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2430; background: #fff; max-width: 1120px; margin: 0 auto;
  padding: 24px 24px 48px; overflow-wrap: break-word }
h1 { font-size: 26px; margin: 0 0 12px }
h2 { font-size: 19px; margin: 32px 0 6px; padding-top: 16px; border-top: 1px solid #d9dde3 }
p { margin: 2px 0 }
.note { color: #5b6472; font-size: 13px; font-weight: 400 }
.pair { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(420px, 100%), 1fr)); gap: 16px 40px;
  margin-top: 20px }
figure { margin: 0; min-width: 0 }
figure table { font-size: 13px }
figcaption, summary { font-weight: 600 }
svg { width: 100%; height: auto; display: block; margin-top: 6px }
.scroll { overflow-x: auto; margin: 8px 0 }
table { border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 4px 0 4px 14px; text-align: right; white-space: nowrap; border-bottom: 1px solid #e8eaee }
th { color: #5b6472; font-weight: 600; border-color: #b8bec7 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
.verdict { background: #f4f7fa; border-left: 4px solid #0072b2; padding: 10px 16px; margin: 12px 0; font-size: 16px }
.verdict.bad { border-color: #c0392b }
p.alarm { color: #a5281b; font-weight: 600 }
p.advice { font-weight: 600; margin-top: 8px }
details { margin-top: 16px }
pre { white-space: pre-wrap; font-size: 14px; background: #fde8e4; padding: 8px 12px; margin: 8px 0 }
</style></head><body>
<h1>Tensor stream report</h1>"""


def render_page(summaries: Sequence[Summary], wanted: Sequence[str] = (), link: float | None = None) -> str:
    jobs = dict(zip(_labels(summaries), summaries, strict=True))
    names, keys = (
        (name for job in summaries for name in job.metric_names),
        [n for j in summaries for n in j.key_metrics],
    )
    metrics = list(wanted) or of_the_model(names, keys)
    in_rounds = {name for job in summaries for totals in job.rounds.values() for name in totals.metrics}
    plotted = [name for name in metrics if name in in_rounds][: len(wanted) or _PLOTTED_METRICS]
    parts = [_HEAD]
    for label, job in jobs.items():
        parts += _verdict(label, job, metrics, link)
    if len(jobs) > 1:
        parts.append(_table(_overview(jobs, metrics[:2])))
    if any(job.rounds for job in summaries):
        quality = _by_site(summaries[0], plotted) if len(jobs) == 1 else _by_bytes(jobs, plotted)
        parts += ['<div class="pair">', *quality, *_comparisons(jobs), "</div>"]
    for label, job in jobs.items():
        parts += _section(label if len(jobs) > 1 else "Details", job, _by_site(job, plotted) if len(jobs) > 1 else ())
    return "\n".join([*parts, "</body></html>\n"])


def _labels(summaries: Sequence[Summary]) -> list[str]:
    """Returns a label for each job: its path, without the folders that all the paths share at the start and the end."""
    paths = [summary.workspace.resolve().parts for summary in summaries]
    if len(set(paths)) == 1:
        names = [paths[0][-1]] * len(paths)
    else:
        shortest = min(map(len, paths))
        start = min(_shared(paths), shortest - 1)
        end = min(_shared([parts[::-1] for parts in paths]), shortest - 1 - start)
        names = ["/".join(parts[start : len(parts) - end]) for parts in paths]
    return [printable(f"{name} ({i + 1})" if names.count(name) > 1 else name) for i, name in enumerate(names)]


def _shared(paths: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _overview(jobs: Mapping[str, Summary], metrics: Sequence[str]) -> Grid:
    rows = []
    for label, job in jobs.items():
        last = {name: value for totals in job.rounds.values() for name, value in totals.metrics.items()}
        rows.append(
            [
                label,
                printable(job.status),
                printable(job.codec),
                str(len(job.rounds)),
                duration(job.last_time - job.first_time),
                size(job.total.raw_bytes),
                size(job.total.wire_bytes),
                wording.share(job.total),
                *(wording.number(last.get(name)) for name in metrics),
            ]
        )
    headers = ["Job", "Status", "Codec", "Rounds", "Elapsed", "Tensors", "Sent", "Share"]
    return Grid(headers + [f"Last {printable(name)}" for name in metrics], rows)


def _verdict(label: str, job: Summary, metrics: Sequence[str], link: float | None) -> Iterator[str]:
    yield f'<section class="verdict{" bad" if job.status in ("failed", "aborted") or job.outliers else ""}">'
    yield f"<p><strong>{escape(label)}</strong>: {escape(wording.headline(job))}</p>"
    yield from (f"<pre>{escape(entry)}</pre>" for entry in verdict.failures(job))
    yield from (f'<p class="alarm">{escape(line)}</p>' for line in verdict.alarms(job.outliers))
    yield from (f"<p>{escape(line)}</p>" for line in verdict.findings(job, metrics, link))
    yield from (f'<p class="advice">Next: {escape(printable(line))}</p>' for line in advise(job, link))
    yield "</section>"


def _by_site(job: Summary, metrics: Sequence[str]) -> Iterator[str]:
    for name in (name for name in metrics if name in job.metric_names):
        yield _figure(printable(name), "Each site's own figure, and their mean.", plots.metric_by_site(job, name))
    for figure, (title, note) in _OF_UPDATES.items():
        if job.updates_by_site(figure):
            yield _figure(title, note, plots.updates_by_site(job, figure))


def _by_bytes(jobs: Mapping[str, Summary], metrics: Sequence[str]) -> Iterator[str]:
    for name in metrics:
        title = f"{printable(name)} against bytes sent"
        yield _figure(title, "The mean over sites, one point a round.", plots.metric_by_bytes(jobs, name))


def _comparisons(jobs: Mapping[str, Summary]) -> Iterator[str]:
    yield _figure("Bytes by round", "Summed over sites and both directions.", plots.bytes_by_round(jobs))
    if any(job.total.error for job in jobs.values()):
        note = "The share of an update that the worst site lost. Up to 60% is usual for compact, and 12% for mxfp4."
        yield _figure("Quantisation error", note, plots.error_by_round(jobs))
    if any(job.total.bits for job in jobs.values()):
        yield _figure("Bits a value", "Of the updates that went in the job's codec.", plots.bits_by_round(jobs))


def _section(label: str, job: Summary, of_sites: Iterable[str]) -> Iterator[str]:
    yield f"<h2>{escape(label)}</h2>"
    yield f'<p class="note">{escape(printable(job.workspace))}</p>'
    yield from (f"<p>{escape(line)}</p>" for line in wording.details(job))
    if job.total.transfers:
        yield '<div class="pair">'
        yield from of_sites
        if job.time_by_part:
            yield _figure("Where the time went", "Along the site whose result came last.", plots.time_by_part(job))
        yield _figure("Why the bytes were sent", "Both directions, all sites.", _table(wording.reasons_grid(job)))
        if job.rounds:
            yield _figure("Transfer time by site and round", "Training time is not included.", plots.time_by_site(job))
        yield _figure("Sites", "Totals for the whole job. Memory and disk are peaks.", _table(wording.sites_grid(job)))
        yield "</div>"
    grid = wording.rounds_grid(job, ranked(job.metric_names))
    if grid.rows:
        yield f"<details{' open' if len(grid.rows) <= _OPEN_ROWS else ''}><summary>Rounds</summary>"
        yield '<p class="note">Share is bytes sent over tensor bytes. Time is the slowest site\'s, down and up.</p>'
        times = wording.time_grid(job)
        yield f"{_table(grid)}{_table(times) if times.rows else ''}</details>"


def _figure(title: str, note: str, markup: str) -> str:
    return f'<figure><figcaption>{escape(title)}<p class="note">{escape(note)}</p></figcaption>{markup}</figure>'


def _table(grid: Grid) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(row("td", cells) for cells in grid.rows)
    return f'<div class="scroll"><table>{row("th", grid.headers)}{body}</table></div>'
