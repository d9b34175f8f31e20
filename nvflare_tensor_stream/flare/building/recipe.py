"""`StreamingFedAvgRecipe`, which builds a FedAvg job from our workflow, aggregator, persistor and streamers."""

from __future__ import annotations

import difflib
import inspect
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from nvflare.apis.dxo import DataKind
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import ExchangeFormat, TransferType
from nvflare.recipe import PocEnv, SimEnv
from nvflare.recipe.run import Run
from nvflare.recipe.spec import ExecEnv

from ... import PACKAGE
from ...checkpoint.contents import point_at_base
from ...checkpoint.modules import facts_of
from ...errors import ConfigError, TensorStreamError
from ...journal import JOURNAL_NAME, Ended, Failure, Record, parse_record
from ...options import OPTION_NAMES, lists_options
from ...policy.fedavg import check_settings
from ...policy.metrics import best_value
from ...policy.quorum import Quorum
from ...system.documents import lines
from ...system.paths import expanded
from ..aggregation.aggregator import DiskAggregator
from ..aggregation.persistor import GLOBAL_MODEL, SafetensorsPersistor
from ..patches import building
from ..rounds.workflow import QuorumFedAvg
from .enable import ALREADY_STREAMED, COMPONENT_ID, streamers_for

_STOCK = tuple(inspect.signature(FedAvgRecipe).parameters)
# The aggregator takes its other arguments from the workflow and from the streaming options.
_OF_THE_AGGREGATOR = tuple(
    name for name in inspect.signature(DiskAggregator).parameters if name not in (*_STOCK, *OPTION_NAMES)
)
_OF_THE_PERSISTOR = tuple(inspect.signature(SafetensorsPersistor).parameters)
_NAMES = (*_STOCK, *OPTION_NAMES, *_OF_THE_AGGREGATOR, *_OF_THE_PERSISTOR, *Quorum._fields)
# NVFlare's recipe keeps these arguments of the workflow as attributes, under the same names.
_OF_THE_WORKFLOW = (
    *("num_rounds", "save_filename", "stop_cond", "patience", "exclude_vars", "aggregation_weights"),
    "enable_tensor_disk_offload",
)
_RESULTS = ("model", GLOBAL_MODEL, "FL_global_model.pt")


@lists_options
class StreamingFedAvgRecipe(FedAvgRecipe):
    """NVFlare's PyTorch FedAvg recipe, with streaming and with the server's model on disk.

    The arguments that are not described here are those of NVFlare's `FedAvgRecipe`.

    Args:
        model: A name on the Hugging Face Hub, a folder, a checkpoint file, a module, or NVFlare's dict for one.
        min_clients: How many sites train in each round.
        train_script: The script that each site runs.
        lora: A PEFT config, or a dict of its arguments. The job then trains a new adapter on `model`.
        dtype: What the model's floats are converted to, such as "bfloat16". By default they stay as they are.
        model_class: The transformers class that the sites train, or its name. By default the model's own.
        model_args: Changes to the model's config, as `from_pretrained` takes them, such as `num_labels`.
        revision: The branch, tag or commit of a model on the Hub.
        subfolder: Where the model is within its folder or its repository.
        local: Patterns of tensors that stay at each site, such as FedBN's norms. The saved model lacks them.
        min_responses: How many sites' results a round needs. By default, those of all the sites that train in it.
        wait_time_after_min_received: Seconds for which a round that has that many still waits for the others.
        round_timeout: Seconds after which a round ends. With too few results, the job then fails.
        optimizer: "sgd", "adam" or "adagrad", for the server to apply to the sites' mean update.
        optimizer_args: Its arguments, as torch.optim names them.
        parameters: Patterns of tensors that the optimizer steps, beside those that are known to be parameters.
        averaged: Patterns of parameters that the optimizer leaves to plain averaging.
        server_expected_format: "pytorch" (the default) or "numpy".
    """

    __module__ = PACKAGE

    def __init__(
        self,
        *,
        model: Any = None,
        min_clients: int,
        train_script: str | os.PathLike[str],
        name: str = "fedavg",
        num_rounds: int = 2,
        train_args: str = "",
        codec: str = "lossless",
        lora: Any = None,
        dtype: Any = None,
        model_class: str | type | None = None,
        model_args: Mapping[str, Any] | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        local: Sequence[str] | None = None,
        min_responses: int | None = None,
        wait_time_after_min_received: float = 0,
        round_timeout: float | None = None,
        optimizer: str | None = None,
        optimizer_args: Mapping[str, Any] | None = None,
        parameters: Sequence[str] | None = None,
        averaged: Sequence[str] | None = None,
        bits: float | None = None,
        exact: Sequence[str] | None = None,
        resume: str | os.PathLike[str] | None = None,
        keep_every: int | None = None,
        cache: bool | str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        tasks: Sequence[str] | None = None,
        train_tasks: Sequence[str] | None = None,
        timeout: float | None = None,
        folder: str | os.PathLike[str] | None = None,
        max_disk_bytes: int | None = None,
        threads: int | None = None,
        eager: bool | None = None,
        chunk_bytes: int | None = None,
        window: int | None = None,
        max_bytes: int | None = None,
        max_tensors: int | None = None,
        launch_external_process: bool = False,
        command: str = "python3 -u",
        launch_once: bool = True,
        launch_timeout: float | None = 300.0,
        shutdown_timeout: float = 0.0,
        key_metric: str = "accuracy",
        key_metric_mode: Literal["min", "max"] | None = None,
        stop_cond: str | None = None,
        patience: int | None = None,
        best_model_filename: str | None = None,
        save_filename: str | None = None,
        exclude_vars: str | None = None,
        aggregation_weights: dict[str, float] | None = None,
        initial_ckpt: str | None = None,
        aggregator: Any = None,
        aggregator_data_kind: DataKind | None = DataKind.WEIGHTS,
        server_expected_format: str | None = None,
        params_transfer_type: str = TransferType.FULL,
        model_persistor: Any = None,
        model_locator: Any = None,
        per_site_config: dict[str, dict[str, Any]] | None = None,
        server_memory_gc_rounds: int = 0,
        client_memory_gc_rounds: int = 0,
        enable_tensor_disk_offload: bool = False,
        cuda_empty_cache: bool = False,
        **others: Any,
    ) -> None:
        arguments = {key: value for key, value in locals().items() if key in _NAMES and key != "model"} | others
        _check_names(others)
        check_settings(arguments)
        given = {name: value for name, value in arguments.items() if value is not None}
        stock = {name: value for name, value in arguments.items() if name in _STOCK}
        exchange = _one_of(given, "server_expected_format", "exchange_format") or ExchangeFormat.PYTORCH
        self._local: SafetensorsPersistor | None = None  # the persistor, while its checkpoint may still need packing
        self._is_module = isinstance(model, torch.nn.Module)
        stock |= self._start_from(model, given)
        stock["aggregator"], stock["server_expected_format"] = _aggregator(given), exchange
        stock["key_metric_mode"] = key_metric_mode or _best_value(key_metric, stop_cond)
        quorum = Quorum(min_responses, wait_time_after_min_received, round_timeout)
        with building.making_the_workflow(self, partial(self._workflow, quorum)):
            super().__init__(**stock | {"train_script": os.fspath(train_script)})

        job, options = building.job_of(self), {name: given[name] for name in OPTION_NAMES if name in given}
        # `finalize` adds the clients' streamer, as `set_per_site_config` refuses clients that have a component.
        server, self._client_streamer = streamers_for(self, job, options)
        job.to_server(server, id=COMPONENT_ID)

    def finalize(self) -> None:
        super().finalize()
        if self._client_streamer:
            building.add_to_clients(self, self._client_streamer, id=COMPONENT_ID)
            self._client_streamer = None

    def export(
        self,
        job_dir: str,
        server_exec_params: dict[str, Any] | None = None,
        client_exec_params: dict[str, Any] | None = None,
        env: ExecEnv | None = None,
    ) -> None:
        self._pack()
        super().export(job_dir, server_exec_params, client_exec_params, env)

    def run(
        self,
        env: ExecEnv,
        server_exec_params: dict[str, Any] | None = None,
        client_exec_params: dict[str, Any] | None = None,
    ) -> Run:
        """Runs the job. A server on this machine reads the model where it lies, so the job need not carry it."""
        persistor = self.model_persistor
        # A POC's server may start after this process has ended, and with it the file that a module was written to.
        is_lasting = isinstance(env, PocEnv) and not (env.docker_image or self._is_module)
        if not (isinstance(env, SimEnv) or is_lasting):
            self._pack()
        elif isinstance(persistor, SafetensorsPersistor):
            path = expanded(persistor.checkpoint)
            if path.is_absolute() and not path.exists():
                raise ConfigError(f"the model {path} does not exist")
            emptied = Path(env.workspace_root, self.name).resolve() if isinstance(env, SimEnv) else None
            if emptied and path.is_absolute() and path.resolve().is_relative_to(emptied):
                raise ConfigError(f"the simulator would delete {path}; copy it elsewhere, or give the job another name")
        try:
            return super().run(env, server_exec_params, client_exec_params)
        except RuntimeError as error:  # the simulator's error gives only an exit status
            workspace = Path(env.workspace_root, self.name) if isinstance(env, SimEnv) else None
            if any(isinstance(each, Failure) for each in _read_journal(workspace)[1]):
                raise _unfinished(workspace) from error
            raise

    def enable_tensor_streaming(self, *_: Any, **__: Any) -> None:
        raise ConfigError(ALREADY_STREAMED)

    def trained_model(self, run: Run) -> Path:
        """Waits for the run. Returns the folder that `from_pretrained` opens, or else the checkpoint file.

        It raises unless the journal shows that the job finished. Neither the simulator nor a download shows that.
        """
        workspace = run.get_result(clean_up=False)
        journal, records = _read_journal(workspace)
        if journal and any(isinstance(each, Ended) and each.status == "finished" for each in records):
            for path in (journal.parent / "app_server" / name for name in _RESULTS):
                if path.is_file() or any(path.glob("*.safetensors")):
                    point_at_base(path)
                    return path
        raise _unfinished(workspace)

    def _workflow(self, quorum: Quorum, persistor_id: str, model_params: Any, model_aggregator: Any) -> QuorumFedAvg:
        given = {name: getattr(self, name) for name in _OF_THE_WORKFLOW} | quorum._asdict()
        given |= {"num_clients": self.min_clients, "memory_gc_rounds": self.server_memory_gc_rounds}
        return QuorumFedAvg(persistor_id=persistor_id, model=model_params, aggregator=model_aggregator, **given)

    def _start_from(self, model: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments from which NVFlare's recipe gets its first model."""
        own = {name: given[name] for name in _OF_THE_PERSISTOR if name in given and name != "exchange_format"}
        if not isinstance(model, str | os.PathLike | torch.nn.Module | None) or "model_persistor" in given:
            _check_stock_model(model, own)
            return {"model": model}
        if self._is_module and "initial_ckpt" in given:  # as in NVFlare's recipe, the file has the module's weights
            model, own["module"], self._is_module = None, facts_of(model) | {"has_checkpoint": True}, False
        sources = {"model": model, "checkpoint": own.pop("checkpoint", None), "initial_ckpt": given.get("initial_ckpt")}
        if (checkpoint := _one_of(sources, *sources)) is None:
            raise ConfigError("give the recipe a model: a name on the Hugging Face Hub, a folder or a checkpoint file")
        persistor = SafetensorsPersistor(checkpoint, **own)
        persistor.check()
        path = expanded(persistor.checkpoint)
        if self._is_module or (not path.is_absolute() and path.exists()):
            persistor.checkpoint, persistor.is_temporary, self._local = os.path.abspath(path), False, persistor
        return {"model_persistor": persistor, "initial_ckpt": None}

    def _pack(self) -> None:
        if self._local:
            self._local.pack_into(building.job_of(self))
            self._local = None


def _read_journal(workspace: str | Path | None) -> tuple[Path | None, list[Record | None]]:
    journal = next(Path(workspace).rglob(JOURNAL_NAME), None) if workspace else None
    return journal, list(map(parse_record, lines(journal))) if journal else []


def _unfinished(workspace: str | Path | None) -> TensorStreamError:
    failures = [each for each in _read_journal(workspace)[1] if isinstance(each, Failure)]
    cause = next((f": {each.message}" for each in sorted(failures, key=lambda each: not each.fatal)), "")
    return TensorStreamError(
        f"the job did not finish{cause}. Its logs are under {workspace}, and `nvflare-tensor-stream report` reads them"
    )


def _check_names(arguments: dict[str, Any]) -> None:
    for name in (name for name in arguments if name not in _NAMES):
        hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, _NAMES, 1))
        raise ConfigError(f"StreamingFedAvgRecipe has no argument {name!r}.{hint}")


def _best_value(metric: Any, stop_cond: Any) -> str | None:
    """Returns "min" or "max" for `key_metric`, or None where NVFlare works it out from a stop condition on it."""
    words = stop_cond.split() if isinstance(stop_cond, str) else []
    is_compared = len(words) > 1 and words[0] == metric and words[1].startswith(("<", ">"))
    if is_compared or not (metric and isinstance(metric, str)):
        return None
    if mode := best_value(metric):
        return mode
    raise ConfigError(
        f'is the lowest or the highest value of key_metric {metric!r} the best? Add key_metric_mode="min" or "max"'
    )


def _one_of(given: dict[str, Any], *names: str) -> Any:
    present = [name for name in names if given.get(name) is not None]
    if len(present) > 1:
        raise ConfigError(f"{present[0]} and {present[1]} say the same thing; give one of them")
    return given[present[0]] if present else None


def _aggregator(given: dict[str, Any]) -> Any:
    own = {name: given[name] for name in _OF_THE_AGGREGATOR if name in given}
    if own and "aggregator" in given:
        raise ConfigError(f"{next(iter(own))} is for the recipe's own aggregator; give it to yours, or leave that out")
    return given.get("aggregator") or DiskAggregator(**own)


def _check_stock_model(model: Any, own: dict[str, Any]) -> None:
    if own:
        raise ConfigError(
            f"{next(iter(own))} needs model to be a Hub name, a folder, a file or a module, with no model_persistor"
        )
    if isinstance(model, str | os.PathLike):
        raise ConfigError("model and model_persistor say the same thing; give one of them")
