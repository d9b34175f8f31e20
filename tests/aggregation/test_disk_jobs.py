"""`DiskAggregator` and `SafetensorsPersistor` in the real simulator: one job without streaming, and one after it."""

import pytest
import torch
from nvflare.app_common.shareablegenerators import FullModelShareableGenerator
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_common.workflows.scatter_and_gather import ScatterAndGather
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.job_config.api import FedJob
from nvflare.job_config.script_runner import ScriptRunner
from safetensors.torch import load_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, enable_streaming

from ..command import Command
from ..simulation import SITE, Simulation, arithmetic, parts

pytestmark = [pytest.mark.job, pytest.mark.xdist_group("unstreamed")]

SCRIPT, SITES = str(SITE / "trainer.py"), ["site-1", "site-2"]
START, MODEL = arithmetic.Net("gathered").state_dict(), "FL_global_model.safetensors"


def change(rounds):
    return sum(arithmetic.mean_step(round, SITES) for round in range(rounds))


@pytest.fixture(scope="module")
def unstreamed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unstreamed")
    torch.save(START, folder / "start.pt")
    job = FedJob("first", min_clients=2)
    components = {
        "persistor_id": job.to_server(SafetensorsPersistor(folder / "start.pt", "numpy")),
        "aggregator_id": job.to_server(DiskAggregator()),
        "shareable_generator_id": job.to_server(FullModelShareableGenerator()),
    }
    job.to_server(ScatterAndGather(min_clients=2, num_rounds=2, wait_time_after_min_received=0, **components))
    job.to_clients(ScriptRunner(SCRIPT))
    return Simulation(job, folder)


def test_scatter_and_gather_without_streaming(unstreamed):
    assert "without streaming, NVFlare loads the model to send it; add enable_streaming" in unstreamed.output
    torch.testing.assert_close(load_file(unstreamed.saved(MODEL))["gathered"], START["gathered"] + change(2))


def test_a_new_job_from_its_result_outlives_a_nan_and_run_shows_that_other_names_ended_it(unstreamed, tmp_path):
    """The other names come in a second workflow, with the stock aggregator, which must save nothing."""
    disk = {"aggregator": DiskAggregator(), "model_persistor": SafetensorsPersistor(unstreamed.saved(MODEL))}
    job = FedAvgRecipe(name="job", min_clients=2, num_rounds=1, train_script=SCRIPT, **disk)
    job.add_client_output_filter(parts.Spoil(), tasks=["train"])
    job._job.to_server(FedAvg(num_clients=2, num_rounds=5), id="stock")
    enable_streaming(job).export(str(tmp_path))
    done = Command("run", "job", cwd=tmp_path).finish()
    (log,), (saved,) = tmp_path.rglob("nvflare.log"), tmp_path.rglob(MODEL)
    assert "rejected the result of site-2: 'gathered' has a value that is not finite" in log.read_text()
    assert done.status == 1
    assert "'module.gathered_frozen' are not in the global model, and the result lacks 'gathered', 'gat" in done.err
    assert "The site's names have the prefix 'module.'" in done.err
    expected = START["gathered"] + change(2) + arithmetic.step("site-1", 0)
    torch.testing.assert_close(load_file(saved)["gathered"], expected)
