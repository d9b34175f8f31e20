"""A lossy result stays packed on its way to `DiskAggregator`, and is ordinary tensors for anything else."""

import copy
import gc
import os
import pickle
import weakref

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream.checkpoint.files import read_checkpoint, write_checkpoint
from nvflare_tensor_stream.checkpoint.weights import MappedWeights
from nvflare_tensor_stream.errors import PayloadError
from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.fold.mean import Mean
from nvflare_tensor_stream.scratch.folder import DiskFile, Folder
from nvflare_tensor_stream.system import collector

from ..ends import Federation, assert_same, distance, moved, random_model

WEIGHTS = {"a": 1, "b": 2, "c": 5}


def on_disk(folder, dtype=torch.float32):
    folder.mkdir(exist_ok=True)
    save_file(random_model(dtype=dtype, size=150_000), folder / "start.safetensors")
    return MappedWeights.of(read_checkpoint(folder / "start.safetensors", folder / "scratch", as_numpy=False))


def results(federation, model, packed, seed=0):
    for site, weight in WEIGHTS.items():
        task = federation.fetch(site, model, packed=packed)
        yield task.submit(moved(task.model, seed + weight)), weight


def fold(folder, model, weighted):
    mean = Mean(model, Folder(folder / "sums"))
    for params, weight in weighted:
        mean.add(mean.check(params, lambda _: True, is_difference=False, weight=weight))
    return mean.result(Output({}))


def both_means(tmp_path, dtype):
    """Returns the model, the mean of packed results, the mean of dense ones, and the dense results."""
    means = []
    for packed in (True, False):
        folder = tmp_path / str(packed)
        model = on_disk(folder, dtype)
        arrived = list(results(Federation(folder, codec="mxfp4"), model, packed))
        means.append(fold(folder, model, arrived))
        assert all(bool(hasattr(params, "packed") and params.packed()) == packed for params, _ in arrived)
    return model, *means, [params for params, _ in arrived]


def test_the_mean_of_packed_results_is_the_mean_of_the_dense_ones(tmp_path):
    model, packed, dense, _ = both_means(tmp_path, torch.float32)
    assert distance(packed, dense) < 1e-4 * distance(packed, model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_the_two_means_differ_only_by_the_rounding_of_the_dense_results(tmp_path, dtype):
    model, packed, dense, each = both_means(tmp_path, dtype)
    for name in model:
        largest = torch.stack([result[name].float().abs() for result in each]).amax(0)
        last_place = torch.finfo(dtype).eps * largest.clamp(min=torch.finfo(dtype).tiny)
        assert ((packed[name].float() - dense[name].float()).abs() <= last_place).all()


def test_a_round_writes_the_model_once_and_that_file_is_the_checkpoint(tmp_path, monkeypatch):
    federation, model, written, call = Federation(tmp_path, codec="mxfp4"), on_disk(tmp_path), [], DiskFile._call
    nbytes = sum(tensor.nbytes for tensor in model.values())
    model = fold(tmp_path, model, results(federation, model, True))

    def counting(self, function, *arguments):
        count = call(self, function, *arguments)
        if function in (os.pwrite, os.pwritev) and self.path.parent.name in ("server", "sums"):
            written.append(count)
        return count

    monkeypatch.setattr(DiskFile, "_call", counting)
    model = fold(tmp_path, model, results(federation, model, True, seed=10))
    write_checkpoint(saved := tmp_path / "model.safetensors", model, {})
    # The model and the replica; and packed, the step down and the three results.
    assert 2 < sum(written) / nbytes < 2 + 4 * 4.3 / 32
    assert any(saved.samefile(path) for path in (tmp_path / "sums").iterdir())
    assert_same(load_file(saved), dict(model))


def test_a_model_that_was_changed_after_aggregation_is_saved_as_it_now_is(tmp_path):
    model = on_disk(tmp_path)
    model = fold(tmp_path, model, results(Federation(tmp_path, codec="mxfp4"), model, True))
    model["w1"][70_000] = 42
    write_checkpoint(tmp_path / "model.safetensors", model, {})
    assert_same(load_file(tmp_path / "model.safetensors"), dict(model))


LOOKS = {
    "item": lambda params: params["w0"],
    "get": lambda params: params.get("w0"),
    "values": lambda params: next(iter(params.values())),
    "items": lambda params: next(iter(params.items()))[1],
    "pop": lambda params: params.pop("w0"),
    "dict": lambda params: dict(params)["w0"],
    "stars": lambda params: {**params}["w0"],
    "keywords": lambda params: (lambda **given: given)(**params)["w0"],
    "union": lambda params: ({} | params)["w0"],
    "copy": lambda params: copy.copy(params)["w0"],
    "deep copy": lambda params: copy.deepcopy(params)["w0"],
    "pickle": lambda params: pickle.loads(pickle.dumps(params))["w0"],
}


@pytest.mark.slow
@pytest.mark.parametrize("look", LOOKS)
def test_any_look_at_a_packed_result_sees_ordinary_tensors(tmp_path, look):
    model = on_disk(tmp_path)
    dense, _ = next(results(Federation(tmp_path / "dense", codec="mxfp4"), model, False))
    params, _ = next(results(Federation(tmp_path, codec="mxfp4"), model, True))
    assert list(params) == list(model)
    assert params.packed()
    assert_same(LOOKS[look](params), dense["w0"])
    assert params.packed() is None


def test_a_change_to_a_packed_result_is_what_gets_aggregated(tmp_path):
    model = on_disk(tmp_path)
    params, weight = next(results(Federation(tmp_path, codec="mxfp4"), model, True))
    params["w0"].fill_(0.5)
    torch.testing.assert_close(fold(tmp_path, model, [(params, weight)])["w0"], torch.full_like(model["w0"], 0.5))


def test_a_packed_result_keeps_its_value_when_the_model_that_it_came_from_is_changed_in_place(tmp_path):
    model = on_disk(tmp_path)
    dense, _ = next(results(Federation(tmp_path / "dense", codec="mxfp4"), model, False))
    params, _ = next(results(Federation(tmp_path, codec="mxfp4"), model, True))
    model["w0"].zero_()
    assert_same(params["w0"], dense["w0"])


@pytest.mark.parametrize("value", [torch.nan, 1e36])
def test_a_packed_result_is_rejected_whole(tmp_path, value):
    federation, model = Federation(tmp_path, codec="mxfp4"), on_disk(tmp_path)
    good, task = next(results(federation, model, True)), federation.fetch("b", model, packed=True)
    trained, mean = moved(task.model, 9), Mean(model, Folder(tmp_path / "sums"))
    trained["w2"][-1] = value
    with pytest.raises(PayloadError, match="'w2' has a value that is not finite, or too large"):
        mean.check(task.submit(trained), lambda _: True, is_difference=False, weight=1)
    mean.add(mean.check(good[0], lambda _: True, is_difference=False, weight=1))
    assert_same(dict(mean.result(Output({}))), dict(fold(tmp_path, model, [good])))


@pytest.mark.slow
def test_dense_results_that_wait_for_the_fold_hold_no_descriptors(tmp_path):
    federation, model = Federation(tmp_path, codec="mxfp4"), on_disk(tmp_path)
    mean, descriptors = Mean(model, Folder(tmp_path / "sums")), []
    for seed in range(3):
        for params, weight in results(federation, model, False, seed):
            mean.add(mean.check(params, lambda _: True, is_difference=False, weight=weight))
        gc.collect()
        descriptors.append(sum(str(tmp_path) in file.path for file in psutil.Process().open_files()))
    assert len(set(descriptors)) == 1


def test_a_packed_result_goes_with_its_last_reference_and_waits_for_no_collection(tmp_path):
    params, _ = next(results(Federation(tmp_path, codec="mxfp4"), on_disk(tmp_path), True))
    stored = weakref.ref(params.packed()["w1"][1])
    with collector.paused():
        del params
        assert stored() is None
