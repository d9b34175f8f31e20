"""Lets `ContextCleaner` give a client's task other data than the message that brought it."""

from __future__ import annotations

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable

from .feature import Feature, Part, module
from .running import CLIENT_RUNNER, runner

CLEANING = Feature("ContextCleaner")

_SPEC = module("nvflare.private.fed.client.client_engine_executor_spec")
_ASSIGNMENT = Part("task assignment", lambda _: [spec.TaskAssignment("", "", Shareable()) for spec in _SPEC.find(_)])


@CLEANING.uses(_ASSIGNMENT, "data")
@CLEANING.uses(CLIENT_RUNNER, "running_tasks")
def replace_task_data(fl_ctx: FLContext, shareable: Shareable) -> None:
    """Makes `shareable` the data that the filters and the executor of the current task get."""
    runner(fl_ctx).running_tasks[fl_ctx.get_prop(FLContextKey.TASK_ID)].data = shareable
    fl_ctx.set_prop(FLContextKey.TASK_DATA, shareable, private=True, sticky=False)
