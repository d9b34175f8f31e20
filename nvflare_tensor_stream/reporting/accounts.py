"""Where a round's time went, and why each byte was sent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..journal import Handover, Record, Started, Timing, Transfer

PARTS = ("waiting", "download", "handover", "training", "upload", "aggregation", "saving")
FIRST_MODEL, CODED, CATCH_UP, FRAMING, UNRECORDED = "first_model", "coded", "catch_up", "framing", "unrecorded"
LARGE = "large"
_DESCRIPTIONS = {
    FIRST_MODEL: "First model",
    CODED: "Updates, in the codec",
    LARGE: "Large updates, in mxint8",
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
    """Whatever a site's first download says of each tensor, it was sent because the site had nothing."""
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
    """The largest first."""
    counts: Counter[str] = Counter()
    for transfer in transfers:
        frames = {UNRECORDED: transfer.wire_bytes} if transfer.frame_bytes is None else transfer.frame_bytes
        for reason, nbytes in frames.items():
            counts[reason if reason in _DESCRIPTIONS else f"exact_{reason}"] += nbytes
        counts[FRAMING] += transfer.wire_bytes - sum(frames.values())
    return dict((+counts).most_common())


def time_by_part(timing: Timing, transfers: Sequence[Transfer], handovers: Sequence[Handover]) -> dict[str, float]:
    """Sites work side by side, so this follows the one that the round waited for: the last to send its result."""
    own = [each for each in transfers if timing.started <= each.time <= timing.aggregating]
    up = max((each for each in own if each.direction == "up"), key=_end, default=None)
    downs = [each for each in own if each.direction == "down" and (not up or each.site == up.site)]
    down = max(downs, key=_end, default=None)
    # Each part lasts until its moment. One that did not happen has none.
    until = [
        ("waiting", down.time - down.seconds if down else 0),
        ("download", down.time if down else 0),
        ("training", up.time - up.seconds if up else 0),
        ("upload", up.time if up else 0),
        ("aggregation", timing.received if up else 0),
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
    elif up:  # the site says how long it took, there and back
        same = (each for each in handovers if (each.site, each.task) == (up.site, up.task))
        seconds = next((each.seconds for each in same if up.time <= each.time <= timing.time), 0.0)
        parts["handover"] = min(seconds, parts["training"])
        parts["training"] -= parts["handover"]
    return parts


def summed(rounds: Iterable[dict[str, float] | None]) -> dict[str, float] | None:
    known = [parts for parts in rounds if parts]
    present = (part for part in PARTS if any(part in each for each in known))
    return {part: sum(each.get(part, 0.0) for each in known) for part in present} or None


def _end(transfer: Transfer) -> float:
    return transfer.time
