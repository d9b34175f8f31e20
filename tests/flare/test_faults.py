"""Faults and misconfiguration in the real simulator."""

import pytest
import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.job_config.api import FedJob

from nvflare_tensor_stream import enable_streaming, journal
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.wire.greeting import Greeting

from ..simulation import SITE, Simulation, arithmetic, config, mishaps

pytestmark = pytest.mark.job

CODECS = [pytest.param(codec, marks=pytest.mark.xdist_group(f"faults-{codec}")) for codec in ("raw", "mxfp4")]


@pytest.fixture(scope="module", params=CODECS)
def unlucky(request, tmp_path_factory):
    job = FedJob("unlucky", min_clients=2)
    job.to_server(mishaps.Mishaps())
    job.to_clients(mishaps.Unlucky())
    enable_streaming(job, request.param, timeout=4, chunk_bytes=16 << 10, window=2, train_tasks=["*"])
    simulation = Simulation(job, tmp_path_factory.mktemp("unlucky"), clients=3)
    simulation.tolerance = {"raw": 0, "mxfp4": 0.15 / 16}[request.param]
    return simulation


def assert_right(unlucky, task, sites):
    for site in sites:
        error = unlucky.noted("outcomes")[task][site] - (mishaps.model(task)["w"] + mishaps.CHANGE)
        assert error.square().mean().sqrt() <= unlucky.tolerance


def failure(unlucky, task):
    (record,) = [record for record in unlucky.records(journal.Failure) if record.task == task]
    assert record.site == "site-1"
    return record.message


def test_lost_and_corrupt_chunks_are_mended(unlucky):
    assert_right(unlucky, "lossy", ["site-1", "site-2", "site-3"])
    transfers = [
        record for record in unlucky.records(journal.Transfer) if (record.task, record.site) == ("lossy", "site-1")
    ]
    assert [record.retries > 2 for record in transfers] == [True, True]


@pytest.mark.parametrize(
    ("task", "code", "message"),
    [
        ("raises", "EXECUTION_EXCEPTION", "it returned EXECUTION_EXCEPTION"),
        ("no_download", "TASK_DATA_FILTER_ERROR", "site-1 could not receive task no_download: no progress for 4 s"),
        ("no_upload", "EXECUTION_RESULT_ERROR", "site-1 could not send its result of task no_upload: no progress"),
        ("uncarriable", "EXECUTION_RESULT_ERROR", "cannot carry 'w': it is a sparse tensor"),
    ],
)
def test_a_failure_costs_only_that_sites_result(unlucky, task, code, message):
    assert unlucky.noted("outcomes")[task]["site-1"] == code
    assert message in failure(unlucky, task)
    assert_right(unlucky, task, ["site-2", "site-3"])
    assert task == "raises" or (message in unlucky.log("server") and message in unlucky.log("site-1"))


def test_the_executor_does_not_run_on_a_failed_download(unlucky):
    assert "no_download" not in unlucky.noted("executed-site-1")
    assert "no_download" in unlucky.noted("executed-site-2")


@pytest.mark.parametrize("task", ["late", "killed"])
def test_a_late_or_killed_site_delays_nobody(unlucky, task):
    assert sorted(unlucky.noted("outcomes")[task]) == ["site-2", "site-3"]
    assert_right(unlucky, task, ["site-2", "site-3"])
    assert task in unlucky.noted("executed-site-1")
    assert_right(unlucky, "recovered", ["site-1", "site-2", "site-3"])


def test_an_abort_stops_the_transfer_and_leaves_no_files(unlucky):
    assert "could not receive task aborted: the job was aborted" in unlucky.log("site-2")
    assert "aborted" not in unlucky.noted("executed-site-2")
    assert [record.status for record in unlucky.records(journal.Ended)] == ["aborted"]
    assert {path.parent.name for path in unlucky.workspace.rglob("tensor_stream_s*")} == {"site-1"}  # it was killed


def ours(content):
    return next(component for component in content["components"] if component["id"] == "tensor_stream")


def remove(content):
    content["components"].remove(ours(content))


def add_stock_streamer(content):
    content["components"].append({"id": "stock", "path": "nvflare.app_opt.tensor_stream.client.TensorClientStreamer"})


def misspell(content):
    ours(content)["args"]["codex"] = "raw"


@pytest.mark.parametrize(
    ("codec", "side", "mistake", "message"),
    [
        ("raw", "client", remove, "site-1 has no streaming components, but the server has. Add TensorSender"),
        ("mxfp4", "server", remove, "the server has no streaming components, but site-1 has. Add TensorSender"),
        (
            "mxfp4",
            "client",
            add_stock_streamer,
            "on site-1, NVFlare's own tensor streamers are enabled as well; remove",
        ),
        ("raw", "client", misspell, "unknown option 'codex'. Did you mean 'codec'?"),
    ],
)
def test_misconfiguration_fails_in_the_first_round(tmp_path, codec, side, mistake, message):
    def edit(job):
        with config(job, side) as content:
            mistake(content)

    script = str(SITE / "trainer.py")
    recipe = FedAvgRecipe(model=arithmetic.Net(), min_clients=1, num_rounds=2, train_script=script)
    simulation = Simulation(enable_streaming(recipe, codec), tmp_path, clients=1, edit=edit)
    assert any(message in line and "site-1" in line for line in simulation.output.splitlines()), simulation.output
    assert "Aggregated 1/1" not in simulation.output
    assert simulation.output.count("Processing error from Task Data Filters") <= 1
    for path in simulation.workspace.rglob("FL_global_model.pt"):
        assert torch.equal(torch.load(path)["model"]["plain"], arithmetic.noise("plain"))


@pytest.mark.parametrize("codec", ["raw", "mxfp4"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 1}, "site-1 speaks wire version 1 and the server speaks 2. Install the same release"),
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
