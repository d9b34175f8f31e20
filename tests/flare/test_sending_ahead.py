"""The next model goes ahead to the sites that would be sent it, and to no other, and changes no bit."""

import math

import pytest
import torch
from nvflare.apis.fl_component import FLComponent
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from nvflare_tensor_stream import QuorumFedAvg, TensorStreamError
from nvflare_tensor_stream.reporting import wording
from nvflare_tensor_stream.reporting.summary import load_summary

from ..command import wait_until
from ..ends import assert_same, moved, random_model
from .runner import SITES
from .streamed_rounds import Rounds, Unchanging

FILTER = {"train/out": [Unchanging()]}, {}


def model_of(dtype=torch.float32):
    """Has a tensor of several pieces, small ones, integers, one that is frozen and two that are equal."""
    model = random_model(dtype=dtype, count=3) | {"large": random_model(1, dtype, 1, 700_000)["w0"].view(1000, 700)}
    model |= {"bias": torch.ones(5, dtype=dtype), "count": torch.tensor([7]), "frozen": model["w0"].flip(0)}
    return model | {"twin": model["w1"].clone()}


def train(site, round, model):
    trained = moved(model, 10 * round + int(site[-1]), 0.01, only=["w0", "w1", "w2", "large", "bias"])
    return {"params": trained | {"twin": trained["w1"], "count": model["count"] + 3}, "steps": int(site[-1])}


def differences(site, round, model):
    how = train(site, round, model)
    return how | {"params": {name: how["params"][name] - model[name] for name in model}, "kind": "DIFF"}


@pytest.mark.parametrize(
    ("codec", "dtype", "server", "train"),
    [
        *((codec, torch.float32, {}, train) for codec in ("lossless", "raw", "zstd", "mxfp4", "compact")),
        *((codec, torch.bfloat16, {}, train) for codec in ("lossless", "compact")),
        ("lossless", torch.float32, {"optimizer": "adam", "parameters": ["w*", "large"]}, train),
        ("mxfp4", torch.bfloat16, {"optimizer": "sgd", "parameters": ["w*", "large"]}, train),
        ("lossless", torch.float32, {"aggregation_weights": {"site-1": 0, "site-2": 5}, "exclude_vars": "w2"}, train),
        ("mxfp4", torch.float32, {}, differences),
    ],
)
def test_the_model_has_the_same_bits_with_it_and_without(tmp_path, codec, dtype, server, train):
    """A quorum turns it off. With a long wait, every site is still in the mean."""
    ahead, after = (
        Rounds(
            tmp_path / str(len(quorum)), model_of(dtype), {"codec": codec}, server=server, num_rounds=4, **quorum
        ).play(train)
        for quorum in ({}, {"min_responses": 2, "wait_time_after_min_received": 60})
    )
    assert_same(ahead.saved, after.saved)
    assert_same(ahead.trained_on, after.trained_on)
    assert (ahead.failure, ahead.why_not, after.bytes_ahead.total()) == (None, {}, 0)
    for site in SITES:
        early, late = ahead.downloads[site, 3], after.downloads[site, 3]
        assert early.wire_bytes - early.ahead_bytes < 10_000 < early.ahead_bytes < late.wire_bytes + 50_000
        assert ahead.bytes_ahead[site, 3] == 0, "the last round's model is sent to nobody"


def test_the_start_of_a_tensor_goes_ahead_while_its_end_is_still_to_be_uploaded(tmp_path):
    job, sent = Rounds(tmp_path, model := random_model(count=1, size=2_000_000), {"codec": "raw"}), []

    def stall(deliver, request):
        sent.append(len(request))
        if len(request) > 10_000 and sum(sent) > 0.6 * model["w0"].nbytes:
            wait_until(lambda: job.bytes_ahead["site-3", 0] > 0.3 * model["w0"].nbytes, 15)
        return deliver(request)

    for site in job.sampled(0):
        trained = moved(job.fetch(site), int(site[-1]))
        job.faults = stall if site == "site-3" else None
        job.upload(site, trained)
    job.close()
    assert sum(sent) > model["w0"].nbytes


class OwnUpdate(QuorumFedAvg):
    def update_model(self, model, mean):
        return super().update_model(model, mean)


class OwnSample(QuorumFedAvg):
    def sample_clients(self, num_clients=None):
        return list(SITES)


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"filters": FILTER}, "the server has a filter"),
        ({"filters": ({}, {"train/in": [Unchanging()]})}, "the server has a filter"),
        ({"min_responses": 2, "wait_time_after_min_received": 60}, "min_responses lets a round go on without"),
        ({"ignore_result_error": True}, "ignore_result_error lets a round go on without"),
        ({"kind": OwnUpdate}, "the workflow has an update_model of its own"),
        ({"kind": OwnSample}, "the workflow has a sample_clients of its own"),
        ({"options": {"train_tasks": ["fit"]}}, "is not among the options"),
    ],
)
def test_nothing_goes_ahead_where_it_might_not_be_sent_and_the_report_says_why(tmp_path, how, why):
    job = Rounds(tmp_path, model_of(), **how).play(train)
    assert (job.failure, job.bytes_ahead.total()) == (None, 0)
    summary = load_summary(job.folder)
    assert why in summary.to_json()["rounds"][0]["not_ahead"]
    assert any("Sending ahead was off in every round" in line and why in line for line in wording.details(summary))


def test_only_the_sites_of_the_next_round_are_sent_its_model(tmp_path):
    job = Rounds(tmp_path, model_of(), num_clients=2, num_rounds=8).play(train)
    stayed = {(site, round) for site, round in job.trained_on if (site, round + 1) in job.trained_on}
    assert set(+job.bytes_ahead) == stayed < set(job.trained_on)


@pytest.mark.parametrize(("losses", "patience"), [((0.9, 0.5, 0.05), None), ((0.9, 0.5, 0.6), 1)])
def test_a_round_that_stops_the_run_sends_nothing_ahead(tmp_path, losses, patience):
    job = Rounds(tmp_path, model_of(), num_rounds=9, stop_cond="loss < 0.1", patience=patience)
    job.play(lambda site, round, model: train(site, round, model) | {"metrics": {"loss": losses[round]}}, range(3))
    assert {round for _, round in +job.bytes_ahead} == {0, 1}
    assert (job.failure, list(job.why_not)) == (None, [2])


class Listener(FLComponent):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes

    def handle_event(self, event_type, fl_ctx):
        if event_type == AppEventType.AFTER_AGGREGATION and self.changes:
            mean = fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT)
            mean.params = moved(dict(mean.params), 5, only=["large"])


@pytest.mark.parametrize(("changes", "rounds"), [(False, {1, 2}), (True, set())])
def test_a_component_that_adds_noise_to_the_mean_is_not_gone_around(tmp_path, changes, rounds):
    job = Rounds(tmp_path, model_of(), components=[Listener(changes)], num_rounds=4).play(train)
    assert (job.failure, {round for _, round in +job.bytes_ahead}) == (None, rounds)


@pytest.mark.parametrize("codec", ["lossless", "mxfp4"])
def test_a_result_that_is_rejected_late_fails_the_round_and_resume_does_it_again(tmp_path, codec):
    def spoiled(site, round, model):
        result = train(site, round, model)
        if (site, round) == ("site-2", 1):
            result["params"]["w2"][-1] = math.nan
        return result

    options = {"codec": codec, "resume": str(tmp_path / "resume")}
    failed = Rounds(tmp_path / "first", model_of(), options).play(spoiled, range(2))
    assert "site-2" in failed.failure and "w2" in failed.failure and failed.bytes_ahead["site-1", 1]
    resumed = Rounds(tmp_path / "second", model_of(), options).play(train, range(1, 3))
    unbroken = Rounds(tmp_path / "unbroken", model_of(), {"codec": codec}).play(train)
    torch.testing.assert_close(resumed.saved, unbroken.saved, rtol=0, atol=0 if codec == "lossless" else 0.02)


def least_that_fits(folder, codec, owner):
    """Returns, to within 3%, the least `max_disk_bytes` with which a job of that codec and no overlap finishes."""
    low, high = 1 << 20, 40 << 20
    while high > 1.03 * low:
        middle = round(math.sqrt(low * high))
        quorum = {"min_responses": 2, "wait_time_after_min_received": 60}
        fits = finishes(folder / str(middle), codec, owner, middle, **quorum)
        low, high = (low, middle) if fits else (middle, high)
    return high


def finishes(folder, codec, owner, limit, **loop):
    job = Rounds(folder, model_of(), {"codec": codec, "max_disk_bytes": limit if owner == "server" else None}, **loop)
    job.site_quota = limit if owner == "site" else None
    try:
        return job.play(train).failure is None
    except TensorStreamError:
        job.close()
        return False


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["server", "site"])
@pytest.mark.parametrize(("before", "now"), [("raw", "lossless"), ("mxfp4", "mxfp4")])
def test_coding_and_sending_ahead_give_way_to_max_disk_bytes(tmp_path, owner, before, now):
    least = least_that_fits(tmp_path, before, owner)
    assert all(finishes(tmp_path / str(more), now, owner, round(more * least)) for more in (1, 1.2, 1.5, 1.9, 2.4))
