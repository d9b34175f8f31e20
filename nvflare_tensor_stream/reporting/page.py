"""One or several summaries as a single HTML page that loads nothing and runs no script."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import takewhile

from ..system.text import printable
from ..system.units import duration, size
from . import plots, wording
from .summary import Summary
from .wording import Grid

_PLOTTED_METRICS = 4
_OPEN_ROWS = 25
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
p.advice { background: #eef5fb; border-left: 3px solid #0072b2; padding: 8px 12px; margin: 8px 0 }
details { margin-top: 16px }
pre { white-space: pre-wrap; font-size: 13px; background: #fdf1ef; border-left: 3px solid #c0392b; padding: 8px 12px }
</style></head><body>
<h1>Tensor stream report</h1>"""


def render_page(summaries: Sequence[Summary]) -> str:
    jobs = dict(zip(_labels(summaries), summaries, strict=True))
    metrics = wording.metric_names(summaries)
    parts = [_HEAD, _table(_overview(jobs, metrics[:2]))]
    for label, job in jobs.items():
        prefix = f"{label}: " if len(jobs) > 1 else ""
        parts += [f"<pre>{escape(prefix + entry)}</pre>" for entry in wording.failures(job)]
    if any(job.rounds for job in summaries):
        parts += ['<div class="pair">', *_comparisons(jobs, metrics), "</div>"]
    for label, job in jobs.items():
        parts += _section(label, job)
    return "\n".join([*parts, "</body></html>\n"])


def _labels(summaries: Sequence[Summary]) -> list[str]:
    """What is left of each path without the folders that all share at its start and at its end."""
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


def _comparisons(jobs: Mapping[str, Summary], metrics: Sequence[str]) -> Iterator[str]:
    in_rounds = {name for job in jobs.values() for totals in job.rounds.values() for name in totals.metrics}
    for name in [name for name in metrics if name in in_rounds][:_PLOTTED_METRICS]:
        title = f"{printable(name)} against bytes sent"
        yield _figure(title, "The mean over sites, one point a round.", plots.metric_by_bytes(jobs, name))
    yield _figure("Bytes by round", "Summed over sites and both directions.", plots.bytes_by_round(jobs))
    if any(job.total.error for job in jobs.values()):
        note = "The share of a difference left for later rounds, at the worst site."
        yield _figure("Quantisation error", note, plots.error_by_round(jobs))
    else:
        yield _figure("Quantisation error", "None: every tensor arrived exactly.", "")


def _section(label: str, job: Summary) -> Iterator[str]:
    yield f"<h2>{escape(label)}</h2>"
    yield f'<p class="note">{escape(printable(job.workspace))}: {escape(wording.headline(job))}</p>'
    yield from (f"<p>{escape(line)}</p>" for line in wording.conclusions(job))
    if job.total.transfers:
        yield '<div class="pair">'
        if job.time_by_part:
            yield _figure("Where the time went", "Along the site whose result came last.", plots.time_by_part(job))
        yield _figure("Why the bytes were sent", "Both directions, all sites.", _table(wording.reasons_grid(job)))
        if job.rounds:
            yield _figure("Transfer time by site and round", "Training time is not included.", plots.time_by_site(job))
        yield _figure("Sites", "Totals for the whole job. Memory is the peak.", _table(wording.sites_grid(job)))
        yield "</div>"
    grid = wording.rounds_grid(job, wording.metric_names([job]))
    if grid.rows:
        yield f"<details{' open' if len(grid.rows) <= _OPEN_ROWS else ''}><summary>Rounds</summary>"
        yield '<p class="note">Share is bytes sent over tensor bytes. Time is the slowest site\'s, down and up.</p>'
        times = wording.time_grid(job)
        yield f"{_table(grid)}{_table(times) if times.rows else ''}</details>"
    yield from (f'<p class="advice">{escape(printable(line))}</p>' for line in job.advice)


def _figure(title: str, note: str, markup: str) -> str:
    return f'<figure><figcaption>{escape(title)}<p class="note">{escape(note)}</p></figcaption>{markup}</figure>'


def _table(grid: Grid) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(row("td", cells) for cells in grid.rows)
    return f'<div class="scroll"><table>{row("th", grid.headers)}{body}</table></div>'
