"""Hooks a trainer's own process, so that it can take tensors through files. A job can run without this."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .feature import Feature, Part, module

IN_TRAINER = Feature("handing tensors to a trainer through files")

_CONNECTION = Part("Client API connection", lambda api: [api] if api else [])


@IN_TRAINER.uses(_CONNECTION, "_cell", "_cj_fqcn")
@IN_TRAINER.uses(module("nvflare.client.cell.api"), "FLModelUtils", "CellClientAPI._confirm_session_ready")
def intercept(converter: Any, on_connect: Callable[[Any, str], None]) -> None:
    """Puts `converter` in place of the Client API's `FLModelUtils`, and has `on_connect` called as a trainer connects.

    `on_connect` gets the trainer's cell and the job process's address, before that process may send a task.
    """
    stock: Any = sys.modules["nvflare.client.cell.api"]
    confirm = stock.CellClientAPI._confirm_session_ready

    def connect(api: Any) -> None:
        if IN_TRAINER.is_available(api):
            on_connect(api._cell, api._cj_fqcn)
        confirm(api)

    stock.FLModelUtils, stock.CellClientAPI._confirm_session_ready = converter, connect
