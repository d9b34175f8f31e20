"""Holds the state behind the functions of `nvflare_tensor_stream.client`.

Every rank of a trainer runs all of this. Only rank 0 talks to NVFlare, and it tells the others of each task.
"""

from __future__ import annotations

import copy
import math
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nvflare.app_common.abstract.fl_model import FLModel, MetaKey, ParamsType
from nvflare.client import api as flare
from nvflare.client.config import ConfigKey, TransferType

from ...checkpoint.converted import put_all
from ...checkpoint.names import check_local
from ...checkpoint.weights import MappedWeights
from ...errors import ConfigError
from ...models import building, scattering
from ...models.binding import Binding, bind, fits
from ...models.gathering import gather
from ...models.materialising import materialise
from ...models.ranks import Ranks
from ...options import patterns
from ...tensors.spec import is_sharded, is_tensor, widened
from ...wire.description import Description
from ..messages.envelope import ADAPTER_KEY
from ..patches import frameworks
from . import fit, hooks
from .handover import trainer_side


class Task(FLModel):
    """NVFlare's `FLModel` for a task, with its `current_round`, `total_rounds`, `meta` and `params`.

    Attributes:
        name: The task's name, such as "train" or "validate".
        is_training: False for a task that asks only for metrics.
    """

    def __init__(self, given: FLModel, name: str, *, is_training: bool) -> None:
        self.__dict__.update(vars(given))
        self.name, self.is_training = name, is_training


class TrainerSession:
    """Carries out one trainer's calls of `client`, through NVFlare's Client API."""

    def __init__(self) -> None:
        self._ranks = Ranks()
        self._site: str | None = None
        self._task: Task | None = None
        self._last: tuple[Binding, set[str]] | None = None  # the model and the names of the last training result
        self._trained: dict[str, Any] | None = None  # the last training result, once an evaluation has overwritten it

    def site_name(self) -> str:
        """Returns the site's name. The first call connects to NVFlare, and to the other ranks."""
        if self._site is None:
            self._ranks.join()
            self._site = self._ranks.first(_connect)
        return self._site

    def load_model(self, folder: str | None, options: dict[str, Any]) -> Any:
        params = self._first_task("load_model").params or {}
        if not building.is_without_values(options):
            params = scattering.completed(params, self._ranks)
        with fit.FIT.ignoring_loads():
            return building.build(fit.FIT.description or Description(), params, folder, options)

    def load_processor(self, folder: str | None, options: dict[str, Any]) -> Any:
        self._first_task("load_processor")
        return building.processor((fit.FIT.description or Description()).source, folder, options)

    def receive(self, model: Any, local: Sequence[str]) -> Task | None:
        if (task := self._next_task("receive")) is None:
            return None
        params, found = task.params or {}, []
        if not task.is_training and self._last and self._trained is None:
            self._trained = self._whole(self._state(*self._last), on_disk=True)
        self._ranks.each(lambda: found.append(self._prepare(model, task, patterns("local", local))))
        binding = found[0]
        if self._ranks.size > 1 or any(map(is_sharded, model.parameters())):
            params = self._scatter(binding, params)
        if params:  # a job without a first model starts from the sites' own
            self._ranks.each(lambda: binding.load(params, fit.FIT.is_local))
        self._task = task
        return task

    def send(self, model: Any, num_examples: Any, metrics: Mapping[str, Any] | None) -> None:
        if (task := self._task) is None:
            raise ConfigError("send answers a task, so call receive first")
        self._ranks.call = "send"
        weight, metrics = _weight(num_examples), _numbers(metrics)
        result = FLModel(metrics=metrics or {}, meta={MetaKey.NUM_STEPS_CURRENT_ROUND: weight})
        self._ranks.each(lambda: fit.FIT.end_task() if self._ranks.rank else None)
        if task.is_training:
            binding = bind(model, task.params or {}, is_adapter=ADAPTER_KEY in task.meta)
            self._last, self._trained = (binding, set(task.params or binding.state())), None
            kind, params = self._result(self._state(*self._last), task.params or {})
            result = FLModel(kind, params, metrics=metrics, meta=result.meta, current_round=task.current_round)
        self._task = task.params = None  # the script's variable must not keep the task's files
        self._answer(result)

    def _prepare(self, model: Any, task: Task, local: Sequence[str]) -> Binding:
        """Checks a model and makes it ready for a task."""
        if self._task and self._task.params is task.params:
            raise ConfigError("receive was called twice; answer each task with send")
        binding = bind(model, task.params or {}, is_adapter=ADAPTER_KEY in task.meta)
        if local:
            check_local(local, binding.state())
        fit.FIT.keep_local(local)
        materialise(binding, task.params or {})
        fit.FIT.meet(model)
        return binding

    def _scatter(self, binding: Binding, params: Mapping[str, Any]) -> dict[str, Any]:
        """Copies this rank's part of the task into the model. Returns the params with the model's own tensors."""
        state = binding.state()
        targets = {name: state[name] for name in params if torch.is_tensor(state.get(name)) and is_tensor(params[name])}
        filled = {name: it for name, it in targets.items() if fits(it, params[name]) or not fit.FIT.is_local(name)}
        scattering.fill(filled, params, self._ranks)
        return {**params, **targets}

    def _first_task(self, call: str) -> Task:
        if (task := self._next_task(call)) is None:
            sys.exit(0)  # the job has ended without a task for this site
        return task

    def _next_task(self, call: str) -> Task | None:
        """Returns the next task that has a model to train or to measure, and answers the others."""
        self.site_name()
        self._ranks.call = call
        while task := self._any_task():
            if task.params or task.is_training:
                return task
            if self._ranks.first(flare.is_submit_model):
                # A site that has not trained has no model of its own, and submits an empty one.
                if (trained := self._trained) is None:
                    trained = self._whole(self._state(*self._last)) if self._last else {}
                self._answer(FLModel(params={name: _on_host(value) for name, value in trained.items()}))
            else:
                self._answer(FLModel(metrics={}))
        return None

    def _answer(self, result: FLModel) -> None:
        self._ranks.first(lambda: flare.send(result))

    def _any_task(self) -> Task | None:
        """Waits for a task on rank 0, and returns it on every rank."""
        if self._ranks.size == 1:
            return _waiting_task()
        own = []

        def tell() -> tuple[Task, Any] | None:
            own.append(task := _waiting_task())
            if task is None:
                return None
            (told := copy.copy(task)).params = scattering.listed(task.params or {})
            return told, fit.FIT.briefing

        if (heard := self._ranks.first(tell)) is None or self._ranks.rank == 0:
            return own[0] if own else None
        task, briefing = heard
        task.params = scattering.opened(task.params)
        fit.FIT.adopt(task, briefing)
        return task

    def _state(self, binding: Binding, names: set[str]) -> dict[str, Any]:
        """Returns the tensors that the job exchanges, and the local ones, which the site's job process keeps."""
        return {name: value for name, value in binding.state().items() if name in names or fit.FIT.is_local(name)}

    def _whole(self, state: dict[str, Any], minus: Mapping[str, Any] = {}, *, on_disk: bool = False) -> dict[str, Any]:
        """Returns a state on rank 0, unsharded and less `minus`. With `on_disk` it is a copy that takes no memory."""
        whole = gather(state, self._ranks, trainer_side.allocate, minus) if any(map(is_sharded, state.values())) else {}
        if self._ranks.rank:
            return {}
        plain = {name: it.detach() if torch.is_tensor(it) else it for name, it in state.items() if name not in whole}
        plain |= {name: _on_host(plain[name]) - torch.as_tensor(minus[name]) for name in plain if name in minus}
        whole |= _on_disk(plain) if on_disk else plain
        return {name: whole[name] for name in state}

    def _result(self, state: dict[str, Any], task: Mapping[str, Any]) -> tuple[ParamsType, dict[str, Any]]:
        """Returns a result's kind and its tensors, in the task's form. They may stay on a GPU."""
        is_difference = self._ranks.first(_sends_differences)
        if is_difference:  # NVFlare would subtract whole tensors, in memory
            state = {name: value for name, value in state.items() if name in task}
        params = self._whole(state, task if is_difference else {})
        params |= {
            name: widened(it).numpy(force=True) for name, it in params.items() if isinstance(task.get(name), np.ndarray)
        }
        return ParamsType.DIFF if is_difference else ParamsType.FULL, params


def _connect() -> str:
    """Starts the Client API unless the script has, and returns the site's name."""
    try:
        flare.get_context()
    except RuntimeError:
        flare.init(0)
    if type(flare.get_context().api).__module__ == frameworks.EXTERNAL.partition(":")[0]:
        hooks.install(frameworks.EXTERNAL)  # the job may not have launched this trainer
        # NVFlare's threads would keep a failed rank alive, and the other ranks waiting. `atexit` runs too late.
        threading._register_atexit(flare.shutdown)  # type: ignore[attr-defined]  # noqa: SLF001
    return str(flare.get_site_name())


def _waiting_task() -> Task | None:
    if not (flare.is_running() and (given := flare.receive())):
        return None
    return Task(given, flare.get_task_name(), is_training=not (flare.is_evaluate() or flare.is_submit_model()))


def _sends_differences() -> bool:
    return bool(flare.get_config().get(ConfigKey.TASK_EXCHANGE, {}).get(ConfigKey.TRANSFER_TYPE) == TransferType.DIFF)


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
