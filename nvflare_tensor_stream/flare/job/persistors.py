"""What the server's loop, and resuming a run, need to know of each kind of persistor."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.model_persistor import ModelPersistor
from nvflare.app_common.np.np_model_persistor import NPModelPersistor

from ...checkpoint.kept import kept_name
from ...errors import StorageError
from ...scratch.folder import Folder
from ...system.atomic import link_or_copy, replacing
from ...tensors.facts import Hash
from ...wire.description import Description
from ..patches import resume, running
from .failures import explain

SAVED, BEST = "saved", "best"


class SavesCheckpoints:
    """A mixin for a persistor that starts from a checkpoint, and saves files that `read_checkpoint` reads."""

    module: Mapping[str, Any] | None  # set if the job was given a module, and so saves .pt files as NVFlare does

    def description(self) -> Description | None:
        """Returns the model's description, or None until the model is loaded."""
        raise NotImplementedError

    def continue_from(self, weights: Mapping[str, Any], round: int, fl_ctx: FLContext) -> None:
        raise NotImplementedError

    def publish(self, name: str, fl_ctx: FLContext) -> None:
        """Gives a saved file the other forms in which the job asks for it, such as a folder."""
        raise NotImplementedError

    def parameter_names(self) -> Collection[str] | None:
        """Returns the names of the trainable tensors, once the model is loaded, and only if its class is known."""
        raise NotImplementedError

    def hub_model(self) -> str | None:
        """Returns the loaded model's name on the Hub, if its tensors came from there."""
        raise NotImplementedError

    def base_model(self) -> str | None:
        """Returns a hash of a new adapter's base and scale, once the persistor has made the adapter."""
        raise NotImplementedError


def check_handled(fl_ctx: FLContext) -> None:
    """Raises if a persistor failed in an event, where it saves the best model. NVFlare only logs such a failure."""
    failed = fl_ctx.get_prop(FLContextKey.EXCEPTIONS) or {}
    for persistor in (each for each in running.handlers(fl_ctx) if isinstance(each, ModelPersistor)):
        if error := failed.get(persistor.name):
            raise StorageError(f"{persistor.name} could not save the best model: {explain(error)}")


def plain_files(fedavg: Any) -> dict[str, Path]:
    """Returns where the global model goes, and a copy of the best one, if the workflow's persistor saves no best."""
    persistor, workspace, job = fedavg.persistor, fedavg.fl_ctx.get_workspace(), fedavg.fl_ctx.get_job_id()
    if isinstance(persistor, NPModelPersistor):
        saved = Path(workspace.get_result_root(job), persistor.model_dir, persistor.model_name)
    elif persistor is None and fedavg.save_filename:
        saved = Path(workspace.get_run_dir(job), fedavg.save_filename)
    else:
        return {}
    return {SAVED: saved, BEST: saved.with_name(f"best_{saved.name}")}


def output_files(fedavg: Any) -> dict[str, Path]:
    """Returns where the workflow's global model and its best one are saved. They may not exist yet."""
    persistor, fl_ctx = fedavg.persistor, fedavg.fl_ctx
    if files := plain_files(fedavg):
        return files
    folder = Path(resume.output_folder(persistor) or fl_ctx.get_prop(FLContextKey.APP_ROOT))
    names = {SAVED: persistor.global_model_file_name, BEST: persistor.best_global_model_file_name}
    return {role: folder / name for role, name in names.items()}


def kept_file(fedavg: Any, round: int) -> Path:
    """Returns where `keep_every` keeps a round's model."""
    saved = output_files(fedavg)[SAVED]
    return saved.with_name(kept_name(saved.name, round))


def keep_saved_model(fedavg: Any, round: int) -> None:
    """Keeps the model that has just been saved, under its round's name."""
    saved, target = output_files(fedavg)[SAVED], kept_file(fedavg, round)
    is_ours = isinstance(fedavg.persistor, SavesCheckpoints)
    with Folder(saved.parent).needing(saved.stat().st_size, "Free some space there, or raise keep_every"):
        with replacing(target) as partial:
            # NVFlare's persistors write the next model into the same file.
            (link_or_copy if is_ours else shutil.copyfile)(saved, partial)
        if is_ours:
            fedavg.persistor.publish(target.name, fedavg.fl_ctx)


def starts_from_a_file(persistor: Any) -> bool:
    """Tells whether the first model comes from a file. If not, it may be random, and differ in each submission."""
    if isinstance(persistor, SavesCheckpoints):
        return not persistor.module or bool(persistor.module.get("has_checkpoint"))
    return bool(persistor.source_ckpt_file_full_name)


def saves_safetensors(persistor: Any) -> bool:
    return isinstance(persistor, SavesCheckpoints) and not persistor.module


def kind_of(persistor: Any) -> str:
    """Returns a persistor's class name, or that of NVFlare's persistor if it writes the same files."""
    return "PTFileModelPersistor" if getattr(persistor, "module", None) else type(persistor).__name__


def model_identity(persistor: Any) -> str | None:
    """Returns a string that tells the first model from others of the same shapes, or None if its values do that."""
    if saves_safetensors(persistor):
        return str(base) if (base := persistor.base_model()) else None
    if starts_from_a_file(persistor):
        return None
    if isinstance(persistor, SavesCheckpoints):
        return str((persistor.module or {})["class"])
    if isinstance(persistor, NPModelPersistor):
        return Hash(repr(persistor.model).encode()).hexdigest()
    return type(persistor.model).__qualname__


def continue_from(persistor: Any, weights: Mapping[str, Any], round: int, fl_ctx: FLContext) -> None:
    """Makes `weights` the last model that a persistor saw, from which it fills in what a partial update lacks."""
    if isinstance(persistor, SavesCheckpoints):
        persistor.continue_from(weights, round, fl_ctx)
    elif not isinstance(persistor, NPModelPersistor):
        resume.set_last_model(persistor, weights)
