"""Hooks the job process where it gives a task to a trainer in a process of its own. A job can run without this."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.executors.client_api_executor import ClientAPIExecutor

from .feature import Feature, Part, module

HANDOVER = Feature("handing tensors to a trainer through files")

# A call holds a trainer's address, the id of the process that NVFlare launched, and a function that gives the trainer a
# task and waits for the result.
TrainerCall = tuple[str, int, Callable[[Shareable], Shareable]]

_MODULE = module("nvflare.app_common.executors.client_api.external_process_backend")
_EXECUTOR = Part("Client API executor", lambda _: [ClientAPIExecutor("external_process", "python")])
_BACKEND = Part("external backend", lambda _: [each.ExternalProcessBackend for each in _MODULE.find(_)])
_SESSION = Part("trainer session", lambda _: [each._TrainerSession("", "") for each in _MODULE.find(_)])


@HANDOVER.uses(_SESSION, "trainer_fqcn", "pgid")
@HANDOVER.uses(_BACKEND, "_run_task", "_send_task_ready")
@HANDOVER.uses(_EXECUTOR, "_backend")
def surround_next_task(
    executor: Any, around: Callable[[TrainerCall, Shareable, FLContext], Shareable], sent_in: Callable[[float], None]
) -> None:
    """Has `around` run the executor's next task, and `sent_in` get the seconds that sending the task took.

    `around` is called once the trainer has connected, which may be long after the task's last event.
    """
    if (backend := executor._backend) is None:
        return
    stock = type(backend)

    def send(*arguments: Any) -> Any:
        start = time.monotonic()
        reply = stock._send_task_ready(backend, *arguments)
        sent_in(time.monotonic() - start)
        return reply

    def run_task(trainer: Any, name: str, shareable: Shareable, fl_ctx: FLContext, signal: Any) -> Shareable:
        def run(data: Shareable) -> Shareable:
            return stock._run_task(backend, trainer, name, data, fl_ctx, signal)

        backend._send_task_ready = send
        try:
            return around((trainer.trainer_fqcn, trainer.pgid, run), shareable, fl_ctx)
        finally:
            del backend._run_task, backend._send_task_ready

    backend._run_task = run_task


@HANDOVER.uses(_EXECUTOR, "_server_expected_format")
def exchanges_arrays(executor: Any) -> bool:
    """Tells whether an executor exchanges NumPy arrays. NVFlare's transfer to its trainer then carries no tensor."""
    return bool(executor._server_expected_format == "numpy")
