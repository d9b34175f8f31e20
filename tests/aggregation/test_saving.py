"""The files that `SafetensorsPersistor` starts from and leaves."""

import argparse
import collections
import errno
import os
import pathlib
import stat
import zipfile

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import TensorStreamError

from ..ends import assert_same
from .jobs import EITHER, adding, first_model, result_of, run

WEIGHTS = {"b": torch.ones(2), "w": torch.arange(6.0).reshape(2, 3)}


class Settings(dict):
    """Like Lightning's hyperparameters."""


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def unchanged(params, *_):
    return params


@pytest.mark.parametrize(
    "content",
    [
        lambda _: {"state_dict": WEIGHTS, "hyper_parameters": argparse.Namespace(lr=0.1, data=pathlib.Path("x"))},
        lambda _: {"state_dict": WEIGHTS, "hyper_parameters": Settings(a=1), "seen": collections.defaultdict(list)},
        lambda _: {"model": WEIGHTS, "best": np.float64(0.9), "confusion": np.eye(2)},
        lambda _: {**WEIGHTS, "best": np.float32(0.9), "epoch": 3, "args": argparse.Namespace(a=1)},
        lambda folder: {"model": WEIGHTS, "callback": Trap(folder / "ran")},
        lambda _: {name: tensor.numpy() for name, tensor in WEIGHTS.items()},
    ],
)
def test_what_a_trainer_saved_beside_the_weights_is_passed_over_and_runs_no_code(tmp_path, content):
    torch.save(content(tmp_path), tmp_path / "last.ckpt")
    allowed = torch.serialization.get_safe_globals()
    assert_same(result_of(run(tmp_path, tmp_path / "last.ckpt", unchanged)), WEIGHTS)
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_a_score_that_numpy_1_saved_and_the_old_format(tmp_path):
    content = {"model": WEIGHTS, "best": np.float64(0.9), "args": argparse.Namespace(a=1)}
    torch.save(content, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(content, tmp_path / "new.pt")
    with zipfile.ZipFile(tmp_path / "new.pt") as new, zipfile.ZipFile(tmp_path / "numpy1.pt", "w") as older:
        for name in new.namelist():
            older.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    for name in ("old.pt", "numpy1.pt"):
        assert_same(result_of(run(tmp_path, tmp_path / name, unchanged)), WEIGHTS)


def test_a_module_among_the_weights_is_not_dropped_in_silence(tmp_path):
    torch.save({**WEIGHTS, "model": torch.nn.Linear(1, 1)}, tmp_path / "start.pt")
    with pytest.raises(TensorStreamError, match="it holds a whole module"):
        first_model(tmp_path, tmp_path / "start.pt")


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"])
def test_narrow_floats_go_round(tmp_path, save, dtype):
    if not hasattr(torch, dtype):
        pytest.skip("this torch has no such dtype")
    data = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    save({"narrow": data.view(getattr(torch, dtype))}, tmp_path / "start")
    got = result_of(run(tmp_path, tmp_path / "start", unchanged))["narrow"]
    assert got.dtype == getattr(torch, dtype) and torch.equal(got.view(torch.uint8), data)


@EITHER
@pytest.mark.parametrize("metric", ["loss", "error"], ids=["with a selector", "without one"])
@pytest.mark.parametrize("name", ["mine.pt", "mine.safetensors"])
def test_with_a_stop_condition_the_best_model_is_the_one_that_was_measured(tmp_path, disk, metric, name):
    save_file({"w": torch.zeros(1)}, tmp_path / "start")
    stop = {"stop_cond": f"{metric} < 0", "patience": 2, "save_filename": name, "metric": metric}
    job = run(tmp_path, tmp_path / "start", adding(1), disk, num_rounds=9, losses=[9, 5, 3, 6, 7], **stop)
    assert job.rounds == [0, 1, 2, 3, 4]
    for file, round in (("best_FL_global_model", 1), ("FL_global_model", 2)):
        assert result_of(job, f"{file}.safetensors")["w"] == round + 1
        assert safe_open(job.app / f"{file}.safetensors", "pt").metadata()["round"] == str(round)
    assert (torch.load(job.app / name)["model"] if name == "mine.pt" else load_file(job.app / name))["w"] == 2


@EITHER
def test_a_file_system_that_cannot_sync_a_folder(tmp_path, monkeypatch, disk):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    save_file({"w": torch.zeros(1)}, tmp_path / "start")
    monkeypatch.setattr(os, "fsync", fsync)
    assert result_of(run(tmp_path, tmp_path / "start", adding(1), disk, resume=tmp_path / "run"))["w"] == 2
