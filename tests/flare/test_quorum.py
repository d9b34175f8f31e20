"""`QuorumFedAvg` and the roll call, in NVFlare's real server runner. The tests play the sites. No port is open."""

import time

import numpy as np
import pytest
import torch
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.shareable import make_reply
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.fuel.f3.message import Message
from nvflare.fuel.utils.config_service import ConfigService
from safetensors.numpy import load_file, save_file

from nvflare_tensor_stream import (
    DiskAggregator,
    QuorumFedAvg,
    SafetensorsPersistor,
    StreamingFedAvgRecipe,
    TensorStreamError,
)
from nvflare_tensor_stream.flare.job.workflow_facts import has_one_model
from nvflare_tensor_stream.flare.messages.envelope import FAILURE_KEY
from nvflare_tensor_stream.flare.streaming import roll_call
from nvflare_tensor_stream.flare.streaming.base import server_site
from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.journal import Closed, Ended, Failure, Gone, Transfer, Unused
from nvflare_tensor_stream.policy import presence
from nvflare_tensor_stream.policy.presence import Presence, PresenceReply
from nvflare_tensor_stream.reporting.summary import load_summary
from nvflare_tensor_stream.reporting.verdict import findings

from ..command import records, wait_until
from ..simulation import SITE, Simulation, arithmetic
from .runner import SITES, Runner


class Job(Runner):
    """The model starts at 0. Only its server has streaming components, and they stream no task."""

    def __init__(self, folder, workflow, meta, options):
        save_file({"w": np.zeros(2, np.float32)}, folder / "start.safetensors")
        persistor = SafetensorsPersistor(folder / "start.safetensors", exchange_format="numpy")
        super().__init__(folder, workflow, persistor, {"tasks": ["none"], **options}, meta)

    def fetch(self, *sites):
        """Returns the round of the last one's task."""

        def got(site):
            self.tasks[site] = self.runner.process_task_request(self.sites[site], self.context(site))
            return self.tasks[site][0] == "train"

        for site in sites:
            wait_until(lambda: got(site), 20)  # noqa: B023
        return FLModelUtils.from_shareable(self.tasks[sites[-1]][2]).current_round

    def send(self, site, value=None, told=None, **metrics):
        """Adds `value` to the model. Without one, the site has failed."""
        name, task_id, task = self.tasks[site]
        result = make_reply(ReturnCode.EXECUTION_EXCEPTION)
        if value is not None:
            weights = FLModelUtils.from_shareable(task).params["w"] + np.asarray(value, np.float32)
            result = FLModelUtils.to_shareable(FLModel(params={"w": weights}, metrics=metrics or None))
        result.set_cookie_jar(task.get_cookie_jar())
        (fl_ctx := self.context(site)).get_peer_context().set_prop(FAILURE_KEY, told, private=False)
        self.runner.process_submission(self.sites[site], name, task_id, result, fl_ctx)

    def end(self):
        """The saved model's first value, and why the job was stopped."""
        self.thread.join(20)
        assert not self.thread.is_alive()
        saved = self.folder / "app_server/FL_global_model.safetensors"
        fatal = [each.message for each in records(self.folder, Failure) if each.fatal]
        return float(load_file(saved)["w"][0]) if saved.exists() else None, next(iter(fatal), None)


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(kind=QuorumFedAvg, meta=None, options=None, **arguments):
        workflow = kind(**{"num_clients": 3, "num_rounds": 1, "task_check_period": 0.01, **arguments})
        jobs.append(Job(tmp_path, workflow, meta or {}, options or {}))
        return jobs[-1]

    yield start
    for job in jobs:
        job.abort()


AGGREGATORS = pytest.mark.parametrize("aggregator", [lambda: None, DiskAggregator], ids=["stock", "disk"])


@AGGREGATORS
def test_a_round_closes_on_its_quorum_and_a_late_result_is_never_added(start, aggregator):
    job = start(min_responses=2, num_rounds=2, aggregator=aggregator())
    job.fetch(*SITES)
    job.send("site-1", 1)
    job.send("site-2", 3)
    assert job.fetch("site-1", "site-2") == 1
    job.send("site-3", 1000)
    assert job.fetch("site-3") == 1
    job.send("site-3", 10)
    job.send("site-1", 20)
    assert job.end() == (2 + 15, None)
    closed = [(each.round, each.used, each.left_out) for each in records(job.folder, Closed)]
    assert closed == [(0, ["site-1", "site-2"], ["site-3"]), (1, ["site-1", "site-3"], ["site-2"])]


@pytest.mark.parametrize("bad", [None, [[1], [2], [3]]], ids=["an error", "a wrong shape"])
def test_only_a_result_that_is_used_counts_towards_the_quorum(start, bad):
    job = start(min_responses=2, aggregator=DiskAggregator())
    job.fetch(*SITES)
    job.send("site-1", bad)
    job.send("site-2", 2)
    time.sleep(0.5)
    job.send("site-3", 4)
    assert job.end() == (3, None)


def test_a_round_with_its_quorum_waits_for_the_others_as_long_as_it_is_told_to(start):
    job = start(min_responses=1, wait_time_after_min_received=3)
    job.fetch(*SITES)
    job.send("site-1", 1)
    time.sleep(0.5)
    job.send("site-2", 2)
    assert job.end() == (1.5, None)


def test_by_default_a_round_waits_for_every_site(start):
    job = start()
    job.fetch(*SITES)
    job.send("site-1", 1)
    job.send("site-2", 2)
    time.sleep(0.5)
    job.send("site-3", 6)
    assert job.end() == (3, None)


@AGGREGATORS
@pytest.mark.parametrize("quorum", [None, 2])
def test_a_round_that_times_out_below_its_quorum_fails_the_job_and_saves_nothing(start, aggregator, quorum, tmp_path):
    job = start(min_responses=quorum, round_timeout=1, aggregator=aggregator(), options={"resume": tmp_path / "kept"})
    job.fetch("site-1")
    job.send("site-1", 1)
    model, cause = job.end()
    assert model is None and not list((tmp_path / "kept").glob("round-*"))
    assert "round_timeout" in cause and "none from site-2, site-3" in cause


def test_a_round_that_times_out_with_its_quorum_is_used(start):
    job = start(min_responses=1, wait_time_after_min_received=1000, round_timeout=1.5)
    job.fetch("site-1")
    job.send("site-1", 1)
    assert job.end() == (1, None)


def test_a_round_that_can_no_longer_reach_its_quorum_fails_at_once(start):
    job = start(min_responses=2, ignore_result_error=True)
    job.fetch(*SITES)
    job.send("site-1")
    job.send("site-2")
    lack = "round 0 has 0 of the 2 results that it needs, and none from site-1, site-2, site-3"
    causes = (f"{site}: it returned EXECUTION_EXCEPTION; see its log" for site in SITES[:2])
    assert job.end() == (None, ". ".join([lack, *causes]))


@AGGREGATORS
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("kind", [QuorumFedAvg, FedAvg])
def test_by_default_a_round_fails_on_rejected_results_and_names_their_sites(start, aggregator, bad, kind, tmp_path):
    job = start(kind, aggregator=aggregator(), options={"resume": tmp_path / "kept"} if kind is FedAvg else {})
    job.fetch(*SITES)
    job.send("site-1", bad)
    time.sleep(0.1)
    job.send("site-2", 1)
    job.send("site-3", bad)
    model, cause = job.end()
    assert model is None and "1 of the 3 results that it needs, and none from site-1, site-3" in cause
    assert cause.count("its result was rejected: 'w' has a value that is not finite") == 2


@AGGREGATORS
@pytest.mark.parametrize("how", [{"min_responses": 2}, {"ignore_result_error": True}], ids=["quorum", "ignoring"])
@pytest.mark.parametrize("bad", [np.nan, None], ids=["NaN", "an error"])
def test_a_job_that_may_go_on_without_a_site_has_none_of_its_result(start, aggregator, how, bad):
    job = start(aggregator=aggregator(), **how)
    job.fetch(*SITES)
    for site, value in zip(SITES, (bad, 1, 3), strict=True):
        job.send(site, value)
    assert job.end() == (2, None)
    assert [(each.site, each.fatal) for each in records(job.folder, Failure)] == [("site-1", False)]


def test_a_job_that_allows_no_error_fails_on_one_despite_its_quorum(start):
    job = start(min_responses=2, ignore_result_error=False)
    job.fetch(*SITES)
    job.send("site-1")
    model, cause = job.end()
    assert model is None and "site-1: it returned EXECUTION_EXCEPTION" in cause


@pytest.mark.parametrize(
    ("metrics", "rounds", "words"),
    [({"eval_loss": 1.0, "acc": 0.5}, 1, "report only 'acc', 'eval_loss'"), ({}, 2, "do not all report metrics")],
)
def test_a_stop_condition_on_a_metric_that_no_site_reports_stops_the_job_with_its_model(start, metrics, rounds, words):
    job = start(stop_cond="loss < 0.1", num_rounds=2)
    for _ in range(rounds):
        job.fetch(*SITES)
        for site in SITES:
            job.send(site, 1, **metrics)
    model, cause = job.end()
    assert model == rounds and f"stop_cond needs the metric 'loss', and the sites {words}" in cause


def test_with_a_stop_condition_the_last_model_is_saved_in_every_round_and_the_best_beside_it(start):
    job = start(stop_cond="loss < 0.1", num_rounds=4)
    for metrics in ({}, {"loss": 1.0}, {"loss": 5.0}, {"other": 0.0}):
        job.fetch(*SITES)
        for site in SITES:
            job.send(site, 1, **metrics)
    assert job.end() == (4, None)
    assert load_file(job.folder / "app_server/best_FL_global_model.safetensors")["w"][0] == 1


@pytest.mark.parametrize(("full", "passing"), [(False, True), (True, False)], ids=["a site's error", "a full disk"])
def test_the_journal_says_whether_another_submission_could_get_past_a_failure(start, full, passing):
    job = start()
    job.fetch(*SITES)
    if full:
        server_site(job.context("site-1")).server.disk_failures["site-1"] = job.tasks["site-1"][1], "No space left"
    job.send("site-1", told="could not send its result")
    assert ("No space left" in job.end()[1]) == full
    assert [each.passing for each in records(job.folder, Failure) if each.fatal] == [passing]


def test_an_aborted_round_is_not_saved(start):
    job = start(min_responses=1, wait_time_after_min_received=1000)
    job.fetch("site-1")
    job.send("site-1", 1)
    job.runner.abort(job.context("site-1"))
    assert job.end() == (None, None)


@pytest.fixture
def restarted(monkeypatch):
    """The sites in this set have logged in anew, and do not have the job."""
    names = set()

    def ask(cell, addresses, timeout):
        def reply(site):
            headers = {"__token__": "new" if site in names else f"token of {site}"}
            return Message(headers, ["server"] if site in names else ["server", f"{site}.job"])

        return {site: reply(site) for site in addresses}

    monkeypatch.setattr(roll_call.presence, "ask_for_peers", ask)
    monkeypatch.setattr(roll_call, "_PAUSE_SECONDS", 0.02)
    monkeypatch.setattr(presence, "QUIET_SECONDS", 0.02)
    monkeypatch.setitem(ConfigService._var_values, "dead_client_check_lead_time", 0.001)
    return names


@pytest.mark.parametrize(
    ("kind", "meta", "words"),
    [
        (FedAvg, {}, "needs 3 of its sites"),
        (FedAvg, {"min_clients": 1, "mandatory_clients": ["site-2"]}, "mandatory_clients"),
        (QuorumFedAvg, {"min_clients": 1}, "of the 3 results that it needs"),
    ],
)
def test_a_job_that_needs_a_site_that_has_gone_fails_with_its_name(start, restarted, kind, meta, words):
    job = start(kind, meta)
    job.fetch(*SITES)
    job.send("site-1", 1)
    restarted.add("site-2")
    model, cause = job.end()
    assert model is None and "site-2 has gone: it was restarted" in cause and words in cause


def test_a_job_with_a_quorum_goes_on_without_such_a_site_and_samples_it_only_once_it_is_back(start, restarted):
    job = start(min_responses=2, wait_time_after_min_received=1000, num_rounds=3)
    job.fetch(*SITES)
    restarted.add("site-2")
    for round in range(3):
        sites = SITES if round == 2 else ("site-1", "site-3")
        assert job.fetch(*sites) == round
        if round == 1:
            restarted.clear()
            job.runner._handle_job_heartbeat("", None, job.context("site-2"))
        for site in sites:
            job.send(site, 1)
    assert job.end() == (3, None)
    assert [(len(each.used), each.left_out) for each in records(job.folder, Closed)] == [
        (2, ["site-2"]),
        (2, []),
        (3, []),
    ]
    assert [(each.site, each.reason) for each in records(job.folder, Gone)] == [("site-2", "it was restarted")]


@pytest.mark.parametrize(("last", "status"), [(1, "finished"), (None, "failed")])
def test_a_workflow_that_outlived_errors_has_failed_only_if_every_site_did(start, last, status):
    job = start(FedAvg, ignore_result_error=True)
    job.fetch(*SITES)
    for site, value in zip(SITES, (None, None, last), strict=True):
        job.send(site, value)
    assert (job.end()[1] or "").startswith("site-1: it returned") == (status == "failed")
    assert [each.status for each in records(job.folder, Ended)] == [status]


def test_nvflares_fedavg_goes_on_if_the_job_allows_it(start, restarted):
    job = start(FedAvg, {"min_clients": 2})
    job.fetch(*SITES)
    job.send("site-1", 1)
    job.send("site-3", 3)
    restarted.add("site-2")
    assert job.end() == (2, None)


@AGGREGATORS
def test_nvflares_fedavg_saves_nothing_of_a_round_whose_only_site_has_gone(start, restarted, aggregator, monkeypatch):
    monkeypatch.setattr(FedAvg, "sample_clients", lambda *_: ["site-2"])
    job = start(FedAvg, {"min_clients": 1}, aggregator=aggregator())
    restarted.add("site-2")
    model, cause = job.end()
    assert model is None and "site-2" in cause


THERE, ABSENT, NEW = PresenceReply(True, False), PresenceReply(False, False), PresenceReply(False, True)


@pytest.mark.parametrize(
    ("started", "answers", "reason"),
    [
        (True, [THERE] * 200, None),  # its trainer keeps the job's process too busy for a heartbeat
        (False, [ABSENT] * 200, None),  # its job is waiting in a queue
        (True, [None] * 33 + [THERE] + [None] * 33, None),  # two outages, each a little longer than the timeout
        (True, [ABSENT, ABSENT, THERE] * 5, None),
        (True, [None] * 35, "has not answered"),
        (True, [ABSENT] * 3, "job process has ended"),
        (False, [NEW] * 3, "restarted"),
        (True, [None] * 10 + [NEW], "restarted"),
    ],
)
def test_only_a_site_that_no_longer_runs_the_job_is_taken_for_gone(started, answers, reason):
    site = Presence(0.0, started)
    *earlier, last = (site.judge(answer, 10.0 * (number + 1), 300) for number, answer in enumerate(answers))
    assert not any(earlier) and (reason in last if reason else last is None)


def recipe(folder, **arguments):
    save_file({"w": arithmetic.noise("start").numpy()}, folder / "start.safetensors")
    arguments = {"min_clients": 3, "train_script": SITE / "late_trainer.py", **arguments}
    return StreamingFedAvgRecipe(model=folder / "start.safetensors", **arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"min_responses": 4}, "only 3 sites"),
        ({"min_responses": 0}, "at least 1"),
        ({"min_responses": "2"}, "whole number"),
        ({"min_responses": True}, "whole number"),
        ({"round_timeout": 0}, "above 0"),
        ({"round_timeout": float("nan")}, "above 0"),
        ({"min_responses": 2, "wait_time_after_min_received": -1}, "from 0 up"),
        ({"wait_time_after_min_received": 5}, "needs min_responses"),
        ({"aggregation_weights": {"site-1": -2}}, "numbers from 0 up"),
        ({"aggregation_weights": {"site-1": float("nan")}}, "numbers from 0 up"),
        ({"aggregation_weights": {"site-1": float("inf")}}, "numbers from 0 up"),
        ({"exclude_vars": "("}, "not a regular expression"),
        ({"num_rounds": 0}, "num_rounds must be a whole number of at least 1"),
        ({"num_rounds": -1}, "num_rounds must be a whole number of at least 1"),
        ({"num_rounds": 10**30}, "num_rounds must be a whole number of at most"),
        ({"num_rounds": True}, "num_rounds must be a whole number"),
        ({"stop_cond": "loss < 1", "patience": -1}, "patience must be"),
        ({"stop_cond": "loss < nan"}, "compares with NaN"),
    ],
)
def test_a_bad_setting_is_refused_as_the_job_is_built(tmp_path, arguments, words):
    with pytest.raises(TensorStreamError, match=words):
        QuorumFedAvg(num_clients=3, **arguments)
    with pytest.raises(TensorStreamError, match=words):
        recipe(tmp_path, **arguments)


@pytest.mark.parametrize(("optimizer", "eps"), [("adam", 0), ("adagrad", 0), ("adam", 1e-60)])
def test_an_optimizer_that_would_divide_by_zero_is_refused_as_the_job_is_built(tmp_path, optimizer, eps):
    with pytest.raises(TensorStreamError, match="eps in optimizer_args must be a number above 0"):
        recipe(tmp_path, optimizer=optimizer, optimizer_args={"eps": eps})


@pytest.mark.parametrize(
    ("metric", "lowest"),
    [
        *((name, True) for name in ("eval_notes_loss", "perplexity", "error_rate", "val/WER", "dice_loss", "hd95")),
        *((name, False) for name in ("accuracy", "val_mAP", "top5_acc", "eval_f1", "neg_mean_squared_error")),
        ("neg_log_likelihood", True),
    ],
)
def test_the_recipe_knows_which_way_a_metric_is_better(tmp_path, metric, lowest):
    assert recipe(tmp_path, key_metric=metric).key_metric_mode == ("min" if lowest else "max")


@pytest.mark.parametrize(
    "metric",
    [
        "score",
        "dice_distance",
        "1-dice",
        "error_detection_rate",
        "val_metric",
        "loss_reduction",
        "accuracy_gap",
        "recall_negative",
    ],
)
def test_where_it_cannot_know_it_asks(tmp_path, metric):
    with pytest.raises(TensorStreamError, match=r'Add key_metric_mode="min" or "max"'):
        recipe(tmp_path, key_metric=metric)
    assert recipe(tmp_path, key_metric=metric, key_metric_mode="min").key_metric_mode == "min"
    assert recipe(tmp_path, key_metric=metric, stop_cond=f"{metric} < 1").key_metric_mode == "min"


def test_sites_that_sat_out_can_catch_up_unless_a_subclass_runs_rounds_of_its_own():
    class Own(QuorumFedAvg):
        def run(self):
            pass

    assert has_one_model(QuorumFedAvg()) and not has_one_model(Own())


def test_the_mean_has_the_same_bits_in_whatever_order_results_come(tmp_path):
    from nvflare_tensor_stream.fold.mean import Mean
    from nvflare_tensor_stream.scratch.folder import Folder

    def mean(sites):
        total = Mean({"w": arithmetic.noise("start")}, Folder(tmp_path))
        for site in sites:
            total.add(total.check({"w": arithmetic.noise(site)}, bool, True, arithmetic.WEIGHTS[site]), site)
        return total.result(Output(None))["w"].clone()

    assert torch.equal(mean(SITES), mean(SITES[::-1]))


@pytest.mark.job
def test_a_late_site_catches_up_under_a_lossy_codec_and_the_model_is_the_mean_of_what_was_used(tmp_path):
    how = {"codec": "mxfp4", "min_responses": 2, "num_rounds": 6, "train_args": str(tmp_path), "round_timeout": 200}
    run = Simulation(recipe(tmp_path, **how), tmp_path, clients=3)
    used = [each.used for each in run.records(Closed)]
    assert used == [["site-1", "site-2"]] * 3 + [["site-1", "site-3"]] * 3, run.output[-3000:]
    steps = [arithmetic.mean_step(round, sites) for round, sites in enumerate(used)]
    model = torch.from_numpy(load_file(run.saved("FL_global_model.safetensors"))["w"])
    assert (model - arithmetic.noise("start") - sum(steps)).norm() < 0.15 * sum(steps).norm()
    uploads = {(each.site, each.round) for each in run.records(Transfer) if each.direction == "up"}
    unused = {(each.site, each.round) for each in run.records(Unused)}
    assert uploads - unused == {(site, round) for round, sites in enumerate(used) for site in sites}
    assert "3 of 6 rounds closed without a result from site-3." in findings(load_summary(run.workspace), [], None)
    assert not run.records(Failure)
