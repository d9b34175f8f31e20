"""Applies FedAvg's `stop_cond` and `patience`: which model is the best, and whether the run ends early."""

from __future__ import annotations

import math
import shutil
from typing import Any

from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.widgets.intime_model_selector import IntimeModelSelector

from ...errors import ConfigError
from ...scratch.folder import Folder
from ...system.atomic import replacing
from ..job import persistors
from ..patches import best_model, running


class Stopping:
    def __init__(self, fedavg: Any) -> None:
        self._fedavg = fedavg
        self._is_reported = False

    def judge(self, mean: FLModel) -> bool:
        """Saves the global model as the best if this round's metrics say so. Returns whether the run ends here."""
        fedavg = self._fedavg
        if not fedavg.stop_cond:
            return False
        self._is_reported |= best_model.stop_metric(fedavg) in (mean.metrics or {})
        drop_unusable_metric(fedavg, mean)
        if fedavg.is_curr_model_better(mean) and not is_selected(mean, fedavg.fl_ctx):
            self._save_best()
        return bool(fedavg.should_stop(mean.metrics))

    def check_is_reported(self, mean: FLModel) -> None:
        """Raises if the stop metric has never been reported. Sites may leave out all metrics of the untrained model."""
        fedavg = self._fedavg
        if not fedavg.stop_cond or self._is_reported or best_model.has_best(fedavg):
            return
        if mean.metrics or fedavg.current_round > fedavg.start_round:
            names = ", ".join(sorted(map(repr, mean.metrics or ())))
            reported = f"report only {names:.1000}" if names else "do not all report metrics"
            raise ConfigError(
                f"stop_cond needs the metric {best_model.stop_metric(fedavg)!r}, and the sites {reported}. "
                f"The model of round {fedavg.current_round} is saved"
            )

    def _save_best(self) -> None:
        fedavg = self._fedavg
        fedavg.event(AppEventType.GLOBAL_BEST_MODEL_AVAILABLE)
        persistors.check_handled(fedavg.fl_ctx)
        if (files := persistors.plain_files(fedavg)) and files[persistors.SAVED].exists():
            saved = files[persistors.SAVED]
            room = Folder(saved.parent).needing(saved.stat().st_size, "Free some space there")
            with room, replacing(files[persistors.BEST]) as partial:
                shutil.copyfile(saved, partial)


def drop_unusable_metric(fedavg: Any, mean: FLModel) -> None:
    """Removes a stop metric of NaN or infinity if it would count as the best value, which no later round could beat."""
    if mean.metrics and best_model.is_best_so_far(fedavg, mean.metrics):
        name = best_model.stop_metric(fedavg)
        if not math.isfinite(mean.metrics[name]):
            mean.metrics = {key: value for key, value in mean.metrics.items() if key != name}


def is_selected(mean: FLModel, fl_ctx: FLContext) -> bool:
    """Tells whether a selector follows one of a round's metrics. It then chooses the best model, not `stop_cond`."""
    selectors = (each for each in running.handlers(fl_ctx) if isinstance(each, IntimeModelSelector))
    return any(each.key_metric in (mean.metrics or {}) for each in selectors)
