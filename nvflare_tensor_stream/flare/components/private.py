"""Everything that reaches into NVFlare beyond its public API. `missing` checks all of it as a job starts."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Hashable, Iterator
from operator import attrgetter
from typing import Any

from nvflare.apis.controller_spec import Task
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import FilterKey, FLContextKey, ReservedKey, SystemConfigs
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.bcast_manager import BcastForeverTaskManager, BcastTaskManager
from nvflare.apis.job_def import SERVER_SITE_NAME
from nvflare.apis.server_engine_spec import ServerEngineSpec
from nvflare.apis.shareable import Shareable
from nvflare.apis.utils.task_utils import get_filters
from nvflare.app_common.app_constant import AppConstants
from nvflare.fuel.utils.config_service import ConfigService

from ... import PACKAGE

# What the functions below use: a name for an object in messages, and paths of attributes from it.
_ON_A_CLIENT = {
    "engine": ("handlers",),
    "runner": ("task_data_filters", "parent_target", "running_tasks", "fetch_and_run_one_task"),
    "in-process backend": ("_RESULT_POLL_INTERVAL",),
}
_ON_THE_SERVER = {
    "engine": ("run_manager.handlers",),
    "runner": ("current_wf", "config.workflows", "config.task_data_filters", "config.task_result_filters"),
    "communicator module": ("_TASK_KEY_MANAGER",),
    "communicator": ("_tasks", "_task_check_period"),
    "controller": ("_task_check_period",),
    "CrossSiteModelEval": ("_validation_task_name", "_save_dxo_content", "_load_validation_content"),
    "CrossSiteEval": ("_receive_local_model_cb", "_cross_val_models_dir", "_client_models", "_send_validation_task"),
    "task": ("props", "targets", "client_tasks", "last_client_task_map", "completion_status", "msg_root_id"),
}
SERIALISED_TENSOR = "t"
_SERIALISED_AS = {
    True: ("torch.Tensor", "nvflare.app_opt.pt.decomposers.TensorDecomposer"),
    False: ("numpy.ndarray", "nvflare.app_common.decomposers.numpy_decomposers.NumpyArrayDecomposer"),
}


def missing(fl_ctx: FLContext) -> str | None:
    """What this release of NVFlare lacks, as a message."""
    from nvflare import __version__

    objects = {"engine": [fl_ctx.get_engine()], "runner": [_runner(fl_ctx)], "cell": [fl_ctx.get_engine().get_cell()]}
    if is_server(fl_ctx):
        objects |= {"communicator module": [_communicator_module()], "task": [Task("task", Shareable())]}
    else:
        objects["in-process backend"] = [_in_process_backend()]
    needs = {"cell": ("core_cell.max_msg_size",), **(_ON_THE_SERVER if is_server(fl_ctx) else _ON_A_CLIENT)}
    for name, paths in needs.items():
        if name in ("controller", "communicator"):
            found = workflows(fl_ctx)
            objects[name] = found if name == "controller" else [each.communicator for each in found]
        elif name.startswith("CrossSite"):
            objects[name] = [each for each in workflows(fl_ctx) if type(each).__name__ == name]
        for path in paths:
            try:
                for each in objects[name]:
                    attrgetter(path)(each)
            except AttributeError:
                return f"NVFlare {__version__} has no {path} on its {name}, which streaming needs. Install NVFlare 2.9"
    return None


def is_server(fl_ctx: FLContext) -> bool:
    return isinstance(fl_ctx.get_engine(), ServerEngineSpec)


def handlers(fl_ctx: FLContext) -> list[Any]:
    engine = fl_ctx.get_engine()
    return list(engine.run_manager.handlers if is_server(fl_ctx) else engine.handlers)


def largest_message(fl_ctx: FLContext) -> int:
    return int(fl_ctx.get_engine().get_cell().core_cell.max_msg_size)


# The server


def controller(fl_ctx: FLContext) -> Any:
    """The workflow that the server is running, or None."""
    runner = _runner(fl_ctx)
    workflow = runner.current_wf if runner else None
    return workflow.controller if workflow else None


def starting(fl_ctx: FLContext) -> Any:
    """At START_WORKFLOW, when `controller` is still None."""
    name = fl_ctx.get_prop(FLContextKey.WORKFLOW)
    return next((flow.controller for flow in _runner(fl_ctx).config.workflows if flow.id == name), None)


def is_simulated(fl_ctx: FLContext) -> bool:
    """Only clients are told."""
    return type(fl_ctx.get_engine()).__name__ == "SimulatorServerEngine"


def workflows(fl_ctx: FLContext) -> list[Any]:
    return [flow.controller for flow in _runner(fl_ctx).config.workflows]


def persistor_id(fedavg: Any) -> str:
    return str(fedavg._persistor_id)


def after_loading(fedavg: Any, amend: Callable[[Any], None]) -> None:
    """`amend` gets FedAvg's first model before the rounds are counted out. If it raises, none is run."""
    load = fedavg.load_model

    def load_and_amend() -> Any:
        if (model := load()) is not None:
            amend(model)
        return model

    fedavg.load_model = load_and_amend


def validation_task(workflow: Any) -> str:
    fixed = type(workflow).__name__ == "CrossSiteEval"
    return str(AppConstants.TASK_VALIDATION if fixed else workflow._validation_task_name)


def replace_model_files(workflow: Any, save: Callable[[Any, str], bool], load: Callable[[str], Any]) -> None:
    """A CrossSiteModelEval saves and loads a DXO itself only where these return False or None."""
    stock_save, stock_load = workflow._save_dxo_content, workflow._load_validation_content

    def save_first(name: str, save_dir: str, dxo: Any, fl_ctx: FLContext) -> Any:
        path = os.path.join(save_dir, name)
        return path if save(dxo, path) else stock_save(name, save_dir, dxo, fl_ctx)

    def load_first(name: str, load_dir: str, fl_ctx: FLContext) -> Any:
        return load(os.path.join(load_dir, name)) or stock_load(name, load_dir, fl_ctx)

    workflow._save_dxo_content, workflow._load_validation_content = save_first, load_first


def replace_saving_of_models(workflow: Any, save: Callable[[Any, str], bool]) -> None:
    """The same for a CrossSiteEval, which saves each site's FLModel and sends it on."""
    stock = workflow._receive_local_model_cb

    def save_first(model: Any) -> None:
        site = model.meta["client_name"]
        if save(model, path := os.path.join(workflow._cross_val_models_dir, site)):
            workflow._client_models[site] = path
            workflow._send_validation_task(site, model)
        else:
            stock(model)

    workflow._receive_local_model_cb = save_first


def serialised(is_torch: bool, data: memoryview) -> dict[str, Any]:
    """What FOBS, without a cell, makes of a tensor or an array whose file has these bytes."""
    from nvflare.fuel.utils.fobs.decomposers.via_downloader import EncKey, EncType
    from nvflare.fuel.utils.fobs.fobs import FOBS_DATA, FOBS_DECOMPOSER, FOBS_TYPE

    kind, decomposer = _SERIALISED_AS[is_torch]
    return {FOBS_TYPE: kind, FOBS_DECOMPOSER: decomposer, FOBS_DATA: {EncKey.TYPE: EncType.NATIVE, EncKey.DATA: data}}


def standing_task(fl_ctx: FLContext, task_id: str) -> Any:
    """The workflow's Task, if it still waits for this assignment."""
    workflow = controller(fl_ctx)
    client_task = workflow.communicator.process_task_check(task_id=task_id, fl_ctx=fl_ctx) if workflow else None
    return client_task.task if client_task else None


def is_broadcast(task: Any) -> bool:
    """The data of a task that is sent or relayed instead can differ for each client."""
    manager = task.props.get(_communicator_module()._TASK_KEY_MANAGER)
    return isinstance(manager, BcastTaskManager | BcastForeverTaskManager)


def has_filters(fl_ctx: FLContext, task_name: str, *, results: bool) -> bool:
    """Whether the job or the site's privacy scope filters this task's data, or its results, on the server."""
    config = _runner(fl_ctx).config
    if results:
        return bool(get_filters("task_result_filters", fl_ctx, config.task_result_filters, task_name, FilterKey.IN))
    return bool(get_filters("task_data_filters", fl_ctx, config.task_data_filters, task_name, FilterKey.OUT))


def waiting_tasks(fl_ctx: FLContext) -> Iterator[tuple[str, Hashable]]:
    """Each client that would be given a task if it asked now, with something that tells one such turn from another."""
    workflow = controller(fl_ctx)
    for task in list(workflow.communicator._tasks) if workflow else ():
        targets, sent = list(task.targets or ()), list(task.client_tasks)
        if task.completion_status is not None:
            continue
        if is_broadcast(task):
            yield from ((name, task.msg_root_id) for name in targets if name not in task.last_client_task_map)
        elif not sent or sent[-1].result_received_time:
            for each in sent:  # a relay passes over a site that is late
                targets = targets[targets.index(each.client.name) + 1 :] if each.client.name in targets else []
            yield from ((name, (task.msg_root_id, len(sent))) for name in targets[:1])


def request_interval_is_set() -> bool:
    return "task_request_interval" in _app_config().get("server", {})


def shorten_task_checks(fl_ctx: FLContext, seconds: float) -> None:
    """Has each workflow notice a finished task within `seconds`, unless the job gives it a period of its own."""
    given = [
        flow.get("id") for flow in _app_config().get("workflows", ()) if "task_check_period" in (flow.get("args") or {})
    ]
    for flow in _runner(fl_ctx).config.workflows:
        workflow = flow.controller
        unnamed = None in given and flow.id == type(workflow).__name__  # NVFlare names it after its class
        if not (flow.id in given or unnamed) and _has_stock_period(workflow):
            workflow._task_check_period = seconds
        # NVFlare means to pass the workflow's period on, but sets an attribute that the communicator never reads.
        communicator = workflow.communicator
        communicator._task_check_period = min(communicator._task_check_period, workflow._task_check_period)


def _has_stock_period(workflow: Any) -> bool:
    for kind in (kind for kind in type(workflow).__mro__ if kind.__module__.startswith("nvflare.")):
        argument = inspect.signature(kind).parameters.get("task_check_period")
        if argument:
            return bool(workflow._task_check_period == argument.default)
    return False


def _app_config() -> dict[str, Any]:
    return ConfigService.get_section(SystemConfigs.APPLICATION_CONF) or {}


def _communicator_module() -> Any:
    from nvflare.apis.impl import wf_comm_server

    return wf_comm_server


# A client


def pulls_from_server(fl_ctx: FLContext) -> bool:
    """False for a client that takes its tasks from another client, in a hierarchy."""
    return bool(_runner(fl_ctx).parent_target == SERVER_SITE_NAME)


def is_leaf(fl_ctx: FLContext) -> bool:
    """False for a client that passes the message with its task on to other clients, in a hierarchy."""
    return bool(fl_ctx.get_prop(ReservedKey.IS_LEAF))


def prepend_data_filter(fl_ctx: FLContext, task_name: str, first: Filter) -> None:
    table = _runner(fl_ctx).task_data_filters
    key = task_name + FilterKey.DELIMITER + FilterKey.IN
    if first not in table.get(key, ()):
        table[key] = [first, *table.get(key, ())]


def replace_task_data(fl_ctx: FLContext, shareable: Shareable) -> None:
    """The filters and the executor of the current task get this one."""
    _runner(fl_ctx).running_tasks[fl_ctx.get_prop(FLContextKey.TASK_ID)].data = shareable
    fl_ctx.set_prop(FLContextKey.TASK_DATA, shareable, private=True, sticky=False)


def take_over_sleep(fl_ctx: FLContext, wait: Callable[[FLContext], bool], owe: Callable[[float], None]) -> None:
    """The client no longer sleeps after a request for a task, but calls `owe(seconds)`.

    Before the next, and before any of its events, it calls `wait`, which says whether to make it.
    """
    runner = _runner(fl_ctx)
    fetch_and_run = runner.fetch_and_run_one_task

    def without_sleep(context: FLContext) -> tuple[float, bool]:
        if not wait(context):
            return 0.0, False
        seconds, had_task = fetch_and_run(context)
        owe(seconds)
        return 0.0, had_task

    runner.fetch_and_run_one_task = without_sleep


def shorten_trainer_checks(seconds: float) -> None:
    """An in-process trainer and its executor look for each other's data this often. Call it before they start."""
    _in_process_backend()._RESULT_POLL_INTERVAL = seconds


def _in_process_backend() -> Any:
    from nvflare.app_common.executors.client_api import in_process_backend

    return in_process_backend


def _runner(fl_ctx: FLContext) -> Any:
    return fl_ctx.get_prop(FLContextKey.RUNNER)


# A job that is being built. Recipes have no public way to add a component.


def job_of(recipe: Any) -> Any:
    return getattr(recipe, "_job", None) or getattr(recipe, "job", None)


def components_by_site(job: Any) -> dict[str, list[Any]]:
    return {site: list(app.app_config.components.values()) for site, app in job._deploy_map.items()}


def server_components(job: Any) -> dict[str, Any]:
    server = job._deploy_map.get(SERVER_SITE_NAME)
    return dict(server.app_config.components) if server else {}


def workflows_of(job: Any) -> list[Any]:
    server = job._deploy_map.get(SERVER_SITE_NAME)
    return [flow.controller for flow in server.app_config.workflows] if server else []


def add_to_clients(recipe: Any, component: Any, id: str) -> None:
    recipe._add_to_client_apps(component, id=id)


def keep_out_of_custom(job: Any) -> None:
    """Export copies into custom/ the source of any package not named here, where it would shadow the installed one."""
    if PACKAGE not in job.job.app_packages:
        job.set_app_packages([*job.job.app_packages, PACKAGE])
