"""Exact tensors are compressed where the link is slow. The link's rate is given, so that no test reads a clock."""

import math
import shutil
from types import SimpleNamespace

import pytest
import torch

from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.system import load
from nvflare_tensor_stream.transfer.client.client import Client
from nvflare_tensor_stream.transfer.link.window import Window

from ..ends import Faults, Federation, assert_same, distance, dxo, ignore, moved, random_model, stored_files
from ..site.awkward import awkward_payload

BF16 = random_model(dtype=torch.bfloat16, size=300_000)


def slow_after(federation, nbytes):
    """Every link is found slow once this much more has crossed."""
    crossed = []

    def counting(deliver, request):
        crossed.append(len(request) + len(reply := deliver(request)))
        return reply

    federation.faults, federation.is_slow = counting, lambda site: sum(crossed) >= nbytes
    return federation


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


@pytest.mark.parametrize("codec", ["raw", "mxfp4"])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 0.87), (torch.bfloat16, 0.72)])
def test_the_first_model_is_compressed_exactly_on_a_slow_link_alone(tmp_path, codec, dtype, most):
    model, federation = random_model(dtype=dtype, size=300_000), Federation(tmp_path, codec=codec)
    federation.is_slow = "b".__eq__
    assert share(federation.fetch("a", model)) > 1
    task = federation.fetch("b", model)
    assert_same(task.model, model)
    assert share(task) < most


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_later_rounds_take_an_xor_each_way_and_a_fast_site_beside_it_does_not(tmp_path, packed, external):
    federation, model = Federation(tmp_path), BF16
    federation.is_slow, federation.external = "b".__eq__, external
    for round in range(3):
        fast, slow = play_round(federation, model, round, "ab", packed=packed)
        assert min(share(fast), share(fast, "up")) > 1
        assert share(slow, "up") < 0.2 and share(slow) < (0.2 if round else 0.72)
        model = dict(slow.result)
    assert federation.stored_bytes("a") < 2000
    evaluation = federation.fetch("b", model, training=False)
    assert share(evaluation) < 0.2
    assert_same(evaluation.model, model)


def test_a_link_that_only_the_upload_finds_slow_has_its_xor_in_the_next_download(tmp_path):
    federation = Federation(tmp_path)
    task = federation.fetch("a", BF16)
    slow_after(federation, 0)
    model = task.submit(moved(BF16, 1, 0.002))
    assert share(task) > 1 and share(task, "up") < 0.2
    assert share(play_round(federation, model, 2)[0]) < 0.2


def test_a_link_that_recovers_costs_no_more_disk(tmp_path):
    federation = slow_after(Federation(tmp_path), 0)
    model = moved(BF16, 0, 0.002)
    play_round(federation, BF16, 0)
    slow_after(federation, math.inf)
    for round in (1, 2):
        (task,), model = play_round(federation, model, round), moved(model, round, 0.002)
    assert share(task, "up") > 1
    del task
    assert federation.stored_bytes("a") + federation.stored_bytes("server") < 2000


def test_a_server_without_room_for_replicas_keeps_none(tmp_path, monkeypatch):
    usage, nbytes = shutil.disk_usage(tmp_path), sum(tensor.nbytes for tensor in BF16.values())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=4 * nbytes))
    federation = slow_after(Federation(tmp_path), 0)
    play_round(federation, BF16, 0)
    (task,) = play_round(federation, moved(BF16, 0, 0.002), 1)
    assert 0.6 < share(task) < 0.72 and share(task, "up") < 0.2


@pytest.mark.parametrize("owner", ["a", "server"])
@pytest.mark.parametrize("during_training", [False, True])
def test_a_damaged_base_costs_only_bytes(tmp_path, owner, during_training):
    def damage():
        for path, data in stored_files(tmp_path / owner).items():
            if len(data) > 100_000:
                path.write_bytes(data[::-1])

    federation, model = slow_after(Federation(tmp_path), 0), moved(BF16, 0, 0.002)
    play_round(federation, BF16, 0)
    during_training or damage()
    assert_same((task := federation.fetch("a", model)).model, model)
    during_training and damage()
    assert_same(task.submit(trained := moved(model, 1, 0.002)), trained)
    play_round(federation, trained, 2)


def test_a_lossy_job_compresses_what_it_sends_exactly(tmp_path):
    """A site holds only a replica of a tensor that has been quantised, so no XOR can be taken from that."""
    federation, model = slow_after(Federation(tmp_path, codec="mxfp4", exact=["w0"]), 0), {**BF16}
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
    federation = slow_after(Federation(tmp_path), 0)
    federation.faults = Faults(faults)
    for _ in range(2):
        assert_same((task := federation.fetch("a", awkward_payload())).model, awkward_payload())
        assert_same(task.take(task.upload(dxo(awkward_payload()), None))["DXO"]["data"], awkward_payload())


@pytest.mark.parametrize(("known_at", "least", "most"), [(0.01, 0.85, 0.93), (0.5, 1, 1.03)])
def test_a_large_tensor_starts_again_only_if_that_saves_bytes(tmp_path, known_at, least, most):
    model = random_model(count=1, size=4_000_000)
    federation = Federation(tmp_path, codec="mxfp4", chunk_bytes=64 << 10, window=2)
    task = slow_after(federation, known_at * model["w0"].nbytes).fetch("a", model)
    assert_same(task.model, model)
    assert least < share(task) < most
    assert share(federation.fetch("a", task.submit(moved(task.model, 1)))) < 0.15


@pytest.mark.parametrize(("known_at", "least", "most"), [(0.3, 0.4, 0.6), (0.9, 1, 1.03)])
def test_so_does_one_of_a_result(tmp_path, known_at, least, most):
    model = random_model(dtype=torch.bfloat16, count=1, size=5_000_000)
    task = (federation := Federation(tmp_path, chunk_bytes=64 << 10, window=2)).fetch("a", model)
    slow_after(federation, known_at * model["w0"].nbytes)
    assert_same(task.submit(trained := moved(model, 1, 0.002)), trained)
    assert least < share(task, "up") < most


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("codec", "most", "error"), [("raw", 0.7, 0), ("mxfp4", 0.14, 0.13), ("compact", 0.05, 0.75)])
def test_a_result_in_fp32_builds_on_a_narrower_task(tmp_path, packed, dtype, codec, most, error):
    model, federation = random_model(dtype=dtype, size=300_000), slow_after(Federation(tmp_path, codec=codec), 0)
    wide = {name: tensor.float() for name, tensor in model.items()}
    task, trained = federation.fetch("a", model, packed=packed), moved(wide, 1, 0.001, only=["w0", "w1"])
    result = task.submit(trained)
    assert distance(result, trained) <= error * distance(trained, wide)
    assert_same(result["w2"], wide["w2"])
    assert share(task, "up") < 0.7 * most


def test_a_restarted_site_is_told_that_its_link_is_slow(tmp_path):
    federation = slow_after(Federation(tmp_path), 0)
    play_round(federation, BF16, 0)
    for site in "ab":
        client = Client(Folder(tmp_path / "new" / site), Options())
        client.open(federation.assign(site, dxo(BF16)).ticket, bool, ignore)
        assert client.is_slow() == (site == "a")


def carry(window, seconds, link_rate, round_trip, server_rate=math.inf, busy=False):
    """A window's worth arrives in a round trip, or as soon as the link and the server allow."""
    now, limits = 0.0, []
    window.note_round_trip(round_trip)
    while now < seconds:
        nbytes = window.nbytes
        on_link = max(round_trip, nbytes / link_rate)
        took = max(on_link, nbytes / server_rate)
        window.note_delivery(nbytes, took, late=False)
        window.note_passage(nbytes, nbytes, on_link, busy=busy)
        now += took
        limits.append(window.limit)
    return min(limits)


def limit_after(*how, **more):
    return carry(Window(1 << 20), *how, **more)


def test_only_the_links_own_rate_counts_as_its_limit():
    assert limit_after(2, 12e6, 0.02) == pytest.approx(12e6)
    assert limit_after(3, 2e8, 0.15) == pytest.approx(2e8), "not the rates at which the window grew"
    assert limit_after(3, 1e9, 0.001, server_rate=1e7) > 1e8


def test_a_link_stays_slow_through_a_burst_and_until_it_has_been_fast_for_a_while():
    carry(window := Window(1 << 20), 2, 125e6, 0.002)
    assert not window.slow
    carry(window, 4, 12e6, 0.002)
    assert window.slow
    carry(window, 0.01, 1e9, 0.002)
    assert window.slow
    carry(window, 1, 125e6, 0.002)
    assert not window.slow


@pytest.mark.parametrize(("rate", "slow"), [(12e6, False), (2e6, True)])
def test_while_an_end_is_short_of_cpu_only_a_far_slower_link_counts(rate, slow):
    carry(window := Window(1 << 20), 5, rate, 0.002, busy=True)
    assert window.slow == slow
    carry(window, 1, rate, 0.002)
    carry(window, 5, rate, 0.002, busy=True)
    assert window.slow


@pytest.mark.parametrize(("own", "idle", "busy"), [(0.1, 1.5, False), (0.9, 15, True), (0.1, 0.1, True)])
def test_a_process_is_busy_if_it_or_its_machine_is(monkeypatch, own, idle, busy):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, process_time=lambda: own * clock.now)
    monkeypatch.setattr(load, "time", clock)
    monkeypatch.setattr(load, "_last", None)
    monkeypatch.setattr(load.psutil, "cpu_times", lambda: SimpleNamespace(idle=idle * clock.now))
    assert not load.is_busy()
    clock.now = 1
    assert load.is_busy() == busy
