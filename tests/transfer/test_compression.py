"""Exact tensors are coded against their base on any link, unless the codec is `raw`."""

import shutil

import pytest
import torch

from ..ends import Faults, Federation, assert_same, distance, dxo, moved, random_model, stored_files
from ..site.awkward import awkward_payload

BF16 = random_model(dtype=torch.bfloat16, size=300_000)


def share(task, way="down"):
    return getattr(task, way).wire_bytes / getattr(task, way).raw_bytes


def play_round(federation, model, seed, sites="a", **how):
    """Each site's task. Both ways are checked bit for bit."""
    tasks = [federation.fetch(site, model, audience=tuple(sites), **how) for site in sites]
    for task in tasks:
        assert_same(task.model, model)
        task.result = task.submit(trained := moved(model, seed, 0.002))
        assert_same(dict(task.result), trained)
    return tasks


@pytest.mark.parametrize("codec", ["lossless", "mxfp4"])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 0.87), (torch.bfloat16, 0.72)])
def test_the_first_model_is_compressed_exactly(tmp_path, codec, dtype, most):
    task = Federation(tmp_path, codec=codec).fetch("a", model := random_model(dtype=dtype, size=300_000))
    assert_same(task.model, model)
    assert share(task) < most


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_later_rounds_are_coded_against_their_base_each_way(tmp_path, packed, external):
    federation, model = Federation(tmp_path), BF16
    federation.external = external
    for round in range(3):
        for task in play_round(federation, model, round, "ab", packed=packed):
            assert share(task, "up") < 0.2 and share(task) < (0.2 if round else 0.72)
        model = dict(task.result)
    evaluation = federation.fetch("b", model, training=False)
    assert share(evaluation) < 0.2
    assert_same(evaluation.model, model)


def test_raw_codes_nothing_and_keeps_no_base(tmp_path):
    federation, model = Federation(tmp_path, codec="raw"), BF16
    for round in range(3):
        (task,), model = play_round(federation, model, round), moved(model, round, 0.002)
        assert min(share(task), share(task, "up")) > 1
    del task
    assert federation.stored_bytes("a") + federation.stored_bytes("server") < 2000


@pytest.mark.parametrize("codec", ["lossless", "zstd"])
@pytest.mark.parametrize("packed", [False, True])
def test_freezing_one_more_tensor_in_each_round_does_not_fill_the_servers_disk(tmp_path, codec, packed):
    federation, model = Federation(tmp_path, codec=codec), random_model(count=120, size=6000)
    nbytes, most = sum(tensor.nbytes for tensor in model.values()), 0
    for round in range(40):
        task = federation.fetch("a", model, audience=("a",), packed=packed)
        model = {name: t.clone() for name, t in task.submit(moved(model, round, only=list(model)[round:])).items()}
        most = max(most, federation.stored_bytes("server"))
    assert most < 4.7 * nbytes


def test_a_server_without_room_for_replicas_keeps_none(tmp_path, monkeypatch):
    usage, nbytes = shutil.disk_usage(tmp_path), sum(tensor.nbytes for tensor in BF16.values())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=4 * nbytes))
    federation = Federation(tmp_path)
    play_round(federation, BF16, 0)
    (task,) = play_round(federation, moved(BF16, 0, 0.002), 1)
    assert 0.6 < share(task) < 0.72 and share(task, "up") < 0.2


@pytest.mark.parametrize("owner", ["a", "server"])
@pytest.mark.parametrize("during_training", [False, True])
@pytest.mark.parametrize("start", [BF16, random_model(size=150_000)], ids=["bf16", "fp32"])
def test_a_damaged_base_costs_only_bytes(tmp_path, owner, during_training, start):
    def damage():
        for path, data in stored_files(tmp_path / owner).items():
            if len(data) > 100_000:
                path.write_bytes(data[::-1])

    federation, model = Federation(tmp_path), moved(start, 0, 0.002)
    play_round(federation, start, 0)
    during_training or damage()
    assert_same((task := federation.fetch("a", model)).model, model)
    during_training and damage()
    assert_same(task.submit(trained := moved(model, 1, 0.002)), trained)
    play_round(federation, trained, 2)


def test_a_lossy_job_compresses_what_it_sends_exactly(tmp_path):
    """A site holds only a replica of a tensor that has been quantised, so no XOR can be taken from that."""
    federation, model = Federation(tmp_path, codec="mxfp4", exact=["w0"]), {**BF16}
    model["w1"] = model["w1"].float()  # its replica will be off
    for round in range(2):
        task = federation.fetch("a", model)
        model = task.submit(trained := moved(task.model, round, 0.002))
        assert_same(model["w0"], trained["w0"])
    assert max(task.down.frame_bytes["ineligible"], task.up.frame_bytes["ineligible"]) < 0.2 * BF16["w0"].nbytes
    task = federation.fetch("a", model := moved(model, 9, 0.002))
    assert distance(task.model, model) > 0
    assert_same(task.submit(other := {name: 50 * tensor for name, tensor in model.items()}), other)
    assert federation.meters[-1].fallbacks["jump"] == 2 and share(task, "up") < 0.85


@pytest.mark.parametrize("faults", [0, 0.2])
def test_any_payload_is_compressed_exactly(tmp_path, faults):
    federation = Federation(tmp_path)
    federation.faults = Faults(faults)
    for _ in range(2):
        assert_same((task := federation.fetch("a", awkward_payload())).model, awkward_payload())
        assert_same(task.take(task.upload(dxo(awkward_payload()), None))["DXO"]["data"], awkward_payload())


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("codec", "most", "error"), [("lossless", 0.7, 0), ("mxfp4", 0.14, 0.13), ("compact", 0.05, 0.75)]
)
def test_a_result_in_fp32_builds_on_a_narrower_task(tmp_path, packed, dtype, codec, most, error):
    model, federation = random_model(dtype=dtype, size=300_000), Federation(tmp_path, codec=codec)
    wide = {name: tensor.float() for name, tensor in model.items()}
    task, trained = federation.fetch("a", model, packed=packed), moved(wide, 1, 0.001, only=["w0", "w1"])
    result = task.submit(trained)
    assert distance(result, trained) <= error * distance(trained, wide)
    assert_same(result["w2"], wide["w2"])
    assert share(task, "up") < 0.7 * most
