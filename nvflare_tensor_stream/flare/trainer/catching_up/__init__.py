"""Moves a new trainer on to where the run's earlier jobs had brought it: in its schedule, and in its data.

This runs beside the trainer, and imports a framework only once the trainer has. Start with `install`, in this file.
`hugging_face.py` and `lightning.py` do the work for each framework.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from nvflare.app_common.abstract.fl_model import FLModel
from wrapt import register_post_import_hook

from ...messages.envelope import TRAINED_KEY
from ...patches import frameworks, schedules

_HUGGING_FACE, _LIGHTNING = frameworks.HF_API, frameworks.LIGHTNING_API
# This key is in a task's meta, which every rank gets. It says that the Lightning trainer was patched after a task came.
_LATE_KEY = "nvflare_tensor_stream_patched_late"
_TASK, _LATE_PATCH = "a task", "a late patch"
_seen: set[str] = set()


@cache
def install() -> None:
    register_post_import_hook(_hook_hugging_face, _HUGGING_FACE)
    register_post_import_hook(_hook_lightning, _LIGHTNING)


def note_received(task: FLModel) -> None:
    """Notes a task that needs its trainer moved on. Raises if this release of NVFlare lacks what that takes."""
    if _trained(task):
        _seen.add(_TASK)
        task.meta[_LATE_KEY] = _LATE_PATCH in _seen
        for name, feature in ((_HUGGING_FACE, schedules.HUGGING_FACE), (_LIGHTNING, schedules.LIGHTNING)):
            if name in sys.modules:
                feature.require(sys.modules[name])


def _trained(task: FLModel | None) -> int:
    """Returns how many rounds the site trained in the run's earlier jobs, if the task says so, and else 0."""
    return int(task.meta.get(TRAINED_KEY, 0)) if task and task.meta else 0


def _hook_hugging_face(api: Any) -> None:
    def catch_up(state: Any) -> None:
        trainer, task = schedules.fresh_task(state)
        if rounds := _trained(task):
            from .hugging_face import write_checkpoint

            steps = schedules.steps_per_round(state)
            checkpoint = write_checkpoint(trainer, rounds * steps, task.total_rounds * steps)
            schedules.go_on_from(state, checkpoint, rounds * steps)

    if not schedules.HUGGING_FACE.missing(api):
        schedules.before_training(api, catch_up)


def _hook_lightning(api: Any) -> None:
    def catch_up(callback: Any, module: Any, task: FLModel) -> None:
        if (rounds := _trained(task)) and module.trainer.training and not module.trainer.current_epoch:
            from .lightning import replay

            replay(module, callback, rounds, outlives_rounds=not task.meta.get(_LATE_KEY))

    def note_patched() -> None:
        if _TASK in _seen:
            _seen.add(_LATE_PATCH)

    if not schedules.LIGHTNING.missing(api):
        schedules.around_lightning(api, note_patched, catch_up)
