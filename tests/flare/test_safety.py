"""No wrong model and no leak, in the real simulator."""

import importlib

import pytest
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.collab.recipe import CollabRecipe
from nvflare.job_config.api import FedJob
from nvflare.job_config.defs import FilterType
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, enable_streaming, journal

from ..simulation import Simulation, config

pytestmark = pytest.mark.job

hazards, ordeals = map(importlib.import_module, ("hazards", "ordeals"))
in_ordeal, in_oddities = pytest.mark.xdist_group("ordeal"), pytest.mark.xdist_group("oddities")


def job_of(*workflows):
    job = FedJob("job", min_clients=2)
    for index, workflow in enumerate(workflows):
        job.to_server(workflow, id=f"workflow_{index}")
    job.to_clients(ordeals.Trainer())
    return job


def screened_job(folder, rounds):
    save_file({name: hazards.WEIGHT * hazards.noise(name) for name in ("w", "other")}, folder / "start.safetensors")
    job = job_of(FedAvg(num_clients=2, num_rounds=rounds, aggregator=DiskAggregator(), ignore_result_error=True))
    job.to_server(SafetensorsPersistor(folder / "start.safetensors"), id="persistor")
    return job


@pytest.fixture(scope="module")
def ordeal(tmp_path_factory):
    job = job_of(*map(ordeals.Play, hazards.HAZARDS))
    return Simulation(enable_streaming(job, "mxfp4"), tmp_path_factory.mktemp("ordeal"))


@in_ordeal
@pytest.mark.parametrize("name", hazards.HAZARDS)
def test_no_hazard_ruins_the_model(ordeal, name):
    hazards.check(name, ordeal.noted(name))


@in_ordeal
def test_the_journal_counts_each_kind_of_fallback(ordeal):
    reasons = {reason for record in ordeal.records(journal.Transfer) for reason in record.fallbacks}
    assert reasons == {"no_base", "jump", "sign", "mask", "residual", "zeros", "ineligible"}
    assert "streamed nothing" not in ordeal.output


def test_a_result_that_the_aggregator_or_a_filter_rejects_never_reaches_the_model(tmp_path):
    job = screened_job(tmp_path, 6)
    job.to_server(ordeals.Screen(), filter_type=FilterType.TASK_RESULT, tasks=["train"])
    simulation = Simulation(enable_streaming(job, "mxfp4"), tmp_path)
    right = hazards.WEIGHT * hazards.noise("w")
    for round in range(6):
        sites = hazards.SITES[: 1 if round in (1, 3, 4) else 2]
        right += hazards.UPDATE * sum(hazards.noise(site, round, "w") for site in sites) / len(sites)
    saved = load_file(simulation.run_folder / "app_server" / "FL_global_model.safetensors")["w"]
    assert hazards.rms(saved - right) < 0.2 * hazards.UPDATE  # 0.3 with what a step of five updates left owing
    assert [(each.site, each.round) for each in simulation.records(journal.Unused)] == [
        ("site-2", n) for n in (1, 3, 4)
    ]


def test_working_files_are_outside_the_jobs_folder_and_results_and_dead_jobs_leave_none(tmp_path):
    job, shared = screened_job(tmp_path, 3), tmp_path / "shared"
    job.to_server(ordeals.Onlooker())
    (dead := shared / "tensor_stream_sums-site-1-0123456789ab").mkdir(parents=True)
    (others := shared / "tensor_stream_store-site-9-0123456789ab").mkdir()
    (dead / "file").write_bytes(b"a replica")

    def edit(exported):
        for side, folder in (("server", tmp_path / "workspace/server/simulate_job/work"), ("client", shared)):
            with config(exported, side) as content:
                next(c for c in content["components"] if c["id"] == "tensor_stream")["args"]["folder"] = str(folder)

    simulation = Simulation(enable_streaming(job), tmp_path, edit=edit)
    seen = simulation.noted("onlooker")
    assert {len(path.parts) for path in seen["folders"]} == {1}
    assert seen["bytes"] == [0, 0, 0]
    assert "would be archived with the job" in simulation.output
    assert list(shared.iterdir()) == [others]
    assert not list(simulation.workspace.rglob("tensor_stream_s*"))


@pytest.fixture(scope="module")
def oddities(tmp_path_factory):
    job = enable_streaming(job_of(ordeals.Oddities(["tied", "stream", "plain", "huge"])), max_disk_bytes=30 << 20)
    return Simulation(job, tmp_path_factory.mktemp("oddities"), NVFLARE_MAX_MESSAGE_SIZE="1048576")


@in_oddities
def test_tied_names_arrive_as_plain_nvflare_delivers_them(oddities, tmp_path):
    plain = Simulation(enable_streaming(job_of(ordeals.Oddities(["tied"])), tasks=["another"]), tmp_path)
    assert plain.noted("tied")["up"]["8 view"] == 0.5
    assert oddities.noted("tied") == plain.noted("tied")
    assert "this job streamed nothing" in plain.log("server")


@in_oddities
def test_a_value_that_the_server_cannot_rebuild_costs_only_that_result(oddities):
    assert oddities.noted("stream") == {"site-1": "EXECUTION_RESULT_ERROR", "site-2": True}
    failure = oddities.records(journal.Failure)[0]
    assert "cannot carry 'secret_layer._extra_state'" in failure.message
    assert oddities.noted("plain") == {"site-1": True, "site-2": True}


@in_oddities
def test_a_small_max_message_size_loses_no_message(oddities):
    """Chunks start small. It takes a model of this size for them to outgrow the limit."""
    transfers = [record for record in oddities.records(journal.Transfer) if record.task == "plain"]
    assert [(record.raw_bytes, record.retries) for record in transfers] == [(8 << 20, 0)] * 4


def test_with_secure_logging_only_an_errors_type_leaves_the_site(tmp_path):
    job = enable_streaming(job_of(ordeals.Oddities(["sparse"])))
    simulation = Simulation(job, tmp_path, NVFLARE_SECURE_LOGGING="true")
    (failure,) = simulation.records(journal.Failure)
    assert failure.message == "site-1 could not send its result of task sparse: PayloadError"
    assert "secret_layer" not in simulation.output + simulation.log("server") + simulation.log("site-1")


@in_oddities
def test_a_full_cap_gives_our_error(oddities):
    assert oddities.noted("huge") == dict.fromkeys(hazards.SITES, "TASK_DATA_FILTER_ERROR")
    assert "the option 'max_disk_bytes' allows 30.0 MiB" in oddities.records(journal.Failure)[-1].message


def test_a_collab_job_is_told_as_it_is_built():
    with pytest.warns(UserWarning, match="the models of CollabRecipe are not streamed"):
        enable_streaming(CollabRecipe("collab", server=ordeals.CollabServer(), client=ordeals.CollabServer()))
