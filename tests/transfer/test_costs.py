"""What a round costs, in things that can be counted: requests, passes over a tensor, files and message sizes."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from nvflare_tensor_stream.codecs.base import PIECE_VALUES
from nvflare_tensor_stream.options import LEAN_CHUNK_BYTES, MAX_CHUNK_BYTES
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.system import collector
from nvflare_tensor_stream.tensors.spec import TensorBytes
from nvflare_tensor_stream.transfer.client.client import Client
from nvflare_tensor_stream.transfer.server import sources

from ..ends import CHUNK, Faults, Federation, assert_same, moved, random_model, stored_files


@pytest.mark.parametrize("codec", ["raw", "mxfp4"])
def test_a_tiny_transfer_is_two_requests_each_way(tmp_path, codec):
    federation = Federation(tmp_path, codec=codec, chunk_bytes=MAX_CHUNK_BYTES)
    federation.faults = Faults(rate=0)
    task = federation.fetch("a", random_model(count=10, size=1100))
    assert federation.faults.seen[None] == 2
    task.submit(moved(task.model, 1))
    assert federation.faults.seen[None] == 4


def test_the_facts_about_a_broadcast_are_worked_out_once(tmp_path, monkeypatch):
    passes, inspect = [], sources.inspect
    monkeypatch.setattr(sources, "inspect", lambda *args, **how: passes.append(args) or inspect(*args, **how))
    federation, model, notes = Federation(tmp_path, codec="mxfp4"), random_model(), {}
    for site in "abc":
        assert_same(federation.fetch(site, model, notes=notes).model, model)
    assert len(passes) == len(model)


def test_a_trained_tensor_is_read_once_on_its_way_up(tmp_path, monkeypatch):
    task = Federation(tmp_path, codec="mxfp4").fetch("a", random_model())
    trained, read, seen = moved(task.model, 1), TensorBytes.read, Counter()

    def counting(self, offset, length):
        seen[id(self.tensor)] += length
        return read(self, offset, length)

    monkeypatch.setattr(TensorBytes, "read", counting)
    task.submit(trained)
    for tensor in trained.values():
        assert 1 <= seen[id(tensor)] / tensor.nbytes < 1.01


def test_small_tensors_share_files_and_requests(tmp_path):
    federation = Federation(tmp_path, codec="mxfp4", chunk_bytes=MAX_CHUNK_BYTES)
    model = random_model(count=500, size=1024)
    for round in range(2):
        federation.faults = Faults(rate=0)
        task = federation.fetch("a", model)
        model = task.submit(moved(task.model, round))
    assert federation.faults.seen[None] < 40
    assert len(stored_files(tmp_path / "a")) < 8
    assert len(stored_files(tmp_path / "server")) < 8


@pytest.mark.parametrize("strict_end", ["server", "client"])
def test_the_smaller_chunk_size_holds_in_both_directions(tmp_path, strict_end):
    sizes = {"server": MAX_CHUNK_BYTES, "client": MAX_CHUNK_BYTES, strict_end: CHUNK}
    federation, model = Federation(tmp_path, chunk_bytes=sizes["server"]), random_model(size=200_000)
    options = replace(federation.options, chunk_bytes=sizes["client"])
    federation.client = lambda site: Client(Folder(tmp_path / site), options)
    task = federation.fetch("a", model)
    assert_same(task.model, model)
    assert_same(task.submit(moved(model, 1)), moved(model, 1))
    assert CHUNK / 2 < federation.largest_message <= CHUNK


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_server_with_its_model_on_disk_spends_less_memory_on_messages(tmp_path, monkeypatch, on_disk):
    federation, model = Federation(tmp_path, chunk_bytes=MAX_CHUNK_BYTES), random_model(count=1, size=16 << 20)
    trims, trained = [], moved(model, 1)
    monkeypatch.setattr(collector, "trim", lambda: trims.append(True))
    task = federation.fetch("a", model, packed=on_disk)
    assert_same(task.submit(trained)["w0"], trained["w0"])
    assert len(trims) == (2 if on_disk else 0)
    assert (federation.largest_message <= LEAN_CHUNK_BYTES) == on_disk


@pytest.mark.parametrize("packed", [False, True])
def test_a_value_that_the_encoder_meets_late_still_sends_its_whole_tensor_exactly(tmp_path, packed):
    federation = Federation(tmp_path, codec="mxfp4", chunk_bytes=MAX_CHUNK_BYTES)
    task = federation.fetch("a", random_model(count=2, size=3 * PIECE_VALUES), packed=packed)
    trained = moved(task.model, 1)
    trained["w0"][-1] = torch.inf
    arrived = task.submit(trained)
    assert_same(arrived["w0"], trained["w0"])
    assert 0 < (arrived["w1"] - trained["w1"]).norm() < 0.15 * (trained["w1"] - task.model["w1"]).norm()


def test_the_messages_that_a_server_on_disk_invites_do_not_grow_with_its_sites(tmp_path):
    federation, in_all = Federation(tmp_path), []
    client = federation.lasting["a"] = federation.client("a")
    for sites in ("ab", "abcdefgh"):
        federation.fetch("a", random_model(), packed=True, audience=tuple(sites))
        in_all.append(len(sites) * sum(window.most_slack_bytes for window in client.windows.values()))
    assert in_all[1] <= in_all[0] <= 32 << 20
