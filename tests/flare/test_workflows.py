"""NVFlare's workflows in the real simulator, checked by their numbers."""

import itertools
import json
import re
from collections import defaultdict

import pytest
import torch
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_common.shareablegenerators import FullModelShareableGenerator
from nvflare.app_common.widgets.validation_json_generator import ValidationJsonGenerator
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.app_common.workflows.cyclic_ctl import CyclicController
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_common.workflows.scaffold import Scaffold
from nvflare.app_common.workflows.scatter_and_gather import ScatterAndGather
from nvflare.app_opt.pt.fedopt_ctl import FedOpt
from nvflare.app_opt.pt.file_model_locator import PTFileModelLocator
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.app_opt.pt.recipes.swarm import SwarmLearningRecipe
from nvflare.job_config.api import FedJob
from nvflare.job_config.defs import FilterType
from nvflare.job_config.script_runner import ScriptRunner

from nvflare_tensor_stream import enable_streaming, journal
from nvflare_tensor_stream.reporting import verdict
from nvflare_tensor_stream.reporting.summary import load_summary

from ..ends import Federation, assert_same
from ..simulation import SITE, Simulation, arithmetic, parts
from ..site.awkward import NO_TENSORS, awkward_payload

pytestmark = pytest.mark.job

SITES = list(arithmetic.WEIGHTS)
CODECS = [pytest.param(codec, marks=pytest.mark.xdist_group(f"workflows-{codec}")) for codec in ("raw", "mxfp4")]
MODEL_BYTES = 2 * 4 * arithmetic.SIZE


def assert_trained(got, start, change, codec):
    error = (got - start - change).norm() / change.norm()
    assert error < 1e-4 if codec == "raw" else 1e-4 < error < 0.12


def fedavg_change(rounds, sites=SITES):
    return sum(arithmetic.mean_step(round, sites) for round in range(rounds))


@pytest.fixture(scope="module", params=CODECS)
def chain(request, tmp_path_factory):
    """One job that runs the workflows one after another, each on a model of its own."""
    folder, job = tmp_path_factory.mktemp("chain"), FedJob("chain", min_clients=3)

    def add(name, workflow, **arguments):
        names = {"global_model_file_name": f"{name}.pt"}
        persistor = job.to_server(PTFileModelPersistor(model=arithmetic.Net(name), **names), id=f"{name}_persistor")
        controller = workflow(persistor_id=persistor, task_check_period=0.05, **arguments)
        if workflow is FedOpt:
            controller.device = "cpu"  # it keeps a torch.device, which NVFlare cannot export
        job.to_server(controller, id=name)

    generator = {"shareable_generator_id": job.to_server(FullModelShareableGenerator(), id="generator")}
    aggregator = job.to_server(InTimeAccumulateWeightedAggregator(), id="aggregator")
    add("differences", FedAvg, num_rounds=2)
    add("sampled", FedAvg, num_rounds=4, num_clients=2)
    add("gathered", ScatterAndGather, num_rounds=2, min_clients=3, aggregator_id=aggregator, **generator)
    add("cyclic", CyclicController, num_rounds=2, order=SITES, task_assignment_timeout=120, **generator)
    add("scaffold", Scaffold, num_rounds=2)
    add(
        "optimised",
        FedOpt,
        num_rounds=2,
        source_model=job.to_server(arithmetic.Net("optimised"), id="source_model"),
        optimizer_args={"path": "torch.optim.SGD", "args": {"lr": 0.5, "momentum": 0.5}, "config_type": "dict"},
        lr_scheduler_args={"path": "torch.optim.lr_scheduler.StepLR", "args": {"step_size": 9}, "config_type": "dict"},
    )
    add("shifted", FedAvg, num_rounds=2)
    add("private", FedAvg, num_rounds=1)
    add("full", FedAvg, num_rounds=3)
    locator = job.to_server(PTFileModelLocator("full_persistor"), id="locator")
    job.to_server(CrossSiteModelEval(model_locator_id=locator, task_check_period=0.05), id="evaluation")
    job.to_server(parts.Echoes(), id="echo")
    job.to_server(ValidationJsonGenerator())
    job.to_server(parts.Recorder())
    job.to_server(parts.Shift("shifted"), filter_type=FilterType.TASK_DATA, tasks=["train"])
    job.to_clients(parts.Echo(), tasks=["echo"])
    job.to_clients(ScriptRunner(str(SITE / "trainer.py")), tasks=["train", "validate", "submit_model"])
    job.to_clients(parts.Withhold(), filter_type=FilterType.TASK_RESULT, tasks=["train"])
    simulation = Simulation(enable_streaming(job, request.param), folder, clients=3)
    simulation.codec = request.param
    return simulation


def check(chain, name, change):
    model, _ = chain.noted(name)
    assert_trained(model[name], arithmetic.noise(name), change, chain.codec)
    torch.testing.assert_close(model[f"{name}_frozen"], arithmetic.noise(name, "frozen"), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("name", "rounds"), [("full", 3), ("differences", 2), ("gathered", 2)])
def test_fedavg_and_scatter_and_gather(chain, name, rounds):
    check(chain, name, fedavg_change(rounds))


def test_sampling(chain):
    _, answers = chain.noted("sampled")
    assert len(answers) == 8
    check(chain, "sampled", sum(arithmetic.mean_step(n, [site for m, site in answers if m == n]) for n in range(4)))


def test_cyclic(chain):
    check(chain, "cyclic", sum(arithmetic.step(site, round) for site in SITES for round in range(2)))


def test_scaffold(chain):
    check(chain, "scaffold", fedavg_change(2) + arithmetic.mean_step("control", SITES))


def test_fedopt(chain):
    model = torch.load(chain.run_folder / "app_server" / "optimised.pt")["model"]
    change = 0.5 * (1.5 * arithmetic.mean_step(0, SITES) + arithmetic.mean_step(1, SITES))
    assert_trained(model["optimised"], arithmetic.noise("optimised"), change, chain.codec)


def test_a_per_site_server_filter(chain):
    model, _ = chain.noted("shifted")
    assert (model["shifted"] - arithmetic.noise("shifted") - 2 - fedavg_change(2)).norm() < (
        {"raw": 1e-3, "mxfp4": 0.15}[chain.codec] * fedavg_change(2).norm()
    )


def test_nothing_leaves_before_the_privacy_filter(chain):
    model, _ = chain.noted("private")
    start = arithmetic.noise("private")
    clipped = sum(
        weight * (start + arithmetic.step(site, 0)).clip(-1, 1) for site, weight in arithmetic.WEIGHTS.items()
    )
    assert list(model) == ["private"]
    error = (model["private"] - clipped / 7).norm() / (clipped / 7 - start).norm()
    assert error < (1e-4 if chain.codec == "raw" else 0.01)  # a step that large goes in mxint8
    uploads = [record for record in chain.records(journal.Transfer) if record.direction == "up"]
    assert sum(record.raw_bytes == MODEL_BYTES // 2 for record in uploads) == 3
    assert not [m for m in chain.records(journal.Metrics) if m.values["accuracy"] == float(start.double().sum())]


def test_cross_site_evaluation_is_exact(chain):
    results = json.loads((chain.run_folder / "cross_site_val" / "cross_val_results.json").read_text())
    final = float(chain.noted("full")[0]["full"].double().sum())
    assert results["site-1"] == results["site-2"] == results["site-3"]
    assert results["site-1"]["SRV_full.pt"]["accuracy"] == final
    steps = {site: float(arithmetic.step(site, 2).double().sum()) for site in SITES}
    received = [results["site-1"][site]["accuracy"] - steps[site] for site in SITES]
    assert received == pytest.approx([received[0]] * 3, abs=1e-3)
    others = [record for record in chain.records(journal.Transfer) if record.task in ("validate", "submit_model")]
    assert len(others) == 15
    assert all(record.wire_bytes < 0.55 * MODEL_BYTES and record.error == 0 for record in others)


def test_any_payload_and_tasks_without_tensors(chain):
    assert_same(chain.noted("echoes"), [awkward_payload(), NO_TENSORS])
    assert [record.direction for record in chain.records(journal.Transfer) if record.task == "echo"] == ["down", "up"]


def test_the_job_ends_cleanly_and_logs_a_line_for_each_transfer(chain):
    assert [record.status for record in chain.records(journal.Ended)] == ["finished"]
    assert not chain.records(journal.Failure)
    assert not list(chain.workspace.rglob("tensor_stream_s*"))
    lines = re.findall(
        r" - (server|site-\d) (?:to|from) \S+, task \w+: .* of tensors, .* sent in .* retries", chain.output
    )
    assert lines.count("server") == len(lines) / 2 == len(chain.records(journal.Transfer))


def test_one_thread_for_several_clients(tmp_path):
    """A site's process ends after each task, so what it has of the last round comes from its files."""
    recipe = FedAvgRecipe(model=arithmetic.Net(), min_clients=2, num_rounds=2, train_script=str(SITE / "trainer.py"))
    simulation = Simulation(enable_streaming(recipe, "mxfp4"), tmp_path, threads=1)
    assert_trained(simulation.model()["plain"], arithmetic.noise("plain"), fedavg_change(2, SITES[:2]), "mxfp4")
    later = [record for record in simulation.records(journal.Transfer) if record.round == 1]
    assert len(later) == 4
    assert all(record.wire_bytes < 0.12 * MODEL_BYTES for record in later)


def test_with_the_raw_codec_too_a_site_that_starts_anew_for_each_task_gets_no_frozen_tensor_again(tmp_path):
    federation, model = Federation(tmp_path), dict(arithmetic.Net().state_dict())
    for round in range(2):
        mean = 0
        for site in SITES[:2]:
            task = federation.fetch(site, model, audience=SITES[:2], round=round)
            result = task.submit({**task.model, "plain": task.model["plain"] + arithmetic.step(site, round)})
            mean += arithmetic.WEIGHTS[site] * result["plain"] / 3
        model = {**result, "plain": mean}
    assert_trained(model["plain"], arithmetic.noise("plain"), fedavg_change(2, SITES[:2]), "raw")
    assert [meter.wire_bytes < 0.56 * MODEL_BYTES for meter in federation.meters[4:]] == [True] * 4


def test_compact_with_sampling(tmp_path):
    rounds, job = 11, FedJob("compact", min_clients=3)
    persistor = job.to_server(PTFileModelPersistor(model=arithmetic.Net()), id="persistor")
    job.to_server(FedAvg(num_clients=2, num_rounds=rounds, persistor_id=persistor))
    job.to_clients(ScriptRunner(str(SITE / "trainer.py")))
    simulation = Simulation(enable_streaming(job, "compact", bits=1.6), tmp_path, clients=3)
    transfers, first, sampled = simulation.records(journal.Transfer), {}, defaultdict(set)
    for each in transfers:
        first.setdefault(each.site, each.round)
        sampled[each.round].add(each.site)
    change = sum(arithmetic.mean_step(round, sampled[round]) for round in range(rounds))
    assert 0.01 < (simulation.model()["plain"] - arithmetic.noise("plain") - change).norm() / change.norm() < 0.6

    for each in (each for each in transfers if each.direction == "up"):
        assert 1.6 < 8 * each.wire_bytes / arithmetic.SIZE < 1.2 * 1.6 + 0.3
    back = [each for each in transfers if each.direction == "down" and each.round > first[each.site]]
    missed = [each for each in back if each.site not in sampled[each.round - 1]]
    assert all(each.fallbacks.get("catch_up") for each in missed)
    assert not any(each.fallbacks.get("no_base") for each in back)


def test_swarm_keeps_working_and_stays_exact(tmp_path):
    swarm = SwarmLearningRecipe("swarm", arithmetic.Net(), 2, str(SITE / "trainer.py"), min_clients=2)
    with pytest.warns(UserWarning, match="the models of SwarmServerController are not streamed"):
        enable_streaming(swarm, "mxfp4")
    simulation = Simulation(swarm, tmp_path)
    assert simulation.log("server").count("are not streamed") == 2  # as it starts, and as it ends
    models = [torch.load(path)["model"] for path in simulation.workspace.glob("site-*/*/*/FL_global_model.pt")]
    assert len(models) == 2, simulation.output[-4000:]
    # On a busy machine NVFlare's gatherer can close a round just before it adds the last result, which then counts in
    # that site's next aggregation.
    averaged = {}
    for log in map(simulation.log, SITES[:2]):
        accepted = iter(re.findall(r"Contribution from (\S+) ACCEPTED by the aggregator at round (\d)", log))
        for count, round in re.findall(r"aggregating (\d) update\(s\) at round (\d)", log):
            averaged[int(round)] = [(site, int(at)) for site, at in itertools.islice(accepted, int(count))]
    changes = [0]
    for results in (averaged[0], averaged[1]):
        total = sum(arithmetic.WEIGHTS[site] * (changes[at] + arithmetic.step(site, at)) for site, at in results)
        changes.append(total / sum(arithmetic.WEIGHTS[site] for site, _ in results))
    for model in models:
        assert_trained(model["plain"], arithmetic.noise("plain"), changes[-1], "raw")
    assert not simulation.records(journal.Transfer)
    (finding,) = verdict.findings(load_summary(simulation.workspace), [], None)
    assert finding.startswith("The models of SwarmServerController are not streamed: in swarm learning")
