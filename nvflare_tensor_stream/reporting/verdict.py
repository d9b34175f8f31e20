"""The sentences that open a report: what failed, what was saved, and how the model did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ..codecs import COMPACT
from ..system.text import printable
from ..system.units import duration, rate, size
from .accounts import LARGE
from .savings import savings
from .summary import Summary
from .wording import counted, number, share

_NOTABLE = 0.25


def failures(summary: Summary) -> list[str]:
    """One entry for each distinct failure. A traceback keeps its lines."""
    places: dict[tuple[str, str, bool], list[str]] = {}
    for failure in summary.failures:
        place = f"task {failure.task}" if failure.round is None else f"round {failure.round}"
        known = failure.task or failure.round is not None
        places.setdefault((failure.site, failure.message, failure.fatal), []).append(f" in {place}" if known else "")
    # The server stops a job in the words of the site that failed, which need saying only once.
    stops = {message for _, message, fatal in places if fatal}
    repeated = {f"{site}: {message}" for site, message, fatal in places if not fatal} & stops
    entries = []
    for (site, message, fatal), where in places.items():
        if fatal and message in repeated:
            continue
        again = f" and {counted(len(where) - 1, 'more time')}" if len(where) > 1 else ""
        stopped = ", which stopped the job" if fatal or f"{site}: {message}" in repeated else ""
        text = "The job was stopped: " if fatal and not where[0] else f"{site} failed{where[0]}{again}{stopped}: "
        entries.append(printable(text) + "\n".join(map(printable, message.expandtabs(4).splitlines())))
    entries += [printable(f"{each.site} had gone: {each.reason}.") for each in summary.gone]
    if summary.status in ("failed", "aborted") and not entries:
        entries.append(f"The job ended early: {summary.ending}. The logs may say more.")
    return entries


def findings(summary: Summary, metrics: Sequence[str], link: float | None) -> list[str]:
    lines = [*_saved(summary, link), *_quality(summary, metrics), *_models(summary), *_course(summary)]
    return [printable(line) for line in lines]


def _saved(summary: Summary, link: float | None) -> Iterator[str]:
    total = summary.total
    if summary.unstreamed:
        yield f"{summary.unstreamed[0].upper()}{summary.unstreamed[1:]}."
    if not total.transfers:
        if not (summary.unstreamed or summary.failures):
            yield "No transfer has finished yet." if summary.status == "running" else "No transfer finished."
        return
    saved = total.raw_bytes - total.wire_bytes
    sent = f"Sent {size(total.wire_bytes)} for {size(total.raw_bytes)} of tensors ({share(total)})"
    yield f"{sent}, a saving of {size(saved)}." if saved > 0 else f"{sent}."
    if link:
        _, ours, whole = savings(total.transfers, link)
        yield f"At {rate(link)} a site, sending that takes {duration(ours)} instead of {duration(whole)}."
    if summary.codec == COMPACT and (bits := total.bits):
        ways = (f"{own:.2f} {way}" for way in ("down", "up") if (own := total.direction(way).bits))
        yield f"compact spent {bits:.2f} bits a value ({', '.join(ways)})."
    if (large := total.bytes_by_reason.get(LARGE, 0) / max(total.wire_bytes, 1)) >= _NOTABLE:
        yield (
            f"{large:.0%} of the bytes were updates too large for {summary.codec}, which went in mxint8. That is usual "
            "in the first rounds of a new adapter, of training from scratch, or after a resume."
        )


def _quality(summary: Summary, metrics: Sequence[str]) -> Iterator[str]:
    for name in [name for name in metrics if name in summary.metric_names][:1]:
        points = [(round, totals.metrics[name]) for round, totals in summary.rounds.items() if name in totals.metrics]
        if len(points) > 1:
            first, last = (f"{number(value)} in round {round}" for round, value in (points[0], points[-1]))
            yield f"The sites' mean {name} went from {first} to {last}."


def _models(summary: Summary) -> Iterator[str]:
    models = dict(sorted(summary.site_models.items()))
    for why in dict.fromkeys(each.unchecked for each in models.values() if each.unchecked):
        sites = ", ".join(site for site, each in models.items() if each.unchecked == why)
        yield f"The model at {sites} could not be checked against the job's: {why}."
    if keeping := {site: each for site, each in models.items() if each.local_count}:
        most = max(keeping.values(), key=lambda each: each.local_count)
        yield (
            f"The saved model is not whole: {', '.join(keeping)} kept {counted(most.local_count, 'local tensor')}, "
            f"such as {', '.join(most.local[:2])}. The metrics are of the sites' own models."
        )


def _course(summary: Summary) -> Iterator[str]:
    yield from (f"Resumed at round {each.round}. The job before had ended: {each.why}" for each in summary.resumes)
    closed = [totals.closed for totals in summary.rounds.values() if totals.closed]
    for site, times in sorted(Counter(site for each in closed for site in each.left_out).items()):
        yield f"{times} of {counted(len(closed), 'round')} closed without a result from {site}."
    if summary.unused_results:
        yield f"The workflow did not use {counted(summary.unused_results, 'result')}; its log says why."
    for progress in summary.under_way:
        way = "to" if progress.direction == "down" else "from"
        yield f"Under way {way} {progress.site}: {size(progress.done_bytes)} of {size(progress.raw_bytes)}."
