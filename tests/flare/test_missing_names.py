"""A job's start in NVFlare's real engines and runners, after one private name has been taken away. No port is open."""

import gc
import logging
import re
from types import SimpleNamespace

import pytest
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.impl import wf_comm_server
from nvflare.apis.workspace import Workspace
from nvflare.app_common.executors.client_api import in_process_backend
from nvflare.app_common.widgets.intime_model_selector import IntimeModelSelector
from nvflare.app_common.workflows.cross_site_eval import CrossSiteEval
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_common.workflows.global_model_eval import GlobalModelEval
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.core_cell import CoreCell
from nvflare.fuel.f3.stats_pool import StatsPoolManager
from nvflare.fuel.utils.fobs.decomposers import via_downloader
from nvflare.job_config.api import FedJob
from nvflare.private.fed.client.client_run_manager import ClientRunManager
from nvflare.private.fed.client.client_runner import ClientRunner, ClientRunnerConfig, TaskRouter
from nvflare.private.fed.server.client_manager import ClientManager
from nvflare.private.fed.server.job_meta_validator import JobMetaValidator
from nvflare.private.fed.server.run_manager import RunManager
from nvflare.private.fed.server.server_engine import ServerEngine
from nvflare.private.fed.server.server_json_config import WorkFlow
from nvflare.private.fed.server.server_runner import ServerRunner, ServerRunnerConfig
from nvflare.recipe.spec import Recipe

from nvflare_tensor_stream import (
    ContextCleaner,
    DiskAggregator,
    SafetensorsPersistor,
    TensorReceiver,
    TensorSender,
    TensorStreamError,
    enable_streaming,
)
from nvflare_tensor_stream.checks.layout import load_configs
from nvflare_tensor_stream.flare.streaming.pacing import CHECK_SECONDS


class Site(FLComponent):
    """`start` returns the reasons for which the job was stopped."""

    def __init__(self, folder, name):
        super().__init__()
        for part in ("startup", "local", "job"):
            (folder / part).mkdir(parents=True)
        (folder / "job/meta.json").write_text("{}")
        self.workspace, self.panics = Workspace(str(folder), name), []
        self.cell = Cell(name, "tcp://127.0.0.1:1", secure=False, credentials={})  # never started

    def handle_event(self, event_type, fl_ctx):
        if event_type == EventType.FATAL_SYSTEM_ERROR:
            self.panics.append(fl_ctx.get_prop(FLContextKey.EVENT_DATA))

    def context(self):
        fl_ctx = self.engine.new_context()
        fl_ctx.set_prop(FLContextKey.RUNNER, self.runner, private=True, sticky=True)
        fl_ctx.set_prop(FLContextKey.WORKFLOW, "0", private=True, sticky=True)
        return fl_ctx

    def fire(self, *events):
        for event in events:
            self.engine.fire_event(event, fl_ctx := self.context())
            assert not fl_ctx.get_prop(FLContextKey.EXCEPTIONS)
        return self.panics


class Server(Site):
    def __init__(self, folder, components, persistor=None, evaluation=None, **arguments):
        super().__init__(folder, "server")
        self.fedavg, self.evaluation = FedAvg(**arguments), evaluation and evaluation()
        self.persistor, self.selector = persistor or PTFileModelPersistor(), IntimeModelSelector()
        flows = [WorkFlow(str(i), each) for i, each in enumerate(filter(None, [self.fedavg, self.evaluation]))]
        for flow in flows:
            flow.controller.set_communicator(wf_comm_server.WFCommServer())
        self.communicator = self.fedavg.communicator
        self.engine = ServerEngine(None, SimpleNamespace(set=[]), ClientManager(), None)
        handlers = [self, self.selector, *filter(None, [persistor]), *components]
        named = {"persistor": self.persistor}
        self.engine.set_run_manager(RunManager("server", self.engine, "job", self.workspace, named, None, handlers))
        self.engine.set_cell(self.cell)
        self.runner = ServerRunner(ServerRunnerConfig(60, 2, flows, {}, {}), "job", self.engine)

    def start(self):
        return self.fire(EventType.START_RUN, EventType.START_WORKFLOW)


class Client(Site):
    def __init__(self, folder, components):
        super().__init__(folder, "site-1")
        client = SimpleNamespace(client_name="site-1", client_args={})
        self.engine = ClientRunManager("site-1", "job", self.workspace, client, {}, [self, *components])
        self.engine.cell = self.cell
        self.runner = ClientRunner({}, ClientRunnerConfig(TaskRouter(), {}, {}), "job", self.engine)

    def start(self):
        return self.fire(EventType.ABOUT_TO_START_RUN)


@pytest.fixture
def make(tmp_path, monkeypatch):
    made = []
    monkeypatch.setattr(CoreCell, "ALL_CELLS", {})
    monkeypatch.setattr(StatsPoolManager, "pools", {})
    monkeypatch.setattr(in_process_backend, "_RESULT_POLL_INTERVAL", in_process_backend._RESULT_POLL_INTERVAL)

    def make(kind, components, **arguments):
        made.append(site := kind(tmp_path / kind.__name__, components, **arguments))
        site.components = components
        return site

    yield make
    for site in made:
        for component in site.components:
            component.handle_event(EventType.END_RUN, site.context())
    gc.unfreeze()


def streaming(**options):
    return [TensorSender(**options), TensorReceiver(), ContextCleaner()]


def assert_stopped_for(name, feature, panics):
    assert panics
    assert re.search(rf"has no {name}\S* on its ", panics[0])
    assert f"which {feature} needs" in panics[0]


def remove(monkeypatch, site, path):
    part, name = path.split(".")
    modules = {"backend": in_process_backend, "fobs": via_downloader, "communicators": wf_comm_server}
    monkeypatch.delattr(modules.get(part) or getattr(site, part), name)
    return name


@pytest.mark.parametrize(
    ("kind", "path"),
    [(Server, "communicators._TASK_KEY_MANAGER"), (Client, "runner.task_data_filters")],
)
def test_a_name_that_streaming_needs_stops_the_job(make, monkeypatch, kind, path):
    site = make(kind, streaming())
    assert_stopped_for(remove(monkeypatch, site, path), "streaming", site.start())


@pytest.mark.parametrize("eager", [True, False])
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (Server, "communicator._tasks"),
        (Server, "communicator._task_check_period"),
        (Client, "backend._RESULT_POLL_INTERVAL"),
    ],
)
def test_a_name_that_gives_only_speed_turns_that_speed_up_off(make, monkeypatch, caplog, kind, path, eager):
    site = make(kind, streaming(eager=eager))
    name = remove(monkeypatch, site, path)
    with caplog.at_level(logging.WARNING):
        assert site.start() == []
    assert caplog.text.count(f"has no {name} on its ") == eager
    if kind is Server:
        assert (site.fedavg._task_check_period == CHECK_SECONDS) == (eager and name == "_tasks")
    else:
        assert ("fetch_and_run_one_task" in vars(site.runner)) == eager
        assert not hasattr(in_process_backend, name)


@pytest.mark.parametrize("used", [True, False])
def test_what_the_cleaner_needs_matters_only_with_a_cleaner(make, monkeypatch, used):
    site = make(Client, streaming()[: 2 + used])
    name = remove(monkeypatch, site, "runner.running_tasks")
    if used:
        assert_stopped_for(name, "ContextCleaner", site.start())
    else:
        assert site.start() == []


@pytest.mark.parametrize("used", [True, False])
@pytest.mark.parametrize(
    "path",
    [
        "fedavg._persistor_id",
        "fedavg.num_fl_rounds_without_improvement",
        "selector.best_val_metric",
        "persistor.persistence_manager",
    ],
)
def test_what_resume_needs_matters_only_with_resume(make, monkeypatch, tmp_path, path, used):
    site = make(Server, streaming(resume=tmp_path / "kept" if used else None))
    name = remove(monkeypatch, site, path)
    if used:
        assert_stopped_for(name, "resume", site.start())
    else:
        assert site.start() == []


@pytest.mark.parametrize("unused", [None, "another persistor", "not streamed"])
@pytest.mark.parametrize(
    ("evaluation", "path"),
    [
        (CrossSiteEval, "evaluation._client_models"),
        (CrossSiteEval, "fobs.EncKey"),
        (CrossSiteModelEval, "fobs.EncType"),
    ],
)
def test_what_a_later_evaluation_needs_is_missed_before_the_training(make, monkeypatch, evaluation, path, unused):
    persistor = None if unused == "another persistor" else SafetensorsPersistor("/start.safetensors")
    components = streaming(tasks=["train"] if unused == "not streamed" else None)
    site = make(Server, components, persistor=persistor, evaluation=evaluation)
    name = remove(monkeypatch, site, path)
    if unused:
        assert site.start() == []
    else:
        assert_stopped_for(name, "cross-site evaluation", site.start())


def test_an_evaluation_of_the_global_model_is_checked_too(make, monkeypatch):
    persistor = SafetensorsPersistor("/start.safetensors")
    site = make(Server, streaming(), persistor=persistor, evaluation=lambda: GlobalModelEval(model_locator_id="l"))
    name = remove(monkeypatch, site, "evaluation._validation_task_name")
    assert_stopped_for(name, "cross-site evaluation", site.start())


@pytest.mark.parametrize("stop_cond", ["loss < 0", None])
def test_what_the_best_model_needs_matters_only_with_a_stop_condition(make, monkeypatch, stop_cond):
    site = make(Server, [], persistor=SafetensorsPersistor("/start.safetensors"), stop_cond=stop_cond)
    name = remove(monkeypatch, site, "fedavg.best_target_metric_value")
    if stop_cond:
        assert_stopped_for(name, "saving the best model by stop_cond", site.start())
    else:
        assert site.start() == []


@pytest.mark.parametrize("component", [DiskAggregator, lambda: SafetensorsPersistor("/start.safetensors")])
def test_the_aggregator_and_the_persistor_check_in_a_job_that_does_not_stream(make, monkeypatch, component):
    site = make(Server, [component()])
    assert_stopped_for(remove(monkeypatch, site, "runner.current_wf"), "nvflare-tensor-stream", site.start())


def test_building_a_job_names_what_it_lacks(monkeypatch):
    monkeypatch.delattr(Recipe, "_add_to_client_apps")
    enable_streaming(FedJob("job"))
    with pytest.raises(TensorStreamError, match="has no _add_to_client_apps on its recipe"):
        enable_streaming(Recipe(FedJob("job")))
    job = FedJob("job")
    del job._deploy_map
    with pytest.raises(TensorStreamError, match="has no _deploy_map on its FedJob"):
        enable_streaming(job)


def test_the_check_of_a_job_does_not_blame_the_job_for_what_nvflare_lacks(monkeypatch, tmp_path):
    (tmp_path / "meta.json").write_text('{"deploy_map": {"app": ["@ALL"]}}')
    monkeypatch.delattr(JobMetaValidator, "validate")
    monkeypatch.delattr(JobMetaValidator.__base__, "validate")
    with pytest.raises(TensorStreamError, match=r"has no JobMetaValidator\.validate on its "):
        load_configs(tmp_path, [])
