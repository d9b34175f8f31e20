"""No wrong model and no leak, in the real simulator."""

import importlib

import pytest
from nvflare.app_common.executors.client_api import in_process_backend
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.collab.recipe import CollabRecipe
from nvflare.job_config.api import FedJob
from nvflare.job_config.defs import FilterType
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import SafetensorsPersistor, enable_streaming, journal
from nvflare_tensor_stream.flare.streaming.pacing import CHECK_SECONDS

from ..ends import assert_same
from ..simulation import SITE, Simulation, arithmetic

pytestmark = pytest.mark.job

hazards, ordeals, watchers = map(importlib.import_module, ("hazards", "ordeals", "watchers"))
in_ordeal, in_oddities = pytest.mark.xdist_group("ordeal"), pytest.mark.xdist_group("oddities")


@pytest.fixture(scope="module")
def ordeal(tmp_path_factory):
    """With secure logging: a FedAvg that rejects some results, each hazard, and a result that cannot be sent."""
    folder, job = tmp_path_factory.mktemp("ordeal"), FedJob("job", min_clients=2)
    save_file({name: hazards.WEIGHT * hazards.noise(name) for name in ("w", "other")}, folder / "start.safetensors")
    screened = FedAvg(num_clients=2, num_rounds=6, aggregator=watchers.NotingAggregator(), ignore_result_error=True)
    workflows = [screened, *map(ordeals.Play, hazards.HAZARDS), ordeals.Apart(), ordeals.Oddities(["sparse"])]
    for index, workflow in enumerate(workflows):
        job.to_server(workflow, id=f"workflow_{index}")
    job.to_server(SafetensorsPersistor(folder / "start.safetensors"), id="persistor")
    job.to_server(ordeals.Screen(), filter_type=FilterType.TASK_RESULT, tasks=["train"])
    job.to_server(ordeals.Personalise(), filter_type=FilterType.TASK_DATA, tasks=["look", "learn"])
    job.to_clients(ordeals.Trainer())
    return Simulation(
        enable_streaming(job, "mxfp4", train_tasks=["train", "learn"]), folder, NVFLARE_SECURE_LOGGING="true"
    )


@in_ordeal
@pytest.mark.parametrize("name", hazards.HAZARDS)
def test_no_hazard_ruins_the_model(ordeal, name):
    hazards.check(name, ordeal.noted(name))


@in_ordeal
@pytest.mark.parametrize(("task", "error"), [("look", 0), ("learn", 0.2)])
def test_each_site_gets_the_values_that_a_filter_wrote_in_place_for_it(ordeal, task, error):
    for round, seen in enumerate(ordeal.noted(task)):
        for site in hazards.SITES:
            assert hazards.rms(seen[site] - ordeals.own_value(site, round)) <= error * hazards.UPDATE


@in_ordeal
def test_a_group_sees_no_trace_of_another_groups_steps(ordeal):
    """The second group's own model does not move."""
    assert_same(ordeal.noted("groups")[1::2], [hazards.noise("start")] * 3)


@in_ordeal
def test_the_journal_counts_each_kind_of_fallback(ordeal):
    played = [record for record in ordeal.records(journal.Transfer) if (record.task, record.round) == ("train", None)]
    reasons = {reason for record in played for reason in record.fallbacks}
    assert reasons == {"no_base", "jump", "sign", "mask", "large", "zeros", "ineligible"}
    assert "streamed nothing" not in ordeal.output


@in_ordeal
def test_a_result_that_the_aggregator_or_a_filter_rejects_never_reaches_the_model(ordeal):
    right = hazards.WEIGHT * hazards.noise("w")
    for round in range(6):
        sites = hazards.SITES[: 1 if round in (1, 3, 4) else 2]
        right += hazards.UPDATE * sum(hazards.noise(site, round, "w") for site in sites) / len(sites)
    saved = load_file(ordeal.saved("FL_global_model.safetensors"))["w"]
    assert hazards.rms(saved - right) < 0.12 * hazards.rms(right - hazards.WEIGHT * hazards.noise("w"))
    unused = [(each.site, each.round) for each in ordeal.records(journal.Unused)]
    assert unused == [("site-2", n) for n in (1, 3, 4)]


@in_ordeal
def test_with_a_result_filter_the_aggregator_gets_ordinary_tensors(ordeal):
    assert ordeal.noted("packed") == [False] * 9


@in_ordeal
def test_with_secure_logging_only_an_errors_type_leaves_the_site(ordeal):
    (failure,) = [record for record in ordeal.records(journal.Failure) if record.task != "train"]
    assert failure.message == "site-1 could not send its result of task sparse: PayloadError; see its log"
    assert "secret_layer" not in ordeal.output + ordeal.log("server") + ordeal.log("site-1")


def offloading(odd_tasks, external, **options):
    """The stock recipe with NVFlare's disk offload, and then the odd tasks."""
    offload = {"enable_tensor_disk_offload": True, "server_expected_format": "pytorch"}
    trainer = {"train_script": str(SITE / "trainer.py"), "launch_external_process": external}
    recipe = FedAvgRecipe(model=arithmetic.Net(), min_clients=2, num_rounds=2, **trainer, **offload)
    job = enable_streaming(recipe, **options)._job
    job.to_server(ordeals.Oddities(odd_tasks), id="oddities")
    job.to_clients(ordeals.Trainer(), tasks=odd_tasks)
    return recipe


@pytest.fixture(scope="module")
def oddities(tmp_path_factory):
    recipe = offloading(["tied", "stream", "plain", "huge"], external=True, max_disk_bytes=30 << 20, eager=False)
    recipe._job.to_server(watchers.Watcher())
    recipe._job.to_clients(watchers.Watcher())
    return Simulation(recipe, tmp_path_factory.mktemp("oddities"), NVFLARE_MAX_MESSAGE_SIZE="1048576")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """None of its tasks is streamed, so they travel by NVFlare's own transfer."""
    recipe = offloading(["tied"], external=False, tasks=["another"])
    return Simulation(recipe, tmp_path_factory.mktemp("plain"))


@in_oddities
def test_tied_names_arrive_as_plain_nvflare_delivers_them(oddities, plain):
    assert plain.noted("tied")["up"]["8 view"] == 0.5
    assert oddities.noted("tied") == plain.noted("tied")
    assert "this job streamed nothing" in plain.log("server")


@in_oddities
def test_an_external_trainer_and_disk_offload_give_plain_nvflares_model(oddities, plain):
    change = sum(arithmetic.mean_step(round, hazards.SITES) for round in range(2))
    assert (oddities.model()["plain"] - arithmetic.noise("plain") - change).norm() < 1e-4 * change.norm()
    sizes = [record.raw_bytes for record in oddities.records(journal.Transfer) if record.task == "train"]
    assert sizes == [2 * 4 * arithmetic.SIZE] * 8
    assert_same(oddities.model(), plain.model())


@in_oddities
def test_one_option_leaves_nvflares_pace_alone(oddities):
    assert oddities.noted("server")["called"] == []
    assert min(oddities.noted("server")["task checks"]) > CHECK_SECONDS
    assert oddities.noted("site-1")["trainer checks"] == in_process_backend._RESULT_POLL_INTERVAL > CHECK_SECONDS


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


@in_oddities
def test_a_full_cap_gives_our_error(oddities):
    assert oddities.noted("huge") == dict.fromkeys(hazards.SITES, "TASK_DATA_FILTER_ERROR")
    assert "the option 'max_disk_bytes' allows 30.0 MiB" in oddities.records(journal.Failure)[-1].message


def test_a_collab_job_is_told_as_it_is_built():
    with pytest.warns(UserWarning, match="the models of CollabRecipe are not streamed"):
        enable_streaming(CollabRecipe("collab", server=ordeals.CollabServer(), client=ordeals.CollabServer()))
