"""Our figures beside a trainer's own, in NVFlare's real engine and receivers."""

import queue
import re
import sys
import threading
from types import SimpleNamespace

import pytest
from nvflare.apis.analytix import AnalyticsDataType
from nvflare.apis.dxo import from_shareable
from nvflare.apis.utils.analytix_utils import create_analytic_dxo
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.widgets.streaming import AnalyticsReceiver
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor

from nvflare_tensor_stream.flare.monitoring.monitor import ServerMonitor
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.policy.bounds import AVERAGING
from nvflare_tensor_stream.scratch.usage import DiskUse
from nvflare_tensor_stream.transfer.link.meter import Meter
from nvflare_tensor_stream.transfer.server.sources import Assignment

from .test_missing_names import Server, make, streaming  # noqa: F401


class Noting(AnalyticsReceiver):
    def __init__(self):
        super().__init__()
        self.tags, self.open, self.called = [], threading.Event(), threading.Semaphore(0)
        self.open.set()

    def initialize(self, fl_ctx):
        pass

    def save(self, fl_ctx, shareable, record_origin):
        assert self.open.wait(20)
        self.tags.append(from_shareable(shareable).data["track_key"])
        self.called.release()

    def finalize(self, fl_ctx):
        pass


@pytest.fixture
def monitored(make):  # noqa: F811
    def monitored(*receivers):
        site = make(Server, list(receivers))
        site.start()
        return ServerMonitor(Options(), DiskUse(), site.context()), site

    return monitored


def transfer(monitor, round, task="train"):
    monitor.transfer(
        Assignment("a", "a", "1", task, round, task == "train", False, AVERAGING, True), Meter("down", 9, print)
    )


@pytest.mark.parametrize("transfers", [1, 30])
def test_a_receiver_that_blocks_holds_up_no_transfer_and_later_gets_what_there_was_room_for(
    monitored, monkeypatch, transfers
):
    monkeypatch.setattr("nvflare_tensor_stream.flare.monitoring.analytics._MOST_WAITING", 10, raising=False)
    (receiver := Noting()).open.clear()
    monitor, _ = monitored(receiver)
    for round in range(transfers):
        transfer(monitor, round)
    receiver.open.set()
    monitor.end("finished")
    assert min(transfers, 10) <= receiver.tags.count("tensor_stream/down/raw_bytes") <= min(transfers, 11)


@pytest.mark.parametrize("steps", [range(6), [0, 0, 0, 0, 0, 0]], ids=["behind our rounds", "all in one"])
def test_a_trainers_points_all_reach_weights_and_biases(monitored, monkeypatch, steps):
    logged = []
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(log=lambda data, step: logged.append((step, data))))
    from nvflare.app_opt.tracking.wandb import wandb_receiver

    monkeypatch.setattr(wandb_receiver, "wandb", sys.modules["wandb"])
    receiver, after = (
        wandb_receiver.WandBReceiver({"name": "run", "project": "p", "group": "g", "job_type": "t"}),
        Noting(),
    )
    receiver.initialize = receiver.finalize = lambda _: None  # they start and join a process for each site
    receiver.queues = {"a": (tasks := queue.Queue())}
    monitor, site = monitored(receiver, after)
    receiver.fl_ctx = site.context()
    for number, step in enumerate(steps):
        transfer(monitor, 10 + number)
        while tasks.qsize() < 7 * (number + 1) + number:
            after.called.acquire(timeout=0.01)
        point = create_analytic_dxo(f"loss{number}", 0.5, AnalyticsDataType.SCALAR, global_step=step)
        receiver.save(site.context(), point.to_shareable(), "a")
    monitor.end("finished")
    tasks.put(wandb_receiver.WandBTask("a", "stop", {}, 0))
    receiver._process_queue_tasks(tasks)
    assert [step for step, data in logged for key in data if key.startswith("loss")] == list(steps)
    assert max(data.get("tensor_stream/round", 0) for _, data in logged) == 15


def test_no_tag_has_a_character_for_which_mlflow_would_refuse_the_trainers_batch(monitored):
    monitor, _ = monitored(receiver := Noting())
    transfer(monitor, 0, "../eval(é)")
    monitor.end("finished")
    assert receiver.tags and all(re.fullmatch(r"[\w-]+(/[\w-]+)+", tag, re.A) for tag in receiver.tags)


def test_a_best_model_that_a_stock_persistor_cannot_save_fails_the_job(make):  # noqa: F811
    site = make(Server, streaming(), persistor=PTFileModelPersistor())
    site.persistor._initialize = lambda _: None
    site.start()
    fl_ctx = site.context()
    site.engine.fire_event(AppEventType.GLOBAL_BEST_MODEL_AVAILABLE, fl_ctx)
    site.engine.fire_event(AppEventType.AFTER_AGGREGATION, fl_ctx)
    assert "PTFileModelPersistor could not save the best model" in site.panics[0]
