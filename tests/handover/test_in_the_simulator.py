"""Unchanged training scripts in processes of their own, in the real simulator."""

import importlib

import numpy as np
import pytest
import torch
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.job_config.api import FedJob
from nvflare.job_config.defs import FilterType
from nvflare.job_config.script_runner import FrameworkType, ScriptRunner
from nvflare.recipe.utils import set_per_site_config
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, enable_streaming, journal
from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.reporting import wording
from nvflare_tensor_stream.reporting.summary import load_summary

from .. import tiny_gpt2
from ..aggregation import jobs
from ..command import free_port
from ..ends import assert_same
from ..simulation import SITE, Simulation

pytestmark = pytest.mark.job

parts = importlib.import_module("handover_parts")
in_numpy = pytest.mark.xdist_group("numpy trainers")
MODEL_BYTES = sum(array.nbytes for array in parts.start().values())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """site-1's trainer lasts, site-2's cannot load our package, and site-3's is launched for each task."""
    job = FedJob("job", min_clients=3)
    job.to_server(parts.Rounds(persistor_id="", ignore_result_error=True))
    ways = {}, {"command": "python3 -I"}, {"launch_once": False, "script_args": "die"}
    for number, way in enumerate(ways, 1):
        site, script = f"site-{number}", str(SITE / "keeping_trainer.py")
        job.to(ScriptRunner(script, launch_external_process=True, framework=FrameworkType.NUMPY, **way), site)
        job.to(parts.Mark(), site, filter_type=FilterType.TASK_DATA, tasks=["train"])
        job.to(parts.Conceal(), site, filter_type=FilterType.TASK_RESULT, tasks=["train"])
        job.to(parts.FolderWatcher(), site)
    return Simulation(enable_streaming(job, "zstd"), tmp_path_factory.mktemp("numpy"), clients=3)


def seen(job, site, name):
    return [record.values[name] for record in job.records(journal.Metrics) if record.site == site]


@in_numpy
def test_every_site_returns_its_exact_result_after_both_filters(job):
    rounds = job.noted("rounds")
    assert [sorted(results) for _, results in rounds] == [
        ["site-1", "site-2", *["site-3"] * (round != 1)] for round in range(parts.ROUNDS)
    ]
    for model, results in rounds:
        for site, result in results.items():
            wanted = {"weight": model["weight"].copy(), "mark": model["mark"].copy()}
            wanted["mark"][0] = 5
            wanted = {name: array + np.float32(0.001 * int(site[-1])) for name, array in wanted.items()}
            wanted["weight"][:1000] = 0
            assert_same(result, wanted)
    uploads = [record.raw_bytes for record in job.records(journal.Transfer) if record.direction == "up"]
    assert set(uploads) == {MODEL_BYTES - 400}


@in_numpy
def test_a_trainer_gets_views_that_never_change_and_does_not_import_torch(job):
    assert min(seen(job, "site-1", "mapped") + seen(job, "site-3", "mapped")) >= MODEL_BYTES
    assert seen(job, "site-1", "changed") == seen(job, "site-1", "torch") == [0] * parts.ROUNDS


@in_numpy
def test_a_trainer_that_cannot_take_files_gets_nvflares_own_transfer(job):
    assert seen(job, "site-2", "mapped") == [0] * parts.ROUNDS
    ways = {(record.site, record.way) for record in job.records(journal.Handover)}
    assert ways == {("site-1", "files"), ("site-2", "nvflare"), ("site-3", "files")}
    assert job.log("site-2").count("cannot hand tensors to its trainer through files: it did not load") == 1
    assert job.log("site-1").count("handed over task train through files") == parts.ROUNDS
    lines = "\n".join(wording.details(load_summary(job.workspace)))
    assert "At site-1, site-3 the trainer's process got its tensors through files." in lines
    assert "At site-2 the trainer's process got its tensors by NVFlare's own transfer" in lines


@in_numpy
def test_a_killed_trainer_fails_only_its_task_and_leaves_no_file(job):
    assert [(record.site, record.round) for record in job.records(journal.Failure)] == [("site-3", 1)]
    during, after = job.noted("site-3 folder")[::2], job.noted("site-3 folder")[1::2]
    assert during[1] > 1.5 * MODEL_BYTES
    assert max(after[:3]) < 1.01 * MODEL_BYTES
    assert not list(job.workspace.rglob("tensor_stream_s*"))


@in_numpy
def test_the_report_counts_the_trainers_memory_and_shows_the_handover_apart(job):
    summary = load_summary(job.workspace)
    for site in summary.total.by_site().values():
        first = site.transfers[0].site_peak_bytes  # before any trainer was looked at
        assert 10 << 20 < site.trainer_peak_bytes < first
        assert site.site_peak_bytes >= first + 0.8 * site.trainer_peak_bytes
        assert min(record.seconds for record in site.handovers) > 0
    assert wording.sites_grid(summary).headers[-3:] == ["Memory", "Trainer", "Disk"]


def test_a_bf16_model_trains_in_a_recipes_default_exchange_format(tmp_path):
    """NumPy has no bf16, and the stock aggregator drops a result of arrays that follows one of tensors.

    site-2's trainer runs in the job process, and site-3's cannot load our package. Both train in fp32.
    """
    save_file(torch.nn.BatchNorm1d(4).bfloat16().state_dict(), tmp_path / "start.safetensors")
    recipe = FedAvgRecipe(
        min_clients=3,
        num_rounds=2,
        train_script=str(SITE / "bf16_trainer.py"),
        train_args="bfloat16",
        launch_external_process=True,
        model_persistor=SafetensorsPersistor(tmp_path / "start.safetensors"),
    )
    inside, apart = (
        {**way, "train_args": "float32"} for way in ({"launch_external_process": False}, {"command": "python3 -I"})
    )
    set_per_site_config(recipe, {"site-1": {}, "site-2": inside, "site-3": apart})
    simulation = Simulation(enable_streaming(recipe), tmp_path, clients=3)
    assert not simulation.records(journal.Failure)
    final = load_file(simulation.saved("FL_global_model.safetensors"))
    assert final["weight"].tolist() == [1 + 2 * (1 + 4 + 16) / 3] * 4
    assert main(["check", str(simulation.job)]) == 0


def frameworks(tmp_path, start, rounds, **options):
    job = FedJob("job", min_clients=2)
    job.to_server(FedAvg(num_clients=2, num_rounds=rounds, aggregator=DiskAggregator()))
    job.to_server(SafetensorsPersistor(start), id="persistor")
    torchrun = (
        f"python3 -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    )
    for site, framework, command in (("site-1", "hugging_face", torchrun), ("site-2", "lightning", "python3")):
        script, how = str(SITE / "framework_trainer.py"), {"server_expected_format": "pytorch", "command": command}
        job.to(ScriptRunner(script, f"{framework} {tmp_path}", launch_external_process=True, **how), site)
    return Simulation(enable_streaming(job, **options), tmp_path, HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")


def test_in_a_resumed_job_every_rank_of_either_goes_on_with_its_schedule(tmp_path):
    start = tiny_gpt2.build(tmp_path / "start")
    jobs.run(tmp_path, start, jobs.adding(0.001), num_rounds=3, resume=tmp_path / "run")
    simulation = frameworks(tmp_path, start, 4, resume=tmp_path / "run")
    assert [record.round for record in simulation.records(journal.Kept)] == [3], simulation.output[-6000:]
    places = [torch.load(tmp_path / f"{n}-place.pt") for n in ("hugging_face-0", "hugging_face-1", "lightning-0")]
    assert places == [(0.0025, 3), (0.0025, 3), (0.0125, 3)]


def test_the_hugging_face_trainer_under_torchrun_and_lightning(tmp_path):
    """The widest layers get files of their own, and the head is tied to the embedding."""
    simulation = frameworks(tmp_path, start := tiny_gpt2.build(tmp_path / "start", width=256), 2)
    final = load_file(simulation.saved("FL_global_model.safetensors"))
    assert [record.way for record in simulation.records(journal.Handover)] == ["files"] * 4
    assert int((tmp_path / "mapped-1.txt").read_text()) >= 4, "the other rank maps the widest layers too"
    assert (tmp_path / "wrapper.txt").read_text() == "DistributedDataParallel", "although it evaluates first"

    # Each has its weights before and after its one step of each round.
    first, second, lit = (torch.load(tmp_path / f"{n}.pt") for n in ("hugging_face-0", "hugging_face-1", "lightning-0"))
    assert_same(first, second)
    assert_same(first[::2], lit[::2])
    for name, tensor in load_file(start / "model.safetensors").items():
        assert torch.equal(first[0][name], tensor)
        for after, mean in ((1, first[2][name]), (3, final[name])):
            # The Trainer weighs its result by samples, 8 on each rank, and Lightning by steps.
            torch.testing.assert_close(mean, (16 * first[after][name] + lit[after][name]) / 17)
    assert not torch.equal(final["transformer.wte.weight"], first[0]["transformer.wte.weight"])
