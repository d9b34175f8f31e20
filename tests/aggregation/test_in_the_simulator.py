"""What `run` says of a job with the disk classes, and their cross-site evaluation."""

import pytest
import torch
from nvflare.apis.dxo import from_file
from nvflare.apis.utils.decomposers import flare_decomposers
from nvflare.app_common.decomposers import common_decomposers, numpy_decomposers
from nvflare.app_common.workflows.cross_site_eval import CrossSiteEval
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.app_opt.pt.decomposers import TensorDecomposer
from nvflare.app_opt.pt.file_model_locator import PTFileModelLocator
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.fuel.utils import fobs
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, enable_streaming

from ..command import Command
from ..simulation import SITE, arithmetic, parts

pytestmark = pytest.mark.job

SITES = ["site-1", "site-2"]
START = {"a": arithmetic.noise("a"), "count": torch.tensor(3), "wide": arithmetic.noise("b").reshape(100, -1).T}


def recipe(folder, **arguments):
    save_file({name: tensor.contiguous() for name, tensor in START.items()}, folder / "start.safetensors")
    persistor = SafetensorsPersistor(folder / "start.safetensors")
    arguments |= {"name": "job", "min_clients": 2, "num_rounds": 5, "model_persistor": persistor}
    return FedAvgRecipe(train_script=str(SITE / "trainer.py"), **arguments)


@pytest.fixture(scope="module", params=["numpy", "pytorch"])
def evaluated(request, tmp_path_factory):
    """A job whose accuracy, the sum of its model, is highest after round 0. Each format has one kind of evaluation."""
    folder, newer = tmp_path_factory.mktemp("evaluated"), request.param == "pytorch"
    stop = {"stop_cond": "accuracy > 1e9", "patience": 1, "best_model_filename": "mine.pt"}
    job = recipe(folder, aggregator=DiskAggregator(), server_expected_format=request.param, **stop)
    job.add_server_input_filter(parts.Boost(), tasks=["train"])
    if newer:
        workflow = CrossSiteEval(server_models=["FL_global_model.safetensors"])
    else:
        workflow = CrossSiteModelEval(model_locator_id=job._job.to_server(PTFileModelLocator("persistor")))
    job._job.to_server(workflow, id="evaluation")
    job.add_server_output_filter(parts.RequireViews(), tasks=["validate"])
    enable_streaming(job).export(str(folder))
    done = Command("run", "job", cwd=folder).finish()
    assert done.status == 0 and "NVFlare logged" not in done.out, done.out + done.err
    return done, folder, newer


@pytest.mark.xdist_group("evaluated")
def test_run_names_the_best_model_of_a_job_with_a_stop_condition(evaluated):
    done, folder, _ = evaluated
    named = folder / done.out.splitlines()[-1].removeprefix("Model: ")
    assert named.name == "mine.pt"
    best = START["a"] + arithmetic.mean_step(0, SITES) + 1
    torch.testing.assert_close(torch.load(named)["model"]["a"], best)


@pytest.mark.xdist_group("evaluated")
def test_each_site_evaluates_each_model_from_disk_and_nvflare_reads_the_saved_ones(evaluated):
    _, folder, newer = evaluated
    (results,) = folder.rglob("cross_site_val")
    for module in (flare_decomposers, common_decomposers, numpy_decomposers):
        module.register()
    fobs.register(TensorDecomposer)
    read = (lambda path: fobs.loadf(path).params) if newer else (lambda path: from_file(path).data)
    models = {site: read(results / "model_shareables" / site) for site in SITES}
    last = load_file(results.parent / "app_server/FL_global_model.safetensors")
    for site, model in models.items():
        assert {isinstance(value, torch.Tensor) for value in model.values()} == {newer}
        trained = {**last, "a": last["a"] + arithmetic.step(site, 2)}
        torch.testing.assert_close({name: torch.as_tensor(value) for name, value in model.items()}, trained)
    models["FL_global_model.safetensors" if newer else "SRV_FL_global_model.safetensors"] = last
    for site in SITES:
        for name, model in models.items():
            saved = results / ("model_shareables" if newer else "result_shareables") / f"{site}_{name}"
            scores = fobs.loadf(saved).metrics if newer else from_file(saved).data
            assert scores == {"accuracy": float(torch.as_tensor(model["a"]).double().sum())}
