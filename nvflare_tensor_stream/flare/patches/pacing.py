"""Makes the four speed-ups of the option `eager`. A job can run without any of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from nvflare.apis.fl_constant import SystemConfigs
from nvflare.apis.fl_context import FLContext
from nvflare.fuel.f3.message import Message
from nvflare.fuel.utils.config_service import ConfigService

from .feature import Feature, module
from .running import CLIENT_RUNNER, COMMUNICATOR, CONTROLLER, controller, runner, workflows_by_id
from .streaming import CELL, CLIENT_TASK, TASK, is_broadcast, is_over, targets

CALLS = Feature("calling clients when they have a task")
TASK_CHECKS = Feature("faster checks for finished tasks")
WAKING = Feature("waking when the server calls")
TRAINER_CHECKS = Feature("faster checks for an in-process trainer's data")


@CALLS.uses(CLIENT_TASK, "client.name", "result_received_time")
@CALLS.uses(TASK, "client_tasks", "last_client_task_map", "msg_root_id")
@CALLS.uses(CONTROLLER, "communicator")
@CALLS.uses(COMMUNICATOR, "_tasks")
def waiting_tasks(fl_ctx: FLContext) -> Iterator[tuple[str, Hashable]]:
    """Yields each client that would be given a task if it asked now, with a key that tells that turn from others."""
    workflow = controller(fl_ctx)
    for task in list(workflow.communicator._tasks) if workflow else ():
        names, sent = targets(task), list(task.client_tasks)
        if is_over(task):
            continue
        if is_broadcast(task):
            yield from ((name, task.msg_root_id) for name in names if name not in task.last_client_task_map)
        elif not sent or sent[-1].result_received_time:
            for each in sent:  # a relay passes over a site that is late
                names = names[names.index(each.client.name) + 1 :] if each.client.name in names else []
            yield from ((name, (task.msg_root_id, len(sent))) for name in names[:1])


@CALLS.uses(CELL, "core_cell.fire_and_forget")
def notify(cell: Any, channel: str, topic: str, addresses: list[str]) -> None:
    cell.core_cell.fire_and_forget(channel, topic, addresses, Message({}, None), optional=True)


def request_interval_is_set() -> bool:
    return "task_request_interval" in _app_config().get("server", {})


@TASK_CHECKS.uses(COMMUNICATOR, "_task_check_period")
@TASK_CHECKS.uses(CONTROLLER, "_task_check_period", "communicator")
def shorten_task_checks(fl_ctx: FLContext, seconds: float) -> None:
    """Has each workflow notice a finished task within `seconds`, unless the job gives it a period of its own."""
    given = [
        flow.get("id") for flow in _app_config().get("workflows", ()) if "task_check_period" in (flow.get("args") or {})
    ]
    for id, workflow in workflows_by_id(fl_ctx).items():
        unnamed = None in given and id == type(workflow).__name__  # a workflow with no id is named after its class
        if not (id in given or unnamed) and workflow._task_check_period == _stock_period(workflow):
            workflow._task_check_period = seconds
        # NVFlare means to pass the workflow's period on, but sets an attribute that the communicator never reads.
        communicator = workflow.communicator
        communicator._task_check_period = min(communicator._task_check_period, workflow._task_check_period)


def _stock_period(workflow: Any) -> Any:
    for kind in (kind for kind in type(workflow).__mro__ if kind.__module__.startswith("nvflare.")):
        if argument := inspect.signature(kind).parameters.get("task_check_period"):
            return argument.default
    return None


def _app_config() -> dict[str, Any]:
    return ConfigService.get_section(SystemConfigs.APPLICATION_CONF) or {}


@WAKING.uses(CLIENT_RUNNER, "fetch_and_run_one_task")
def take_over_sleep(fl_ctx: FLContext, wait: Callable[[FLContext], bool], owe: Callable[[float], None]) -> None:
    """Has the client call `owe(seconds)` after a request for a task, in place of sleeping.

    Before the next request, and before any of that request's events, it calls `wait`, which says whether to make it.
    """
    fetch_and_run = runner(fl_ctx).fetch_and_run_one_task

    def without_sleep(context: FLContext) -> tuple[float, bool]:
        if not wait(context):
            return 0.0, False
        seconds, had_task = fetch_and_run(context)
        owe(seconds)
        return 0.0, had_task

    runner(fl_ctx).fetch_and_run_one_task = without_sleep


@TRAINER_CHECKS.uses(module("nvflare.app_common.executors.client_api.in_process_backend"), "_RESULT_POLL_INTERVAL")
def shorten_trainer_checks(seconds: float) -> None:
    """Sets how often an in-process trainer and its executor look for each other's data. Call it before they start."""
    import nvflare.app_common.executors.client_api.in_process_backend as backend

    backend._RESULT_POLL_INTERVAL = seconds
