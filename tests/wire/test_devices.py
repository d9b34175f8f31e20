"""Tensors on other devices, and with no memory."""

import pytest
import torch

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.flare.messages.payload import split
from nvflare_tensor_stream.options import CODECS
from nvflare_tensor_stream.tensors import devices, spec

from ..ends import Federation, assert_same, distance, dxo, moved, random_model
from ..gpu import CUDA, on_a_gpu
from ..site.awkward import awkward_payload


class Elsewhere(torch.Tensor):
    """Says that it is not on the CPU, so that it takes a device tensor's way but for the pinned buffer."""

    is_cpu = False


def to_device(device, tensor):
    return tensor.cuda() if device == "cuda" else tensor.as_subclass(Elsewhere)


@pytest.mark.parametrize("device", ["elsewhere", CUDA])
@pytest.mark.parametrize("codec", ["raw", "zstd", "mxfp4"])
def test_each_tensor_is_copied_to_the_host_once(tmp_path, monkeypatch, device, codec):
    task = Federation(tmp_path, codec=codec, chunk_bytes=1 << 20).fetch("a", random_model(size=300_000))
    trained, copied = moved(task.model, 1, only=["w0", "w1"]), []
    trained["w1"] *= 3  # mxfp4 gives up on it, and mxint8 starts again
    monkeypatch.setattr(spec, "MOST_COPIED_BYTES", 1 << 20)
    monkeypatch.setattr(spec, "copy_to_host", lambda *how: copied.append(len(how[1])) or devices.copy_to_host(*how))
    result = task.submit({name: to_device(device, tensor) for name, tensor in trained.items()})
    assert (sum(copied), len(copied)) == (sum(tensor.nbytes for tensor in trained.values()), 6)
    assert distance(result, trained) <= ((0.12 * 0.01 + 0.01 * 2) * 300_000**0.5 if codec == "mxfp4" else 0)


@on_a_gpu
@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["WEIGHTS", "WEIGHT_DIFF"])
def test_rounds_trained_on_a_gpu_end_as_those_trained_on_the_cpu(tmp_path, codec, dtype, kind):
    def rounds(device):
        federation, model, sent = Federation(tmp_path / device, codec=codec), random_model(dtype=dtype), []
        model["head"] = model["w0"]
        for round in range(3):
            task = federation.fetch("a", model)
            trained = moved(task.model, round, sigma=0.03, only=["w0", "w1"])
            if kind == "WEIGHT_DIFF":
                trained = {name: tensor - task.model[name] for name, tensor in trained.items()}
            trained = {name: tensor.to(device) for name, tensor in trained.items()}
            result = task.submit({**trained, "head": trained["w0"].detach()}, kind)
            model = {name: t + model[name] if kind == "WEIGHT_DIFF" else t.clone() for name, t in result.items()}
            sent.append(task.up.wire_bytes)
        return model, sent

    (model, sent), (expected, expected_sent) = rounds("cuda"), rounds("cpu")
    assert_same(model, expected)
    assert sent == pytest.approx(expected_sent, rel=0.02)


@on_a_gpu
def test_a_result_is_read_only_once_its_side_stream_has_finished(tmp_path):
    task = Federation(tmp_path).fetch("a", random_model())
    result = {name: tensor.cuda() for name, tensor in task.model.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2_000_000_000)
        for tensor in result.values():
            tensor += 1
    assert_same(task.submit(result), {name: tensor + 1 for name, tensor in task.model.items()})


@on_a_gpu
def test_views_and_dtypes_leave_the_device_through_one_pinned_buffer(tmp_path):
    big = torch.randn(3000, 2000)
    sent = {
        "large": big,
        "transposed": big.bfloat16().T,
        "flags": big[::7] > 0,
        "waves": torch.view_as_complex(big.view(-1, 2)).conj(),
    }
    task = Federation(tmp_path, chunk_bytes=1 << 20).assign("a", {})
    buffer = devices._pinned()
    assert_same(task.submit({name: tensor.cuda() for name, tensor in sent.items()}), sent)
    assert buffer.is_pinned()
    assert devices._pinned() is buffer


@pytest.mark.parametrize("device", ["meta", CUDA])
def test_a_default_device_changes_nothing(tmp_path, device):
    sent = awkward_payload()
    with torch.device(device):
        task = Federation(tmp_path).fetch("a", sent)
        result = task.submit(task.model)
    assert_same([task.model, result], [awkward_payload()] * 2)


def freed(offset):
    tensor = torch.ones(100)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("make", [lambda: freed(0), lambda: freed(5), lambda: torch._efficientzerotensor(100)])
def test_a_tensor_with_no_memory_is_named_and_not_tied(make):
    with pytest.raises(TensorStreamError, match="'first': it is a tensor with no memory of its own"):
        split(dxo({"first": make(), "second": make()}))
