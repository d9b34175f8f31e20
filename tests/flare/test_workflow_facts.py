"""What the server makes of NVFlare's own workflows and optimisers."""

import pytest
from nvflare.app_common.aggregators.intime_accumulate_model_aggregator import InTimeAccumulateWeightedAggregator
from nvflare.app_common.shareablegenerators.full_model_shareable_generator import FullModelShareableGenerator
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_common.workflows.model_controller import ModelController
from nvflare.app_common.workflows.scaffold import Scaffold
from nvflare.app_common.workflows.scatter_and_gather import ScatterAndGather
from nvflare.app_opt.pt.fedopt import PTFedOptModelShareableGenerator
from nvflare.app_opt.pt.fedopt_ctl import FedOpt

from nvflare_tensor_stream import DiskAggregator, QuorumFedAvg
from nvflare_tensor_stream.flare.job.workflow_facts import bounds_for, has_one_model, is_fedopt
from nvflare_tensor_stream.policy.bounds import ADAPTIVE, AVERAGING, MOMENTUM


def subclass(parent, **members):
    return type("Custom", (parent,), members)()


def test_only_nvflares_own_rounds_or_a_workflows_word_show_that_it_has_one_model():
    def anything(self):
        pass

    assert all(map(has_one_model, (FedAvg(), Scaffold(), ScatterAndGather(), FedOpt(source_model="net"))))
    assert has_one_model(subclass(FedAvg, sample_clients=anything))
    assert has_one_model(subclass(ModelController, run=anything, has_one_model=True))
    assert not has_one_model(subclass(ModelController, run=anything))
    assert not has_one_model(subclass(FedAvg, run=anything))
    assert not has_one_model(subclass(FedAvg, update_model=anything))
    assert not has_one_model(subclass(FedAvg, update_model=staticmethod(anything)))


@pytest.mark.parametrize(
    ("components", "ours", "bounds"),
    [
        (lambda: [FedAvg()], None, AVERAGING),
        (lambda: [FedAvg()], "SGD", MOMENTUM),
        (lambda: [FedAvg()], "adagrad", ADAPTIVE),
        (lambda: [FedOpt(source_model="net")], None, MOMENTUM),
        (lambda: [FedOpt(source_model="net", optimizer_args={"path": "torch.optim.Adam"})], None, ADAPTIVE),
        (lambda: [ScatterAndGather(), PTFedOptModelShareableGenerator()], None, MOMENTUM),
        (lambda: [PTFedOptModelShareableGenerator({"class_path": "mine.Yogi"})], None, ADAPTIVE),
    ],
)
def test_a_server_optimiser_tightens_the_bounds(components, ours, bounds):
    assert bounds_for(components(), ours) == bounds


@pytest.mark.parametrize(
    "components",
    [
        lambda: [QuorumFedAvg(aggregator=DiskAggregator())],
        lambda: [subclass(FedAvg, sample_clients=lambda *_: [])],
        lambda: [ScatterAndGather(), InTimeAccumulateWeightedAggregator(), FullModelShareableGenerator()],
        lambda: [Scaffold()],
    ],
)
def test_a_server_that_is_known_only_to_average_has_the_loosest_bounds(components):
    assert bounds_for(components(), None) == AVERAGING


@pytest.mark.parametrize(
    "components",
    [
        lambda: [subclass(ModelController, run=lambda _: None)],
        lambda: [subclass(FedAvg, update_model=lambda *_: None)],
        lambda: [FedAvg(aggregator=subclass(DiskAggregator, aggregate_model=lambda _: None))],
        lambda: [ScatterAndGather(), subclass(InTimeAccumulateWeightedAggregator, aggregate=lambda *_: None)],
        lambda: [ScatterAndGather(), subclass(FullModelShareableGenerator, shareable_to_learnable=lambda *_: None)],
    ],
)
def test_code_of_the_users_own_that_makes_the_model_has_the_tightest_bounds(components):
    assert bounds_for(components(), None) == ADAPTIVE


@pytest.mark.parametrize("name", ["FedOpt", "PTFedOptModelShareableGenerator", "ScatterAndGather"])
def test_a_class_of_the_users_own_is_not_taken_for_nvflares_of_that_name(name):
    own = type(name, (), {})()
    assert bounds_for([FedAvg(), own], None) == AVERAGING and not is_fedopt(own) and not has_one_model(own)
