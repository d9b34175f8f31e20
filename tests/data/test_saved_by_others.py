"""Logs and tensor files as other programs, and older ones, leave them."""

import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from nvflare_tensor_stream.data import ValidationError, load_tensor_from_file, parse_tensorboard_as_dict, save_to_json

TENSOR = torch.arange(6.0).reshape(2, 3)


def log(folder, steps, value, name="1", **arguments):
    with SummaryWriter(folder / "new", **arguments) as writer:
        for step in steps:
            writer.add_scalar("loss", value, step)
    (file,) = (folder / "new").iterdir()
    file.rename(folder / f"events.out.tfevents.{name}")


def points(folder):
    frame = parse_tensorboard_as_dict(folder, ["loss"])["loss"]
    return list(zip(frame["run"], frame["step"], frame["value"], strict=True))


def test_a_run_that_is_a_link_is_read_once_even_if_links_go_round(tmp_path):
    log(tmp_path / "elsewhere", [0], 1)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "runs")
    assert points(tmp_path / "runs") == [("linked", 0, 1)]


@pytest.mark.parametrize("later", [[3, 4], []])
def test_points_that_a_resumed_run_withdrew_are_gone(tmp_path, later):
    for run in "ab":
        log(tmp_path / run, range(6), 1)
    log(tmp_path / "b", later, 2, "2", purge_step=3)
    kept = [("a", step, 1) for step in range(6)] + [("b", step, 1) for step in range(3)]
    assert points(tmp_path) == kept + [("b", step, 2) for step in later]


def test_numpys_numbers_are_json_keys(tmp_path):
    counts = dict(zip(*np.unique([3, 3, 5], return_counts=True), strict=True))
    save_to_json({"counts": counts, np.float32(0.5): 1, np.True_: 2, torch.tensor(7): 3}, tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text()) == {"counts": {"3": 2, "5": 1}, "0.5": 1, "true": 2, "7": 3}


def old_style(value, path):
    torch.save(value, path, _use_new_zipfile_serialization=False)


def under_numpy_1(value, path):
    torch.save(value.numpy(), path.with_name("new"))
    with zipfile.ZipFile(path.with_name("new")) as new, zipfile.ZipFile(path, "w") as older:
        for name in new.namelist():
            older.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))


@pytest.mark.parametrize("name", ["a.pt", "a.pkl", "a.np", "a"])
@pytest.mark.parametrize(
    "save",
    [
        old_style,
        under_numpy_1,
        lambda value, path: path.write_bytes(pickle.dumps(value)),
        lambda value, path: path.write_bytes(pickle.dumps(value.numpy(), 2).replace(b"numpy._core", b"numpy.core")),
    ],
)
def test_a_tensor_file_is_known_by_its_content(tmp_path, name, save):
    save(TENSOR, tmp_path / name)
    assert torch.equal(load_tensor_from_file(tmp_path / name), TENSOR)


def test_no_name_lets_a_pickle_run_code(tmp_path):
    (tmp_path / "a.pt").write_bytes(pickle.dumps(print))
    old_style(print, tmp_path / "a.pkl")
    for name in ("a.pt", "a.pkl"):
        with pytest.raises(ValidationError, match="allow_pickle=True"):
            load_tensor_from_file(tmp_path / name)
