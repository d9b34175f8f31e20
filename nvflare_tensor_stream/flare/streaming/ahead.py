"""Decides for each round whether its model may be sent ahead, and records why not.

Sending ahead moves the next model down while the results are still going up. The loop's `Outlook` names the next
sites. `fold/early.py` averages each piece once every site has sent it, `transfer/server/next_model.py` encodes it,
and `transfer/client/prefetch.py` fetches it. The next task finds by their digests that the sites hold its tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from nvflare.apis.fl_context import FLContext

from ...options import Options, matches
from ...transfer.server.ahead import Ahead
from ...transfer.server.next_model import NextModel
from ..job.workflow_facts import is_known
from ..patches import best_model, running, streaming
from ..rounds.outlook import Outlook

_CHANGED = "a component changes the model after the fold, or a result before it"
_UNPROVEN = "the server has components of the job's own, so one round first had to show that they leave the model alone"


class TakesPackedResults:
    """A mixin for an aggregator that is given results as `PackedParams`, and can fold them as they arrive."""

    optimizer: str | None

    def fold_ahead(self, model: NextModel, may_stop: Callable[[Any], bool], on_halt: Callable[[str], None]) -> None:
        """Starts to fold this round's results as they arrive, unless their metrics show that the run `may_stop`."""
        raise NotImplementedError


@contextlib.contextmanager
def sending_ahead(
    ahead: Ahead, options: Options, fedavg: Any, outlook: Outlook, note_off: Callable[[str], None]
) -> Iterator[None]:
    """Surrounds a round's collection and its fold. `note_off` is told why nothing, or not everything, goes ahead."""
    obstacle = outlook.obstacle or _obstacle(options, fedavg.task_name, fedavg.fl_ctx)
    takers = set(outlook.sites) & set(outlook.following)
    if obstacle:
        note_off(obstacle)
    elif not takers:  # nothing goes ahead, but the round still ends sooner if the fold keeps up with the uploads
        fedavg.aggregator.fold_ahead(
            ahead.begin_round(outlook.sites, (), lambda: False), lambda _: False, lambda _: None
        )
    else:
        # A component of the user's own could change the model when an event is fired.
        trusted = all(is_known(type(each)) for each in (fedavg, *running.handlers(fedavg.fl_ctx)))

        def may_send() -> bool:
            if not (allowed := trusted if ahead.has_foreseen_rightly is None else ahead.has_foreseen_rightly):
                note_off(_UNPROVEN if ahead.has_foreseen_rightly is None else _CHANGED)
            return allowed

        model = ahead.begin_round(outlook.sites, takers, may_send)
        fedavg.aggregator.fold_ahead(model, partial(best_model.may_stop, fedavg), note_off)
    failed = True
    try:
        yield
        failed = False
    finally:
        ahead.end_round(failed=failed)


def _obstacle(options: Options, task: str, fl_ctx: FLContext) -> str | None:
    if not (options.streams(task) and matches(task, options.train_tasks)):
        return f"the task {task} is not among the options 'tasks' and 'train_tasks'"
    if streaming.filters(fl_ctx, task, results=False) or streaming.filters(fl_ctx, task, results=True):
        return "the server has a filter, which has to see the whole model first"
    return None
