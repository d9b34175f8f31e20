"""The state behind the functions of `nvflare_tensor_stream.client`."""

from __future__ import annotations

import math
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nvflare.app_common.abstract.fl_model import FLModel, MetaKey
from nvflare.client import api as flare
from nvflare.client.config import ConfigKey, TransferType

from ...checkpoint.converted import put_all
from ...checkpoint.names import examples
from ...checkpoint.weights import MappedWeights
from ...errors import ConfigError
from ...models import building
from ...models.binding import Binding, bind
from ...options import matcher, patterns
from ...tensors.spec import is_tensor
from ...wire.description import Description
from ..messages.envelope import ADAPTER_KEY
from ..patches import frameworks
from . import fit


class Task(FLModel):
    """NVFlare's `FLModel` for a task, with its `current_round`, `total_rounds`, `meta` and `params`.

    Attributes:
        name: The task's name, such as "train" or "validate".
        is_training: False for a task that asks only for metrics.
    """

    def __init__(self, given: FLModel, name: str, *, is_training: bool) -> None:
        self.__dict__.update(vars(given))
        self.name, self.is_training = name, is_training


class Session:
    """One trainer's use of the Client API."""

    def __init__(self) -> None:
        self._task: Task | None = None
        self._last: tuple[Binding, set[str]] | None = None  # the model and the names of the last training result
        self._trained: dict[str, Any] | None = None  # that result, once an evaluation has replaced it in the model

    def site_name(self) -> str:
        _start()
        return str(flare.get_site_name())

    def load_model(self, folder: str | None, options: dict[str, Any]) -> Any:
        task = self._first_task()
        with fit.FIT.ignoring_loads():
            return building.build(fit.FIT.description or Description(), task.params or {}, folder, options)

    def load_processor(self, folder: str | None, options: dict[str, Any]) -> Any:
        self._first_task()
        from transformers import AutoProcessor

        source = (fit.FIT.description or Description()).source
        if not (folder or source):
            raise ConfigError("load_processor needs a job whose model is one of transformers', or a folder")
        name, where = building.location(source, folder)
        return AutoProcessor.from_pretrained(name, **{"trust_remote_code": False, **where, **options})

    def receive(self, model: Any, local: Sequence[str]) -> Task | None:
        if (given := self._next_task()) is None:
            return None
        if self._task and self._task.params is given.params:
            raise ConfigError("receive was called twice; answer each task with send")
        task = Task(given, flare.get_task_name(), is_training=not flare.is_evaluate())
        params, is_adapter = task.params or {}, ADAPTER_KEY in task.meta
        binding = bind(model, params, is_adapter=is_adapter)
        if local := patterns("local", local):
            names = binding.state().keys()
            if unmatched := [pattern for pattern in local if not any(map(matcher([pattern]), names))]:
                raise ConfigError(f"local has {examples(unmatched)}, which matches none of {examples(names)}")
        fit.FIT.keep_local(local)
        if not task.is_training and self._last and self._trained is None:
            self._trained = _on_disk(self._state(*self._last))
        fit.FIT.meet(model)
        if params:  # a job without a first model starts from the sites' own
            binding.load(params, fit.FIT.is_local)
        self._task = task
        return task

    def send(self, model: Any, num_examples: Any, metrics: Mapping[str, Any] | None) -> None:
        if (task := self._task) is None:
            raise ConfigError("send answers a task, so call receive first")
        weight, metrics = _weight(num_examples), _numbers(metrics)
        result = FLModel(metrics=metrics or {}, meta={MetaKey.NUM_STEPS_CURRENT_ROUND: weight})
        if task.is_training:
            binding = bind(model, task.params or {}, is_adapter=ADAPTER_KEY in task.meta)
            self._last, self._trained = (binding, set(task.params or binding.state())), None
            params = _as_exchanged(self._state(*self._last), task)
            result = FLModel(params=params, metrics=metrics, meta=result.meta, current_round=task.current_round)
        self._task = task.params = None  # the script's variable must not keep the task's files
        flare.send(result)

    def _first_task(self) -> FLModel:
        if (task := self._next_task()) is None:
            sys.exit(0)  # the job has ended without a task for this site
        return task

    def _next_task(self) -> FLModel | None:
        """Returns the next task that has a model to train or to measure, and answers the others."""
        _start()
        while flare.is_running() and (task := flare.receive()):
            if flare.is_submit_model():
                # A site that has not trained has no model of its own, and submits an empty one.
                trained = self._trained or (self._state(*self._last) if self._last else {})
                flare.send(FLModel(params={name: _on_host(value) for name, value in trained.items()}))
            elif flare.is_evaluate() and not task.params:
                flare.send(FLModel(metrics={}))
            else:
                return task
        return None

    def _state(self, binding: Binding, names: set[str]) -> dict[str, Any]:
        """Returns the tensors that the job exchanges, and the local ones, which the site's job process keeps."""
        state = binding.state()
        wanted = (name for name in state if name in names or fit.FIT.is_local(name))
        return {name: state[name].detach() if torch.is_tensor(state[name]) else state[name] for name in wanted}


def _start() -> None:
    try:
        flare.get_context()
    except RuntimeError:
        flare.init()
    if frameworks.EXTERNAL.partition(":")[0] in sys.modules:  # the job may not have launched this trainer
        fit.install(frameworks.EXTERNAL)


def _as_exchanged(params: dict[str, Any], task: Task) -> dict[str, Any]:
    """Returns the tensors in the task's form. They may stay on a GPU, unless NVFlare is to subtract the task."""
    given = task.params or {}
    if flare.get_config().get(ConfigKey.TASK_EXCHANGE, {}).get(ConfigKey.TRANSFER_TYPE) == TransferType.DIFF:
        params = {name: _on_host(value) for name, value in params.items()}
    return {
        name: it.numpy(force=True) if isinstance(given.get(name), np.ndarray) else it for name, it in params.items()
    }


def _on_host(value: Any) -> Any:
    return value.cpu() if torch.is_tensor(value) else value


def _on_disk(state: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        tensors = {name: value for name, value in state.items() if is_tensor(value)}
        return state | MappedWeights.of(put_all(tensors, Path(folder, "trained")))


def _weight(num_examples: Any) -> float:
    weight = num_examples.item() if getattr(num_examples, "shape", None) == () else num_examples
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 < weight < math.inf:
        raise ConfigError("num_examples must be a number above 0, such as len(data)")
    return weight


def _numbers(metrics: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Returns the metrics with each one-value tensor as a number, since NVFlare would average no tensor."""
    if not isinstance(metrics, Mapping | None):
        raise ConfigError(f"metrics must be a dict such as {{'loss': 0.5}}, not a {type(metrics).__name__}")
    is_single = lambda value: hasattr(value, "item") and math.prod(value.shape) == 1  # noqa: E731
    return {name: value.item() if is_single(value) else value for name, value in metrics.items()} if metrics else None
