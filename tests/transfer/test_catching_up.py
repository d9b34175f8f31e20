"""A client that sat out is sent the steps that it missed."""

import random

import pytest
import torch

from nvflare_tensor_stream.errors import PeerError
from nvflare_tensor_stream.wire.records import join_frames, split_frames

from ..ends import Federation, assert_same, moved, random_model


def play(federation, model, round, sites, only=None):
    tasks = {site: federation.fetch(site, model, audience=tuple(sites), round=round) for site in sites}
    results = [task.submit(moved(task.model, 256 * round + ord(site), only=only)) for site, task in tasks.items()]
    weights = [3 + 4 * index for index in range(len(sites))]
    sums = {name: sum(w * result[name] for w, result in zip(weights, results, strict=True)) for name in model}
    return {name: total / sum(weights) for name, total in sums.items()}, tasks


def share(*meters):
    return sum(meter.wire_bytes for meter in meters) / sum(meter.raw_bytes for meter in meters)


@pytest.mark.slow
@pytest.mark.parametrize(("codec", "most"), [("mxfp4", 0.22), ("compact", 0.08)])
@pytest.mark.parametrize("order", ["random", "in turn"])
def test_two_of_four_sites_keep_most_of_the_saving(tmp_path, codec, most, order):
    federation, model = Federation(tmp_path, codec=codec, chunk_bytes=1 << 20), random_model(count=1, size=100_000)
    chance, known, meters = random.Random(0), set(), []
    for round in range(16):
        sites = chance.sample("abcd", 2) if order == "random" else ("ab", "cd")[round % 2]
        model, tasks = play(federation, model, round, sites)
        meters += [meter for site in known.intersection(sites) for meter in (tasks[site].down, tasks[site].up)]
        known.update(sites)
    assert share(*meters) < most
    assert any(meter.fallbacks == {"catch_up": 1} for meter in federation.meters)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "step", "longest"), [({"codec": "mxint8"}, 0.25, 3), ({"codec": "compact", "bits": 2}, 0.0625, 14)]
)
def test_the_log_is_kept_only_while_it_is_needed_and_smaller_than_the_model(tmp_path, how, step, longest):
    federation, model = Federation(tmp_path, **how, chunk_bytes=1 << 20), random_model(count=1, size=1 << 18)
    rounds, nbytes = iter(range(99)), model["w0"].nbytes
    model, tasks = play(federation, model, next(rounds), "ab")
    whole = share(tasks["b"].down)
    for missed in (1, longest - 1, longest + 2):
        for _ in range(missed):
            model, _ = play(federation, model, next(rounds), "a")
        assert federation.stored_bytes("server") < 2.6 * nbytes
        model, tasks = play(federation, model, next(rounds), "ab")
        expected = pytest.approx(whole if missed > longest else (missed + 1) * step, rel=0.12)
        assert (share(tasks["b"].down), "no_base" in federation.meters[-3].fallbacks) == (expected, missed > longest)


def test_with_no_site_absent_no_older_step_is_kept(tmp_path):
    federation, model = Federation(tmp_path, codec="mxfp4", max_disk_bytes=1 << 30), random_model(count=1, size=1 << 21)
    for round in range(4):
        model, _ = play(federation, model, round, "a")
    assert federation.stored_bytes("server") < 1.3 * model["w0"].nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_site_catches_up_on_frozen_and_pruned_tensors_to_the_bit(tmp_path, dtype):
    federation, model = Federation(tmp_path, codec="mxfp4"), random_model(dtype=dtype, count=2)
    for round, sites in enumerate(["abc", "abc", "ab", "ab", "abc"]):
        model["w0"][round::50] = 0
        sent, (model, tasks) = model, play(federation, model, round, sites, only=["w0"])
    assert_same(tasks["c"].model, tasks["a"].model)
    assert_same(tasks["c"].model["w1"], sent["w1"])
    assert federation.meters[-4].fallbacks == {"catch_up": 2}


def test_a_frame_with_too_few_steps_is_refused():
    joined = join_frames([b"first", b"", b"last"])
    assert list(map(bytes, split_frames(joined, 3))) == [b"first", b"", b"last"]
    for wrong, count in ((joined, 4), (joined[:7], 3), (b"", 2)):
        with pytest.raises(PeerError):
            list(split_frames(wrong, count))
