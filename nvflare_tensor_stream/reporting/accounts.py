"""Where a round's time went, and why each byte was sent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..journal import Bypass, Handover, Record, Started, Timing, Transfer

PARTS = ("waiting", "download", "handover", "training", "upload", "aggregation", "saving")
FIRST_MODEL, CODED, CATCH_UP, FRAMING, UNRECORDED = "first_model", "coded", "catch_up", "framing", "unrecorded"
LARGE_UPDATES = "large"
_DESCRIPTIONS = {
    FIRST_MODEL: "First model",
    CODED: "Updates, in the codec",
    LARGE_UPDATES: "Large updates, in mxint8",
    CATCH_UP: "Updates that a site had missed",
    FRAMING: "Headers and repeats",
    UNRECORDED: "Not in this journal",
    "exact_codec": "Exact: by the job's codec",
    "exact_small": "Exact: small tensors",
    "exact_ineligible": "Exact: by task, type, size or name",
    "exact_extreme": "Exact: extreme values",
    "exact_no_base": "Exact: no earlier copy",
    "exact_frozen": "Exact: frozen tensors",
    "exact_jump": "Exact: very large updates",
    "exact_sign": "Exact: no negative value",
    "exact_mask": "Exact: masks",
}


def describe(reason: str) -> str:
    return _DESCRIPTIONS.get(reason, reason)


def with_first_models(records: Iterable[Record]) -> Iterator[Record]:
    """Yields the records, with each site's first download put down to FIRST_MODEL, whatever reasons it recorded."""
    seen: set[str] = set()
    for record in records:
        if isinstance(record, Started):  # each job of a run starts anew
            seen.clear()
        elif isinstance(record, Transfer) and record.direction == "down" and record.site not in seen:
            seen.add(record.site)
            nbytes = record.wire_bytes if record.frame_bytes is None else sum(record.frame_bytes.values())
            record = replace(record, frame_bytes={FIRST_MODEL: nbytes}, quantisable_bytes={}, values={})
        yield record


def bytes_by_reason(transfers: Iterable[Transfer]) -> dict[str, int]:
    """Returns the transfers' bytes by why they were sent, the largest first."""
    counts: Counter[str] = Counter()
    for transfer in transfers:
        frames = {UNRECORDED: transfer.wire_bytes} if transfer.frame_bytes is None else transfer.frame_bytes
        for reason, nbytes in frames.items():
            counts[reason if reason in _DESCRIPTIONS else f"exact_{reason}"] += nbytes
        counts[FRAMING] += transfer.wire_bytes - sum(frames.values())
    return dict((+counts).most_common())


def time_by_part(
    timing: Timing, transfers: Sequence[Transfer], bypasses: Sequence[Bypass], handovers: Sequence[Handover]
) -> dict[str, float]:
    """Splits a round's time along the site that it waited for, which is the last to send its result.

    NVFlare's own transfers are not timed, so they count as training, unless they follow a streamed upload.
    """
    own = [each for each in transfers if timing.started <= each.time <= timing.aggregating]
    late = [each for each in bypasses if timing.started <= each.time <= timing.aggregating]
    results: list[Transfer | Bypass] = [*own, *late]
    last = max((each for each in results if each.direction == "up"), key=_end, default=None)
    own = [each for each in own if not last or each.site == last.site]
    down, up = (max((each for each in own if each.direction == way), key=_end, default=None) for way in ("down", "up"))
    handed_out = (each.time for each in late if last and (each.site, each.direction) == (last.site, "down"))
    # Each part lasts until its moment. A part that did not happen has the moment 0, and so gets no time.
    until = [
        ("waiting", down.time - down.seconds if down else max(handed_out, default=0)),
        ("download", down.time if down else 0),
        ("training", up.time - up.seconds if up else last.time if last else 0),
        ("upload", last.time if last else 0),
        ("aggregation", timing.received if last else 0),
        ("waiting", timing.received),
        ("saving" if timing.saved_best else "waiting", timing.aggregating),
        ("aggregation", timing.aggregated),
        ("saving", timing.time),
    ]
    parts, now = dict.fromkeys(PARTS, 0.0), timing.started
    for part, moment in until:
        parts[part] += max(moment - now, 0)
        now = max(moment, now)
    if not handovers:
        del parts["handover"]
    elif up:  # the site reports the handover's time, there and back
        same = (each for each in handovers if (each.site, each.task) == (up.site, up.task))
        seconds = next((each.seconds for each in same if up.time <= each.time <= timing.time), 0.0)
        parts["handover"] = min(seconds, parts["training"])
        parts["training"] -= parts["handover"]
    return parts


def summed(rounds: Iterable[dict[str, float] | None]) -> dict[str, float] | None:
    """Adds up each part's seconds over the rounds. Returns None if no round has any parts."""
    known = [parts for parts in rounds if parts]
    present = (part for part in PARTS if any(part in each for each in known))
    return {part: sum(each.get(part, 0.0) for each in known) for part in present} or None


def _end(transfer: Transfer | Bypass) -> float:
    return transfer.time
