"""What arrives equals what was sent."""

import copy
import gc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nvflare.apis.dxo import DXO

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.flare.messages.payload import split
from nvflare_tensor_stream.scratch.buffers import Buffers
from nvflare_tensor_stream.tensors.spec import TensorBytes

from ..ends import CHUNK, Federation, assert_same, bits, dxo, random_model
from ..site.awkward import awkward_payload


@pytest.mark.parametrize("codec", ["raw", "zstd", "mxfp4"])
def test_awkward_tensors_cross_both_ways_unchanged(tmp_path, codec):
    federation, sent = Federation(tmp_path, codec=codec), dxo(awkward_payload())
    task = federation.assign("a", sent)
    assert_same(task.download(), dxo(awkward_payload()))
    other = {"other": awkward_payload()}
    assert_same(task.take(task.upload(other, None)), {"other": awkward_payload()})
    assert bits(sent["DXO"]["data"]["tied"][0]) == bits(awkward_payload()["tied"][0])
    assert federation.largest_message <= CHUNK


def test_many_small_tensors_share_chunks(tmp_path):
    federation = Federation(tmp_path)
    model = {f"t{index}": torch.full((3,), float(index)) for index in range(3000)}
    messages = []
    federation.faults = lambda deliver, request: messages.append(1) or deliver(request)
    task = federation.fetch("a", model)
    assert_same(task.submit(task.model), model)
    assert federation.largest_message <= CHUNK
    assert len(messages) < 200


@pytest.mark.parametrize("packed", [False, True])
def test_equal_tensors_cross_once_and_only_one_object_arrives_as_one(tmp_path, packed):
    def tied(weight):
        return {"embedding": weight, "same": weight, "head": weight.detach(), "twin": weight.clone()}

    weight = torch.randn(50_000)
    task = Federation(tmp_path).fetch("a", tied(weight), packed=packed)
    for got, sent in ((task.model, weight), (task.submit(tied(weight * 2)), weight * 2)):
        got["embedding"] += 1
        assert_same(dict(got), {"embedding": sent + 1, "same": sent + 1, "head": sent, "twin": sent})
    assert max(task.down.wire_bytes, task.up.wire_bytes) < 1.05 * weight.nbytes


def test_dxo_objects_are_entered_and_left_unchanged(tmp_path):
    inner = DXO("WEIGHTS", {"w": torch.arange(9.0)}, {"control": np.arange(3)})
    received = Federation(tmp_path).fetch("a", {"inner": inner}).model["inner"]
    assert received is not inner
    assert_same(received.to_dict(), inner.to_dict())


def test_a_result_is_copy_on_write_and_outlives_the_job(tmp_path):
    federation = Federation(tmp_path, codec="raw")
    result = federation.fetch("a", random_model()).submit(random_model(1))
    (file,) = (tmp_path / "server").iterdir()
    stored = file.read_bytes()
    result["w0"].zero_()
    assert file.read_bytes() == stored
    federation.server.close()
    assert_same(copy.deepcopy(result["w1"]), random_model(1)["w1"])


@pytest.mark.slow
def test_a_kept_result_is_not_overwritten_by_later_rounds(tmp_path):
    federation, kept = Federation(tmp_path, chunk_bytes=1 << 20), []
    for round in range(4):
        result = federation.fetch("a", random_model(size=200_000)).submit(random_model(round + 1, size=200_000))
        kept.append(result["w1"][5:9].numpy() if round % 2 else None)
        del result
        gc.collect()
    for round in (1, 3):
        assert np.array_equal(kept[round], random_model(round + 1, size=200_000)["w1"][5:9])


def test_memory_is_reused_only_when_nothing_refers_to_it():
    buffers = Buffers()
    first, second = buffers.take([1 << 20, 1 << 20])
    addresses, view = [first.ctypes.data, second.ctypes.data], torch.frombuffer(first[8:][:16], dtype=torch.int8)
    buffers.start_keeping()
    del first, second
    later = [buffer.ctypes.data for buffer in buffers.take([1 << 20, 1 << 20])]
    assert addresses[1] in later
    assert view.data_ptr() - 8 == addresses[0] not in later


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.integers(1, 6), max_size=4), st.randoms(use_true_random=False), st.booleans())
def test_any_range_of_any_view_reads_as_its_contiguous_copy(shape, random, as_numpy):
    tensor = torch.arange(int(np.prod(shape)), dtype=torch.int32).reshape(shape)
    tensor = tensor.permute(random.sample(range(len(shape)), len(shape)))
    tensor = tensor[tuple(slice(None, None, random.randint(1, 2)) for _ in shape)]
    source, whole = TensorBytes("t", tensor.numpy() if as_numpy else tensor), bits(tensor)
    offset = random.randrange(len(whole))
    length = random.randint(1, len(whole) - offset)
    assert source.read(offset, length).tobytes() == whole[offset : offset + length]


def looped():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.empty(3, device="meta"), "no values"),
        (lambda: torch.nn.UninitializedParameter(), "no values"),
        (lambda: np.array([{}, 1], dtype=object), "dtype object"),
        (lambda: np.ma.masked_array([1, 2], [0, 1]), "masked"),
        (lambda: print, "cannot serialise"),
        (lambda: 1 << 80, "cannot serialise"),
        (looped, "contains itself"),
    ],
)
def test_what_cannot_be_carried_is_named(make, reason):
    with pytest.raises(TensorStreamError, match=f"block/odd.*{reason}"):
        split(dxo({"fine": torch.ones(2), "block": {"odd": make()}}))


@pytest.mark.parametrize(
    "data", [{"w\ud800": torch.zeros(2)}, {"w\ud800": {"b": 1}}, {"w": "\ud800", "x": torch.zeros(1)}]
)
def test_text_with_a_lone_surrogate_is_named(tmp_path, data):
    with pytest.raises(
        TensorStreamError, match=r"cannot carry 'w(\\ud800)?(/b)?': its name or its text is not valid Unicode"
    ):
        Federation(tmp_path).fetch("a", data)
