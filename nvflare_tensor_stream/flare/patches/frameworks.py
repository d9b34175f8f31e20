"""Hooks the Client API and its integrations, to fit a trainer's model to the server's. A job can run without this."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from .feature import Feature, Part, module

IN_PROCESS, EXTERNAL = "nvflare.client.in_process.api:InProcessClientAPI", "nvflare.client.cell.api:CellClientAPI"
HF_API, LIGHTNING_API = "nvflare.app_opt.hf.api", "nvflare.app_opt.lightning.api"

CLIENT_API = Feature("checking a trainer's model against the server's")
HUGGING_FACE = Feature("fitting a Hugging Face Trainer's model to the server's")
LIGHTNING = Feature("fitting a Lightning module to the server's model")

_API = Part("Client API", lambda path: [resolve_name(path)])
_INTEGRATION = module(HF_API)
_STATE = Part("Hugging Face state", lambda _: filter(None, (each._get_active_state() for each in _INTEGRATION.find(_))))


@CLIENT_API.uses(_API, "receive", "send")
def surround(path: str, received: Callable[[Any], Any], returned: Callable[[Any], Any]) -> None:
    """Has the API class at `path` use `received(task)` for each task, and `returned(result)` for each result."""
    api = resolve_name(path)
    stock_receive, stock_send = api.receive, api.send
    if stock_receive.__name__ == "receive_and_fit":
        return

    def receive_and_fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        task = stock_receive(self, *args, **kwargs)
        return task and received(task)

    def fit_and_send(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        return stock_send(self, returned(model), *args, **kwargs)

    api.receive, api.send = receive_and_fit, fit_and_send


@HUGGING_FACE.uses(_INTEGRATION, "_get_active_state")
def has_patched_trainer() -> bool:
    stock: Any = sys.modules[HF_API]
    return stock._get_active_state() is not None


@HUGGING_FACE.uses(_STATE, "trainer", "params_scope", "server_key_prefix")
@HUGGING_FACE.uses(_INTEGRATION, "_get_active_state", "utils.get_reference_state_dict")
def hugging_face_state() -> dict[str, Any]:
    """Returns the patched trainer's tensors, under the names that the integration takes the server to have."""
    stock: Any = sys.modules[HF_API]
    state = stock._get_active_state()
    tensors = stock.utils.get_reference_state_dict(state.trainer, state.params_scope)
    return {f"{state.server_key_prefix or ''}{name}": tensor for name, tensor in tensors.items()}


@HUGGING_FACE.uses(_INTEGRATION, "utils.load_params", "utils.unwrap_model")
def around_hugging_face_load(api: Any, load: Callable[[Any, Any, bool, Callable[[Any], Any]], Any]) -> None:
    """Has `load(model, params, is_adapter, stock)` put each task into the Trainer's model. `stock` takes params."""
    utils, stock = api.utils, api.utils.load_params

    def load_params(trainer: Any, params: Any, params_scope: str = "auto", *args: Any, **kwargs: Any) -> Any:
        is_adapter, model = params_scope == "adapter", utils.unwrap_model(trainer)
        return load(model, params, is_adapter, lambda given: stock(trainer, given, params_scope, *args, **kwargs))

    utils.load_params = load_params


@LIGHTNING.uses(Part("Lightning integration", lambda api: [api]), "FLCallback._update_model")
def before_lightning_load(api: Any, fitted: Callable[[Any, Any], Any]) -> None:
    """Has `fitted(module, task)` choose the task that is loaded into a module."""
    stock = api.FLCallback._update_model

    def fit_and_load(callback: Any, module: Any, task: Any) -> None:
        stock(callback, module, fitted(module, task))

    api.FLCallback._update_model = fit_and_load


@HUGGING_FACE.uses(_STATE, "trainer")
@HUGGING_FACE.uses(_INTEGRATION, "_HFTaskState._prepare_train_call")
def before_hugging_face_training(api: Any, prepare: Callable[[Any], None]) -> None:
    """Has `prepare` called with the Trainer before each round's training, on every rank."""
    stock = api._HFTaskState._prepare_train_call

    def prepare_and_go_on(state: Any, *args: Any) -> None:
        prepare(state.trainer)
        stock(state, *args)

    api._HFTaskState._prepare_train_call = prepare_and_go_on
