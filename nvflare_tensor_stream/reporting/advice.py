"""Advises what to do next. tests/reporting/test_advice.py follows each piece of advice, and sees that it helps."""

from __future__ import annotations

import json
from collections.abc import Iterator

from ..codecs import COMPACT, TABLE
from ..journal import Transfer
from ..system.units import seconds_on_link, size
from .accounts import CODED, FIRST_MODEL
from .savings import savings
from .summary import Summary

# Fewer bytes are worth a change only if the transfers take this share of a round, and this long.
_NOTABLE, _NOTABLE_SECONDS = 0.25, 1.0
# A cache saves time only once in a job, so it has to save at least this long.
_NOTABLE_SECONDS_ONCE = 10.0
# A transfer that seems slower than this, in bits a second, was waiting for something other than the link.
_SLOWEST_LINK = 5e6
_MXFP4_BITS = 4.25
_EXACT = "codec"  # the journal's reason for the tensors of a job whose codec is exact
# With fewer bits a value than this, compact might not take fewer.
_LEAST_BITS_FOR_COMPACT = 3.5


def advise(summary: Summary, link: float | None = None) -> list[str]:
    """Returns the advice. `link`, each site's in bits a second, judges the job for another link than it ran on."""
    if summary.status in ("failed", "aborted"):
        return list(_after_a_failure(summary))
    if summary.stopped_after is not None and summary.next_round is not None:
        return [f"Submit the job again when you want it to go on. It will start with round {summary.next_round}."]
    return [*(_another_codec(summary) if _waits_for_the_link(summary, link) else ()), *_a_cache(summary, link)]


def _after_a_failure(summary: Summary) -> Iterator[str]:
    sites = ", ".join(sorted({failure.site for failure in summary.failures if not failure.fatal}))
    if sites and summary.status == "failed":
        yield f"Fix the error at {sites}. The site's log.txt has the whole message."
    if summary.next_round is not None:
        yield f"Run the job again with the same resume folder. It will go on with round {summary.next_round}."
    elif any(totals.timings for totals in list(summary.rounds.values())[:-1]):
        yield 'With resume="FOLDER", a FedAvg job that is run again keeps the rounds that it had finished.'


def _waits_for_the_link(summary: Summary, link: float | None) -> bool:
    """Tells whether transfers take a notable part of the rounds' time.

    The first round is left out if there are others, since most of it is the sites' start.
    """
    rounds = [totals for totals in summary.rounds.values() if totals.transfers]
    if not (rounds := rounds[1:] or rounds):
        return False
    measured = sum(max(own.seconds for own in totals.by_site().values()) for totals in rounds)
    rest = max(sum(totals.round_seconds or 0 for totals in rounds) - measured, 0)
    seconds = savings((t for totals in rounds for t in totals.transfers), link or _SLOWEST_LINK).sent_seconds
    seconds = seconds if link else min(seconds, measured)
    return seconds >= max(_NOTABLE * (seconds + rest), _NOTABLE_SECONDS * len(rounds))


def _another_codec(summary: Summary) -> Iterator[str]:
    total, codec = summary.total, summary.codec
    lossy = codec in TABLE and TABLE[codec].lossy
    # Only a training task can be quantised. A job that seems to have none has given it another name.
    returned = {each.task for each in total.direction("up").transfers if each.round is not None and each.values}
    misnamed = returned if all(each.training is False for each in total.transfers) else set()
    tasks = f"train_tasks={json.dumps(sorted(misnamed))}" if misnamed else ""
    updates = [each for each in total.transfers if each.training or each.task in misnamed]
    saved = sum(t.quantisable_bytes.get(_EXACT, 0) - t.values.get(_EXACT, 0) * _MXFP4_BITS / 8 for t in updates)
    notable = _NOTABLE * (total.wire_bytes + total.unstreamed_bytes)
    coded = total.bytes_by_reason.get(CODED, 0) >= notable
    if lossy and tasks:
        yield f"Set {tasks}. The codec applies only to the tasks named there, so this job sent every tensor exactly."
    elif not lossy and saved > notable:
        also = f" and {tasks}" if tasks else ""
        yield f'Set codec="mxfp4"{also} to send about {size(saved)} less, if the results need not be exact.'
    elif codec != COMPACT and coded and (bits := total.bits or 0) >= _LEAST_BITS_FOR_COMPACT:
        yield f'Set codec="compact" to send less. It usually takes under 2 bits a value, and this job took {bits:.1f}.'


def _seconds_of(transfer: Transfer, link: float | None) -> float:
    seconds = seconds_on_link(transfer.wire_bytes, link or _SLOWEST_LINK)
    return seconds if link else min(seconds, transfer.seconds)


def _a_cache(summary: Summary, link: float | None) -> Iterator[str]:
    """Advises a cache if the first download was costly, but not after a resume, whose model no cache has."""
    firsts = [each for each in summary.total.transfers if FIRST_MODEL in (each.frame_bytes or ())]
    seconds = max((_seconds_of(each, link) for each in firsts), default=0)
    nbytes = summary.total.bytes_by_reason.get(FIRST_MODEL, 0)
    sent = summary.total.wire_bytes + summary.total.unstreamed_bytes
    notable = nbytes >= _NOTABLE * sent and seconds >= _NOTABLE_SECONDS_ONCE
    if notable and not (summary.cache or summary.resumes):
        yield (
            "Set cache=True if several jobs will start from this same model. All but the first of them then skip the "
            f"first download, which was {size(nbytes)} here."
        )
