"""Gives the sender and the receiver access to the core cell, the workflow's tasks, and the filters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nvflare.apis.client import Client
from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FilterKey, FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_def import SERVER_SITE_NAME
from nvflare.apis.shareable import Shareable
from nvflare.fuel.f3.message import Message

from .feature import Feature, Part, module
from .running import CLIENT_RUNNER, COMMUNICATOR, CONTROLLER, SERVER_RUNNER, controller, is_server, runner

STREAMING = Feature("streaming")

CELL = Part("cell", lambda fl_ctx: [fl_ctx.get_engine().get_cell()])
TASK = Part("task", lambda _: [Task("task", Shareable())])
CLIENT_TASK = Part("client task", lambda _: [ClientTask(Client("site", "token"), Task("task", Shareable()))])
_SCOPE = Part("privacy scope", lambda fl_ctx: filter(None, [fl_ctx.get_prop(FLContextKey.SCOPE_OBJECT)]))


@STREAMING.uses(CELL, "core_cell.max_msg_size")
def largest_message(fl_ctx: FLContext) -> int:
    return int(fl_ctx.get_engine().get_cell().core_cell.max_msg_size)


@STREAMING.uses(CELL, "core_cell.send_request")
def call(cell: Any, channel: str, topic: str, target: str, request: Message, timeout: float) -> Any:
    return cell.core_cell.send_request(
        channel=channel, topic=topic, target=target, request=request, timeout=timeout, optional=True
    )


@STREAMING.uses(CELL, "core_cell.register_request_cb")
def listen(cell: Any, channel: str, topic: str, on_request: Callable[[Message], Message | None]) -> None:
    cell.core_cell.register_request_cb(channel=channel, topic=topic, cb=on_request)


@STREAMING.uses(CLIENT_TASK, "task")
@STREAMING.uses(COMMUNICATOR, "process_task_check")
@STREAMING.uses(CONTROLLER, "communicator")
def standing_task(fl_ctx: FLContext, task_id: str) -> Any:
    """Returns the workflow's Task if the workflow still waits for the assignment `task_id`, and else None."""
    workflow = controller(fl_ctx)
    client_task = workflow.communicator.process_task_check(task_id=task_id, fl_ctx=fl_ctx) if workflow else None
    return client_task.task if client_task else None


@STREAMING.uses(TASK, "completion_status")
def is_over(task: Any) -> bool:
    return task is None or task.completion_status is not None


@STREAMING.uses(module("nvflare.apis.impl.bcast_manager"), "BcastForeverTaskManager", "BcastTaskManager")
@STREAMING.uses(module("nvflare.apis.impl.wf_comm_server"), "_TASK_KEY_MANAGER")
def is_broadcast(task: Any) -> bool:
    """Tells whether a task is broadcast. The data of a task that is sent or relayed can differ for each client."""
    from nvflare.apis.impl.bcast_manager import BcastForeverTaskManager, BcastTaskManager
    from nvflare.apis.impl.wf_comm_server import _TASK_KEY_MANAGER

    return isinstance(props_of(task).get(_TASK_KEY_MANAGER), BcastTaskManager | BcastForeverTaskManager)


@STREAMING.uses(TASK, "props")
def props_of(task: Any) -> Any:
    return task.props


@STREAMING.uses(TASK, "targets")
def targets(task: Any) -> list[str]:
    return list(task.targets or ())


@STREAMING.uses(module("nvflare.apis.utils.task_utils"), "get_filters")
@STREAMING.uses(_SCOPE, "task_data_filters", "task_result_filters")
@STREAMING.uses(CLIENT_RUNNER, "task_data_filters", "task_result_filters")
@STREAMING.uses(SERVER_RUNNER, "config.task_data_filters", "config.task_result_filters")
def filters(fl_ctx: FLContext, task_name: str, *, results: bool) -> list[Filter]:
    """Returns the filters that the job and this site's privacy scope have for a task's data, or for its results."""
    from nvflare.apis.utils.task_utils import get_filters

    tables = runner(fl_ctx).config if is_server(fl_ctx) else runner(fl_ctx)
    direction = FilterKey.IN if results == is_server(fl_ctx) else FilterKey.OUT
    if results:
        return list(get_filters("task_result_filters", fl_ctx, tables.task_result_filters, task_name, direction))
    return list(get_filters("task_data_filters", fl_ctx, tables.task_data_filters, task_name, direction))


@STREAMING.uses(CLIENT_RUNNER, "parent_target")
def pulls_from_server(fl_ctx: FLContext) -> bool:
    """Tells whether a client takes its tasks from the server, and not from another client in a hierarchy."""
    return bool(runner(fl_ctx).parent_target == SERVER_SITE_NAME)


@STREAMING.uses(CLIENT_RUNNER, "task_data_filters")
def prepend_data_filter(fl_ctx: FLContext, task_name: str, first: Filter) -> None:
    table = runner(fl_ctx).task_data_filters
    key = task_name + FilterKey.DELIMITER + FilterKey.IN
    if first not in table.get(key, ()):
        table[key] = [first, *table.get(key, ())]
