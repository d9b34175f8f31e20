"""Real jobs whose trainers run under torchrun."""

import os
import shlex
import subprocess

import psutil
import pytest
import torch
from nvflare.fuel.utils import fobs
from nvflare.recipe import set_per_site_config
from nvflare.recipe.utils import add_cross_site_evaluation
from safetensors.torch import load_file

from nvflare_tensor_stream import StreamingFedAvgRecipe, journal

from .. import tiny_gpt2
from ..command import free_port, records
from ..gpu import on_a_gpu
from ..hub import revision
from ..simulation import SITE, Simulation, config
from ..test_docs import ROOT
from ..test_tutorial import follow

import sharding  # isort: skip

pytestmark = pytest.mark.job
TORCHRUN = "python3 -m torch.distributed.run --local-addr 127.0.0.1"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def ranks(count, *arguments):
    return {"command": f"{TORCHRUN} --standalone --nproc-per-node {count}", "train_args": " ".join(arguments)}


def two_nodes(tmp_path, *arguments):
    """The second has two ranks. It has nothing of NVFlare's, and an empty disk in place of the working folders."""
    private = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("this machine gives no mount namespace")
    node = f"{TORCHRUN} --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    hidden = f'mount -t tmpfs none {tmp_path / "working"} && exec {node} --node-rank 1 --nproc-per-node 2 "$@"'
    bare = "env -i PATH=$PATH OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo"
    script = tmp_path / f"{'-'.join(arguments)}.sh"
    second = f'{bare} {shlex.join([*private, "sh", "-c", hidden, "sh"])} "$@" >{script}.log 2>&1'
    script.write_text(f'{second} &\n{node} --node-rank 0 "$@"\nwait\n')
    return {"command": f"sh {script}", "train_args": " ".join(arguments)}


def recipe_for(tmp_path, sites, **arguments):
    torch.manual_seed(0)
    (tmp_path / "working").mkdir()
    arguments |= {"launch_external_process": True, "folder": tmp_path / "working", "shutdown_timeout": 30}
    recipe = StreamingFedAvgRecipe(
        model=sharding.Net(), min_clients=len(sites), train_script=SITE / "sharding.py", key_metric="loss", **arguments
    )
    set_per_site_config(recipe, {f"site-{number}": site for number, site in enumerate(sites, 1)})
    return recipe


def unsharded(sites, rounds):
    """Returns the model of one process that takes each site's batches in turn, and the sites' last results."""
    torch.manual_seed(0)
    mean, weights = sharding.Net().state_dict(), range(1, sites + 1)
    for _ in range(rounds):
        results = []
        for site in weights:
            (model := sharding.Net()).load_state_dict(mean)
            sharding.step(model, site)
            results.append(model.state_dict())
        mean = {
            name: (sum(site * it[name].double() for site, it in enumerate(results, 1)) / sum(weights)).to(first.dtype)
            for name, first in mean.items()
        }
    return dict(mean), results


def test_every_layout_gives_the_model_of_one_process(tmp_path):
    sites = [
        ranks(4, "cpu", "meta", "hybrid", "fsdp_and_tp", "tp", "ddp"),
        two_nodes(tmp_path, "cpu", "fsdp", "ddp", "tp", "meta", "columns"),
        ranks(2, "cpu", "ddp", "columns", "fsdp") | {"params_transfer_type": "DIFF"},
    ]
    add_cross_site_evaluation(recipe := recipe_for(tmp_path, sites, num_rounds=5))

    def note_results(job):
        with config(job, "client", "app_site-1") as content:
            noting = {"path": "sharding.Noting", "args": {"path": str(tmp_path / "filtered.pt")}}
            content["task_result_filters"] = [{"tasks": ["train"], "filters": [noting]}]

    job = Simulation(recipe, tmp_path, clients=3, edit=note_results, **LOOPBACK)
    assert not job.records(journal.Failure), job.output[-8000:]
    mean, results = unsharded(3, 5)
    torch.testing.assert_close(job.model(), mean)
    torch.testing.assert_close(torch.load(tmp_path / "filtered.pt"), dict(results[0]))
    assert {each.way for each in job.records(journal.Handover)} == {"files"} and not job.records(journal.SiteModel)
    logs = [job.log(f"site-{number}") for number in (1, 2, 3)] + [next(tmp_path.glob("*.sh.log")).read_text()]
    assert [log.count("has seen the end") for log in logs] == [4, 1, 2, 2]

    from nvflare.app_common.decomposers import common_decomposers, numpy_decomposers
    from nvflare.app_opt.pt.decomposers import TensorDecomposer

    common_decomposers.register(), numpy_decomposers.register(), fobs.register(TensorDecomposer)
    for site in (1, 2):
        submitted = fobs.loadf(job.run_folder / f"cross_site_val/model_shareables/site-{site}")
        torch.testing.assert_close(dict(submitted.data), dict(results[site - 1]))


def test_a_rank_that_fails_is_named_and_leaves_nothing_behind(tmp_path):
    sites = [ranks(2, "fail", how) for how in ("raises", "dies", "sends_a_shard", "sends_alone")]
    sites += [two_nodes(tmp_path, "fail", how) for how in ("raises", "is_killed")]
    recipe = recipe_for(tmp_path, sites, min_responses=1, codec="mxfp4")
    job = Simulation(recipe, tmp_path, clients=len(sites), **LOOPBACK)
    causes = {each.site: each.message for each in job.records(journal.Failure)}
    assert causes["site-1"] == "on rank 1, KeyError; see its log", job.output[-8000:]
    assert causes["site-2"] == "on rank 1, the process ended (rc=-9)"
    assert "it is a DTensor" in causes["site-3"] and "call receive(model) and send(model, ...)" in causes["site-3"]
    assert "rank 0 called client.send while rank 1 called client.receive" in causes["site-4"]
    assert causes["site-5"] == "RankError: rank 2 failed with KeyError"
    assert causes["site-6"] in ("RankError: rank 2 has gone", "RankError: rank 1 has gone")  # torchrun ends both
    assert "heartbeat timed out" not in job.log("site-3"), "rank 0 ends by itself"
    assert not [path for path in (tmp_path / "working").rglob("*") if path.is_file()]
    left = (each.info for each in psutil.process_iter(["cwd", "cmdline"]))
    assert not [each for each in left if str(each["cwd"]).startswith(str(tmp_path))]


@pytest.mark.xdist_group("transformers")
def test_the_guides_job(tmp_path):
    start = tiny_gpt2.build(revision(tmp_path / "hub", "distilbert/distilgpt2"))
    follow(ROOT / "docs/trainers.md", tmp_path, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1", **LOOPBACK)
    results = tmp_path / "workspace/fedavg/server/simulate_job"
    first, second = (each.values["loss"] for each in records(results, journal.Metrics))
    before, after = (load_file(folder / "model.safetensors") for folder in (start, results / "app_server/model"))
    assert second < first and all(0 < (after[name] - it).abs().max() < 3e-4 for name, it in before.items())


@on_a_gpu
def test_with_nccl(tmp_path):
    count = min(torch.cuda.device_count(), 2)
    recipe = recipe_for(tmp_path, [ranks(count, "cuda", "meta", "fsdp", "tp", "ddp", "columns")], num_rounds=5)
    torch.testing.assert_close(
        Simulation(recipe, tmp_path, clients=1, **LOOPBACK).model(), unsharded(1, 5)[0], atol=1e-4, rtol=1e-4
    )
