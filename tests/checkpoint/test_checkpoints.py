"""Reading and writing the checkpoints of `SafetensorsPersistor`."""

import copy
import json
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file, save_model

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.checkpoint.files import read_checkpoint, write_checkpoint
from nvflare_tensor_stream.checkpoint.weights import MappedWeights
from nvflare_tensor_stream.system import memory

from ..ends import assert_same


def read(path, as_numpy=False):
    return MappedWeights.of(read_checkpoint(path, path.with_name("scratch"), as_numpy=as_numpy))


def in_order(weights):
    return dict(sorted(weights.items()))


def state():
    torch.manual_seed(0)
    return {
        "byte": torch.arange(3, dtype=torch.uint8),
        "count": torch.tensor(7),
        "empty": torch.empty(0, 2),
        "half": torch.randn(5, 3).bfloat16(),
        "mask": torch.tensor([True, False]),
        "weight": torch.randn(70, 9),
    }


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("model.safetensors", save_file),
        ("MODEL.SAFETENSORS", save_file),
        ("no suffix", save_file),
        ("model.pt", torch.save),
        ("stock.pt", lambda weights, path: torch.save({"model": weights, "train_conf": {"a": 1}}, path)),
        ("old.pth", lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False)),
    ],
)
def test_each_kind_of_file_reads_and_is_never_changed(tmp_path, name, save):
    save(state(), tmp_path / name)
    stored, weights = (tmp_path / name).read_bytes(), read(tmp_path / name)
    assert_same(in_order(weights), state())
    weights["weight"].zero_()
    assert (tmp_path / name).read_bytes() == stored
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_what_is_written_loads_with_safetensors_and_starts_a_new_job(tmp_path):
    path, weights = tmp_path / "out.safetensors", {**state(), "x": np.arange(6.0).reshape(2, 3).T}
    write_checkpoint(path, weights, {"round": "3"})
    expected = {**state(), "x": torch.arange(6.0).double().reshape(2, 3).T}
    assert_same(in_order(load_file(path)), expected)
    assert_same(dict(read(path)), expected)
    assert safe_open(path, "pt").metadata() == {"format": "pt", "nvflare_tensor_stream": "1", "round": "3"}
    kinds = {name: type(value) for name, value in read(path, as_numpy=True).items()}
    assert kinds == {**dict.fromkeys(weights, np.ndarray), "half": torch.Tensor}


@pytest.mark.slow
def test_a_sharded_hugging_face_folder_goes_round_with_its_tied_head(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_positions=8, n_embd=16, n_layer=2, n_head=2))
    model.save_pretrained(tmp_path / "hub", max_shard_size="10KB")
    assert len(list((tmp_path / "hub").glob("*.safetensors"))) > 2
    weights = read(tmp_path / "hub")
    assert_same(in_order(weights), in_order(model.state_dict()))
    assert weights["lm_head.weight"].data_ptr() == weights["transformer.wte.weight"].data_ptr()

    trained = {name: tensor + 1 for name, tensor in weights.items()}
    model.config.save_pretrained(tmp_path / "result")
    write_checkpoint(tmp_path / "result/model.safetensors", trained, {})
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "result")
    assert_same(in_order(loaded.state_dict()), in_order(trained))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_names_that_save_model_left_out_come_back(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    save_model(model, tmp_path / "tied.safetensors")
    assert_same(in_order(read(tmp_path / "tied.safetensors")), in_order(model.state_dict()))


def cut_short(path):
    save_file(state(), path)
    path.write_bytes(path.read_bytes()[:-5])


def with_header(shape=(0,), ties="[]"):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}
    header = json.dumps({"w": entry, "__metadata__": {"nvflare_tensor_stream": "1", "ties": ties}}).encode()
    return lambda path: path.write_bytes(len(header).to_bytes(8, "little") + header)


def with_index(text):
    return lambda path: path.mkdir() or (path / "model.safetensors.index.json").write_text(text)


def missing_shard(path):
    path.mkdir()
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "part-1.safetensors"}}))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "does not exist on the server"),
        (lambda path: path.mkdir(), "has no model.safetensors"),
        (lambda path: path.touch(), "neither a safetensors file nor a state dict"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "loads without running code"),
        (lambda path: torch.save(torch.ones(1), path), "holds a Tensor, not a state dict"),
        (lambda path: torch.save({"a": {"b": torch.ones(1)}, "c": torch.ones(1)}, path), r"cannot save 'a' \(dict\)"),
        (lambda path: save_file({}, path), "holds no tensors"),
        (with_header(shape=[0, 2**63]), r"'w' in .*start has the impossible shape"),
        (with_header(shape=[0] + [1] * 99), "has the impossible shape"),
        (with_header(ties="[" * 5000), "the list of ties in .*start is nested more than 100"),
        (with_header(ties="[7]"), "the list of ties in .*start is not a list of lists"),
        (with_index("[" * 5000), "index.json is nested more than 100"),
        (with_index('{"weight_map": {"w": "../other"}}'), "names '../other', which is not inside"),
        (cut_short, "is not a whole safetensors file"),
        (missing_shard, "lists the shard part-1.safetensors, which is missing"),
    ],
)
def test_a_bad_checkpoint_is_named(tmp_path, make, message):
    make(tmp_path / "start")
    with pytest.raises(TensorStreamError, match=message):
        read(tmp_path / "start")


def test_a_deep_copy_is_independent_and_stays_on_disk(tmp_path):
    save_file({"big": torch.ones(32 << 20), "replaced": torch.ones(2), "written": torch.ones(2)}, tmp_path / "m")
    weights = read(tmp_path / "m")
    weights["replaced"] = torch.zeros(2)
    weights["written"] += 1
    before = memory.anonymous_bytes()
    twin = copy.deepcopy(weights)
    assert twin["big"].min() == 1
    assert memory.anonymous_bytes() - before < weights["big"].nbytes / 4
    assert [float(twin[name][0]) for name in ("replaced", "written")] == [0, 2]
    for tensor in twin.values():
        tensor[0] = 9
    assert [float(weights[name][0]) for name in ("big", "replaced", "written")] == [1, 0, 2]
    del weights["big"]
    assert type(pickle.loads(pickle.dumps(weights))) is dict


SAVER = """
import itertools, pathlib, sys, torch
from nvflare_tensor_stream.checkpoint.files import write_checkpoint
for round in itertools.count():
    weights = {name: torch.full((4 << 20,), float(round)) for name in "abcd"}
    write_checkpoint(pathlib.Path(sys.argv[1]), weights, {"round": str(round)})
"""


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_last_whole_checkpoint(tmp_path):
    path, partial = tmp_path / "model.safetensors", tmp_path / ".model.safetensors.partial"

    def half_written():
        try:
            return path.exists() and 0 < partial.stat().st_size < path.stat().st_size
        except FileNotFoundError:
            return False

    with subprocess.Popen([sys.executable, "-c", SAVER, path]) as saver:
        try:
            while saver.poll() is None:
                if half_written():
                    saver.send_signal(signal.SIGSTOP)
                    time.sleep(0.1)
                    if half_written():
                        break
                    saver.send_signal(signal.SIGCONT)
                time.sleep(0.001)
        finally:
            saver.kill()
    assert half_written()
    round = float(safe_open(path, "pt").metadata()["round"])
    assert [tensor.unique().tolist() for tensor in load_file(path).values()] == [[round]] * 4
    write_checkpoint(path, state(), {})
    assert list(tmp_path.iterdir()) == [path]
