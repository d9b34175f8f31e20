"""The files that `SafetensorsPersistor` starts from and leaves."""

import argparse
import collections
import contextlib
import errno
import os
import pathlib
import shutil
import stat
import zipfile

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.flare.aggregation import persistor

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


def adam_state():
    optimizer = torch.optim.Adam([weight := torch.ones(2)])
    weight.grad = torch.ones(2)
    optimizer.step()
    return optimizer.state_dict()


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
        lambda _: {"network_weights": WEIGHTS, "optimizer_state": adam_state(), "epoch": 3, "best": torch.tensor(0.9)},
        lambda _: {"run": {"net": WEIGHTS, "rng": torch.get_rng_state()}, "log": {"loss": [1.0]}},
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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"net": WEIGHTS, "ema": WEIGHTS}, "has tensors under each of 'net', 'ema'"),
        ({**WEIGHTS, "block._extra_state": 7}, "'block._extra_state' in .* is a part of the model, but not a tensor"),
        ({**WEIGHTS, "__metadata__": torch.ones(1)}, "cannot save '__metadata__'"),
        ({**WEIGHTS, "\udc80": torch.ones(1)}, "safetensors cannot hold a tensor of that name"),
    ],
)
def test_a_file_that_cannot_be_taken_whole_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "start.pt")
    with pytest.raises(TensorStreamError, match=message):
        first_model(tmp_path, tmp_path / "start.pt")


@pytest.fixture
def zero(tmp_path):
    save_file({"w": torch.zeros(1), "frozen": torch.zeros(3)}, tmp_path / "start")
    return tmp_path / "start"


def stepping(params, *_):
    return {"w": params["w"] + 1}


def saved_values(job):
    return {name: (float(model["w"]), float(model["frozen"][0])) for name, model in job.saved().items()}


@EITHER
@pytest.mark.parametrize("metric", ["loss", "error"], ids=["with a selector", "without one"])
@pytest.mark.parametrize("odd", [np.nan, -np.inf])
def test_a_metric_that_is_not_finite_is_never_the_best(tmp_path, zero, disk, metric, odd):
    stop = {"stop_cond": f"{metric} <= 0.01", "metric": metric, "losses": [odd, 5, 3, odd, 4]}
    job = run(tmp_path, zero, stepping, disk, num_rounds=5, **stop)
    assert job.rounds == [0, 1, 2, 3, 4]
    assert saved_values(job) == {"FL_global_model.safetensors": (3, 0), "best_FL_global_model.safetensors": (2, 0)}


@EITHER
@pytest.mark.parametrize("losses", [None, [9, 5, 3]])
def test_a_round_that_is_aborted_is_not_saved(tmp_path, zero, disk, losses):
    jobs = []

    def train(params, site, round):
        if round == 2:
            jobs[0].abort()
        return {"w": params["w"] + 3 * site}

    job = run(tmp_path, zero, train, disk, num_rounds=3, losses=losses, prepare=jobs.append)
    best = {"best_FL_global_model.safetensors": (5, 0)} if losses else {}
    assert (saved_values(job), job.panics) == ({"FL_global_model.safetensors": (10, 0), **best}, [])


@EITHER
@pytest.mark.parametrize("failing", ["write_checkpoint", "link_or_copy"])
def test_a_best_model_that_cannot_be_saved_fails_the_job(tmp_path, zero, monkeypatch, disk, failing):
    def fill_the_disk(*arguments):
        if any("best" in path.name for path in arguments[:2] if isinstance(path, pathlib.Path)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*arguments)

    def as_nvflare_fires_them(job):
        def handle(event, fl_ctx):
            with contextlib.suppress(OSError, TensorStreamError):
                handle_event(event, fl_ctx)

        handle_event, job.persistor.handle_event = job.persistor.handle_event, handle

    write = getattr(persistor, failing)
    monkeypatch.setattr(persistor, failing, fill_the_disk)
    job = run(
        tmp_path, zero, stepping, disk, 3, losses=[9, 5, 3], save_filename="best.x", prepare=as_nvflare_fires_them
    )
    assert "No space left on device" in job.panics[0]
    assert job.rounds == [0, 1]


def write_over(path, tmp_path):
    """As `cp` does it."""
    save_file({"w": torch.full((1,), 77.0), "frozen": torch.full((3,), 77.0)}, other := tmp_path / "other")
    before = path.stat().st_mtime_ns
    with path.open("r+b") as file:
        file.seek(-16, os.SEEK_END)
        file.write(other.read_bytes()[-16:])
    os.utime(path, ns=(before, before + 1))  # the clock may not have ticked


@EITHER
@pytest.mark.parametrize("when", [0, 1])
@pytest.mark.parametrize("which", ["start", "FL_global_model.safetensors"])
def test_a_checkpoint_that_is_written_over_stops_the_job_or_changes_nothing(tmp_path, zero, disk, when, which):
    jobs = []

    def train(params, site, round):
        result = stepping(params)
        if (site, round) == (2, when + (which != "start")):
            write_over(zero if which == "start" else jobs[0].app / which, tmp_path)
        return result

    job = run(tmp_path, zero, train, disk, num_rounds=3, prepare=jobs.append, resume=tmp_path / "run")
    # Only DiskAggregator leaves the start behind, and only its saved file is the live model.
    stops = disk if which != "start" else not (disk and when)
    assert ["was written to while the job's model was in it" in panic for panic in job.panics[:1]] == [True] * stops
    for path in (tmp_path / "run").glob("round-*"):
        assert 77 not in torch.cat(list(load_file(path).values()))
    if not stops:
        assert saved_values(job) == {"FL_global_model.safetensors": (3, 0)}


@EITHER
def test_a_checkpoint_may_be_replaced_by_renaming(tmp_path, zero, disk):
    def train(params, *_):
        write_over(pathlib.Path(shutil.copy(zero, tmp_path / "new")), tmp_path)
        (tmp_path / "new").replace(zero)
        return stepping(params)

    assert result_of(run(tmp_path, zero, train, disk))["frozen"].tolist() == [0] * 3
