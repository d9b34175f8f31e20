"""Facts that NVFlare's public API does not give. Everything that reaches into its runners is here."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any

from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FilterKey, FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.job_def import SERVER_SITE_NAME
from nvflare.apis.server_engine_spec import ServerEngineSpec

from ..store.folder import Folder


def is_server(fl_ctx: FLContext) -> bool:
    return isinstance(fl_ctx.get_engine(), ServerEngineSpec)


def handlers(fl_ctx: FLContext) -> list[Any]:
    engine = fl_ctx.get_engine()
    return list(getattr(getattr(engine, "run_manager", engine), "handlers", None) or ())


def controller(fl_ctx: FLContext) -> Any:
    """The workflow that the server is running, or None."""
    workflow = getattr(fl_ctx.get_prop(FLContextKey.RUNNER), "current_wf", None)
    return getattr(workflow, "controller", None)


def standing_task(fl_ctx: FLContext, task_id: str) -> Any:
    """The workflow's Task, if it still waits for this assignment."""
    workflow = controller(fl_ctx)
    client_task = workflow and workflow.communicator.process_task_check(task_id=task_id, fl_ctx=fl_ctx)
    return getattr(client_task, "task", None)


def audience(fl_ctx: FLContext, task_id: str) -> list[str]:
    """The clients of a broadcast. A task that is sent or relayed has none: its data can differ for each client."""
    task = standing_task(fl_ctx, task_id)
    return list(task.targets or ()) if hasattr(task, "_broadcast_data") else []


def pulls_from_server(fl_ctx: FLContext) -> bool:
    """False for a client that takes its tasks from another client, in a hierarchy."""
    parent = getattr(fl_ctx.get_prop(FLContextKey.RUNNER), "parent_target", SERVER_SITE_NAME)
    return bool(parent == SERVER_SITE_NAME)


def prepend_data_filter(fl_ctx: FLContext, task_name: str, first: Filter) -> None:
    table = fl_ctx.get_prop(FLContextKey.RUNNER).task_data_filters
    key = task_name + FilterKey.DELIMITER + FilterKey.IN
    if first not in table.get(key, ()):
        table[key] = [first, *table.get(key, ())]


def run_folder(fl_ctx: FLContext) -> Path:
    return Path(fl_ctx.get_workspace().get_run_dir(fl_ctx.get_job_id())).absolute()


def working_folder(fl_ctx: FLContext, parent: str | None, purpose: str) -> Folder:
    """A folder of this site and job alone, even where several share `parent`."""
    if parent is None:
        return Folder(run_folder(fl_ctx) / purpose)
    site = re.sub(r"[^\w-]", "_", fl_ctx.get_identity_name())[:64]
    run = hashlib.sha256(bytes(run_folder(fl_ctx))).hexdigest()[:12]
    return Folder(Path(parent).expanduser().absolute() / f"{purpose}-{site}-{run}")
