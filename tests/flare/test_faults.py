"""Faults and misconfiguration in the real simulator."""

import pytest
import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.fuel.utils.component_builder import ComponentBuilder
from nvflare.job_config.api import FedJob
from nvflare.recipe import set_per_site_config

from nvflare_tensor_stream import enable_streaming, journal
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.wire.greeting import Greeting

from ..simulation import SITE, Simulation, arithmetic, config, mishaps, parts, streamer_in

pytestmark = pytest.mark.job

in_unlucky = pytest.mark.xdist_group("unlucky")


@pytest.fixture(scope="module")
def unlucky(tmp_path_factory):
    job = FedJob("unlucky", min_clients=2)
    job.to_server(mishaps.Mishaps())
    job.to_clients(mishaps.Unlucky())
    enable_streaming(job, "mxfp4", timeout=4, chunk_bytes=16 << 10, window=2, train_tasks=["*"], exact=["exact"])
    return Simulation(job, tmp_path_factory.mktemp("unlucky"), clients=3)


def assert_right(unlucky, task, sites):
    for site in sites:
        for key, tolerance in (("exact", 0), ("w", 0.15 / 16)):
            error = unlucky.noted("outcomes")[task][site][key] - (mishaps.model(task)[key] + mishaps.CHANGE)
            assert error.square().mean().sqrt() <= tolerance


def failure(unlucky, task):
    (record,) = [record for record in unlucky.records(journal.Failure) if record.task == task]
    assert record.site == "site-1"
    return record.message


@in_unlucky
def test_lost_and_corrupt_chunks_are_mended(unlucky):
    assert_right(unlucky, "lossy", ["site-1", "site-2", "site-3"])
    transfers = [
        record for record in unlucky.records(journal.Transfer) if (record.task, record.site) == ("lossy", "site-1")
    ]
    assert [record.retries > 2 for record in transfers] == [True, True]


@in_unlucky
@pytest.mark.parametrize(
    ("task", "code", "message"),
    [
        ("raises", "EXECUTION_EXCEPTION", "ValueError; see its log"),
        ("no_download", "TASK_DATA_FILTER_ERROR", "site-1 could not receive task no_download: no progress for 4 s"),
        ("no_upload", "EXECUTION_RESULT_ERROR", "site-1 could not send its result of task no_upload: no progress"),
        ("uncarriable", "EXECUTION_RESULT_ERROR", "could not send its result of task uncarriable: PayloadError"),
    ],
)
def test_a_failure_costs_only_that_sites_result(unlucky, task, code, message):
    assert unlucky.noted("outcomes")[task]["site-1"] == code
    assert message in failure(unlucky, task)
    assert_right(unlucky, task, ["site-2", "site-3"])
    assert message in unlucky.log("server")
    assert {"raises": "the trainer broke", "uncarriable": "cannot carry 'w'"}.get(task, message) in unlucky.log(
        "site-1"
    )


@in_unlucky
@pytest.mark.parametrize("text", ["the trainer broke", "cannot carry 'w'"])
def test_text_that_could_quote_what_a_trainer_made_stays_at_its_site(unlucky, text):
    holders = {
        path.relative_to(unlucky.workspace).parts[0]
        for path in unlucky.workspace.rglob("*")
        if path.is_file() and "custom" not in path.parts and text.encode() in path.read_bytes()
    }
    assert holders == {"site-1"}


@in_unlucky
def test_the_executor_does_not_run_on_a_failed_download(unlucky):
    assert "no_download" not in unlucky.noted("executed-site-1")
    assert "no_download" in unlucky.noted("executed-site-2")


@in_unlucky
@pytest.mark.parametrize("task", ["late", "killed"])
def test_a_late_or_killed_site_delays_nobody(unlucky, task):
    assert sorted(unlucky.noted("outcomes")[task]) == ["site-2", "site-3"]
    assert_right(unlucky, task, ["site-2", "site-3"])
    assert task in unlucky.noted("executed-site-1")
    assert_right(unlucky, "recovered", ["site-1", "site-2", "site-3"])


@in_unlucky
def test_an_abort_stops_the_transfer_and_leaves_no_files(unlucky):
    assert "could not receive task aborted: the job was aborted" in unlucky.log("site-2")
    assert "aborted" not in unlucky.noted("executed-site-2")
    assert [record.status for record in unlucky.records(journal.Ended)] == ["aborted"]
    assert {path.parent.name for path in unlucky.workspace.rglob("tensor_stream_s*")} == {"site-1"}  # it was killed


def recipe(sites):
    script = str(SITE / "trainer.py")
    return FedAvgRecipe(model=arithmetic.Net(), min_clients=sites, num_rounds=2, train_script=script)


def remove_streaming(job, side, app="app"):
    with config(job, side, app) as content:
        content["components"].remove(streamer_in(content))


def assert_stopped_in_the_first_round(simulation, *messages):
    """There is a message for each site."""
    assert all(message in simulation.output for message in messages), simulation.output
    assert "Aggregated 1/" not in simulation.output
    for number in range(1, len(messages) + 1):
        assert simulation.log(f"site-{number}").count("Processing error from Task Data Filters") <= 1
    for path in simulation.workspace.rglob("FL_global_model.pt"):
        assert torch.equal(torch.load(path)["model"]["plain"], arithmetic.noise("plain"))


def test_a_site_without_our_components_and_one_with_nvflares_too_fail_in_the_first_round(tmp_path):
    def edit(exported):
        remove_streaming(exported, "client", "app_site-1")
        with config(exported, "client", "app_site-2") as content:
            stock = {"id": "stock", "path": "nvflare.app_opt.tensor_stream.client.TensorClientStreamer"}
            content["components"].append(stock)

    job = recipe(2)
    set_per_site_config(job, {"site-1": {}, "site-2": {}})
    job.add_server_output_filter(parts.Together(), tasks=["train"])
    assert_stopped_in_the_first_round(
        Simulation(enable_streaming(job), tmp_path, edit=edit),
        "site-1 has no streaming components, but the server has. Add TensorSender",
        "on site-2, NVFlare's own tensor streamers are enabled as well; remove",
    )


def test_a_server_without_our_components_fails_in_the_first_round(tmp_path):
    job = enable_streaming(recipe(1), "mxfp4")
    assert_stopped_in_the_first_round(
        Simulation(job, tmp_path, clients=1, edit=lambda exported: remove_streaming(exported, "server")),
        "the server has no streaming components, but site-1 has. Add TensorSender",
    )


def test_a_misspelt_option_is_named_as_nvflare_builds_the_component(tmp_path):
    class Builder(ComponentBuilder):
        def get_module_scanner(self):
            raise AssertionError("an exported component has a full path")

    enable_streaming(job := recipe(1)).export(str(tmp_path))
    with config(tmp_path / job.name, "client") as content:
        streamer_in(content)["args"]["codex"] = "raw"
    with pytest.raises(Exception, match=r"unknown option 'codex'\. Did you mean 'codec'\?"):
        Builder().build_component(streamer_in(content))


@pytest.mark.parametrize("codec", ["raw", "mxfp4"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 1}, "site-1 speaks wire version 1 and the server speaks 4. Install the same release"),
        ({"roles": ["sender"]}, "site-1 has no TensorReceiver"),
        ({"roles": ["receiver"]}, "site-1 has no TensorSender"),
        ({"codec": "zstd"}, "site-1 has codec 'zstd' and the server has"),
        ({"tasks": ["train"]}, "Set it to the same value in both job configs"),
        ({"problem": "one component sets timeout"}, "on site-1, one component sets timeout"),
    ],
)
def test_each_mismatch_names_the_site_and_the_fix(codec, change, message):
    greeting = Greeting.of(Options(codec=codec), ["sender", "receiver"], None, 1 << 20)
    assert greeting.mismatch("the server", "site-1", greeting.fields) is None
    assert message in greeting.mismatch("the server", "site-1", {**greeting.fields, **change})
