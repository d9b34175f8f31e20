"""`SafetensorsPersistor`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.model import ModelLearnable, ModelLearnableKey, make_model_learnable
from nvflare.app_common.app_constant import AppConstants, ModelFormat
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.model_desc import ModelDescriptor
from nvflare.app_opt.pt.decomposers import TensorDecomposer
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from nvflare.fuel.utils import fobs

from .. import PACKAGE
from ..components.persistors import SavesCheckpoints
from ..components.private import handlers, keep_out_of_custom
from ..components.sender import TensorSender
from ..errors import ConfigError
from ..store.checkpoints import read_checkpoint, write_checkpoint
from ..store.folder import Folder
from ..store.mapped import MappedWeights

GLOBAL_MODEL = "FL_global_model.safetensors"
BEST_MODEL = "best_FL_global_model.safetensors"


# NVFlare's locator for cross-site evaluation takes only a PTFileModelPersistor.
class SafetensorsPersistor(PTFileModelPersistor, SavesCheckpoints):
    """Starts from a checkpoint without loading it or building a module, and saves safetensors files atomically.

    Args:
        checkpoint: A safetensors file, a Hugging Face folder or a .pt state dict. As with NVFlare's `initial_ckpt`,
            a relative path is packed into the job, and an absolute path is one on the server.
        exchange_format: "pytorch" for tensors or "numpy" for arrays. `enable_streaming` takes it from the recipe.
    """

    __module__ = PACKAGE

    def __init__(self, checkpoint: str | os.PathLike[str], exchange_format: str | None = None) -> None:
        super().__init__(global_model_file_name=GLOBAL_MODEL, best_global_model_file_name=BEST_MODEL)
        if not isinstance(checkpoint, str | os.PathLike) or not os.fspath(checkpoint):
            raise ConfigError(f"checkpoint must be a path, not {checkpoint!r}")
        if exchange_format not in (None, "pytorch", "numpy"):
            raise ConfigError(f"exchange_format must be 'pytorch' or 'numpy', not {exchange_format!r}")
        self.checkpoint = os.fspath(checkpoint)
        self.exchange_format = exchange_format
        self._latest: dict[str, Any] = {}

    def add_to_fed_job(self, job: Any, ctx: Any, **_: Any) -> Any:
        keep_out_of_custom(job)
        path = Path(self.checkpoint).expanduser()
        if not path.is_absolute():
            if not path.exists():
                raise ConfigError(
                    f"the checkpoint {path} does not exist here; for one on the server, give an absolute path"
                )
            self.checkpoint = Path(os.path.abspath(path)).name
            folder = self.checkpoint if path.is_dir() else None
            job.add_file_to_server(os.path.abspath(path), dest_dir=folder, app_folder_type="config")
        return job.add_component(ctx.comp_id or "persistor", self, ctx)

    def handle_event(self, event: str, fl_ctx: FLContext) -> None:
        if event == EventType.START_RUN:
            fobs.register(TensorDecomposer)
        elif event == AppEventType.GLOBAL_BEST_MODEL_AVAILABLE:
            self._save(BEST_MODEL, fl_ctx.get_prop(AppConstants.GLOBAL_MODEL), fl_ctx)
        elif event == EventType.END_RUN:
            self._latest = {}

    def load_model(self, fl_ctx: FLContext) -> ModelLearnable:
        source = self._source(fl_ctx)
        if source.resolve() in [(_app_folder(fl_ctx) / name).resolve() for name in (GLOBAL_MODEL, BEST_MODEL)]:
            raise ConfigError(f"this job would save over its own checkpoint {source}; start from a copy elsewhere")
        weights = self._read(source, fl_ctx)
        self._latest = dict(weights)
        if not is_streamed(fl_ctx):
            self.log_warning(fl_ctx, "without streaming, NVFlare loads the model to send it; add enable_streaming")
        return make_model_learnable(weights if is_streamed(fl_ctx) else dict(weights), {})

    def continue_from(self, weights: Mapping[str, Any]) -> None:
        self._latest = dict(weights)

    def save_model(self, ml: ModelLearnable, fl_ctx: FLContext) -> None:
        self._latest = self._save(GLOBAL_MODEL, ml, fl_ctx)

    def get_model_inventory(self, fl_ctx: FLContext) -> dict[str, ModelDescriptor]:
        paths = [_app_folder(fl_ctx) / name for name in (GLOBAL_MODEL, BEST_MODEL)]
        paths = [path for path in paths if path.exists()] or [self._source(fl_ctx)]
        return {path.name: ModelDescriptor(path.name, str(path), ModelFormat.PT_CHECKPOINT) for path in paths}

    def get_model(self, model_file: str, fl_ctx: FLContext) -> ModelLearnable | None:
        found = self.get_model_inventory(fl_ctx).get(model_file)
        return make_model_learnable(dict(self._read(Path(found.location), fl_ctx)), {}) if found else None

    def _source(self, fl_ctx: FLContext) -> Path:
        path, app = Path(self.checkpoint).expanduser(), _app_folder(fl_ctx)
        candidates = [app / "config" / path, app / "custom" / path, app / path]
        return next((candidate for candidate in candidates if candidate.exists()), candidates[0])

    def _read(self, path: Path, fl_ctx: FLContext) -> MappedWeights:
        scratch = _app_folder(fl_ctx) / ".converted.safetensors"
        return MappedWeights.of(read_checkpoint(path, scratch, as_numpy=self.exchange_format == "numpy"))

    def _save(self, name: str, model: ModelLearnable | None, fl_ctx: FLContext) -> dict[str, Any]:
        # After partial updates, the stock aggregator's model has only the tensors that clients sent.
        weights = {**self._latest, **(model[ModelLearnableKey.WEIGHTS] if model else {})}
        nbytes = sum(getattr(value, "nbytes", 0) for value in weights.values())
        with Folder(_app_folder(fl_ctx)).needing(nbytes, advice="Free some space there"):
            write_checkpoint(_app_folder(fl_ctx) / name, weights, round_metadata(fl_ctx))
        return weights


def round_metadata(fl_ctx: FLContext) -> dict[str, str]:
    round = fl_ctx.get_prop(AppConstants.CURRENT_ROUND)
    return {} if round is None else {"round": str(round)}


def is_streamed(fl_ctx: FLContext) -> bool:
    """`MappedWeights` is a type that NVFlare cannot serialise, so it is handed out only where we do the sending."""
    return any(isinstance(handler, TensorSender) for handler in handlers(fl_ctx))


def _app_folder(fl_ctx: FLContext) -> Path:
    return Path(fl_ctx.get_prop(FLContextKey.APP_ROOT))
