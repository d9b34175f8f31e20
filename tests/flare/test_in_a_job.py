"""The components and the disk classes in the real simulator: their waits, their files, and what stays packed."""

import importlib
import json
from collections import Counter

import pytest
import torch
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.app_opt.pt.file_model_locator import PTFileModelLocator
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import SafetensorsPersistor, enable_streaming, journal
from nvflare_tensor_stream.flare.streaming.pacing import CHECK_SECONDS

from ..simulation import SITE, Simulation, arithmetic, config, parts, streamer_in

pytestmark = pytest.mark.job

ordeals, watchers = map(importlib.import_module, ("ordeals", "watchers"))
ROUNDS, SITES, START = 3, ["site-1", "site-2"], arithmetic.Net("shifted").state_dict()
TASKS = ROUNDS + 2  # each site also evaluates the last model and the best
in_lossy, in_exact = pytest.mark.xdist_group("lossy job"), pytest.mark.xdist_group("exact job")
EITHER = pytest.mark.parametrize("kind", [pytest.param("lossy", marks=in_lossy), pytest.param("exact", marks=in_exact)])


def simulate(folder, codec, edit=None, **arguments):
    """The stock recipe with the disk classes, a filter that gives site-1 its own model, and cross-site evaluation."""
    save_file(START, checkpoint := folder / "start.safetensors")
    stored = checkpoint.read_bytes()
    arguments |= {"aggregator": watchers.NotingAggregator(), "model_persistor": SafetensorsPersistor(checkpoint)}
    recipe = FedAvgRecipe(min_clients=2, num_rounds=ROUNDS, train_script=str(SITE / "trainer.py"), **arguments)
    recipe.add_server_output_filter(parts.Shift("shifted"), tasks=["train"])
    job = enable_streaming(recipe, codec)._job
    locator = job.to_server(PTFileModelLocator("persistor"), id="locator")
    job.to_server(CrossSiteModelEval(model_locator_id=locator, submit_model_task_name=""), id="evaluation")
    job.to_server(ordeals.Onlooker())
    job.to_server(ordeals.TrainingWatcher())
    job.to_clients(watchers.Watcher())
    simulation = Simulation(recipe, folder, edit=edit)
    assert checkpoint.read_bytes() == stored
    return simulation


@pytest.fixture(scope="module")
def lossy(tmp_path_factory):
    """Its trainers are processes of their own, and its config is as it was exported."""
    offload = {"enable_tensor_disk_offload": True, "server_expected_format": "pytorch"}
    return simulate(tmp_path_factory.mktemp("lossy"), "mxfp4", launch_external_process=True, **offload)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """Its config sets intervals and working folders. The sites' folder has what a dead job and another site left."""
    folder = tmp_path_factory.mktemp("exact")
    (dead := folder / "shared/tensor_stream_sums-site-1-0123456789ab").mkdir(parents=True)
    (folder / "shared/tensor_stream_store-site-9-0123456789ab").mkdir()
    (dead / "file").write_bytes(b"a replica")

    def edit(job):
        with config(job, "server") as content:
            content["server"] = {"task_request_interval": 0.3}
            content["workflows"][0]["args"]["task_check_period"] = 0.15
            streamer_in(content)["args"]["folder"] = str(folder / "workspace/server/simulate_job/work")
        with config(job, "client") as content:
            streamer_in(content)["args"]["folder"] = str(folder / "shared")

    return simulate(folder, "raw", edit)


def change(rounds):
    return sum(arithmetic.mean_step(round, SITES) for round in range(rounds))


@EITHER
def test_the_last_and_the_best_model_are_saved_and_evaluated(request, kind):
    simulation = request.getfixturevalue(kind)
    # The filter adds 7 to the model of site-1, which has a third of the weight. The accuracy is the model's sum.
    shift, tolerance = 7 / 3, {"exact": 1e-3, "lossy": 0.15}[kind] * change(3).norm()
    final, best = (load_file(simulation.saved(f"{which}FL_global_model.safetensors")) for which in ("", "best_"))
    assert (final["shifted"] - START["shifted"] - 3 * shift - change(3)).norm() < tolerance
    assert (best["shifted"] - START["shifted"] - 2 * shift - change(2)).norm() < tolerance
    assert torch.equal(final["shifted_frozen"], START["shifted_frozen"])
    results = json.loads((simulation.run_folder / "cross_site_val/cross_val_results.json").read_text())
    assert results["site-2"] == {
        "SRV_FL_global_model.safetensors": {"accuracy": float(final["shifted"].double().sum())},
        "SRV_best_FL_global_model.safetensors": {"accuracy": float(best["shifted"].double().sum())},
    }
    assert not list(simulation.workspace.rglob("tensor_stream_s*"))


@EITHER
def test_results_reach_the_disk_aggregator_packed(request, kind):
    assert request.getfixturevalue(kind).noted("packed") == [True] * 2 * ROUNDS


@EITHER
def test_the_cleaner_empties_each_result_but_not_the_trainers_task(request, kind):
    simulation = request.getfixturevalue(kind)
    assert simulation.noted("site-1")["given to the trainer"] == [2] * TASKS
    assert simulation.noted("server")["left in the result"] == [0] * 2 * TASKS


@in_lossy
def test_an_external_trainers_models_are_all_streamed(lossy):
    sizes = [record.raw_bytes for record in lossy.records(journal.Transfer) if record.task == "train"]
    assert sizes == [2 * 4 * arithmetic.SIZE] * 4 * ROUNDS


@in_lossy
def test_a_site_is_called_at_most_once_for_each_task_and_nobody_waits_long_to_notice_one(lossy):
    calls = Counter(lossy.noted("server")["called to train"])
    assert sorted(calls) == SITES
    assert max(calls.values()) <= ROUNDS
    assert lossy.noted("server")["task checks"] == (CHECK_SECONDS, CHECK_SECONDS)
    assert lossy.noted("site-1")["trainer checks"] == CHECK_SECONDS


@in_lossy
def test_a_private_attribute_that_nvflare_lacks_is_named(lossy):
    assert "has no _task_check_period on its communicator" in lossy.noted("server")["missing"]


@in_exact
def test_the_jobs_own_intervals_win(exact):
    assert exact.noted("server")["called"] == []
    assert exact.noted("server")["task checks"] == (0.15, 0.15)


@in_exact
def test_working_files_are_outside_the_jobs_folder_and_results_and_dead_jobs_leave_none(exact):
    seen = exact.noted("onlooker")
    assert {len(path.parts) for path in seen["folders"]} == {1}
    assert seen["bytes"] == [0, 0, 0]  # even the copy of a frozen tensor is the model's own file
    assert "would be archived with the job" in exact.output
    shared = exact.workspace.with_name("shared")
    assert [path.name for path in shared.iterdir()] == ["tensor_stream_store-site-9-0123456789ab"]


@in_exact
def test_the_server_knows_that_it_is_simulated_and_where(exact):
    """A resume folder in the simulator's workspace is refused by these two facts."""
    seen = exact.noted("onlooker")
    assert (seen["simulated"], seen["root"].parent) == (True, exact.workspace)
