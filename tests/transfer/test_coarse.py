"""What a codec that loses most of each step needs around it: stepping ahead, and guards on what is owed."""

import numpy as np
import pytest
import torch

from ..ends import Federation, assert_same, stored_files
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
def test_every_update_arrives_once(federation, dtype, kind, packed):
    """The same update in each round leaves the largest residual."""
    weight = start = noise("start").to(dtype)
    sent = 0
    for _ in range(20):
        weight, seen = train(federation, weight, step := 0.03 * noise("step"), kind, packed=packed)
        sent = sent + (step.to(dtype) if kind == "WEIGHT_DIFF" else (seen + step).to(dtype).float() - seen).float()
    assert 0.01 < rms(weight.float() - start - sent) / rms(sent) < 0.125  # two or three updates; 0.7 with no feedback
    # No guard steps in. A 16-bit weight does now and then land on zero, which takes a mask.
    assert {reason for meter in federation.meters[1:] for reason in meter.fallbacks} <= {"zeros"}


def test_it_takes_numpy_arrays(federation):
    weight = start = noise("start").numpy()
    for round in range(8):
        task = federation.fetch("a", {"w": weight})
        weight = task.submit({"w": task.model["w"] + UPDATE * noise(round).numpy()})["w"]
    assert type(weight) is np.ndarray
    assert 0.3 < rms(torch.from_numpy(weight - start) - UPDATE * sum(map(noise, range(8)))) / UPDATE < 1


@pytest.mark.parametrize("bits", [0.25, 1.6, 4])
def test_bits_sets_the_rate_both_ways(tmp_path, bits):
    federation = Federation(tmp_path, codec="compact", bits=bits, chunk_bytes=1 << 20)
    weight, generator = torch.randn(700, 512, generator=torch.manual_seed(0)), torch.manual_seed(1)
    for _ in range(3):
        weight, _ = train(federation, weight, UPDATE * torch.randn(weight.shape, generator=generator))
    assert [bits_a_value(federation, way) for way in ("down", "up")] == pytest.approx([bits] * 2, rel=0.1, abs=0.05)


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


def test_the_trainer_starts_from_what_its_site_owes_and_an_evaluation_does_not(federation):
    start = noise("start")
    weight, _ = train(federation, start, UPDATE * noise(0))
    assert_same(federation.fetch("a", {"w": weight}, training=False).model["w"], weight)
    seen, replica = (federation.fetch(site, {"w": weight}, audience="a").model["w"] for site in "ab")
    owed = start + UPDATE * noise(0) - weight
    assert rms(seen - replica - owed) < 0.02 * rms(owed)


def test_a_tensor_that_comes_back_as_the_trainer_got_it_is_not_sent(federation):
    weight = warmed_up(federation)
    for _ in range(2):
        assert_same(train(federation, weight, 0)[0], weight)
        assert federation.meters[-1].skipped_bytes == weight.nbytes
    assert_same(*(federation.fetch(site, {"w": weight}, audience="a").model for site in "ab"))  # no more ahead


def test_a_weight_that_the_server_prunes_does_not_step_ahead(federation):
    weight = warmed_up(federation)
    weight = weight * (weight.abs() > 0.02)
    seen, replica = (federation.fetch(site, {"w": weight}, audience="a").model["w"] for site in "ab")
    assert torch.equal(seen == 0, weight == 0)
    assert rms(seen - replica) > 0.1 * UPDATE


@pytest.mark.parametrize("parted", [False, True])
def test_tied_names_step_ahead_together(federation, parted):
    weight = start = noise("start")
    for round in range(8):
        task = federation.fetch("a", {"embedding": weight, "head": weight.clone() if parted else weight[:]})
        assert_same(task.model["head"], task.model["embedding"])
        trained = task.model["head"] + UPDATE * noise(round)
        weight = task.submit({"embedding": trained, "head": trained[:]})["head"]
    assert rms(weight - start - UPDATE * sum(map(noise, range(8)))) < UPDATE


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


@pytest.mark.parametrize("kind", ["WEIGHTS", "WEIGHT_DIFF"])
@pytest.mark.parametrize(("rounds", "factor", "times"), [(0, 4, 1), (0, 10, 1), (3, 4, 1), (3, 10, 1), (3, 10, 2)])
def test_an_outlier_that_is_dropped_in_silence_reaches_neither_trainer_nor_model(
    federation, kind, rounds, factor, times
):
    weight, outlier = warmed_up(federation, rounds), noise("outlier")
    for _ in range(times):
        train(federation, weight, factor * UPDATE * outlier, kind)
    before = weight
    for round in range(6):
        weight, seen = train(federation, weight, UPDATE * noise("after", round), kind)
        for tensor in (seen, weight):
            assert abs(float((tensor - before) @ outlier / (outlier @ outlier))) < 0.2 * UPDATE


def test_a_site_whose_outliers_became_its_habit_still_drops_what_they_left(federation):
    weight, outlier = warmed_up(federation), noise("outlier")
    for _ in range(4):
        train(federation, weight, 10 * UPDATE * outlier)
    assert rms(train(federation, weight, UPDATE * noise("after"))[0] - weight) < UPDATE
    assert federation.meters[-1].fallbacks == {"residual": 1}


def test_a_surge_that_is_used_and_then_undone_travels_finely_both_ways(federation):
    before = warmed_up(federation)
    after, _ = train(federation, before, 10 * UPDATE * noise("surge"))
    assert rms(after - before - 10 * UPDATE * noise("surge")) < 1.5 * UPDATE
    for weight in (after, before):
        assert rms(federation.fetch("b", {"w": weight}, audience="ab").model["w"] - weight) < 1.5 * UPDATE
    assert federation.meters[-1].fallbacks == federation.meters[-3].fallbacks == {"finer": 1}


def test_training_goes_on_at_its_pace_when_results_come_back_exactly(federation):
    """An exact result has the error of the way down in it, so that has to be small."""
    weight = start = noise("start")
    for _ in range(20):
        task = federation.fetch("a", {"w": weight}, audience="a")
        weight = task.submit({"w": task.model["w"] + UPDATE * noise("step")}, kind=None)["w"]
    assert rms(weight - start - 20 * UPDATE * noise("step")) < 2 * UPDATE


@pytest.mark.parametrize("when", ["before the task", "during training"])
def test_a_damaged_residual_is_never_used(federation, tmp_path, when):
    weight = warmed_up(federation)

    def damage():
        for path, data in stored_files(tmp_path / "a").items():
            if len(data) == len(weight) // 32 * 33:
                path.write_bytes(b"\xff" * len(data))
                yield path

    assert when == "during training" or list(damage())
    task = federation.fetch("a", {"w": weight}, audience="a")
    assert when == "before the task" or list(damage())
    result = task.submit({"w": task.model["w"] + UPDATE * noise("step")})["w"]
    assert max(rms(task.model["w"] - weight), rms(result - weight)) < 2 * UPDATE


def test_scaffolds_controls_stay_exact_beside_the_coded_weights(federation):
    """A site keeps its own controls, and the server's have to stay the mean of those."""
    weight, controls = warmed_up(federation), noise("controls")
    task = federation.assign("a", {"DXO": {"data": {"w": weight}, "meta": {"c": {"w": controls}}}}, audience="a")
    assert_same(task.download()["DXO"]["meta"]["c"]["w"], controls)
    assert 0 < task.down.wire_bytes - controls.nbytes < weight.nbytes / 8  # less than mxfp4 would take
