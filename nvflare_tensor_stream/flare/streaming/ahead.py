"""Decides for each round whether its model may be sent ahead, and records why not."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from nvflare.apis.fl_context import FLContext

from ... import PACKAGE
from ...options import Options, matches
from ...transfer.server.ahead import Ahead
from ...transfer.server.next_model import NextModel
from ..job.workflow_facts import is_stock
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
        trusted = all(map(_is_known, (fedavg, *running.handlers(fedavg.fl_ctx))))

        def may_send() -> bool:
            if not (allowed := trusted if ahead.is_borne_out is None else ahead.is_borne_out):
                note_off(_UNPROVEN if ahead.is_borne_out is None else _CHANGED)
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


def _is_known(component: Any) -> bool:
    """Tells whether a component is NVFlare's or ours. Any other could change the model when an event is fired."""
    return is_stock(type(component)) or type(component).__module__.partition(".")[0] == PACKAGE
