"""`SafetensorsPersistor`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.model import ModelLearnable, ModelLearnableKey, make_model_learnable
from nvflare.app_common.app_constant import AppConstants, DefaultCheckpointFileName, ModelFormat
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.model_desc import ModelDescriptor
from nvflare.app_opt.pt.decomposers import TensorDecomposer
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from nvflare.fuel.utils import fobs

from ... import PACKAGE
from ...checkpoint import adapters
from ...checkpoint.contents import shards_of, side_files, weights_file
from ...checkpoint.files import as_arrays, describe_model, read_checkpoint, write_checkpoint
from ...checkpoint.names import check_not_renamed
from ...checkpoint.start import Changes, Start, check_start, download, read_start
from ...checkpoint.ties import Ties, ties_of
from ...checkpoint.weights import MappedWeights, Place, check_unchanged
from ...errors import ConfigError, PayloadError
from ...options import DTYPES, is_hub_name
from ...scratch.folder import Folder
from ...system.atomic import link_or_copy, replacing
from ...tensors.finite import check_finite
from ..job.failures import explain
from ..job.persistors import SavesCheckpoints
from ..job.workflow_facts import folds_on_disk, is_aborted
from ..messages.envelope import ADAPTER_KEY, add_to_meta
from ..patches import best_model, building, running
from ..streaming.sender import is_streamed
from . import evaluation, stock

GLOBAL_MODEL = "FL_global_model.safetensors"
BEST_MODEL = "best_FL_global_model.safetensors"
_FOLDERS = {GLOBAL_MODEL: "model", BEST_MODEL: "best_model"}
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


# NVFlare's locator for cross-site evaluation takes only a PTFileModelPersistor.
class SafetensorsPersistor(PTFileModelPersistor, SavesCheckpoints):
    """Starts from a checkpoint without loading it, and saves safetensors files atomically.

    Args:
        checkpoint: A safetensors file, a .pt state dict, or a Hugging Face model's or adapter's folder or Hub name. As
            with NVFlare's `initial_ckpt`, a relative path is packed into the job, and an absolute one is the server's.
        exchange_format: "pytorch" for tensors or "numpy" for arrays. `enable_streaming` takes it from the recipe.
        model_class: The transformers class that the sites train, or its name. By default the folder's own.
        model_args: Changes to the folder's config, as `from_pretrained` takes them, such as `num_labels`.
        dtype: What the model's floats are converted to. By default they stay as they are.
        lora: A PEFT config, or a dict of its arguments. The job then trains a new adapter on this model.
    """

    __module__ = PACKAGE

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        exchange_format: str | None = None,
        model_class: str | type | None = None,
        model_args: Mapping[str, Any] | None = None,
        dtype: str | torch.dtype | None = None,
        lora: Any = None,
    ) -> None:
        super().__init__(global_model_file_name=GLOBAL_MODEL, best_global_model_file_name=BEST_MODEL)
        if not isinstance(checkpoint, str | os.PathLike) or not os.fspath(checkpoint):
            raise ConfigError(f"checkpoint must be a path, not {checkpoint!r}")
        if exchange_format not in (None, "pytorch", "numpy"):
            raise ConfigError(f"exchange_format must be 'pytorch' or 'numpy', not {exchange_format!r}")
        if not isinstance(model_args, Mapping | None):
            raise ConfigError(f"model_args must be a dict such as {{'num_labels': 3}}, not {model_args!r}")
        self.checkpoint = os.fspath(checkpoint)
        self.exchange_format = exchange_format
        self.model_class = None if model_class is None else _class_name(model_class)
        self.model_args = model_args
        self.dtype = None if dtype is None else str(dtype).removeprefix("torch.")
        if self.dtype not in (None, *DTYPES):
            raise ConfigError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        self.lora: Mapping[str, Any] | None = None if lora is None else adapters.settings_of(lora)
        self._forget()

    def _forget(self) -> None:
        self._downloaded: Path | None = None
        self._first = Start({})
        self._latest: dict[str, Any] = {}
        self._checked: dict[str, Any] = {}  # stands in for the last saved model in `check_finite`
        self._shapes: dict[str, tuple[int, ...]] = {}  # of this round's results
        self._ties: Ties = []
        self._round: int | None = None  # the one that made the global model
        self._stopped = False

    def check(self) -> None:
        """Raises now for what would stop the job on the server. From the Hub it fetches only the small files."""
        path = Path(self.checkpoint).expanduser()
        if path.exists():
            _to_pack(path)
        elif is_hub_name(self.checkpoint):
            path = download(self.checkpoint, weights=False)
        else:
            return
        check_start(path, self._changes())

    def pack_into(self, job: Any) -> None:
        """The job then carries its checkpoint, which must be on this machine."""
        path = Path(os.path.abspath(os.path.expanduser(self.checkpoint)))
        self.lora, self.checkpoint = self._changes(str(path)).lora, path.name
        for file, folder in _to_pack(path).items():
            job.add_file_to_server(str(file), dest_dir=folder, app_folder_type="config")

    def add_to_fed_job(self, job: Any, ctx: Any, **_: Any) -> Any:
        building.keep_out_of_custom(job)
        path = Path(self.checkpoint).expanduser()
        if not path.is_absolute() and path.exists():
            self.pack_into(job)
        elif not (path.is_absolute() or is_hub_name(self.checkpoint)):
            raise ConfigError(
                f"the checkpoint {path} does not exist here; for one on the server, give an absolute path"
            )
        return job.add_component(ctx.comp_id or "persistor", self, ctx)

    def handle_event(self, event: str, fl_ctx: FLContext) -> None:
        try:
            self._handle(event, fl_ctx)
        except Exception as error:  # NVFlare would log it, and finish the job with an older model
            self._stop(explain(error), fl_ctx)

    def _handle(self, event: str, fl_ctx: FLContext) -> None:
        if event == EventType.START_RUN:
            fobs.register(TensorDecomposer)
            if problem := running.RUNNING.missing(fl_ctx) or best_model.BEST_MODEL.missing(fl_ctx):
                self._stop(problem, fl_ctx)
        elif event == EventType.START_WORKFLOW and not self._stopped:
            if problem := evaluation.missing(fl_ctx):
                self._stop(problem, fl_ctx)
            else:
                evaluation.keep_models_on_disk(fl_ctx)
        elif event == EventType.BEFORE_TASK_DATA_FILTER and self._first.adapter:
            config = {**self._first.adapter, "inference_mode": False}  # PEFT saves it so that it would not train
            add_to_meta(fl_ctx.get_prop(FLContextKey.TASK_DATA), {ADAPTER_KEY: config})
        elif event == AppEventType.AFTER_CONTRIBUTION_ACCEPT:
            try:
                stock.check_result(self._latest, self._ties, self._shapes, fl_ctx)
            except PayloadError as error:
                self._stop(f"rejected the result of {fl_ctx.get_peer_context().get_identity_name()}: {error}", fl_ctx)
        elif event in (AppEventType.ROUND_STARTED, AppEventType.BEFORE_AGGREGATION):
            self._shapes = {}
            check_unchanged(self._latest.values())
        elif event == AppEventType.AFTER_AGGREGATION:
            check_unchanged(self._latest.values())
            stock.complete_ties(self._ties, self._latest, fl_ctx)
            if stock.is_best_by_stop_condition(fl_ctx):
                self._save_best(fl_ctx)
        elif event == AppEventType.AFTER_SHAREABLE_TO_LEARNABLE:
            self._round = fl_ctx.get_prop(AppConstants.CURRENT_ROUND)
        elif event == AppEventType.GLOBAL_BEST_MODEL_AVAILABLE:
            self._save_best(fl_ctx)
        elif event == EventType.FATAL_SYSTEM_ERROR:
            self._stopped = True
        elif event == EventType.END_RUN:
            self._forget()

    def load_model(self, fl_ctx: FLContext) -> ModelLearnable:
        weights = self._weights(self._start(fl_ctx))
        self._latest, self._ties, self._round, self._checked = dict(weights), ties_of(weights), None, {}
        if not is_streamed(fl_ctx):
            self.log_warning(fl_ctx, "without streaming, NVFlare loads the model to send it; add enable_streaming")
        return make_model_learnable(weights if is_streamed(fl_ctx) else dict(weights), {})

    def continue_from(self, weights: Mapping[str, Any], round: int, fl_ctx: FLContext) -> None:
        self._latest, self._round = dict(weights), round
        for name in _FOLDERS:
            if (_app_folder(fl_ctx) / name).exists():
                self._publish(name, fl_ctx)

    def parameter_names(self) -> Collection[str] | None:
        return self._first.parameters

    def hub_model(self) -> str | None:
        return self.checkpoint if self._downloaded and not self.lora else None

    def base_model(self) -> str | None:
        return self._first.base

    def save_model(self, ml: ModelLearnable, fl_ctx: FLContext) -> None:
        self._round = fl_ctx.get_prop(AppConstants.CURRENT_ROUND)
        self._latest = self._save(GLOBAL_MODEL, ml, fl_ctx)

    def get_model_inventory(self, fl_ctx: FLContext) -> dict[str, ModelDescriptor]:
        paths = [_app_folder(fl_ctx) / name for name in (GLOBAL_MODEL, BEST_MODEL)]
        named = {path.name: path for path in paths if path.exists()}
        named = named or {Path(self.checkpoint).name: self._source(fl_ctx)}
        return {name: ModelDescriptor(name, str(path), ModelFormat.PT_CHECKPOINT) for name, path in named.items()}

    def get_model(self, model_file: str, fl_ctx: FLContext) -> ModelLearnable | None:
        if not (found := self.get_model_inventory(fl_ctx).get(model_file)):
            return None
        path = Path(found.location)
        is_start = path == self._source(fl_ctx)
        places = self._start(fl_ctx) if is_start else read_checkpoint(path, _scratch(fl_ctx), as_numpy=False)
        weights = self._weights(places)
        return make_model_learnable(
            weights if evaluation.sends_views(running.controller(fl_ctx), fl_ctx) else dict(weights), {}
        )

    def _source(self, fl_ctx: FLContext) -> Path:
        path, app = Path(self.checkpoint).expanduser(), _app_folder(fl_ctx)
        candidates = [app / "config" / path, app / "custom" / path, app / path]
        if found := next((candidate for candidate in candidates if candidate.exists()), None):
            return found
        if is_hub_name(self.checkpoint):
            self._downloaded = self._downloaded or download(self.checkpoint)
        return self._downloaded or candidates[0]

    def _start(self, fl_ctx: FLContext) -> dict[str, Place]:
        if not self._first.places:
            source, app = self._source(fl_ctx), _app_folder(fl_ctx)
            if source.resolve() in [(app / name).resolve() for name in _FOLDERS]:
                raise ConfigError(f"this job would save over its own checkpoint {source}; start from a copy elsewhere")
            self._first = read_start(source, _scratch(fl_ctx), self._changes(None if self._downloaded else str(source)))
            if self._first.folder and (taken := [name for name in _FOLDERS.values() if (app / name).exists()]):
                self.log_warning(fl_ctx, f"the job has its own {app / taken[0]}, so results are saved only as files")
                self._first = self._first._replace(folder=None)
        return self._first.places

    def _changes(self, location: str | None = None) -> Changes:
        """A new adapter names its base, by which PEFT finds it."""
        lora = self.lora and {adapters.BASE: location or self.checkpoint, **self.lora}
        return Changes(self.model_class, self.model_args or {}, self.dtype, lora)

    def _weights(self, places: dict[str, Place]) -> MappedWeights:
        weights = MappedWeights.of(as_arrays(places) if self.exchange_format == "numpy" else places)
        check_unchanged(weights.values())
        return weights

    def _stop(self, reason: str, fl_ctx: FLContext) -> None:
        if not self._stopped:
            self._stopped = True
            self.system_panic(reason, fl_ctx)

    def _save_best(self, fl_ctx: FLContext) -> None:
        """A round's metrics are of the model that it started with, which is still the global one."""
        self._save(BEST_MODEL, fl_ctx.get_prop(AppConstants.GLOBAL_MODEL), fl_ctx)

    def _save(self, name: str, model: ModelLearnable | None, fl_ctx: FLContext) -> dict[str, Any]:
        """FedAvg still aggregates the results that it has when a job fails or is aborted. They are not saved."""
        given = model[ModelLearnableKey.WEIGHTS] if model else {}
        try:
            check_not_renamed(self._latest, given)
            if not folds_on_disk(running.controller(fl_ctx)):
                self._checked |= check_finite({**self._latest, **self._checked}, given)
        except PayloadError as error:
            self._stop(f"the workflow's model cannot be saved: {error}", fl_ctx)
        if self._stopped or is_aborted(fl_ctx):
            return self._latest
        # After partial updates, the stock aggregator's model has only the tensors that clients sent.
        weights = {**self._latest, **given}
        nbytes = sum(getattr(value, "nbytes", 0) for value in weights.values())
        with Folder(_app_folder(fl_ctx)).needing(nbytes, advice="Free some space there"):
            write_checkpoint(_app_folder(fl_ctx) / name, weights, describe_model(self._round, self._ties))
            self._publish(name, fl_ctx)
        return weights

    def _publish(self, name: str, fl_ctx: FLContext) -> None:
        """Gives a saved file the other forms in which the job asks for it."""
        path = _app_folder(fl_ctx) / name
        if self._first.folder:
            self._first.folder.publish(path, path.with_name(_FOLDERS[name]))
        # A recipe hands its best_model_filename to the workflow, and to no persistor but its own.
        wanted = Path(getattr(running.controller(fl_ctx), "save_filename", None) or name).name
        if name == BEST_MODEL and wanted not in (*_FOLDERS, DefaultCheckpointFileName.GLOBAL_MODEL):
            with replacing(path.with_name(wanted)) as partial:
                if wanted.lower().endswith(_TORCH_SUFFIXES):
                    weights = MappedWeights.of(read_checkpoint(path, _scratch(fl_ctx), as_numpy=False))
                    with partial.open("wb") as file:
                        torch.save({"model": dict(weights)}, file)
                else:
                    link_or_copy(path, partial)


def _to_pack(path: Path) -> dict[Path, str | None]:
    """Each of a checkpoint's files, and its folder in the job. Every site gets the job, so nothing else goes in it."""
    if not path.is_dir():
        return dict.fromkeys((path, *shards_of(path)))
    if (weights := weights_file(path)) is None:
        raise ConfigError(f"the folder {path} has no model or adapter, such as a model.safetensors")
    return {
        file: str(file.parent.relative_to(path.parent)) for file in (weights, *shards_of(weights), *side_files(path))
    }


def _class_name(given: Any) -> str:
    path = f"{given.__module__}.{given.__name__}" if isinstance(given, type) else given
    if not isinstance(path, str) or not path or ("." in path and not path.startswith("transformers.")):
        raise ConfigError(
            f"model_class must be one of transformers' models, such as 'BertForSequenceClassification', not {given!r}. "
            "For a model of your own, start from a file of its state_dict()"
        )
    return path.rpartition(".")[2]


def _app_folder(fl_ctx: FLContext) -> Path:
    return Path(fl_ctx.get_prop(FLContextKey.APP_ROOT))


def _scratch(fl_ctx: FLContext) -> Path:
    return _app_folder(fl_ctx) / ".converted"
