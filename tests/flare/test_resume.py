"""A job that is submitted again ends as one that never stopped."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from nvflare.app_common.filters import SVTPrivacy
from nvflare.app_common.np.np_model_persistor import NPModelPersistor
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.app_opt.pt.recipes.fedopt import FedOptRecipe
from nvflare.app_opt.pt.recipes.scaffold import ScaffoldRecipe
from nvflare.private.fed.simulator.simulator_server import SimulatorServerEngine
from nvflare.recipe.utils import add_cross_site_evaluation
from safetensors.torch import save_file

from nvflare_tensor_stream import DiskAggregator, QuorumFedAvg, SafetensorsPersistor, enable_streaming
from nvflare_tensor_stream.checkpoint.resume_folder import RunFolder
from nvflare_tensor_stream.journal import HISTORY_NAME, Aborting, Ended, Failure
from nvflare_tensor_stream.reporting.summary import load_summary
from nvflare_tensor_stream.submission import SERVER_KILLED, Note
from nvflare_tensor_stream.system import mounts

from ..command import snapshot
from ..ends import assert_same
from ..simulation import SITE, arithmetic
from .fedavg import Crash, Job

NESTEROV = {"optimizer": "sgd", "optimizer_args": {"lr": 0.7, "momentum": 0.9, "nesterov": True}}
LOSSES = [9, 5, 3, 4, 6, 7, 2, 1]


def net(seed=0, width=4):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width))


def trainer(crash_in=None, abort_in=None, returned=lambda name, round: True):
    def train(site, task, job):
        round, number = task.current_round, int(site[-1])
        if site == "site-2" and round == crash_in:
            raise Crash
        if round == abort_in:
            job.abort()
        # The rate follows a schedule over the whole run.
        rate = 0.1 * number * (1 - (round - task.start_round) / task.total_rounds)
        params = {
            name: value + 1 if "num_batches" in name else value + rate * (number - value)
            for name, value in task.params.items()
            if returned(name, round)
        }
        return params, {"loss": LOSSES[round]}

    return train


@pytest.fixture
def submit(tmp_path):
    numbers, checkpoint = itertools.count(), tmp_path / "start.safetensors"
    save_file(net().state_dict(), checkpoint)
    persistors = {
        "ours": lambda: SafetensorsPersistor(checkpoint),
        "ours, arrays": lambda: SafetensorsPersistor(checkpoint, "numpy"),
        "stock": lambda: PTFileModelPersistor(model=net(), allow_numpy_conversion=False),
        "stock, arrays": lambda: PTFileModelPersistor(model=net()),
        "numpy": lambda: NPModelPersistor(model=[1.0, 2.0]),
    }

    def submit(train=None, persistor="ours", disk=None, resume=tmp_path / "run", num_rounds=6, **arguments):
        persistor = persistors[persistor]() if isinstance(persistor, str) else persistor
        arguments |= {"num_rounds": num_rounds, "aggregator": None if disk is None else DiskAggregator(**disk)}
        if arguments.get("stop_cond") and not resume:  # NVFlare's own FedAvg would save only on an improvement
            arguments["workflow"] = QuorumFedAvg
        return Job(tmp_path / str(next(numbers)), resume, persistor, train or trainer(), **arguments).run()

    return submit


def assert_ends_alike(job, whole):
    assert not job.panics and not whole.panics and whole.saved()
    assert_same(job.saved(), whole.saved())


@pytest.mark.slow
@pytest.mark.parametrize("persistor", ["ours", "ours, arrays", "stock", "stock, arrays", "numpy"])
@pytest.mark.parametrize("disk", [None, {}, NESTEROV, {"optimizer": "adam"}], ids=["stock", "mean", "nesterov", "adam"])
def test_a_run_with_crashes_and_an_abort_ends_as_one_without(submit, persistor, disk):
    trainers = [trainer(crash_in=0), trainer(crash_in=2), trainer(crash_in=2), trainer(abort_in=3), trainer()]
    jobs = [submit(train, persistor, disk) for train in trainers]
    assert [job.rounds for job in jobs] == [[0], [0, 1, 2], [2], [2, 3], [3, 4, 5]]
    assert {task[1:] for job in jobs for task in job.tasks} == {(0, 6)}
    assert_ends_alike(jobs[-1], submit(None, persistor, disk, resume=None))


@pytest.mark.parametrize("persistor", ["ours", "stock"])
@pytest.mark.parametrize("disk", [None, NESTEROV], ids=["stock", "nesterov"])
def test_the_best_model_and_the_patience_are_kept(submit, persistor, disk):
    job = {"persistor": persistor, "disk": disk, "stop_cond": "loss < 0", "patience": 3, "num_rounds": 8}
    submit(trainer(crash_in=4), **job)
    resumed, whole = submit(**job), submit(**job, resume=None)
    assert (resumed.rounds, whole.rounds, len(whole.saved())) == ([4, 5], [0, 1, 2, 3, 4, 5], 2)
    assert_ends_alike(resumed, whole)
    assert "met its stop condition in round 5" in submit(**job).panics[0]


@pytest.mark.parametrize(("persistor", "disk"), [("ours", {}), ("ours", None), ("stock", None), ("numpy", None)])
def test_every_second_rounds_model_is_kept_and_outlives_crashes(submit, tmp_path, persistor, disk):
    for train in (trainer(crash_in=3), trainer(crash_in=5)):
        submit(train, persistor, disk, keep_every=2, num_rounds=7)
    saved = submit(None, persistor, disk, keep_every=2, num_rounds=7).saved()
    (last,) = (name for name in saved if not name.startswith(("round_", "best_")))
    assert {name for name in saved if name.startswith("round_")} == {f"round_{n}_{last}" for n in (1, 3, 5)}
    for round in (1, 3, 5):
        cut_short = submit(trainer(crash_in=round + 1), persistor, disk, resume=None, num_rounds=7, keep_every=99)
        assert_same(saved[f"round_{round}_{last}"], cut_short.saved()[last])
    assert len(list((tmp_path / "run").glob("round-[135].*"))) in (3, 4)  # each once, and perhaps the best model


def test_a_kept_model_may_be_deleted_from_the_resume_folder(submit, tmp_path):
    submit(trainer(crash_in=5), keep_every=1)
    (tmp_path / "run/round-0.model.safetensors").unlink()
    resumed = submit(keep_every=1)
    assert not resumed.panics and [name[6] for name in resumed.saved() if name.startswith("round_")] == list("12345")


def test_kept_models_stay_when_the_run_goes_on_without_keep_every(submit):
    submit(trainer(crash_in=3), keep_every=1)
    assert [name[:7] for name in submit().saved() if name.startswith("round_")] == ["round_0", "round_1", "round_2"]


@pytest.mark.parametrize("persistor", ["ours", "stock"])
def test_tensors_that_the_sites_stopped_returning_keep_their_values(submit, persistor):
    def returned(name, round):
        return name == "0.bias" or (name == "0.weight" and round < 1)

    job = {"stop_cond": "loss < 0", "num_rounds": 8}
    submit(trainer(crash_in=4, returned=returned), persistor, **job)
    again = PTFileModelPersistor(model=net(seed=1), allow_numpy_conversion=False) if persistor == "stock" else persistor
    resumed = submit(trainer(returned=returned), again, **job)
    assert_ends_alike(resumed, submit(trainer(returned=returned), persistor, resume=None, **job))


def test_a_finished_run_is_refused_until_it_is_given_more_rounds(submit, tmp_path):
    assert submit(start_round=2, num_rounds=3).rounds == [2, 3, 4]
    before, again = snapshot(tmp_path / "run"), submit(start_round=2, num_rounds=3)
    assert f"finished with round 4, and its last model is {tmp_path}/run/round-4.model.safetensors" in again.panics[0]
    assert (again.rounds, snapshot(tmp_path / "run")) == ([], before)
    assert submit(start_round=2, num_rounds=5).rounds == [5, 6]


def test_a_job_that_died_after_its_last_round_only_hands_over_its_models(submit, tmp_path):
    whole = submit(disk=NESTEROV)
    folder = RunFolder(tmp_path / "run")
    folder.note(finished=False)
    folder.close()
    again = submit(disk=NESTEROV)
    assert again.rounds == []
    assert_ends_alike(again, whole)


@pytest.mark.parametrize("persistor", ["ours", "stock"])
@pytest.mark.parametrize("disk", [None, NESTEROV], ids=["stock", "nesterov"])
@pytest.mark.parametrize("stop_cond", [None, "loss < 0"])
def test_writing_over_any_of_a_jobs_models_leaves_the_folder_as_it_is(submit, tmp_path, persistor, disk, stop_cond):
    for _ in range(2):  # the second job starts out with the first one's models
        job = submit(trainer(crash_in=4), persistor, disk, stop_cond=stop_cond)
        before = snapshot(tmp_path / "run")
        for path in job.app.glob("*FL_global_model.*"):
            with path.open("r+b") as file:
                file.write(b"other")
        assert snapshot(tmp_path / "run") == before
        assert not job.panics


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_can_open_the_folder(submit, tmp_path, exists):
    if exists:
        (tmp_path / "run").mkdir(0o755)
    submit(disk=NESTEROV)
    assert {path.stat().st_mode & 0o77 for path in (tmp_path / "run", *(tmp_path / "run").glob("r*"))} == {0}


@pytest.mark.parametrize(
    "name", ["round-3.notes.txt", "round-3.plots/loss.png", "round-4.model.safetensors", "round-0.model.safetensors"]
)
def test_the_users_own_files_in_the_folder_are_left_alone(submit, tmp_path, name):
    submit(trainer(crash_in=3))
    (path := tmp_path / "run" / name).parent.mkdir(exist_ok=True)
    path.write_text("mine")
    assert_ends_alike(submit(), submit(resume=None))
    assert path.read_text() == "mine"


@pytest.mark.parametrize("persistor", ["ours", "stock"])
@pytest.mark.parametrize("meta", [{"name": "other"}, {"study": "other"}])
def test_a_folder_belongs_to_one_job(submit, tmp_path, persistor, meta):
    submit(trainer(crash_in=3), persistor)
    before, job = snapshot(tmp_path / "run"), submit(None, persistor, meta=meta)
    assert "belongs to the job 'job' of the study 'default', and this is " in job.panics[0]
    assert (job.rounds, snapshot(tmp_path / "run")) == ([], before)


def test_a_job_of_the_same_name_with_another_model_of_the_same_shapes_is_refused(submit, tmp_path):
    class Other(torch.nn.Sequential):
        pass

    others = {"numpy": NPModelPersistor(model=[5.0, 6.0]), "stock, arrays": PTFileModelPersistor(model=Other(*net()))}
    for name, other in others.items():
        submit(trainer(crash_in=3), name, resume=tmp_path / name)
        assert (
            "it started from another class, or from other values"
            in submit(None, other, resume=tmp_path / name).panics[0]
        )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"stop_cond": "loss < 0", "patience": 2}, {"stop_cond": "loss < 0", "patience": 5}),
        ({"stop_cond": "loss < 4"}, {"stop_cond": "loss < 1.5"}),
        ({"stop_cond": "loss < 0", "patience": 2}, {}),
    ],
)
def test_a_run_that_stopped_early_goes_on_once_its_condition_no_longer_holds(submit, first, second):
    stopped = submit(num_rounds=8, **first)
    assert "To train it further, raise patience or change stop_cond" in submit(num_rounds=8, **first).panics[0]
    resumed = submit(num_rounds=8, **second)
    assert stopped.rounds + resumed.rounds == list(range(8))
    assert_ends_alike(resumed, submit(num_rounds=8, resume=None, **second))


def test_another_jobs_folder_is_refused_and_left_as_it_is(submit, tmp_path):
    submit(trainer(crash_in=3), disk=NESTEROV)
    before = snapshot(tmp_path / "run")
    for name, model in (("wider", net(width=5)), ("other", net(seed=1))):
        save_file(model.state_dict(), tmp_path / name)
    for arguments, message in [
        ({"persistor": SafetensorsPersistor(tmp_path / "wider")}, "another model: its tensors have other names"),
        ({"persistor": SafetensorsPersistor(tmp_path / "other")}, "another model: it started from other weights"),
        ({"disk": {"optimizer": "adam"}}, "optimizer sgd (momentum_buffer), and this job has adam"),
        ({"disk": None}, "and this job has none"),
        ({"num_rounds": 2}, "has finished round 2, and this job has rounds 0 to 1"),
    ]:
        job = submit(**{"disk": NESTEROV, **arguments})
        assert message in job.panics[0]
        assert (job.rounds, snapshot(tmp_path / "run")) == ([], before)
    (tmp_path / "run/round-2.optimizer.safetensors").write_bytes(b"")
    job = submit(disk=NESTEROV)
    assert "is damaged" in job.panics[0] and not job.rounds


def test_a_filter_on_the_server_that_keeps_a_count_is_refused(submit, tmp_path):
    submit(trainer(crash_in=3))
    job = Job(tmp_path / "again", tmp_path / "run", SafetensorsPersistor(tmp_path / "start.safetensors"), trainer())
    job.result_filters["train/in"] = [SVTPrivacy()]
    assert "the filter SVTPrivacy adds to its privacy budget" in job.run().panics[0] and not job.rounds


def test_a_second_job_on_the_folder_is_refused_and_the_first_goes_on(submit):
    others, train = [], trainer()

    def submit_another(site, task, job):
        others.append(submit())
        return train(site, task, job)

    assert_ends_alike(submit(submit_another, num_rounds=2), submit(resume=None, num_rounds=2))
    assert len(others) == 4
    assert all("another job is using" in job.panics[0] and not job.rounds for job in others)


def test_a_round_that_cannot_be_kept_stops_the_job(submit, tmp_path):
    def spoil(site, task, job):
        if (site, task.current_round) == ("site-1", 1):
            shutil.rmtree(tmp_path / "run")
            (tmp_path / "run").touch()
        return trainer()(site, task, job)

    job = submit(spoil)
    assert job.rounds == [0, 1]
    assert f"cannot use the folder {tmp_path}/run" in job.panics[0]


def test_a_folder_that_nvflare_would_delete_is_refused(submit, tmp_path):
    assert "NVFlare would delete" in submit(resume=tmp_path / "0/job/run").panics[0]


def test_a_folder_that_the_next_simulation_would_delete_is_refused(tmp_path):
    class Simulated(Job, SimulatorServerEngine):
        pass

    save_file(net().state_dict(), tmp_path / "start.safetensors")
    persistor, resume = SafetensorsPersistor(tmp_path / "start.safetensors"), tmp_path / "workspace/run"
    job = Simulated(tmp_path / "workspace/server", resume, persistor, trainer(), num_rounds=1).run()
    assert f"NVFlare would delete {resume}" in job.panics[0]
    assert not job.rounds and not resume.exists()


@pytest.mark.parametrize(
    ("root", "volume", "words"),
    [
        ("overlay", None, "on the container's own disk"),
        ("ext4", ("tmpfs", "/"), "in memory"),
        ("overlay", ("ext4", "/var/lib/kubelet/pods/7/volumes/kubernetes.io~empty-dir/work"), "container's own disk"),
        ("overlay", ("nfs4", "/"), None),
    ],
)
def test_a_folder_that_would_go_with_the_jobs_container_is_refused(submit, tmp_path, monkeypatch, root, volume, words):
    listed = [
        ("/", root, "/"),
        (f"{tmp_path}/0", "ext4", "/jobs"),
        *([(f"{tmp_path}/a\\040run", *volume)] if volume else []),
    ]
    lines = (f"1 0 8:1 {source} {point} rw shared:1 - {kind} /dev/sda rw" for point, kind, source in listed)
    (tmp_path / "mountinfo").write_text("\n".join(lines))
    monkeypatch.setattr(mounts, "MOUNTS", tmp_path / "mountinfo")
    job = submit(resume=tmp_path / "a run", num_rounds=1)
    assert (words in job.panics[0] and not job.rounds) if words else (job.rounds, job.panics) == ([0], [])


@pytest.mark.parametrize("ending", [[Aborting(1.0)], [Ended(1.0, "aborted")], []])
def test_a_job_that_submit_took_for_killed_does_not_go_on_if_it_was_aborted(submit, ending):
    killed = submit(trainer(crash_in=2))
    for record in ending:
        killed.journal.add(record)
    again = submit(meta=Note("files", SERVER_KILLED).added_to({}))
    assert ("was aborted" in again.panics[0] and submit().rounds[0] == 2) if ending else again.rounds[0] == 2


def test_a_model_that_no_checkpoint_can_hold_is_refused_before_any_round(submit):
    persistor = NPModelPersistor()
    persistor._get_initial_model_as_numpy = lambda: np.array(["text"])
    job = submit(persistor=persistor)
    assert "cannot save 'numpy_key'" in job.panics[0] and not job.rounds


def test_only_a_job_whose_state_is_known_is_built(tmp_path, monkeypatch):
    class Stateful(DiskAggregator):
        pass

    monkeypatch.chdir(tmp_path)
    job = {"name": "job", "min_clients": 2, "model": arithmetic.Net(), "train_script": str(SITE / "trainer.py")}
    for recipe, message in [
        (ScaffoldRecipe(**job), "the workflow Scaffold"),
        (FedOptRecipe(**job), "ScatterAndGather.*For a server optimizer, use FedAvg with DiskAggregator"),
        (FedAvgRecipe(**job, aggregator=Stateful()), "the aggregator Stateful"),
    ]:
        with pytest.raises(ValueError, match=f"resume cannot restore the state of .*{message}"):
            enable_streaming(recipe, resume="run")
    add_cross_site_evaluation(recipe := FedAvgRecipe(**job))
    enable_streaming(recipe, resume="run").export("out")
    server, client = ((tmp_path / f"out/job/app/config/config_fed_{s}.json").read_text() for s in ("server", "client"))
    assert f'"resume": {json.dumps(str(tmp_path / "run"))}' in server and '"resume"' not in client


def test_the_report_says_where_a_run_resumed_and_why(submit, tmp_path):
    submit(trainer(crash_in=0))
    submit(trainer(crash_in=2)).journal.add(Failure(1.0, "server", "", None, "site-2: out of memory", True))
    submit(trainer(crash_in=3)).journal.add(Ended(1.0, "aborted"))
    with (tmp_path / "run" / HISTORY_NAME).open("a") as history:
        history.write('{"version": 1, "kind": "cut sh')
    submit(trainer(crash_in=4))
    (last := submit(meta=Note("files", "the server was restarted").added_to({}))).journal.add(Ended(1.0, "finished"))
    summary = load_summary(last.app.parent)
    assert (summary.status, summary.failures, [each.round for each in summary.resumes]) == (
        "finished",
        [],
        [0, 2, 3, 4],
    )
    for resume, words in zip(summary.resumes, ("died", "out of memory", "aborted", "was restarted"), strict=True):
        assert words in resume.why


def test_another_job_learns_nothing_of_one_that_kept_no_round(submit):
    submit(trainer(crash_in=0))
    other = submit(meta={"name": "other"})
    assert other.rounds == list(range(6)) and not (other.app.parent / HISTORY_NAME).exists()
    assert submit(num_rounds=7, meta={"name": "other"}).app.with_name(HISTORY_NAME).read_text().count("started") == 1


def test_submit_gets_the_models_of_a_finished_run_again_but_only_for_the_same_files(submit):
    first = submit(meta=Note("files").added_to({}))
    assert "finished with round 5" in submit(meta=Note("other files").added_to({})).panics[0]
    again = submit(meta=Note("files").added_to({}))
    assert (again.rounds, again.panics) == ([], [])
    assert_ends_alike(again, first)
