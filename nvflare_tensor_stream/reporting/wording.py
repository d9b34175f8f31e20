"""The sentences and table cells of a report, as plain text that the terminal and the page both show."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import median

from ..journal import FILES, NVFLARE
from ..system.text import printable
from ..system.units import duration, size
from .accounts import PARTS, describe
from .grid import Grid
from .summary import Summary
from .totals import Totals, in_order

_QUIET_SECONDS = 600
_MOST_RUNS = 8
_PARTS = dict(zip(PARTS, ("Wait", "Down", "Handover", "Train", "Up", "Aggregate", "Save"), strict=True))
_WAYS = {
    FILES: "through files",
    NVFLARE: "by NVFlare's own transfer, which takes more time and memory; the site's log says why",
}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def rounds_in_words(rounds: Sequence[int]) -> str:
    """Returns a text such as "rounds 1, 4 to 7 and 9" for these rounds, which are in order."""
    runs = [[round for _, round in run] for _, run in groupby(enumerate(rounds), lambda pair: pair[1] - pair[0])]
    runs = [part for run in runs for part in ([run] if len(run) > 2 else [[round] for round in run])]
    *first, last = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RUNS]]
    if more := sum(map(len, runs[_MOST_RUNS:])):
        first, last = [*first, last], f"{more} more"
    return f"round{'s' * (len(rounds) > 1)} {', '.join(first)}{' and ' * bool(first)}{last}"


def share(totals: Totals) -> str:
    return f"{totals.wire_bytes / totals.raw_bytes:.1%}" if totals.raw_bytes else "-"


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e3 else f"{value:.3e}"


def headline(summary: Summary) -> str:
    elapsed = duration(summary.last_time - summary.first_time)
    state = f"{summary.status} after {elapsed}"
    if summary.status == "running":
        quiet = time.time() - summary.last_time
        stale = summary.last_time and quiet > _QUIET_SECONDS
        state = f"running or killed, with no record for {duration(quiet)}" if stale else "running"
    begun = " begun" if summary.rounds and summary.status != "finished" else ""
    sizes = f"{counted(len(summary.rounds), 'round')}{begun}, {counted(len(summary.total.by_site()), 'site')}"
    return printable(f"{state}; {sizes}, codec {summary.codec}")


def details(summary: Summary) -> list[str]:
    """Returns the sentences that follow the tables."""
    total, lines = summary.total, []
    if model := summary.hub_model:
        lines.append(f"The job started from {model.name} at the commit {model.commit}.")
    if slowest := summary.slowest_site:
        seconds = {site: own.seconds_per_round for site, own in total.by_site().items()}
        line = f"Slowest site: {slowest}, {duration(seconds.pop(slowest))} of transfers a "
        line += "round" if summary.rounds else "task"
        lines.append(line + (f" (the others: {duration(median(seconds.values()))})." if seconds else "."))
    if total.skipped_bytes:
        lines.append(f"{size(total.skipped_bytes)} of the tensors were already at the other end, tied or all zero.")
    lines += _sending_ahead(summary)
    if total.server_peak_bytes:
        disk = f", and its disk at {size(summary.server_disk_bytes)}" if summary.server_disk_bytes else ""
        lines.append(f"The server's memory peaked at {size(total.server_peak_bytes)}{disk}.")
    for way, text in _WAYS.items():
        if sites := [site for site, own in total.by_site().items() if way in own.handover_ways]:
            lines.append(f"At {', '.join(sites)} the trainer's process got its tensors {text}.")
    if count := sum(each.count for each in summary.averaged):
        names = ", ".join(summary.averaged_names[:5]) + (", ..." if count > 5 else "")
        lines.append(f"The server's optimiser left {counted(count, 'changed tensor')} to plain averaging: {names}.")
    return [printable(line) for line in lines]


def _sending_ahead(summary: Summary) -> Iterator[str]:
    if ahead := summary.total.ahead_bytes:
        downloads = summary.total.direction("down").wire_bytes
        yield f"{size(ahead)}, or {ahead / downloads:.0%} of the downloads, went ahead during the round before."
    rounds = defaultdict(list)
    for round, totals in summary.rounds.items():
        rounds[totals.not_ahead or summary.never_ahead].append(round)
    rounds.pop(None, None)
    for why, (first, *others) in rounds.items():
        when = f"round {first}" + f" and {len(others)} more" * bool(others)
        yield f"Sending ahead was off in {'every round' if 1 + len(others) == len(summary.rounds) else when}: {why}."


def rounds_grid(summary: Summary, metrics: Sequence[str]) -> Grid:
    """Returns a row for each round, then for each task outside the rounds. Optional columns of zeros are left out."""
    lossy = summary.total.error > 0
    coded = summary.total.bits is not None
    mixed = summary.total.unstreamed_bytes > 0
    headers = ["Round", "Tensors", "Sent", "Share", *["Unstreamed"] * mixed, *["Bits"] * coded, "Time"]
    headers += ["Error"] * lossy
    rows = []
    for label, totals in (*summary.rounds.items(), *summary.tasks.items()):
        longest = max((own.seconds for own in totals.by_site().values()), default=0.0)
        means = totals.metrics
        rows.append(
            [printable(label), size(totals.raw_bytes), size(totals.wire_bytes), share(totals)]
            + [size(totals.unstreamed_bytes)] * mixed
            + [f"{totals.bits:.2f}" if totals.bits else "-"] * coded
            + [duration(longest)]
            + [f"{totals.error:.1%}" if totals.error else "exact"] * lossy
            + [number(means.get(name)) for name in metrics]
        )
    return Grid([*headers, *map(printable, metrics)], rows)


def metric_grid(summary: Summary, name: str) -> Grid:
    """Returns each site's first and last value of a metric, with the rounds that they are from."""
    rows = []
    for site, points in summary.by_site_and_round(name).items():
        ends = (f"{number(value)} in round {round}" for round, value in (points[0], points[-1]))
        rows.append([printable(site), *ends])
    return Grid([printable(name), "First", "Last"], rows)


def updates_grid(summary: Summary) -> Grid:
    """Returns each site's weight, the norm of its update and its agreement, in its last round."""
    last = {site: (n, each) for n, totals in summary.rounds.items() for site, each in totals.updates.items()}
    rows = [
        [
            printable(site),
            str(round),
            "-" if update.weight is None else f"{update.weight:.1%}",
            number(update.update_norm),
            "-" if update.agreement is None else f"{update.agreement:.2f}",
        ]
        for site, (round, update) in ((site, last[site]) for site in in_order(last))
    ]
    return Grid(["Last update", "Round", "Weight", "Norm", "Agreement"], rows)


def sites_grid(summary: Summary) -> Grid:
    apart = summary.total.trainer_peak_bytes > 0
    rows = [
        [
            printable(site),
            size(own.direction("down").wire_bytes),
            size(own.direction("up").wire_bytes),
            duration(own.seconds),
            str(own.retries),
            size(own.site_peak_bytes) if own.site_peak_bytes else "-",
            *[size(own.trainer_peak_bytes) if own.trainer_peak_bytes else "-"] * apart,
            size(own.site_disk_bytes) if own.site_disk_bytes else "-",
        ]
        for site, own in summary.total.by_site().items()
    ]
    return Grid(["Site", "Down", "Up", "Time", "Retries", "Memory", *["Trainer"] * apart, "Disk"], rows)


def time_grid(summary: Summary) -> Grid:
    """Returns where the time went in each round, and in all together. A round with no timings has no row."""
    whole = summary.time_by_part or {}
    rows = [
        [str(number), duration(totals.round_seconds or 0), *(duration(parts.get(part, 0)) for part in whole)]
        for number, totals in summary.rounds.items()
        if (parts := totals.time_by_part)
    ]
    if seconds := sum(whole.values()):
        rows.append(["all", duration(seconds), *(f"{part / seconds:.0%}" for part in whole.values())])
    return Grid(["Round", "Took", *(_PARTS[part] for part in whole)], rows)


def reasons_grid(summary: Summary) -> Grid:
    total = summary.total
    reasons = Counter({describe(reason): nbytes for reason, nbytes in total.bytes_by_reason.items()})
    reasons += Counter({"Not streamed": total.unstreamed_bytes})
    rows = [[printable(why), size(nbytes), f"{nbytes / reasons.total():.1%}"] for why, nbytes in reasons.most_common()]
    return Grid(["Why it was sent", "Sent", "Of all"], rows)
