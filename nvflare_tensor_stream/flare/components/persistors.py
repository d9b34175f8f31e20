"""What resuming needs to know of each persistor that it supports."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.np.np_model_persistor import NPModelPersistor

from ...checkpoint.resume_folder import Saved
from ..patches import resume

SAVED, BEST = "saved", "best"


class SavesCheckpoints:
    """A persistor of this kind starts from a checkpoint, and saves files that `read_checkpoint` reads."""

    def continue_from(self, weights: Mapping[str, Any], round: int, fl_ctx: FLContext) -> None:
        raise NotImplementedError


def output_files(persistor: Any, fl_ctx: FLContext) -> dict[str, Saved]:
    """Where it saves the global model and the best one. They may not exist yet."""
    if isinstance(persistor, NPModelPersistor):
        root = fl_ctx.get_workspace().get_result_root(fl_ctx.get_job_id())
        return {SAVED: Saved(Path(root, persistor.model_dir, persistor.model_name), False)}
    folder = Path(resume.output_folder(persistor) or fl_ctx.get_prop(FLContextKey.APP_ROOT))
    names = {SAVED: persistor.global_model_file_name, BEST: persistor.best_global_model_file_name}
    return {role: Saved(folder / name, True) for role, name in names.items()}


def starts_from_a_file(persistor: Any) -> bool:
    """Otherwise the first model may be drawn at random, and differ each time the job is submitted."""
    return isinstance(persistor, SavesCheckpoints) or bool(persistor.source_ckpt_file_full_name)


def continue_from(persistor: Any, weights: Mapping[str, Any], round: int, fl_ctx: FLContext) -> None:
    """A persistor fills in what a partial update lacks from the last model that it saw."""
    if isinstance(persistor, SavesCheckpoints):
        persistor.continue_from(weights, round, fl_ctx)
    elif not isinstance(persistor, NPModelPersistor):
        resume.set_last_model(persistor, weights)
