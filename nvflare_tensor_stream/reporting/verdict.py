"""The sentences that open a report: what failed, what was saved, and how the model did."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..codecs import COMPACT, TABLE
from ..journal import CIPHERTEXTS, TENSORS
from ..system.text import printable
from ..system.units import duration, rate, size
from . import outliers
from .accounts import CODED, FIRST_MODEL, LARGE_UPDATES
from .savings import savings
from .summary import Summary
from .totals import Totals
from .wording import counted, number, rounds_in_words, share

_NOTABLE, _NOTABLE_UNSTREAMED = 0.25, 0.05
_UNSTREAMED = {
    CIPHERTEXTS: "Ciphertexts are not tensors",
    TENSORS: "They were tensors of a task that is not among the option 'tasks', or that has no TensorSender",
}
_NOT_TENSORS = "They were not tensors, but bytes, lists or other values"
# This says why a lossy codec sends a tensor exactly, for each reason in the journal.
_EXACT = {
    "exact_jump": "the updates were too large to round, as they are if sites mask them or add much noise",
    "exact_ineligible": "their task, type, size or name rules out rounding, or a filter had encoded them",
    "exact_extreme": "they had values that are not finite, or near overflow",
    "exact_no_base": "the other end had no earlier copy of them",
    "exact_sign": "they had no negative value",
    "exact_mask": "the updates set many weights to zero",
    "exact_frozen": "no site trains them, and they changed only by rounding",
    "exact_small": "they are too small to gain from it",
}


def failures(summary: Summary) -> list[str]:
    """Returns an entry for each distinct failure, and for each site that had gone. A traceback keeps its lines."""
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


def alarms(found: Iterable[outliers.Outlier]) -> list[str]:
    """Returns a sentence for each site whose updates were too large, and for each whose updates were reversed."""
    cases = defaultdict(list)
    for each in found:
        cases[each.site, each.kind].append(each)
    lines = []
    for (site, kind), own in cases.items():
        when = rounds_in_words([each.round for each in own])
        if kind == outliers.LARGE:
            times = f"{'up to ' * (len(own) > 1)}{max(each.times or 0 for each in own):.3g}"
            lines.append(f"The update of {site} was {times} times as large as the others' in {when}.")
        else:
            lines.append(f"The update of {site} opposed the others', or its own earlier ones, in {when}.")
    return [printable(line) for line in lines]


def findings(summary: Summary, metrics: Sequence[str], link: float | None) -> list[str]:
    """Returns the sentences on what was saved, the metrics, the sites' weights and models, and the job's course."""
    lines = [
        *_saved(summary, link),
        *_quality(summary, metrics),
        *_weights(summary),
        *_models(summary),
        *_course(summary),
    ]
    return [printable(line) for line in lines]


def _saved(summary: Summary, link: float | None) -> Iterator[str]:
    total = summary.total
    if summary.unstreamed:
        yield f"{summary.unstreamed[0].upper()}{summary.unstreamed[1:]}."
    if is_much := total.unstreamed_bytes > _NOTABLE_UNSTREAMED * total.wire_bytes:
        contents = Counter[str]()
        for each in total.bypasses:
            contents[each.content] += each.nbytes
        yield (
            f"Sent {size(total.wire_bytes + total.unstreamed_bytes)}, of which {size(total.unstreamed_bytes)} were not "
            f"streamed. {_UNSTREAMED.get(_largest(contents), _NOT_TENSORS)}, so NVFlare sent them as they are."
        )
    if not total.transfers:
        if not (summary.unstreamed or summary.failures or is_much):
            yield "No transfer has finished yet." if summary.status == "running" else "No transfer finished."
        return
    saved = total.raw_bytes - total.wire_bytes
    sent = f"{size(total.wire_bytes)} for {size(total.raw_bytes)} of tensors ({share(total)})"
    yield f"{'Streamed' if is_much else 'Sent'} {sent}{f', a saving of {size(saved)}' if saved > 0 else ''}."
    if link:
        _, ours, whole = savings(total.transfers, link, total.bypasses)
        yield f"At {rate(link)} a site, sending that takes {duration(ours)} instead of {duration(whole)}."
    yield from _codec(summary)


def _codec(summary: Summary) -> Iterator[str]:
    total, is_partial = summary.total, False
    updates = Totals([each for each in total.transfers if each.round is not None])
    later_bytes = updates.wire_bytes - updates.bytes_by_reason.get(FIRST_MODEL, 0)
    for way, name in (("up", "uploads"), ("down", "later downloads")):
        reasons = updates.direction(way).bytes_by_reason
        exact = Counter({reason: nbytes for reason, nbytes in reasons.items() if reason in _EXACT})
        if summary.codec in TABLE and TABLE[summary.codec].lossy and exact.total() > _NOTABLE * later_bytes:
            is_partial, part = True, exact.total() / (sum(reasons.values()) - reasons.get(FIRST_MODEL, 0))
            yield (
                f"{summary.codec} could not be used for {part:.0%} of the {name}' bytes. Those {size(exact.total())} "
                f"went exactly, mostly because {_EXACT[_largest(exact)]}."
            )
    if summary.codec == COMPACT and (bits := total.bits):
        ways = (f"{own:.2f} {way}" for way in ("down", "up") if (own := total.direction(way).bits))
        coded = f", on the {size(total.bytes_by_reason.get(CODED, 0))} that it coded" if is_partial else ""
        yield f"compact spent {bits:.2f} bits a value ({', '.join(ways)}){coded}."
    if (large := total.bytes_by_reason.get(LARGE_UPDATES, 0) / max(total.wire_bytes, 1)) >= _NOTABLE:
        yield (
            f"{large:.0%} of the bytes were updates too large for {summary.codec}, which went in mxint8. That is usual "
            "in the first rounds of a new adapter, of training from scratch, or after a resume."
        )


def _largest(sizes: Counter[str]) -> str:
    return sizes.most_common(1)[0][0]


def _weights(summary: Summary) -> Iterator[str]:
    """Says which sites gave no count, unless the weights are unknown or the job has set them all itself."""
    rounds = [totals.updates for totals in summary.rounds.values() if len(totals.updates) > 1]
    silent, any_gave = set(), False
    for updates in rounds:
        per_count = [each.weight / (each.count or 1) for each in updates.values() if each.weight]
        has_counts = any(each.count for each in updates.values())
        if per_count and (has_counts or max(per_count) < 1.001 * min(per_count)):
            silent |= {site for site, each in updates.items() if each.count is None}
        any_gave |= has_counts
    fix = "in the meta of its result, or num_examples in client.send"
    if silent and any_gave:
        yield (
            f"{', '.join(sorted(silent))} gave no count above 0, and so counted as one example. "
            f"Have each script set NUM_STEPS_CURRENT_ROUND {fix}."
        )
    elif silent:
        yield (
            "The sites weigh the same, however much data each has, because none gave a count. To weigh them, have "
            f"the script set NUM_STEPS_CURRENT_ROUND {fix}."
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
    if summary.stopped_after is not None:
        yield f"An admin stopped the job after round {summary.stopped_after}."
    elif summary.is_asked_to_stop and summary.status == "running":
        yield "An admin has asked the job to stop after its current round."
    closed = [totals.closed for totals in summary.rounds.values() if totals.closed]
    for site, times in sorted(Counter(site for each in closed for site in each.left_out).items()):
        yield f"{times} of {counted(len(closed), 'round')} closed without a result from {site}."
    if summary.unused_results:
        yield f"The workflow did not use {counted(summary.unused_results, 'result')}; its log says why."
    for progress in summary.under_way:
        way = "to" if progress.direction == "down" else "from"
        yield f"Under way {way} {progress.site}: {size(progress.done_bytes)} of {size(progress.raw_bytes)}."
