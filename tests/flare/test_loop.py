"""Our loop beside NVFlare's FedAvg, and what it refuses to save."""

import copy

import numpy as np
import pytest
import torch
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.np.np_model_persistor import NPModelPersistor
from nvflare.app_common.workflows.fedavg import FedAvg
from safetensors.torch import save_file

from nvflare_tensor_stream import DiskAggregator, QuorumFedAvg, SafetensorsPersistor

from ..ends import assert_same
from .fedavg import Job

PROPS = (AppConstants.CURRENT_ROUND, AppConstants.AGGREGATION_STATS)


class Listener:
    """Notes each event, and what a tracker could read in it."""

    def __init__(self):
        self.events = []

    def handle_event(self, event, fl_ctx):
        seen = {}
        if event == AppEventType.AFTER_AGGREGATION:
            mean = fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT)
            meta = copy.deepcopy(mean.meta)
            meta[AppConstants.METRICS_AGGREGATION_INFO].pop("use_contribution_sites", None)
            seen = {"meta": meta, "metrics": mean.metrics, "round": mean.current_round}
            seen |= {name: fl_ctx.get_prop(name) for name in PROPS}
        elif event == AppEventType.AFTER_CONTRIBUTION_ACCEPT:
            seen = {"accepted": fl_ctx.get_prop(AppConstants.AGGREGATION_ACCEPTED)}
            seen["has the result"] = "DXO" in fl_ctx.get_prop(AppConstants.TRAINING_RESULT)
        elif event == AppEventType.BEFORE_TRAIN_TASK:
            seen = {"mu": fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE)["DXO"]["meta"].get("fedprox_mu")}
        self.events.append((event, seen))


def run(tmp_path, train, start=None, workflow=QuorumFedAvg, persistor=None, **arguments):
    save_file(start or {"w": torch.zeros(2), "own": torch.zeros(2)}, path := tmp_path / "start.safetensors")
    persistor = persistor or SafetensorsPersistor(path)
    job = Job(tmp_path / workflow.__name__, None, persistor, train, workflow=workflow, **{"num_rounds": 3, **arguments})
    job.run_manager.handlers.append(listener := Listener())
    job.events = listener.events
    return job.run()


def adding(amount):
    def train(site, task, job):
        params = {name: each + amount * int(site[-1]) for name, each in task.params.items()}
        return params, {"loss": [9, 3, 2, 1, 5][task.current_round] * int(site[-1])}

    return train


@pytest.mark.parametrize("kind", ["FULL", "DIFF"])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"aggregation_weights": {"site-1": 5}, "exclude_vars": "own", "fedprox_mu": 0.1}, {"stop_cond": "loss < 4"}],
)
def test_it_fires_fedavgs_events_and_gives_its_results(tmp_path, kind, arguments):
    ours, stock = (
        run(tmp_path, adding(0.3), None, each, kind=kind, start_round=1, **arguments) for each in (QuorumFedAvg, FedAvg)
    )
    assert ours.tasks == stock.tasks and ours.events == stock.events and not ours.panics
    assert_same(ours.saved(), stock.saved())


class Spoiling(ModelAggregator):
    def accept_model(self, model):
        self.params = model.params

    def aggregate_model(self):
        return FLModel(params={name: each / 0 for name, each in self.params.items()})

    def reset_stats(self):
        pass


@pytest.mark.parametrize("workflow", [QuorumFedAvg, FedAvg])
@pytest.mark.parametrize(
    ("dtype", "arguments"),
    [
        (torch.float32, lambda: {"aggregator": Spoiling()}),
        (
            torch.float32,
            lambda: {"aggregator": DiskAggregator(optimizer="sgd", optimizer_args={"lr": 1e38}, parameters=["w"])},
        ),
        (torch.float16, lambda: {"aggregator": DiskAggregator(), "kind": "DIFF"}),
        (torch.float16, lambda: {"kind": "DIFF", "sites": ["site-1"]}),
    ],
    ids=["an aggregator's", "an optimizer's", "too large for fp16", "the same in memory"],
)
def test_a_model_with_a_new_nan_or_infinity_is_never_saved(tmp_path, workflow, dtype, arguments):
    job = run(tmp_path, adding(100), {"w": torch.full((2, 2), 40_000, dtype=dtype)}, workflow, **arguments())
    assert "'w' has a value that is not finite" in job.panics[0] and not job.saved()


class InPlace(Spoiling):
    """It steps a tensor of its own, which overflows in the second round."""

    weights = None

    def aggregate_model(self):
        self.weights = torch.ones(2) if self.weights is None else self.weights
        return FLModel(params={"w": self.weights.mul_(1e30).detach()})


class Normalising(QuorumFedAvg):
    def update_model(self, model, mean):
        mean.params = {name: each / (each - each).norm() for name, each in mean.params.items()}
        return super().update_model(model, mean)


@pytest.mark.parametrize("workflow", [QuorumFedAvg, FedAvg])
def test_nor_is_one_whose_aggregator_works_in_place(tmp_path, workflow):
    job = run(tmp_path, adding(1), None, workflow, aggregator=InPlace(), num_rounds=2)
    assert "not finite" in job.panics[0] and job.saved()["FL_global_model.safetensors"]["w"].isfinite().all()


def test_nor_one_that_a_subclass_spoils_after_the_fold(tmp_path):
    job = run(tmp_path, adding(1), None, Normalising, aggregator=DiskAggregator())
    assert "not finite" in job.panics[0] and not job.saved()


@pytest.mark.parametrize("aggregator", [lambda: None, DiskAggregator])
def test_a_mask_of_infinities_may_stay(tmp_path, aggregator):
    job = run(tmp_path, adding(3), {"mask": torch.tensor([0, -torch.inf])}, aggregator=aggregator())
    assert job.saved()["FL_global_model.safetensors"]["mask"].tolist() == [15, -torch.inf]


def test_a_result_that_was_half_added_loses_the_round_even_with_a_quorum(tmp_path):
    def train(site, task, job):
        return {"numpy_key": task.params["numpy_key"] + 1, "more": np.ones(int(site[-1]) + 1)}, {}

    job = run(tmp_path, train, persistor=NPModelPersistor(model=[0.0]), min_responses=1)
    assert "a part of the rejected result of site-2 is in the sum" in job.panics[0] and not job.saved()


def test_the_best_model_is_kept_for_a_persistor_that_knows_of_none(tmp_path):
    def train(site, task, job):
        return {"numpy_key": task.params["numpy_key"] + 1}, {"cost": [9, 3, 4][task.current_round]}

    job = run(tmp_path, train, persistor=NPModelPersistor(model=[0.0]), stop_cond="cost < 0")
    assert job.saved() == {"server.npy": [3], "best_server.npy": [1]}
