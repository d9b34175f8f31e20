"""Rounds with `compact`: uploads that are right on average, and downloads that stay near the global model."""

import numpy as np
import pytest
import torch

from nvflare_tensor_stream.policy.bounds import ADAPTIVE, AVERAGING, MOMENTUM

from ..ends import Federation, assert_same
from ..site.hazards import noise, rms

UPDATE = 0.01


@pytest.fixture
def federation(tmp_path):
    return Federation(tmp_path, codec="compact", chunk_bytes=1 << 20)


def train(federation, weight, step, kind="WEIGHTS", **how):
    """One round of one site. Returns the next global weight, and the one that the trainer saw."""
    task = federation.fetch("a", {"w": weight}, audience="a", **how)
    seen = task.model["w"]
    result = task.submit({"w": (step if kind == "WEIGHT_DIFF" else seen + step).to(seen.dtype)}, kind)["w"]
    return result + (weight if kind == "WEIGHT_DIFF" else 0), seen


def warmed_up(federation, rounds=3):
    weight = noise("start")
    for round in range(rounds):
        weight, _ = train(federation, weight, UPDATE * noise(round))
    return weight


def bits_a_value(federation, direction):
    meter = next(meter for meter in reversed(federation.meters) if meter.direction == direction)
    return 32 * meter.wire_bytes / meter.raw_bytes


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["WEIGHTS", "WEIGHT_DIFF"])
@pytest.mark.parametrize("packed", [False, True])
def test_every_update_arrives_right_on_average_and_within_its_error(federation, dtype, kind, packed):
    weight, step = noise("start").to(dtype), 0.03 * noise("step")
    for _ in range(6):
        before = weight
        weight, seen = train(federation, weight, step, kind, packed=packed)
        sent = (step.to(dtype) if kind == "WEIGHT_DIFF" else (seen + step).to(dtype).float() - seen).float()
        arrived = weight.float() - before.float()
        assert float(arrived @ sent / (sent @ sent)) == pytest.approx(1, abs=0.01 + 2 * torch.finfo(dtype).eps)
        assert 0.5 < rms(arrived - sent) / rms(sent) < 0.61
    # A 16-bit weight does now and then land on zero, which takes a mask.
    assert {reason for meter in federation.meters[1:] for reason in meter.fallbacks} <= {"zeros"}


def test_it_takes_numpy_arrays(federation):
    weight = start = noise("start").numpy()
    for round in range(8):
        task = federation.fetch("a", {"w": weight})
        weight = task.submit({"w": task.model["w"] + UPDATE * noise(round).numpy()})["w"]
    assert type(weight) is np.ndarray
    trained = UPDATE * sum(map(noise, range(8)))
    assert 0.3 < rms(torch.from_numpy(weight - start) - trained) / rms(trained) < AVERAGING.error


@pytest.mark.parametrize("bounds", [AVERAGING, MOMENTUM, ADAPTIVE])
@pytest.mark.parametrize("steps", ["independent", "the same", "shrinking", "a surge"])
def test_a_download_stays_within_its_share_of_the_last_step(federation, bounds, steps):
    federation.bounds, weight = bounds, noise("start")
    federation.fetch("a", {"w": weight}, audience="a")
    for round in range(10):
        size = {"shrinking": 0.4**round, "a surge": 4 if round == 4 else 1}.get(steps, 1)
        step = UPDATE * size * noise(0 if steps == "the same" else round)
        weight = weight + step
        lag = rms(federation.fetch("a", {"w": weight}, audience="a").model["w"] - weight) / rms(step)
        assert 0.75 * bounds.lag < lag < 1.07 * bounds.lag  # the server knows a step's size only from a sketch


@pytest.mark.parametrize(
    ("optimizer", "bounds"),
    [
        (lambda weights: torch.optim.SGD(weights, 0.7, 0.9, nesterov=True), MOMENTUM),
        (lambda weights: torch.optim.SGD(weights, 1.0, 0.6), MOMENTUM),
        (lambda weights: torch.optim.Adam(weights, 0.1), ADAPTIVE),
    ],
)
@pytest.mark.slow
def test_a_server_optimiser_converges_as_it_does_with_raw(tmp_path, optimizer, bounds):
    """Each site goes half of the way to a target of its own."""
    targets, left = {site: (noise("target") + 0.3 * noise(site)).view(64, 128) for site in "ab"}, []
    start, goal = noise("start").view(64, 128), sum(targets.values()) / 2
    for codec in ("raw", "compact"):
        federation, weight = Federation(tmp_path / codec, codec=codec), start.clone()
        federation.bounds, server = bounds, optimizer([weight])
        for _ in range(40):
            tasks = {site: federation.fetch(site, {"w": weight.clone()}, audience="ab") for site in "ab"}
            results = [task.submit({"w": (task.model["w"] + targets[site]) / 2})["w"] for site, task in tasks.items()]
            weight.grad = weight - sum(results) / 2
            server.step()
        left.append((rms(weight - goal) / rms(start - goal)) ** 2)
    assert left[1] - left[0] < 0.002


@pytest.mark.parametrize(("bits", "spent"), [(None, 1.25), (0.25, 1.25), (1.6, 1.6), (4, 4)])
def test_bits_is_spent_at_least_both_ways(tmp_path, bits, spent):
    """Noise needs more than the lowest rates to stay within the bounds."""
    federation = Federation(tmp_path, codec="compact", bits=bits, chunk_bytes=1 << 20)
    weight, generator = torch.randn(700, 512, generator=torch.manual_seed(0)), torch.manual_seed(1)
    for _ in range(3):
        weight, _ = train(federation, weight, UPDATE * torch.randn(weight.shape, generator=generator))
    rates = [bits_a_value(federation, way) for way in ("down", "up")]
    assert rates == pytest.approx([spent] * 2, rel=0.1)
    assert min(rates) > 0.98 * (bits or 0)


def test_a_pruned_model_needs_no_mask(federation):
    generator = torch.manual_seed(0)
    kept = torch.rand(512, 512, generator=generator) < 0.5
    weight = torch.randn(512, 512, generator=generator) * kept
    for _ in range(4):
        step = torch.randn(512, 2, generator=generator) @ torch.randn(2, 512, generator=generator)
        weight, seen = train(federation, weight, UPDATE * step * kept)
        assert not weight[~kept].any() and not seen[~kept].any()
    assert max(bits_a_value(federation, "down"), bits_a_value(federation, "up")) < 1


def test_a_weight_that_the_server_has_regrown_is_zero_again_if_the_site_says_so(federation):
    weight = noise("start") * (noise("mask") > 0)
    weight, _ = train(federation, weight, UPDATE * noise(0) * (weight != 0))
    weight = weight + 1e-6 * (noise("regrown") > 1)
    task = federation.fetch("a", {"w": weight}, audience="a")
    returned = task.model["w"] + UPDATE * noise(1) * (task.model["w"] != 0)
    assert weight[returned == 0].any()
    assert not task.submit({"w": returned})["w"][returned == 0].any()


def test_a_tensor_that_comes_back_as_the_trainer_got_it_is_not_sent(federation):
    weight = warmed_up(federation)
    for _ in range(2):
        assert_same(train(federation, weight, 0)[0], weight)
        assert federation.meters[-1].skipped_bytes == weight.nbytes


@pytest.mark.parametrize("parted", [False, True])
def test_tied_names_stay_equal(federation, parted):
    weight = start = noise("start")
    for round in range(8):
        task = federation.fetch("a", {"embedding": weight, "head": weight.clone() if parted else weight[:]})
        assert_same(task.model["head"], task.model["embedding"])
        trained = task.model["head"] + UPDATE * noise(round)
        weight = task.submit({"embedding": trained, "head": trained[:]})["head"]
    trained = UPDATE * sum(map(noise, range(8)))
    assert rms(weight - start - trained) < AVERAGING.error * rms(trained)


@pytest.mark.parametrize("kind", ["WEIGHTS", "WEIGHT_DIFF"])
def test_nothing_that_a_filter_removed_reaches_the_trainer_or_the_server_later(tmp_path, kind):
    """Two sites that differ only in what their filter removes cannot be told apart."""
    histories, removed = [], noise("removed") > 0
    for secret in ("one", "another"):
        federation, weight, history = Federation(tmp_path / secret, codec="compact"), noise("start"), []
        for round in range(4):
            task = federation.fetch("a", {"w": weight})
            seen = task.model["w"].clone()
            task.model["w"] += UPDATE * (noise(round) + removed * noise(secret, round))
            passed = torch.where(removed, seen, task.model["w"]) - (seen if kind == "WEIGHT_DIFF" else 0)
            weight = task.submit({"w": passed}, kind)["w"] + (weight if kind == "WEIGHT_DIFF" else 0)
            history += [seen, weight]
        histories.append(history)
    assert_same(*histories)


def test_training_goes_on_at_its_pace_when_results_come_back_exactly(federation):
    """An exact result has the error of the way down in it, so that has to be small."""
    weight = start = noise("start")
    for _ in range(20):
        task = federation.fetch("a", {"w": weight}, audience="a")
        weight = task.submit({"w": task.model["w"] + UPDATE * noise("step")}, kind=None)["w"]
    assert rms(weight - start - 20 * UPDATE * noise("step")) < 2 * UPDATE


def test_scaffolds_controls_stay_exact_beside_the_coded_weights(federation):
    """A site keeps its own controls, and the server's have to stay the mean of those."""
    weight, controls = warmed_up(federation), noise("controls")
    task = federation.assign("a", {"DXO": {"data": {"w": weight}, "meta": {"c": {"w": controls}}}}, audience="a")
    assert_same(task.download()["DXO"]["meta"]["c"]["w"], controls)
    assert (
        0 < task.down.wire_bytes - task.down.frame_bytes["ineligible"] < weight.nbytes / 8
    )  # less than mxfp4 would take
