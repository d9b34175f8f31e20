"""A lossy codec is used only where it does no harm, and still wherever training is ordinary."""

import pytest
import torch

from nvflare_tensor_stream.codecs.base import PIECE_VALUES
from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.fold.mean import Mean
from nvflare_tensor_stream.options import LOSSY_CODECS
from nvflare_tensor_stream.scratch.folder import Folder

from ..ends import Federation, assert_same, distance, moved, random_model
from ..site.hazards import HAZARDS, SITES, Answer, check, noise, rms
from .test_packed_results import on_disk


def play(federation, hazard):
    def exchange(round, weight):
        tasks = {site: federation.fetch(site, {hazard.key: weight}, audience=SITES) for site in SITES}
        answers = {}
        for site, task in tasks.items():
            returned = hazard.answer(site, round, seen := task.model[hazard.key])
            answers[site] = Answer(seen, returned, task.submit({hazard.key: returned}, hazard.kind)[hazard.key])
        return answers

    return hazard.play(exchange)


@pytest.mark.slow
@pytest.mark.parametrize("codec", LOSSY_CODECS)
@pytest.mark.parametrize("name", HAZARDS)
def test_no_hazard_ruins_the_model(tmp_path, codec, name):
    check(name, play(Federation(tmp_path, codec=codec, chunk_bytes=1 << 20), HAZARDS[name]), codec)


@pytest.mark.parametrize(
    "name", ["DroppedByNorm", "RolledBack", "Reinitialised", "Pruned", "MaskedAtTheSites", "MaskedWithDifferences"]
)
def test_the_saving_returns_after_a_hazard(tmp_path, name):
    play(federation := Federation(tmp_path, codec="mxfp4"), HAZARDS[name])
    assert all(meter.wire_bytes < 0.2 * meter.raw_bytes for meter in federation.meters[-4:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "direction", "reason", "count"),
    [
        ("DroppedByNorm", "up", "jump", 1),
        ("PersonalFromTheSameStart", "up", "large", 14),
        ("PersonalFromTheSameStart", "down", "large", 2),
        ("Reinitialised", "down", "jump", 2),
        ("SlightlyPruned", "down", "zeros", 2),
        ("SlightlyPruned", "up", "zeros", 0),
        ("SlightlyMaskedAtTheSites", "up", "zeros", 2),
        ("Clamped", "down", "sign", 14),
        ("Clamped", "up", "sign", 14),
        ("MaskedWithDifferences", "up", "mask", 4),
    ],
)
def test_each_fallback_is_counted(tmp_path, name, direction, reason, count):
    play(federation := Federation(tmp_path, codec="mxfp4"), HAZARDS[name])
    assert sum(meter.fallbacks.get(reason, 0) for meter in federation.meters if meter.direction == direction) == count


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["WEIGHTS", "WEIGHT_DIFF"])
@pytest.mark.parametrize("sites", [1, 2, 12])
@pytest.mark.parametrize(("start", "shared", "own"), [(0, 0, 1), (0, 1, 0.3), (1, 0.3, 0.4)])
@pytest.mark.parametrize(("codec", "most"), [("mxfp4", 0.16), ("compact", 0.08)])  # the calls take 0.025
def test_an_adapter_or_a_model_from_scratch_keeps_its_saving_from_the_third_round(
    tmp_path, kind, sites, start, shared, own, codec, most
):
    federation, weight, names = (
        Federation(tmp_path, codec=codec),
        start * noise("start"),
        list(map(str, range(sites))),
    )
    weight += 0.0  # no -0.0
    for round in range(6):
        federation.meters.clear()
        tasks = [federation.fetch(site, {"w": weight}, audience=names) for site in names]
        steps = [shared * noise("drift") + own * noise(site, round) for site in names]
        origin = weight if kind == "WEIGHT_DIFF" else 0
        sent = [
            step if kind == "WEIGHT_DIFF" else task.model["w"] + step for task, step in zip(tasks, steps, strict=True)
        ]
        weight = origin + sum(t.submit({"w": w}, kind)["w"] for t, w in zip(tasks, sent, strict=True)) / sites
        assert round < 2 or all(meter.wire_bytes < most * meter.raw_bytes for meter in federation.meters)


@pytest.mark.parametrize("between", ["an evaluation", "another site's round"])
def test_an_adapter_keeps_its_saving_where_no_step_is_sent_down(tmp_path, between):
    federation, weight, exact = Federation(tmp_path, codec="mxfp4"), torch.zeros_like(noise()), 0
    for round in range(24):
        site = "a" if between == "an evaluation" else "ab"[round % 2]
        if between == "an evaluation":
            federation.fetch(site, {"w": weight}, training=False)
        task = federation.fetch(site, {"w": weight}, audience=(site,))
        weight, exact = task.submit({"w": task.model["w"] + noise(round)})["w"], exact + noise(round)
        assert round < 2 or task.up.wire_bytes < 0.16 * task.up.raw_bytes
    assert rms(weight - exact) < 0.12 * rms(exact)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("codec", ["raw", "mxfp4", "compact"])
@pytest.mark.parametrize("packed", [False, True])
def test_zeros_survive_the_fold(tmp_path, dtype, codec, packed):
    federation, model = Federation(tmp_path, codec=codec, chunk_bytes=1 << 20), on_disk(tmp_path, dtype)
    kept = {name: tensor.abs() > 0.2 for name, tensor in model.items()}
    for round in range(3):
        mean = Mean(model, Folder(tmp_path / "sums"))
        for site, weight in {"a": 3, "b": 7, "c": 11}.items():
            task = federation.fetch(site, model, packed=packed)
            trained = moved(task.model, 20 * round + weight, sigma=0.03)
            result = task.submit({name: trained[name] * kept[name] for name in model} if round else trained)
            mean.add(mean.check(result, lambda _: True, is_difference=False, weight=weight))
        model = mean.result(Output({}))
        assert not round or not any(model[name][~kept[name]].any() for name in model)
        assert codec == "raw" or task.up.wire_bytes < 0.7 / dtype.itemsize * task.up.raw_bytes


def test_the_fold_keeps_a_weight_that_is_clamped_far_below_its_old_value(tmp_path):
    model = {"w": noise("start").abs()}
    mean = Mean(model, Folder(tmp_path))
    for weight in (3, 7, 11):
        mean.add(mean.check({"w": torch.full_like(model["w"], 1e-12)}, lambda _: True, False, weight))
    torch.testing.assert_close(mean.result(Output({}))["w"], torch.full_like(model["w"], 1e-12), rtol=1e-6, atol=0)


@pytest.mark.parametrize("pieces", [3, 20])
def test_a_jump_in_a_late_piece_sends_the_whole_tensor_exactly_both_ways(tmp_path, pieces):
    federation = Federation(tmp_path, codec="mxfp4", chunk_bytes=1 << 20)
    model = random_model(count=1, size=pieces * PIECE_VALUES)
    task = federation.fetch("a", model)
    trained = moved(task.model, 1)
    trained["w0"][-1000 * pieces // 3 :] *= 100
    assert_same(task.submit(trained), trained)
    assert distance(federation.fetch("a", trained).model, trained) == 0
