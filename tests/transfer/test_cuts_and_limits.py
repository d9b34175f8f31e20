"""Downloads that are cut or repeated, disk that stays level, and sizes that are refused."""

import gc
import random

import numpy as np
import pytest
import torch

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.errors import Retry, TaskOver
from nvflare_tensor_stream.tensors.spec import TensorBytes
from nvflare_tensor_stream.transfer.link.caller import Caller

from ..ends import Federation, assert_same, dxo, moved, random_model
from .test_catching_up import play
from .test_links import after
from .test_sending_less import damage


def cut_download(federation, site, model, messages, **how):
    def cut(*_):
        federation.aborted = True
        raise Retry("cut")

    federation.faults = after(messages, cut)
    with pytest.raises(TaskOver):
        federation.fetch(site, model, **how)
    federation.faults, federation.aborted = None, False


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("cuts", [1, 3])
def test_after_a_download_is_cut_the_next_takes_only_steps(tmp_path, count, cuts):
    federation = Federation(tmp_path, codec="mxfp4", window=1, chunk_bytes=64 << 10)
    model, _ = play(federation, random_model(count=count, size=800_000 // count), 0, "ab")
    for round in range(1, 1 + cuts):
        cut_download(federation, "b", model, 4, audience="ab", round=round)
        model, _ = play(federation, model, round, "a")
    _, tasks = play(federation, model, 1 + cuts, "ab")
    assert_same(tasks["b"].model, tasks["a"].model)
    assert tasks["b"].down.wire_bytes < (1 + cuts) * 0.135 * tasks["b"].down.raw_bytes


@pytest.mark.parametrize("codec", ["raw", "mxfp4"])
def test_a_first_download_that_is_cut_goes_on_where_it_was(tmp_path, codec):
    federation, model = Federation(tmp_path, codec=codec, window=1), random_model(count=10)
    cut_download(federation, "a", model, 30)
    task = federation.fetch("a", model)
    assert_same(task.model, model)
    assert task.down.wire_bytes < 0.55 * task.down.raw_bytes


@pytest.mark.parametrize("codec", ["zstd", "mxfp4"])
def test_a_tensor_that_is_fetched_again_has_many_requests_in_flight(tmp_path, monkeypatch, codec):
    federation = Federation(tmp_path, codec=codec)
    model, _ = play(federation, random_model(count=1, size=400_000), 0, "a")
    damage(tmp_path / "a", "flipped")
    in_flight, receive = [], Caller.receive
    monkeypatch.setattr(Caller, "receive", lambda self: in_flight.append(self.in_flight) or receive(self))
    task = federation.fetch("a", model, audience="a")
    assert task.down.values.total() == 2 * 400_000, "its step, and then all of it"
    assert in_flight.count(1) < 10


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["raw", "mxfp4"])
@pytest.mark.parametrize("order", ["frozen one after another", "trained in turn"])
def test_disk_stays_level_while_layers_are_frozen(tmp_path, codec, order):
    federation, model = Federation(tmp_path, codec=codec, chunk_bytes=1 << 20), random_model(count=12)
    names, nbytes = list(model), sum(tensor.nbytes for tensor in model.values())
    for round in range(12):
        trained = names[round:] if order == "frozen one after another" else names[round:][:6]
        task = federation.fetch("a", model, audience="a")
        model = {name: tensor.clone() for name, tensor in task.submit(moved(task.model, round, only=trained)).items()}
        gc.collect()
        assert federation.stored_bytes("a") < 1.05 * nbytes
        assert federation.stored_bytes("server") < 2 * nbytes


@pytest.mark.slow
def test_the_servers_disk_stays_level_with_sampled_sites_and_sparse_updates(tmp_path):
    federation, model = Federation(tmp_path, codec="mxfp4", chunk_bytes=1 << 20), random_model(count=1, size=1 << 22)
    chance, sizes = random.Random(0), []
    for round in range(14):
        sites = chance.sample("abcd", 2)
        for site in sites:
            federation.fetch(site, model, audience=sites, round=round)
            federation.server.release(site)
        step = moved(model, round)["w0"]
        step[: chance.randrange(1 << 20, 1 << 21)] = 0
        model = {"w0": torch.where(step == 0, model["w0"], step)}
        gc.collect()
        sizes.append(sum(path.stat().st_size for path in (tmp_path / "server").iterdir()) / model["w0"].nbytes)
    assert max(sizes) < 1.55  # the replica, and six steps of two thirds of its values


@pytest.mark.parametrize("groups", [("ab", "cd"), ("ab", "bc"), ("a", "b", "c")])
@pytest.mark.parametrize("codec", ["mxfp4", "compact"])
def test_groups_that_train_related_models_in_turn_learn_nothing_of_each_others(tmp_path, codec, groups):
    """The last group's own site cannot tell apart two jobs that differ only in how the first group trains."""
    histories = []
    for secret in (1000, 2000):
        federation, models = Federation(tmp_path / str(secret), codec=codec), dict.fromkeys(groups, random_model())
        federation.one_model, seen = False, []
        for round, sites in enumerate(groups * 3):
            tasks = [federation.fetch(site, models[sites], audience=sites, round=round) for site in sites]
            models[sites] = moved(models[sites], round + (secret if sites == groups[0] else 0))
            seen += [tasks[-1].model] if sites == groups[-1] else []
        histories.append(seen)
    assert_same(*histories)
    assert groups == ("ab", "bc") or tasks[-1].down.wire_bytes < 0.15 * tasks[-1].down.raw_bytes


@pytest.mark.parametrize("tied", [lambda tensor: tensor, lambda tensor: tensor[:]])
def test_tied_names_count_towards_max_bytes(tmp_path, tied):
    federation, weight = Federation(tmp_path, max_bytes=2 << 20), torch.ones(1 << 18)
    model = {str(n): tied(weight) for n in range(100)}
    with pytest.raises(TensorStreamError, match="raise max_bytes"):
        federation.fetch("a", model)
    with pytest.raises(TensorStreamError, match="raise max_bytes"):
        federation.assign("a", {}).upload(dxo(model))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("make", "most", "message"),
    [
        (lambda: torch.ones(1).expand(2**41), 4 << 40, "raise max_bytes"),
        (lambda: np.broadcast_to(np.float32(1), 2**52), 1 << 60, "No space left"),
    ],
)
def test_a_huge_result_is_refused_before_it_is_read(tmp_path, monkeypatch, packed, make, most, message):
    task = Federation(tmp_path, codec="mxfp4", max_bytes=most).fetch("a", random_model(), packed=packed)
    monkeypatch.setattr(TensorBytes, "read", lambda *_: pytest.fail("it was read"))
    with pytest.raises(TensorStreamError, match=message):
        task.upload(dxo({"w": make()}))
