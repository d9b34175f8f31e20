"""What is read and changed beside a trainer, to fit its model to the server's. A job runs without it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from .feature import Feature, Part, module

IN_PROCESS, EXTERNAL = "nvflare.client.in_process.api:InProcessClientAPI", "nvflare.client.cell.api:CellClientAPI"

CLIENT_API = Feature("checking a trainer's model against the server's")
HUGGING_FACE = Feature("fitting the names of a Hugging Face Trainer's model to the server's")

_API = Part("Client API", lambda path: [resolve_name(path)])
_INTEGRATION = module("nvflare.app_opt.hf.api")
_STATE = Part("Hugging Face state", lambda _: filter(None, (each._get_active_state() for each in _INTEGRATION.find(_))))


@CLIENT_API.uses(_API, "receive", "send")
def surround(path: str, received: Callable[[Any], Any], returned: Callable[[Any], Any]) -> None:
    """Each is given an FLModel, and returns the one to use."""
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


@HUGGING_FACE.uses(_STATE, "trainer", "params_scope", "server_key_prefix")
@HUGGING_FACE.uses(_INTEGRATION, "_get_active_state", "utils.get_reference_state_dict")
def hugging_face_state() -> dict[str, Any]:
    """The patched trainer's tensors, under the names that it takes the server to have."""
    stock: Any = sys.modules["nvflare.app_opt.hf.api"]
    if (state := stock._get_active_state()) is None:
        return {}
    tensors = stock.utils.get_reference_state_dict(state.trainer, state.params_scope)
    return {f"{state.server_key_prefix or ''}{name}": tensor for name, tensor in tensors.items()}
