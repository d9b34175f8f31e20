"""The sentences and table cells of a report, as plain text that the terminal and the page both show."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from ..journal import FILES, NVFLARE
from ..system.text import printable
from ..system.units import duration, size
from .accounts import describe
from .summary import Summary, Totals

_QUIET_SECONDS = 600
_WAYS = {
    FILES: "through files",
    NVFLARE: "by NVFlare's own transfer, which takes more time and memory; the site's log says why",
}


@dataclass(frozen=True)
class Grid:
    headers: list[str]
    rows: list[list[str]]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def share(totals: Totals) -> str:
    return f"{totals.wire_bytes / totals.raw_bytes:.1%}" if totals.raw_bytes else "-"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e3 else f"{value:.3e}"


def metric_names(summaries: Iterable[Summary]) -> list[str]:
    """Accuracies first, then losses, then the rest."""
    names = {name for s in summaries for totals in (*s.rounds.values(), *s.tasks.values()) for name in totals.metrics}
    return sorted(names, key=lambda name: ("acc" not in name.lower(), "loss" not in name.lower(), len(name), name))


def headline(summary: Summary) -> str:
    elapsed = duration(summary.last_time - summary.first_time)
    state = f"{summary.status} after {elapsed}"
    if summary.status == "running":
        quiet = time.time() - summary.last_time
        stale = summary.last_time and quiet > _QUIET_SECONDS
        state = f"running or killed, with no record for {duration(quiet)}" if stale else "running"
    sizes = f"{counted(len(summary.rounds), 'round')}, {counted(len(summary.total.by_site()), 'site')}"
    return printable(f"{state}; {sizes}, codec {summary.codec}")


def conclusions(summary: Summary) -> list[str]:
    total, lines = summary.total, []
    if slowest := summary.slowest_site:
        lines.append(f"Sent {size(total.wire_bytes)} for {size(total.raw_bytes)} of tensors ({share(total)}).")
        if total.skipped_bytes:
            lines[0] += f" {size(total.skipped_bytes)} of them did not need sending."
        seconds = {site: own.seconds_per_round for site, own in total.by_site().items()}
        line = f"Slowest site: {slowest}, {duration(seconds.pop(slowest))} of transfers a "
        line += "round" if summary.rounds else "task"
        lines.append(line + (f" (the others: {duration(median(seconds.values()))})." if seconds else "."))
        if total.server_peak_bytes:
            lines.append(f"The server's memory peaked at {size(total.server_peak_bytes)}.")
        for way, text in _WAYS.items():
            if sites := [site for site, own in total.by_site().items() if way in own.handover_ways]:
                lines.append(f"At {', '.join(sites)} the trainer's process got its tensors {text}.")
        if summary.unused_results:
            lines.append(f"The workflow did not use {counted(summary.unused_results, 'result')}; its log says why.")
    else:
        lines.append("No transfer has finished yet." if summary.status == "running" else "No transfer finished.")
    lines += [f"Resumed at round {each.round}. The job before had ended: {each.why}" for each in summary.resumes]
    lines += [f"{each.site} had gone: {each.reason}." for each in summary.gone]
    closed = [totals.closed for totals in summary.rounds.values() if totals.closed]
    for site, times in sorted(Counter(site for each in closed for site in each.left_out).items()):
        lines.append(f"{times} of {counted(len(closed), 'round')} closed without a result from {site}.")
    if count := sum(each.count for each in summary.averaged):
        names = ", ".join(summary.averaged_names[:5]) + (", ..." if count > 5 else "")
        lines.append(f"The server's optimiser left {counted(count, 'changed tensor')} to plain averaging: {names}.")
    for progress in summary.under_way:
        way = "to" if progress.direction == "down" else "from"
        lines.append(f"Under way {way} {progress.site}: {size(progress.done_bytes)} of {size(progress.raw_bytes)}.")
    return [printable(line) for line in lines]


def failures(summary: Summary) -> list[str]:
    """One entry for each distinct failure. A traceback keeps its lines."""
    places: dict[tuple[str, str, bool], list[str]] = {}
    for failure in summary.failures:
        place = f"task {failure.task}" if failure.round is None else f"round {failure.round}"
        known = failure.task or failure.round is not None
        places.setdefault((failure.site, failure.message, failure.fatal), []).append(f" in {place}" if known else "")
    entries = []
    for (site, message, fatal), where in places.items():
        again = f" and {counted(len(where) - 1, 'more time')}" if len(where) > 1 else ""
        text = f"{site} failed{where[0]}{again}{', which stopped the job' if fatal else ''}: "
        if fatal and not where[0]:
            text = "The job was stopped: "
        entries.append(printable(text) + "\n".join(map(printable, message.expandtabs(4).splitlines())))
    return entries


def rounds_grid(summary: Summary, metrics: Sequence[str]) -> Grid:
    """A row for each round, then one for each task outside the rounds. Columns that would be all zero are left out."""
    lossy = summary.total.error > 0
    headers = ["Round", "Tensors", "Sent", "Share", "Time", *["Error"] * lossy, *map(printable, metrics)]
    rows = []
    for label, totals in (*summary.rounds.items(), *summary.tasks.items()):
        longest = max((own.seconds for own in totals.by_site().values()), default=0.0)
        means = totals.metrics
        rows.append(
            [printable(label), size(totals.raw_bytes), size(totals.wire_bytes), share(totals), duration(longest)]
            + [f"{totals.error:.1%}" if totals.error else "exact"] * lossy
            + [number(means.get(name)) for name in metrics]
        )
    return Grid(headers, rows)


def sites_grid(summary: Summary) -> Grid:
    apart = summary.total.trainer_peak_bytes > 0
    rows = [
        [
            printable(site),
            size(own.direction("down").wire_bytes),
            size(own.direction("up").wire_bytes),
            duration(own.seconds),
            f"{size(own.wire_bytes / own.seconds)}/s" if own.seconds else "-",
            str(own.retries),
            size(own.site_peak_bytes) if own.site_peak_bytes else "-",
            *[size(own.trainer_peak_bytes) if own.trainer_peak_bytes else "-"] * apart,
        ]
        for site, own in summary.total.by_site().items()
    ]
    return Grid(["Site", "Down", "Up", "Time", "Rate", "Retries", "Memory", *["Trainer"] * apart], rows)


def time_grid(summary: Summary) -> Grid:
    """Where each round's time went, and all of them together. It has no row for a journal that does not say."""
    whole = summary.time_by_part or {}
    rows = [
        [str(number), duration(totals.round_seconds or 0), *(duration(parts.get(part, 0)) for part in whole)]
        for number, totals in summary.rounds.items()
        if (parts := totals.time_by_part)
    ]
    if seconds := sum(whole.values()):
        rows.append(["all", duration(seconds), *(f"{part / seconds:.0%}" for part in whole.values())])
    return Grid(["Round", "Took", *map(str.capitalize, whole)], rows)


def reasons_grid(summary: Summary) -> Grid:
    total = summary.total
    rows = [
        [printable(describe(reason)), size(nbytes), f"{nbytes / total.wire_bytes:.1%}"]
        for reason, nbytes in total.bytes_by_reason.items()
    ]
    return Grid(["Why it was sent", "Sent", "Of all"], rows)
