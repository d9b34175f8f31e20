"""A real federation whose server is killed in the middle of a job, which is then submitted again."""

import re
import uuid
import zipfile

import pytest
import torch
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from safetensors.torch import load_file, save_file

from benchmarks.driven import DrivenFederation
from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor, StreamingFedAvgRecipe, enable_streaming
from nvflare_tensor_stream.cli.processes.children import Processes
from nvflare_tensor_stream.journal import Transfer
from nvflare_tensor_stream.reporting.summary import load_summary

from ..command import Command, free_port, kill_servers_job, records, wait_until
from ..simulation import SITE, arithmetic

pytestmark = pytest.mark.job

SITES, NESTEROV = ["site-1", "site-2"], {"lr": 0.7, "momentum": 0.9, "nesterov": True}
CODECS, ROUNDS, KILLED_IN = ("raw", "mxfp4"), 6, 3
START = {"trained": arithmetic.noise("start"), "frozen": arithmetic.noise("frozen").repeat(10)}


def export(folder, codec):
    save_file(START, folder / "start.safetensors")
    recipe = FedAvgRecipe(
        name="job",
        min_clients=2,
        num_rounds=ROUNDS,
        train_script=str(SITE / "held_trainer.py"),
        train_args=f"{KILLED_IN} {folder / 'held'}",
        aggregator=DiskAggregator(optimizer="sgd", optimizer_args=NESTEROV),
        model_persistor=SafetensorsPersistor(folder / "start.safetensors"),
    )
    enable_streaming(recipe, codec, resume=folder / "run", cache=True).export(str(folder))
    return folder / "job"


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    root = tmp_path_factory.mktemp("resume")
    with pytest.MonkeyPatch.context() as patch, Processes(root / "nvflare.log") as processes:
        patch.setenv("XDG_CACHE_HOME", str(root))
        federation = DrivenFederation(root / "federation", SITES, free_port(), processes)
        federation.start()
        yield federation


@pytest.fixture(scope="module")
def resumed(federation):
    root = federation.folder.parent
    for codec in CODECS:
        (root / codec).mkdir()
    jobs = {codec: export(root / codec, codec) for codec in CODECS}
    first = {codec: federation.submit(job) for codec, job in jobs.items()}
    for codec, job_id in first.items():
        wait_until((root / codec / "held").exists, 300)
        kill_servers_job(None, job_id)
        (root / codec / "held").write_text("released")
    for codec, job_id in first.items():
        assert federation.wait(job_id) != "FINISHED:COMPLETED"
        assert [path.name for path in (root / codec / "run").glob("*.model.*")] == ["round-2.model.safetensors"]
    for codec, job_id in {codec: federation.submit(job) for codec, job in jobs.items()}.items():
        assert federation.wait(job_id) == "FINISHED:COMPLETED", f"see {root / 'nvflare.log'}"
        federation.download(job_id, root / codec / "result")
    return root


def optimized(start, updates):
    weights = start.clone()
    optimizer = torch.optim.SGD([weights], **NESTEROV)
    for update in updates:
        weights.grad = -update
        optimizer.step()
    return weights


def mxfp4_error(update_norm):
    """MXFP4 loses 11.2% of each update, and momentum carries that on as it does the update."""
    reach = optimized(torch.zeros(ROUNDS), torch.eye(ROUNDS))  # of each round's update, in the last model
    return 0.12 * update_norm * reach.norm()


@pytest.mark.xdist_group("resume")
@pytest.mark.parametrize("codec", CODECS)
def test_the_job_ends_with_the_model_of_a_run_that_never_stopped(resumed, codec):
    model = load_file(resumed / codec / "result/workspace/app_server/FL_global_model.safetensors")
    updates = [arithmetic.mean_step(round, SITES) for round in range(ROUNDS)]
    most = 1e-4 * updates[0].norm() if codec == "raw" else mxfp4_error(updates[0].norm())
    assert (model["trained"] - optimized(START["trained"], updates)).norm() < most
    assert torch.equal(model["frozen"], START["frozen"])


@pytest.mark.xdist_group("resume")
@pytest.mark.parametrize("codec", CODECS)
def test_it_runs_only_the_rounds_that_remain_and_sends_no_frozen_tensor(resumed, codec):
    transfers = records(resumed / codec / "result/workspace", Transfer)
    assert {transfer.round for transfer in transfers} == {3, 4, 5}
    assert all(transfer.wire_bytes < 1.1 * START["trained"].nbytes for transfer in transfers if transfer.round == 3)


@pytest.mark.xdist_group("resume")
def test_its_report_covers_the_whole_run(resumed):
    summary = load_summary(resumed / "raw/result")
    assert summary.status == "finished" and [len(each.timings) for each in summary.rounds.values()] == [1] * ROUNDS
    (resume,) = summary.resumes
    assert resume.round == KILLED_IN and "server's job process died" in resume.why


@pytest.mark.xdist_group("resume")
def test_one_terminal_submits_a_second_follows_a_third_stops_and_the_first_finishes_the_run(federation, tmp_path):
    def submit(*flags):
        return Command("submit", job, "--startup-kit", federation.admin_kit, "--keep-every", 2, *flags, cwd=tmp_path)

    def has(folder, kind):
        return any(f'"kind": "{kind}"' in file.read_text() for file in folder.rglob("*.jsonl"))

    job, workspace = export(tmp_path, "raw"), tmp_path / "workspace/job-submit"
    with submit() as first:
        wait_until((tmp_path / "held").exists, 300)
        with submit("--follow") as second:
            wait_until(lambda: has(workspace, "kept"))
            assert load_summary(workspace).status == "running"
            with submit("--stop") as third:
                wait_until(lambda: has(tmp_path / "run", "stoprequest") or third.process.poll() is not None)
                (tmp_path / "held").write_text("released")
                ended = [each.finish() for each in (first, second, third)]
    assert [each.status for each in ended] == [0, 0, 0], [each.err for each in ended]
    assert all("round 2 " in each.out for each in ended) and "Submitted" not in second.out + third.out
    assert all(
        f"stopped the job after round {KILLED_IN}" in each.out and "Model: " in each.out for each in (first, third)
    )

    assert submit().finish().status == 0
    updates = [arithmetic.mean_step(round, SITES) for round in range(ROUNDS)]
    for prefix, rounds in (("", ROUNDS), ("round_1_", 2), ("round_3_", 4)):
        model = load_file(workspace / f"result/workspace/app_server/{prefix}FL_global_model.safetensors")
        assert (model["trained"] - optimized(START["trained"], updates[:rounds])).norm() < 1e-4 * updates[0].norm()


READING = """\
import sys

import nvflare.client as flare

flare.init()
while flare.is_running():
    task = flare.receive()
    if task.current_round == 0:
        is_private = True
    if (flare.get_site_name(), task.current_round) >= ("site-2", 1):
        float(open(sys.argv[1]).read())
    flare.send(flare.FLModel(params={name: each + 1 for name, each in task.params.items()}))
"""


@pytest.fixture(scope="module")
def failed(federation, tmp_path_factory):
    """In round 1, site-2's trainer raises an error that quotes its data. `submit` then submits the job again."""
    folder, marked = tmp_path_factory.mktemp("failed"), f"patient {uuid.uuid4().hex}"
    (data := tmp_path_factory.mktemp("data") / "rows.csv").write_text(marked)
    (folder / "reading.py").write_text(READING)
    save_file({"w": torch.zeros(2)}, folder / "start.safetensors")
    script = {"train_script": folder / "reading.py", "train_args": str(data), "launch_external_process": True}
    how = {"name": "reading", "min_clients": 2, "num_rounds": 3, "resume": folder / "run", **script}
    StreamingFedAvgRecipe(model=folder / "start.safetensors", **how).export(str(folder))
    command = Command("submit", "reading", "--startup-kit", federation.admin_kit, cwd=folder).finish()
    return command, folder, marked


def holds(path, text):
    if not zipfile.is_zipfile(path):
        return text.encode() in path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return any(text.encode() in archive.read(name) for name in archive.namelist())


@pytest.mark.xdist_group("resume")
def test_a_trainers_error_text_is_in_no_file_but_its_own_sites(federation, failed):
    command, folder, marked = failed
    assert "ended: site-2: ValueError; see its log" in command.out and command.out.count("Submitted as job") == 2
    files = (path for root in (federation.folder, folder) for path in root.rglob("*") if path.is_file())
    holders = [path for path in files if holds(path, marked)]
    assert holders and all(path.is_relative_to(federation.kits["site-2"]) for path in holders), holders
    assert marked not in command.out + command.err


@pytest.mark.xdist_group("resume")
def test_a_script_that_sets_up_in_round_0_is_not_resumed(failed):
    command, folder, _ = failed
    assert command.status == 1 and re.search(
        r"line 8 of \S*reading.py chooses code for round 0 and no later one", command.err
    )
    assert not records(folder / "workspace/reading-submit/result/workspace", Transfer)
