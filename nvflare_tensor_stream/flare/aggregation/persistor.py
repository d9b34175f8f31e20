"""`SafetensorsPersistor`, which gives a job its first model and saves the global and the best models."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from msgspec.structs import replace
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
from ...checkpoint import modules
from ...checkpoint.adapters import PREFIX
from ...checkpoint.contents import BASE
from ...checkpoint.files import as_arrays, describe_model, read_checkpoint, write_checkpoint
from ...checkpoint.kept import kept_models
from ...checkpoint.names import check_local, check_not_renamed
from ...checkpoint.pickled import write_state_dict
from ...checkpoint.request import StartRequest
from ...checkpoint.start import Start, read_start
from ...checkpoint.ties import Ties, tied_to, ties_of
from ...checkpoint.weights import MappedWeights, Place, check_unchanged
from ...errors import ConfigError, PayloadError
from ...options import is_hub_name, matcher, patterns
from ...scratch.folder import Folder
from ...system.atomic import link_or_copy, replacing
from ...system.paths import expanded
from ...tensors.finite import check_finite
from ...wire.description import Description, ModelSource
from ..job.failures import explain
from ..job.persistors import SavesCheckpoints
from ..job.workflow_facts import folds_on_disk, is_aborted
from ..messages.envelope import ADAPTER_KEY, add_to_meta
from ..patches import best_model, building, running
from ..streaming.base import server_site
from ..streaming.sender import is_streamed
from . import evaluation, first_model, stock

GLOBAL_MODEL = "FL_global_model.safetensors"
BEST_MODEL = "best_FL_global_model.safetensors"
_TORCH_FILES = DefaultCheckpointFileName.GLOBAL_MODEL, DefaultCheckpointFileName.BEST_GLOBAL_MODEL
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


# NVFlare's locator for cross-site evaluation takes only a PTFileModelPersistor.
class SafetensorsPersistor(PTFileModelPersistor, SavesCheckpoints):
    """Starts from a checkpoint without loading it, and saves safetensors files atomically.

    Args:
        checkpoint: A safetensors file, a .pt state dict, or a Hugging Face model's or adapter's folder or Hub name. As
            with NVFlare's `initial_ckpt`, a relative path is packed into the job, and an absolute one is the server's.
            A `torch.nn.Module` is written to a file that is packed into the job.
        exchange_format: "pytorch" for tensors or "numpy" for arrays. `enable_streaming` takes it from the recipe.
        model_class: The transformers class that the sites train, or its name. By default the folder's own.
        model_args: Changes to the folder's config, as `from_pretrained` takes them, such as `num_labels`.
        dtype: What the model's floats are converted to. By default they stay as they are.
        lora: A PEFT config, or a dict of its arguments. The job then trains a new adapter on this model.
        revision: The branch, tag or commit of a model on the Hub.
        subfolder: Where the model is within its folder or its repository.
        local: Patterns of tensors that stay at each site. The saved model lacks them.
        module: What an exported job says of the module that `checkpoint` was written from. Leave it out.
    """

    __module__ = PACKAGE

    def __init__(
        self,
        checkpoint: str | os.PathLike[str] | torch.nn.Module,
        exchange_format: str | None = None,
        model_class: str | type | None = None,
        model_args: Mapping[str, Any] | None = None,
        dtype: str | torch.dtype | None = None,
        lora: Any = None,
        revision: str | None = None,
        subfolder: str | None = None,
        local: Sequence[str] | None = None,
        module: Mapping[str, Any] | None = None,
    ) -> None:
        self.is_temporary = isinstance(checkpoint, torch.nn.Module)  # only this process has the checkpoint
        if isinstance(checkpoint, torch.nn.Module):
            if lora is not None:
                raise ConfigError(
                    "lora needs the model's name on the Hub or its folder, since each site loads the base"
                )
            module = None if modules.is_as_configured(checkpoint) else modules.facts_of(checkpoint)
            weakref.finalize(self, shutil.rmtree, folder := tempfile.mkdtemp(), ignore_errors=True)
            checkpoint = modules.write_module(checkpoint, Path(folder))
        names = _TORCH_FILES if module else (GLOBAL_MODEL, BEST_MODEL)
        super().__init__(global_model_file_name=names[0], best_global_model_file_name=names[1])
        if not isinstance(checkpoint, str | os.PathLike) or not os.fspath(checkpoint):
            raise ConfigError(f"checkpoint must be a path, not {checkpoint!r}")
        if exchange_format not in (None, "pytorch", "numpy"):
            raise ConfigError(f"exchange_format must be 'pytorch' or 'numpy', not {exchange_format!r}")
        self.checkpoint, self.exchange_format, self.module = os.fspath(checkpoint), exchange_format, module
        self.local = None if local is None else list(patterns("local", local))
        chosen = {"revision": revision, "subfolder": subfolder, "model_class": model_class, "model_args": model_args}
        request = StartRequest.of(self.checkpoint, **chosen, dtype=dtype, lora=lora)
        self.revision, self.subfolder, self.model_class, self.model_args, self.dtype, self.lora = request
        self._forget()

    @property
    def _request(self) -> StartRequest:
        return StartRequest(self.revision, self.subfolder, self.model_class, self.model_args, self.dtype, self.lora)

    def _forget(self) -> None:
        self._found: tuple[Path, ModelSource] | None = None
        self._first = Start({})
        self._latest: dict[str, Any] = {}
        self._checked: dict[str, Any] = {}  # stands in for the last saved model in `check_finite`
        self._shapes: dict[str, tuple[int, ...]] = {}  # the shape of each tensor in this round's results
        self._ties: Ties = []
        self._round: int | None = None  # the round that made the global model
        self._is_final = False  # whether the saved folders have the names that `save_pretrained` writes
        self._stopped = False

    def check(self) -> None:
        """Raises now for what would stop the job on the server. From the Hub it fetches only the small files."""
        first_model.check(self.checkpoint, self._request)

    def pack_into(self, job: Any) -> None:
        """Makes the job carry its checkpoint, which must be on this machine."""
        path = Path(os.path.abspath(os.path.expanduser(self.checkpoint)))
        self.lora, self.checkpoint = self.lora and {**self.lora, BASE: str(path)}, path.name
        for file, folder in first_model.files_to_pack(path, self.subfolder).items():
            job.add_file_to_server(str(file), dest_dir=folder, app_folder_type="config")

    def add_to_fed_job(self, job: Any, ctx: Any, **_: Any) -> Any:
        building.keep_out_of_custom(job)
        path = expanded(self.checkpoint)
        if self.is_temporary or (not path.is_absolute() and path.exists()):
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
        elif event == EventType.BEFORE_TASK_DATA_FILTER and (adapter := self._first.description.adapter):
            config = {**adapter, "inference_mode": False}  # PEFT saves a config with training turned off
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
        elif event == EventType.END_WORKFLOW and not self._stopped and self._first.folder:
            if self._first.folder.convert_finally and not self._is_final:
                self._publish_all(fl_ctx, is_final=True)
        elif event == EventType.FATAL_SYSTEM_ERROR:
            self._stopped = True
        elif event == EventType.END_RUN:
            self._forget()

    def load_model(self, fl_ctx: FLContext) -> ModelLearnable:
        weights = self._weights(self._start(fl_ctx))
        self._latest, self._ties, self._round, self._checked = dict(weights), ties_of(weights), None, {}
        if self.local and not server_site(fl_ctx):
            raise ConfigError(
                "local needs a workflow on the server, and enable_streaming, to keep tensors at the sites"
            )
        if not is_streamed(fl_ctx):
            self.log_warning(fl_ctx, "without streaming, NVFlare loads the model to send it; add enable_streaming")
        return make_model_learnable(weights if is_streamed(fl_ctx) else dict(weights), {})

    def continue_from(self, weights: Mapping[str, Any], round: int, fl_ctx: FLContext) -> None:
        self._latest, self._round = dict(weights), round
        self._publish_all(fl_ctx)

    def description(self) -> Description | None:
        local = (*self.local, *tied_to(matcher(self.local), self._ties)) if self.local else ()
        described = replace(self._first.description, local=local, is_checked=True)
        described = replace(described, inner_adapter=(self.module or {}).get("adapter"))
        return described if self._first.places else None

    def parameter_names(self) -> Collection[str] | None:
        return self._first.places.keys() - self.module["fixed"] if self.module else self._first.parameters

    def hub_model(self) -> str | None:
        return self.checkpoint if self._found and self._found[1].commit and not self.lora else None

    def base_model(self) -> str | None:
        return self._first.base

    def save_model(self, ml: ModelLearnable, fl_ctx: FLContext) -> None:
        self._round = fl_ctx.get_prop(AppConstants.CURRENT_ROUND)
        self._latest = self._save(self.global_model_file_name, ml, fl_ctx)

    def get_model_inventory(self, fl_ctx: FLContext) -> dict[str, ModelDescriptor]:
        paths = [_app_folder(fl_ctx) / name for name in self._file_names()]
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

    def _file_names(self) -> tuple[str, str]:
        return self.global_model_file_name, self.best_global_model_file_name

    def _source(self, fl_ctx: FLContext) -> Path:
        self._found = self._found or first_model.find(self.checkpoint, self._request, _app_folder(fl_ctx))
        return self._found[0]

    def _start(self, fl_ctx: FLContext) -> dict[str, Place]:
        if not self._first.places:
            path, app = self._source(fl_ctx), _app_folder(fl_ctx)
            if path.resolve() in [(app / name).resolve() for name in self._file_names()]:
                raise ConfigError(f"this job would save over its own checkpoint {path}; start from a copy elsewhere")
            first = read_start(path, cast(Any, self._found)[1], _scratch(fl_ctx), self._request)
            names = [*first.places, *(PREFIX + name for name in first.description.base)]
            check_local(self.local or (), names)
            folders = map(_folder_name, (GLOBAL_MODEL, BEST_MODEL))
            if first.folder and (taken := [name for name in folders if (app / name).exists()]):
                self.log_warning(fl_ctx, f"the job has its own {app / taken[0]}, so results are saved only as files")
                first = first._replace(folder=None)
            self._first = first
        return self._first.places

    def _weights(self, places: dict[str, Place]) -> MappedWeights:
        weights = MappedWeights.of(as_arrays(places) if self.exchange_format == "numpy" else places)
        check_unchanged(weights.values())
        return weights

    def _stop(self, reason: str, fl_ctx: FLContext) -> None:
        if not self._stopped:
            self._stopped = True
            self.system_panic(reason, fl_ctx)

    def _save_best(self, fl_ctx: FLContext) -> None:
        """Saves the global model as the best: a round's metrics are of the model that the round started with."""
        self._save(self.best_global_model_file_name, fl_ctx.get_prop(AppConstants.GLOBAL_MODEL), fl_ctx)

    def _save(self, name: str, model: ModelLearnable | None, fl_ctx: FLContext) -> dict[str, Any]:
        """Saves a model under `name`, and returns all its weights.

        If the job has failed or been aborted, it saves nothing and returns the latest weights. FedAvg still aggregates
        the results that it has in such a job.
        """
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
        path, local = _app_folder(fl_ctx) / name, _local_names(fl_ctx)
        shared = {key: value for key, value in weights.items() if key not in local}
        with Folder(path.parent).needing(nbytes, advice="Free some space there"):
            if self.module:
                write_state_dict(path, shared)
            else:
                write_checkpoint(path, shared, describe_model(self._round, self._ties, local))
            self.publish(name, fl_ctx)
        return weights

    def _publish_all(self, fl_ctx: FLContext, *, is_final: bool = False) -> None:
        app = _app_folder(fl_ctx)
        kept = (path.name for path in kept_models(app / self.global_model_file_name).values())
        for name in (*self._file_names(), *kept):
            if (app / name).exists():
                self.publish(name, fl_ctx, is_final=is_final)

    def publish(self, name: str, fl_ctx: FLContext, *, is_final: bool = False) -> None:
        path, self._is_final = _app_folder(fl_ctx) / name, is_final
        if self._first.folder:
            is_whole = not _local_names(fl_ctx)
            self._first.folder.publish(path, path.with_name(_folder_name(name)), is_whole=is_whole, is_final=is_final)
        # A recipe hands its best_model_filename to the workflow, and to no persistor but its own.
        wanted = Path(getattr(running.controller(fl_ctx), "save_filename", None) or name).name
        if name == self.best_global_model_file_name and wanted not in (*self._file_names(), _TORCH_FILES[0]):
            if self.module or not wanted.lower().endswith(_TORCH_SUFFIXES):
                with replacing(path.with_name(wanted)) as partial:
                    link_or_copy(path, partial)
            else:
                places = read_checkpoint(path, _scratch(fl_ctx), as_numpy=False)
                write_state_dict(path.with_name(wanted), MappedWeights.of(places))


def _folder_name(file_name: str) -> str:
    """Returns the name of a saved file's folder: `model`, after the same prefix as the file has."""
    return f"{file_name.removesuffix(GLOBAL_MODEL)}model"


def _local_names(fl_ctx: FLContext) -> Collection[str]:
    """Returns the names of the tensors that sites train and keep. The server's values of them are no site's."""
    return site.model_notes.local if (site := server_site(fl_ctx)) else ()


def _app_folder(fl_ctx: FLContext) -> Path:
    return Path(fl_ctx.get_prop(FLContextKey.APP_ROOT))


def _scratch(fl_ctx: FLContext) -> Path:
    return _app_folder(fl_ctx) / ".converted"
