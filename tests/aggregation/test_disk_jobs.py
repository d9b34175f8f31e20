"""`DiskAggregator` and `SafetensorsPersistor` in the real simulator."""

import json

import pytest
import torch
from nvflare.app_common.shareablegenerators import FullModelShareableGenerator
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.app_common.workflows.scatter_and_gather import ScatterAndGather
from nvflare.app_opt.pt.file_model_locator import PTFileModelLocator
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.job_config.api import FedJob
from nvflare.job_config.script_runner import ScriptRunner
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, enable_streaming

from ..simulation import SITE, Simulation, arithmetic, parts

pytestmark = pytest.mark.job

SCRIPT, SITES = str(SITE / "trainer.py"), ["site-1", "site-2"]


def recipe(checkpoint, rounds):
    disk = {"aggregator": DiskAggregator(), "model_persistor": SafetensorsPersistor(checkpoint)}
    return FedAvgRecipe(min_clients=2, num_rounds=rounds, train_script=SCRIPT, **disk)


def saved(simulation, name="FL_global_model.safetensors"):
    path = simulation.run_folder / "app_server" / name
    assert path.exists(), simulation.output[-6000:]
    return path


def change(rounds):
    return sum(arithmetic.mean_step(round, SITES) for round in range(rounds))


@pytest.mark.parametrize("codec", ["raw", "mxfp4"])
def test_the_stock_recipe_with_a_server_filter_and_cross_site_evaluation(tmp_path, codec):
    start, checkpoint = arithmetic.Net("shifted").state_dict(), tmp_path / "start.safetensors"
    save_file(start, checkpoint)
    stored, job = checkpoint.read_bytes(), recipe(checkpoint, 3)
    job.add_server_output_filter(parts.Shift("shifted"), tasks=["train"])
    locator = job._job.to_server(PTFileModelLocator("persistor"), id="locator")
    job._job.to_server(CrossSiteModelEval(model_locator_id=locator, submit_model_task_name=""), id="evaluation")
    simulation = Simulation(enable_streaming(job, codec), tmp_path)

    # The filter adds 7 to the model of site-1, which has a third of the weight. The accuracy is the model's sum.
    shift, tolerance = 7 / 3, {"raw": 1e-3, "mxfp4": 0.15}[codec] * change(3).norm()
    final, best = (load_file(saved(simulation, f"{kind}FL_global_model.safetensors")) for kind in ("", "best_"))
    assert (final["shifted"] - start["shifted"] - 3 * shift - change(3)).norm() < tolerance
    assert (best["shifted"] - start["shifted"] - 2 * shift - change(2)).norm() < tolerance
    assert torch.equal(final["shifted_frozen"], start["shifted_frozen"])
    results = json.loads((simulation.run_folder / "cross_site_val/cross_val_results.json").read_text())
    assert results["site-2"] == {
        "SRV_FL_global_model.safetensors": {"accuracy": float(final["shifted"].double().sum())},
        "SRV_best_FL_global_model.safetensors": {"accuracy": float(best["shifted"].double().sum())},
    }
    assert checkpoint.read_bytes() == stored
    assert not list(simulation.workspace.rglob("tensor_stream_s*"))


def test_without_streaming_and_then_a_new_job_from_its_result_in_which_a_site_is_rejected(tmp_path):
    start = arithmetic.Net("gathered").state_dict()
    torch.save(start, tmp_path / "start.pt")
    job = FedJob("first", min_clients=2)
    components = {
        "persistor_id": job.to_server(SafetensorsPersistor(tmp_path / "start.pt", "numpy")),
        "aggregator_id": job.to_server(DiskAggregator()),
        "shareable_generator_id": job.to_server(FullModelShareableGenerator()),
    }
    job.to_server(ScatterAndGather(min_clients=2, num_rounds=2, wait_time_after_min_received=0, **components))
    job.to_clients(ScriptRunner(SCRIPT))
    first = Simulation(job, tmp_path / "first")
    assert "without streaming, NVFlare loads the model to send it; add enable_streaming" in first.output
    torch.testing.assert_close(load_file(saved(first))["gathered"], start["gathered"] + change(2))

    job = recipe(saved(first), 1)
    job.add_client_output_filter(parts.Spoil(), tasks=["train"])
    second = Simulation(enable_streaming(job), tmp_path / "second")
    assert "rejected the result of site-2: 'gathered' has a value that is not finite" in second.output
    expected = start["gathered"] + change(2) + arithmetic.step("site-1", 0)
    torch.testing.assert_close(load_file(saved(second))["gathered"], expected)


def test_a_resume_folder_that_the_next_simulation_would_delete_is_refused(tmp_path):
    save_file(arithmetic.Net().state_dict(), tmp_path / "start.safetensors")
    job = enable_streaming(recipe(tmp_path / "start.safetensors", 1), resume=tmp_path / "workspace/run")
    assert f"NVFlare would delete {tmp_path}/workspace/run" in Simulation(job, tmp_path, clients=1).output
    assert not (tmp_path / "workspace/run").exists()
