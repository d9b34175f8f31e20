"""Finds the sites whose updates are far too large, or point the wrong way.

One round cannot show either. Near the end of training, the updates of honest sites with unlike data cancel out, so each
opposes the mean of the others, and a site with rare data has the largest. But honest sites drift there over many
rounds. So a site is named only if it stands out from its first round, or departs from its own past while the others
keep to theirs. `python -m benchmarks.outliers` counts how often the limits below miss a fault, or name an honest site.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median, median_high
from typing import NamedTuple

from ..journal import Update

LARGE, OPPOSED = "large", "opposed"
# An update is too large at this many times the others' median, if a gap of `_GAP` times sets it apart from them.
_FAR_LARGER, _GAP = 5.0, 3.0
_MOMENTUM = 1.5
# An update is also too large at `_LARGER` times, if the site's usual ratio to the others has grown by `_SUDDEN`.
_LARGER, _SUDDEN = 3.0, 4.5
# Either way, its norm must be `_GROWN` times the least of the site's recent norms, or else the others have shrunk.
_GROWN, _RECENT_ROUNDS = 2.0, 3
# From these cosines on, the other sites count as agreeing with each other, and a site as keeping its own course.
_AGREEING, _STEADY = 0.15, 0.2
# Reversing an update negates its cosines. These are the least shares of the others' cosines that count as that.
_AGAINST_OTHERS, _AGAINST_ITSELF = 0.7, 0.4
# A site may have turned round if the cosine with its last update is under `_TURNED`, and has if under `_SURELY_TURNED`.
_TURNED, _SURELY_TURNED = -0.35, -0.7


class Outlier(NamedTuple):
    site: str
    round: int
    kind: str  # LARGE or OPPOSED
    times: float | None = None  # a large update's norm over the others' median


@dataclass
class _Habits:
    """What a site's earlier updates were like. `norms` and `times` leave out those that were too large."""

    norms: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_ROUNDS))
    times: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_ROUNDS))
    likeness: float = 0.0
    since_large: float = math.inf  # the site's updates since its last that was too large
    is_opposed: bool = False


class Outliers:
    """Judges a run's rounds, which it must be given in order."""

    def __init__(self) -> None:
        self.is_under_way = False  # set by a caller that cannot give the run's first rounds
        self._pasts: dict[str, _Habits] = defaultdict(_Habits)

    def among(self, round: int, updates: Mapping[str, Update]) -> list[Outlier]:
        """Returns the outliers among one round's updates, and remembers the updates for later rounds."""
        moved = {site: update for site, update in updates.items() if 0 < (update.update_norm or 0) < math.inf}
        found = []
        for site, update in moved.items() if len(moved) > 1 else ():
            past, others = self._pasts[site], [each for name, each in moved.items() if name != site]
            norm = update.update_norm or 0
            times = norm / median_high(each.update_norm or 0 for each in others)
            is_judged = bool(past.norms) or not self.is_under_way
            # After too large a step, a site's honest updates lead back, and then turn once more.
            may_turn = past.is_opposed or past.since_large >= _RECENT_ROUNDS
            past.is_opposed = is_judged and may_turn and len(others) > 1 and _is_opposed(update, others, past)
            past.likeness, past.since_large = update.likeness or 0, past.since_large + 1
            if past.is_opposed:
                found.append(Outlier(site, round, OPPOSED))
            if is_judged and _is_large(update, times, others, past):
                past.since_large = 0
                found.append(Outlier(site, round, LARGE, times))
            else:
                past.norms.append(norm)
                past.times.append(times)
        return found


def _is_large(update: Update, times: float, others: Sequence[Update], past: _Habits) -> bool:
    norm = update.update_norm or 0
    if times < _LARGER or norm < _GROWN * min(past.norms, default=0):
        return False
    if past.times and times >= _SUDDEN * median(past.times):
        return True
    # A site with more data may take as many times the steps, and with momentum go somewhat further still.
    more_data = (update.count or 1) / median_high(each.count or update.count or 1 for each in others)
    between = sorted(n for each in (*others, update) if norm / times / _GAP < (n := each.update_norm or 0) <= norm)
    is_apart = any(larger >= _GAP * smaller for smaller, larger in pairwise(between))
    return is_apart and times >= max(_FAR_LARGER, _MOMENTUM * more_data)


def _is_opposed(update: Update, others: Sequence[Update], past: _Habits) -> bool:
    likeness, consistency = update.likeness or 0, update.consistency
    # Each of the others' likeness includes its cosine with this site.
    among_others = (len(others) * fmean(each.likeness or 0 for each in others) - likeness) / (len(others) - 1)
    is_against = among_others >= _AGREEING and likeness <= -max(_AGAINST_OTHERS * among_others, _AGREEING)
    if consistency is None:  # the site's first update in this job
        return is_against and (past.is_opposed or past.likeness >= 0)
    if consistency >= _STEADY:
        return past.is_opposed
    usual = median([each.consistency for each in others if each.consistency is not None] or [0])
    has_turned = usual >= _STEADY and consistency <= min(-_AGAINST_ITSELF * usual, _TURNED)
    only_overshoots = consistency > _SURELY_TURNED and likeness * past.likeness >= _AGREEING**2
    # A site that was reversed turns once more as it recovers.
    return is_against or (has_turned and not (only_overshoots or past.is_opposed))
