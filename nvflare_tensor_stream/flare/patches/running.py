"""Finds the components and workflows of a running job. Each component of ours needs this, with streaming or without."""

from __future__ import annotations

from typing import Any

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.server_engine_spec import ServerEngineSpec

from .feature import Feature, Part

RUNNING = Feature("nvflare-tensor-stream")

SERVER_ENGINE = Part("engine", lambda fl_ctx: [fl_ctx.get_engine()] if is_server(fl_ctx) else [])
CLIENT_ENGINE = Part("engine", lambda fl_ctx: [] if is_server(fl_ctx) else [fl_ctx.get_engine()])
SERVER_RUNNER = Part("runner", lambda fl_ctx: [runner(fl_ctx)] if is_server(fl_ctx) else [])
CLIENT_RUNNER = Part("runner", lambda fl_ctx: [] if is_server(fl_ctx) else [runner(fl_ctx)])
FLOW = Part("workflow", lambda fl_ctx: runner(fl_ctx).config.workflows if is_server(fl_ctx) else [])
CONTROLLER = Part("controller", lambda fl_ctx: [flow.controller for flow in FLOW.find(fl_ctx)])
COMMUNICATOR = Part("communicator", lambda fl_ctx: [each.communicator for each in CONTROLLER.find(fl_ctx)])


def is_server(fl_ctx: FLContext) -> bool:
    return isinstance(fl_ctx.get_engine(), ServerEngineSpec)


def runner(fl_ctx: FLContext) -> Any:
    return fl_ctx.get_prop(FLContextKey.RUNNER)


@RUNNING.uses(SERVER_ENGINE, "run_manager.handlers")
@RUNNING.uses(CLIENT_ENGINE, "handlers")
def handlers(fl_ctx: FLContext) -> list[Any]:
    engine = fl_ctx.get_engine()
    return list(engine.run_manager.handlers if is_server(fl_ctx) else engine.handlers)


@RUNNING.uses(FLOW, "id", "controller")
@RUNNING.uses(SERVER_RUNNER, "config.workflows")
def workflows_by_id(fl_ctx: FLContext) -> dict[str, Any]:
    return {flow.id: flow.controller for flow in runner(fl_ctx).config.workflows}


@RUNNING.uses(CLIENT_RUNNER, "find_executor")
def executor(fl_ctx: FLContext) -> Any:
    """Returns the executor of a client's current task."""
    return runner(fl_ctx).find_executor(fl_ctx.get_prop(FLContextKey.TASK_NAME))


def workflows(fl_ctx: FLContext) -> list[Any]:
    return list(workflows_by_id(fl_ctx).values())


@RUNNING.uses(FLOW, "controller")
@RUNNING.uses(SERVER_RUNNER, "current_wf")
def controller(fl_ctx: FLContext) -> Any:
    """Returns the workflow that the server is running, or None."""
    flow = runner(fl_ctx) and runner(fl_ctx).current_wf
    return flow.controller if flow else None


def starting(fl_ctx: FLContext) -> Any:
    """Returns the workflow that is starting. Use it at START_WORKFLOW, when `controller` still returns None."""
    return workflows_by_id(fl_ctx).get(fl_ctx.get_prop(FLContextKey.WORKFLOW))
