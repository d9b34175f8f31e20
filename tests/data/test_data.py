import collections
import io
import json
import os
import pickle
import subprocess
import sys

import fsspec
import numpy as np
import pyarrow.fs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.utils.data import DataLoader, random_split

from nvflare_tensor_stream.data import (
    InfiniteDataLoader,
    ValidationError,
    load_from_json,
    load_tensor_from_file,
    print_json,
    save_to_json,
    train_validation_split,
    train_validation_test_split,
)


def test_importing_loads_no_heavy_library():
    code = (
        "import sys, nvflare_tensor_stream.data; print({'torch', 'pandas', 'tensorboard', 'nvflare'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("max_retries", [0, 1, 3])
def test_loader_starts_over_and_counts_passes(max_retries):
    loader = InfiniteDataLoader(DataLoader(range(5), batch_size=2), max_retries)
    assert len(loader) == 3
    assert [next(loader).tolist() for _ in range(7)] == [[0, 1], [2, 3], [4]] * 2 + [[0, 1]]
    assert loader.iteration_count == 2
    for rewind in (loader.reset, lambda: iter(loader)):
        rewind()
        assert loader.iteration_count == 0
        assert [next(loader).tolist() for _ in range(4)][::3] == [[0, 1], [0, 1]]


def test_loader_retries_an_empty_pass():
    class LateStart:
        starts = 0

        def __iter__(self):
            self.starts += 1
            return iter([7] if self.starts > 2 else [])

    assert next(InfiniteDataLoader(LateStart(), max_retries=2)) == 7
    with pytest.raises(RuntimeError, match="empty"):
        next(InfiniteDataLoader(LateStart(), max_retries=1))


def test_loader_reports_a_bad_batch_instead_of_starting_over():
    loader = InfiniteDataLoader(DataLoader([1, 0, 2], collate_fn=lambda batch: 1 / batch[0]), max_retries=5)
    assert next(loader) == 1
    with pytest.raises(RuntimeError, match="failed with ZeroDivisionError"):
        next(loader)


@pytest.mark.parametrize("arguments", [(None,), (3,), ("abc",), (iter([1]),), ([1], -1), ([1], 1.5)])
def test_loader_refuses_bad_arguments(arguments):
    with pytest.raises(ValidationError):
        InfiniteDataLoader(*arguments)


def test_split_sizes_and_parts():
    train, val = train_validation_split(range(100), 0.29, random_seed=0)
    assert (len(train), len(val)) == (71, 29)
    assert list(val) == list(random_split(range(100), [71, 29], torch.Generator().manual_seed(0))[1])
    assert list(train_validation_split(range(100), 0.29, random_seed=0, return_split="train")) == list(train)
    assert list(train_validation_split(range(100), validation_size=29, random_seed=0, return_split="val")) == list(val)
    assert list(train_validation_split(range(100), 0.29, random_seed=1, return_split="all")[1]) != list(val)
    for spelling in ("return_split", "return_spilt"):
        assert len(train_validation_test_split(range(100), 0.1, 0.57, **{spelling: "test"})) == 57


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 300), st.integers(0, 100), st.integers(0, 100))
def test_three_parts_hold_each_sample_once(total, val, test):
    if val + test > 100:
        with pytest.raises(ValidationError, match="more than 1"):
            train_validation_test_split(range(total), val / 100, test / 100)
        return
    parts = train_validation_test_split(range(total), val / 100, test / 100, random_seed=3)
    assert [len(part) for part in parts[1:]] == [total * val // 100, total * test // 100]
    assert sorted(sample for part in parts for sample in part) == list(range(total))


@pytest.mark.parametrize(
    "arguments",
    [
        {"validation_size": -1},
        {"validation_size": 11},
        {"validation_size": 0.5},
        {"validation_fraction": -0.1},
        {"validation_fraction": float("nan")},
        {"validation_fraction": None},
        {"random_seed": "1"},
        {"return_split": "test"},
        {"dataset": iter([1])},
    ],
)
def test_split_names_a_bad_argument(arguments):
    with pytest.raises(ValidationError, match=next(iter(arguments))):
        train_validation_split(**{"dataset": range(10), **arguments})


TENSOR = torch.arange(6.0).reshape(2, 3)


def save_npy(array, path):
    with path.open("wb") as file:
        np.save(file, array)


SAVERS = {
    "a.pt": lambda path: torch.save(TENSOR, path),
    "parameter.PTH": lambda path: torch.save(torch.nn.Parameter(TENSOR), path),
    "old.pt": lambda path: torch.save(TENSOR, path, _use_new_zipfile_serialization=False),
    "array.pt": lambda path: torch.save(TENSOR.numpy(), path),
    "torch.bin": lambda path: torch.save(TENSOR, path),
    "a.np": lambda path: save_npy(TENSOR.numpy(), path),
    "big-endian.NPY": lambda path: save_npy(np.asfortranarray(TENSOR.numpy().astype(">f4")), path),
    "a.SafeTensors": lambda path: save_file({"w": TENSOR}, path),
    "tensor.pkl": lambda path: path.write_bytes(pickle.dumps(TENSOR)),
    "parameter": lambda path: path.write_bytes(pickle.dumps(torch.nn.Parameter(TENSOR))),
    **{
        f"array{protocol}.pkl": lambda path, protocol=protocol: path.write_bytes(pickle.dumps(TENSOR.numpy(), protocol))
        for protocol in (0, 2, 4, 5)
    },
}


@pytest.mark.parametrize("name", SAVERS)
def test_tensor_files_load(tmp_path, name):
    SAVERS[name](tmp_path / name)
    for path in (tmp_path / name, str(tmp_path / name)):
        loaded = load_tensor_from_file(path)
        assert type(loaded) is torch.Tensor and not loaded.requires_grad
        torch.testing.assert_close(loaded, TENSOR, rtol=0, atol=0)
    assert load_tensor_from_file(tmp_path / name, "meta").is_meta


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("name", ["a.pkl", "a.pt", "a.npy", "nested.pkl"])
def test_a_file_runs_no_code_unless_allowed(tmp_path, name):
    file, witness = tmp_path / name, tmp_path / "witness"
    call = Call(os.mkdir, str(witness))
    if name == "a.pt":
        torch.save(call, file)
    elif name == "a.npy":
        save_npy(np.array([call]), file)
    else:
        file.write_bytes(
            pickle.dumps(call if name == "a.pkl" else Call(torch.storage._load_from_bytes, pickle.dumps(call, 2)))
        )
    with pytest.raises(ValidationError, match="allow_pickle=True"):
        load_tensor_from_file(file)
    assert not witness.exists()
    with pytest.raises(ValidationError):
        load_tensor_from_file(file, allow_pickle=True)
    assert witness.exists()


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.pt", lambda path: torch.save(collections.OrderedDict(w=TENSOR), path), "OrderedDict with the keys 'w'"),
        ("a.pkl", lambda path: path.write_bytes(pickle.dumps([1])), "holds a list"),
        ("a.safetensors", lambda path: save_file({"v": TENSOR + 1, "w": TENSOR}, path), "2 tensors"),
        ("a.npy", lambda path: np.save(path, np.array(["x"])), "array of <U1"),
        ("a.npz", lambda path: np.savez(path, w=TENSOR.numpy()), "archive of the arrays 'w'"),
        ("a.txt", lambda path: path.write_text("1 2 3"), "not a readable tensor file"),
        ("a.pt", lambda path: path.touch(), "not a readable tensor file"),
        ("a.pt", lambda path: path.mkdir(), "is a folder"),
        ("a.pt", lambda path: None, "does not exist"),
    ],
)
def test_other_files_say_what_they_hold(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(ValidationError, match=message):
        load_tensor_from_file(tmp_path / name)


FILESYSTEMS = pytest.mark.parametrize("filesystem", [None, fsspec.filesystem("file"), pyarrow.fs.LocalFileSystem()])


@FILESYSTEMS
def test_json_is_strict_and_survives_a_failed_save(tmp_path, filesystem):
    file = tmp_path / "a.json"
    save_to_json("old", file, filesystem)
    save_to_json({"é": (1, float("nan")), "t": torch.tensor([torch.inf, 2]), "n": np.float32(0.5)}, file, filesystem)
    expected = {"é": [1, None], "t": [None, 2.0], "n": 0.5}
    assert json.loads(file.read_text()) == expected
    with pytest.raises(ValidationError, match="not JSON serializable"):
        save_to_json({"a": 1, "b": object()}, file, filesystem)
    assert load_from_json(file, filesystem) == expected
    assert list(tmp_path.iterdir()) == [file]
    with pytest.raises(ValidationError, match="does not exist"):
        load_from_json(tmp_path / "b.json", filesystem)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    file = tmp_path / "a.json"
    save_to_json(1, file)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_to_json(2, file)
    assert load_from_json(file) == 1 and list(tmp_path.iterdir()) == [file]


def test_saving_keeps_a_link_and_permissions(tmp_path):
    file, link = tmp_path / "a.json", tmp_path / "link.json"
    file.touch(0o600)
    link.symlink_to(file)
    save_to_json([1], link)
    assert link.is_symlink() and load_from_json(file) == [1] and file.stat().st_mode & 0o777 == 0o600


@FILESYSTEMS
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_loads_however_it_was_saved(tmp_path, filesystem, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n"é": 1}\r\n'.encode(encoding))
    assert load_from_json(str(tmp_path / "a.json"), filesystem) == {"é": 1}


def test_json_errors_name_the_cause(tmp_path):
    (tmp_path / "a.json").write_text('{\n"a": }')
    for arguments, message in [([tmp_path / "a.json"], r"a\.json.*line 2"), ([None], "path"), (["a", "s3"], "fsspec")]:
        with pytest.raises(ValidationError, match=message):
            load_from_json(*arguments)
    with pytest.raises(ValidationError, match="folder does not exist"):
        save_to_json(1, tmp_path / "missing" / "a.json")


def test_print_json(capsys):
    data = {"on": True, "none": [], "sites": [{"n": 1}, {"n": 2}, {"n": 3}]}
    print_json(io.StringIO(json.dumps(data)))
    assert capsys.readouterr().out == "on: bool\nnone: list\nsites:\n  [0]:\n    n: int\n  ... 2 more\n"
    print_json(data, "-", verbose=True, print_type=False)
    assert capsys.readouterr().out == "on: True\nnone: []\nsites:\n-[0]:\n--n: 1\n-[1]:\n--n: 2\n-[2]:\n--n: 3\n"
