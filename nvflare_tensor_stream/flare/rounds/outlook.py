"""What the loop knows, as a round starts, about who will be sent the model that the round makes."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...policy.quorum import Quorum
from ..job.workflow_facts import folds_on_disk, is_stock
from ..patches import rounds

NO_LOOP = "it needs the recipe, or QuorumFedAvg with DiskAggregator"
_CHOICES = ("sample_clients", "should_stop", "is_curr_model_better")


class Outlook(NamedTuple):
    sites: list[str]  # this round's sites
    following: list[str]  # the next round's sites; empty in the last round, and if there is an `obstacle`
    obstacle: str | None  # why no site may see any of the model before the round has ended


def obstacle_to_sending_ahead(fedavg: Any, quorum: Quorum, sites: list[str]) -> str | None:
    """Returns why the loop cannot tell in advance that the mean of all these sites will be sent, and to whom."""
    if not folds_on_disk(fedavg):
        return NO_LOOP if is_stock(type(fedavg).update_model) else "the workflow has an update_model of its own"
    # Two means of one tensor, with a site and without it, would give away that site's update.
    if quorum.needs(len(sites)) < len(sites):
        return "min_responses lets a round go on without some of its sites"
    if rounds.ignores_errors(fedavg):
        return "ignore_result_error lets a round go on without some of its sites"
    own = next((name for name in _CHOICES if not _is_usual(getattr(fedavg, name))), None)
    return own and f"the workflow has a {own} of its own"


def _is_usual(method: Any) -> bool:
    return str(method.__module__).startswith(("nvflare.", f"{__package__}."))
