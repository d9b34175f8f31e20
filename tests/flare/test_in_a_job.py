"""The components in the real simulator: the waits that they remove, what they clean, and what stays packed."""

import importlib
from collections import Counter

import pytest
import torch
from nvflare.app_common.executors.client_api import in_process_backend
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import SafetensorsPersistor, enable_streaming
from nvflare_tensor_stream.flare.components.pacing import CHECK_SECONDS

from ..simulation import SITE, Simulation, arithmetic, config, parts

pytestmark = pytest.mark.job

watchers = importlib.import_module("watchers")
ROUNDS, SITES = 3, ["site-1", "site-2"]
in_default = pytest.mark.xdist_group("default job")


def simulate(folder, edit=None, result_filter=None, **options):
    start = arithmetic.Net().state_dict()
    save_file(start, folder / "start.safetensors")
    disk = {
        "aggregator": watchers.NotingAggregator(),
        "model_persistor": SafetensorsPersistor(folder / "start.safetensors"),
    }
    recipe = FedAvgRecipe(min_clients=2, num_rounds=ROUNDS, train_script=str(SITE / "trainer.py"), **disk)
    if result_filter:
        recipe.add_server_input_filter(result_filter, tasks=["train"])
    enable_streaming(recipe, "mxfp4", **options)
    recipe._job.to_server(watchers.Watcher())
    recipe._job.to_clients(watchers.Watcher())
    simulation = Simulation(recipe, folder, edit=edit)
    change = sum(arithmetic.mean_step(round, SITES) for round in range(ROUNDS))
    final = load_file(simulation.run_folder / "app_server" / "FL_global_model.safetensors")
    assert (final["plain"] - start["plain"] - change).norm() < 0.15 * change.norm()
    assert torch.equal(final["plain_frozen"], start["plain_frozen"])
    return simulation


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("default"))


@in_default
def test_a_site_is_called_at_most_once_for_each_task_and_nobody_waits_long_to_notice_one(default):
    calls = Counter(default.noted("server")["called"])
    assert sorted(calls) == SITES
    assert max(calls.values()) <= ROUNDS
    assert default.noted("server")["task checks"] == (CHECK_SECONDS, CHECK_SECONDS)
    assert default.noted("site-1")["trainer checks"] == CHECK_SECONDS


@in_default
def test_the_cleaner_empties_each_result_but_not_the_trainers_task(default):
    assert default.noted("site-1")["given to the trainer"] == [2] * ROUNDS
    assert default.noted("server")["left in the result"] == [0] * 2 * ROUNDS


@in_default
def test_results_reach_the_disk_aggregator_packed(default):
    assert default.noted("packed") == [True] * 2 * ROUNDS


@in_default
def test_a_private_attribute_that_nvflare_lacks_is_named(default):
    assert "has no _task_check_period on its communicator" in default.noted("server")["missing"]


def test_one_option_leaves_nvflares_pace_alone_and_a_result_filter_gets_ordinary_tensors(tmp_path):
    simulation = simulate(tmp_path, result_filter=parts.Withhold(), eager=False)
    assert simulation.noted("server")["called"] == []
    assert min(simulation.noted("server")["task checks"]) > CHECK_SECONDS
    assert simulation.noted("site-1")["trainer checks"] == in_process_backend._RESULT_POLL_INTERVAL > CHECK_SECONDS
    assert simulation.noted("packed") == [False] * 2 * ROUNDS


def test_the_jobs_own_intervals_win(tmp_path):
    def edit(job):
        with config(job, "server") as content:
            content["server"] = {"task_request_interval": 0.3}
            content["workflows"][0]["args"]["task_check_period"] = 0.15

    seen = simulate(tmp_path, edit).noted("server")
    assert seen["called"] == []
    assert seen["task checks"] == (0.15, 0.15)
