"""The folder that a job resumes from."""

import itertools
import json
import os
import shutil
import signal
import sys
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.checkpoint import files, resume_folder
from nvflare_tensor_stream.checkpoint.resume_folder import RECORD, RunFolder
from nvflare_tensor_stream.system import atomic

from ..command import snapshot


def keep(folder, round):
    """Every part holds the round's number."""
    outputs = {"saved": folder.path.with_name("saved.pt"), "copied": folder.path.with_name("server.npy")}
    outputs["saved"].unlink(missing_ok=True)
    for blanks, path in enumerate(outputs.values()):
        path.write_text(str(round) + " " * blanks)
    tensors = {role: {"w": np.full(2000, round)} for role in ("model", "optimizer")}
    folder.keep(round, {**tensors, **outputs}, {"n": round})


def kept_round(path):
    with closing(RunFolder(path)) as folder:
        folder.verify()
        if folder.round is not None:
            numbers = {int(n) for role in ("model", "optimizer") for n in load_file(folder.file(role))["w"]}
            numbers |= {int(folder.file(role).read_text()) for role in ("saved", "copied")}
            assert numbers == {folder.state["n"]} == {folder.round}
        return folder.round


def killed_at_change(number, path, round):
    """Saves in a process that is killed when the folder's content has changed that often. False if it never has."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    seen = [snapshot(path)]

    def watch(frame, event, argument):
        if frame.f_code.co_filename in (resume_folder.__file__, files.__file__, atomic.__file__):
            seen.extend(now for now in [snapshot(path)] if now != seen[-1])
            if len(seen) > number:
                os.kill(os.getpid(), signal.SIGKILL)
            return watch

    try:
        sys.settrace(watch)
        keep(RunFolder(path), round)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("before", [None, 0])
def test_a_save_that_is_killed_at_any_step_leaves_a_whole_round(tmp_path, before):
    round, found = 0 if before is None else 1, []
    for number in itertools.count(1):
        path = tmp_path / str(number) / "run"
        if before is not None:
            with closing(RunFolder(path)) as folder:
                keep(folder, before)
        killed = killed_at_change(number, path, round)
        found.append(kept_round(path))
        with closing(RunFolder(path)) as folder:
            keep(folder, following := 0 if folder.round is None else folder.round + 1)
        assert kept_round(path) == following
        assert len(os.listdir(path)) == 6
        if not killed:
            break
    assert found.count(before) >= 8
    assert found == [before] * found.count(before) + [round] * max(found.count(round), 1)


def test_a_file_is_copied_and_kept_once(tmp_path):
    with closing(RunFolder(tmp_path / "run")) as folder:
        keep(folder, 0)
        folder.keep(1, dict.fromkeys(("saved", "best"), tmp_path / "saved.pt"), {})
    assert {(path.name, path.stat().st_nlink) for path in folder.path.glob("round-*")} == {("round-0.saved.pt", 1)}


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def edit(path, **changes):
    (path / RECORD).write_text(json.dumps({**json.loads((path / RECORD).read_text()), **changes}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: flip(path / "round-3.model.safetensors"), "round-3.model.safetensors is not as it was saved"),
        (lambda path: os.truncate(path / "round-3.optimizer.safetensors", 99), "optimizer.safetensors is not as"),
        (lambda path: (path / "round-3.saved.pt").unlink(), "round-3.saved.pt is missing"),
        (lambda path: (path / RECORD).unlink(), "resume.json is missing"),
        (lambda path: (path / RECORD).write_text(""), "resume.json cannot be read"),
        (lambda path: (path / RECORD).write_text("[1]"), "resume.json cannot be read"),
        (lambda path: (path / RECORD).write_text("[" * 5000), "resume.json cannot be read"),
        (lambda path: edit(path, deep=json.loads("[" * 500 + "]" * 500)), "resume.json cannot be read"),
        (lambda path: os.truncate(path / RECORD, 70 << 20), "resume.json cannot be read"),
        (lambda path: edit(path, round=4), "resume.json is not as it was saved"),
        (lambda path: edit(path, version=2), "format 2, from a later release"),
    ],
)
def test_damage_is_named_and_nothing_is_changed(tmp_path, damage, message):
    with closing(RunFolder(tmp_path / "run")) as folder:
        keep(folder, 3)
    damage(folder.path)
    before = snapshot(folder.path)
    for _ in range(2):  # the first refusal has let go of the lock
        with pytest.raises(TensorStreamError, match=message):
            kept_round(folder.path)
    assert snapshot(folder.path) == before


def test_a_folder_may_be_moved_and_its_users_files_are_left_alone(tmp_path):
    with closing(RunFolder(tmp_path / "run")) as folder:
        keep(folder, 0)
        (folder.path / "notes.txt").write_text("mine")
        keep(folder, 1)
    moved = shutil.copytree(folder.path, tmp_path / "moved")
    (moved / RECORD).write_text((moved / RECORD).read_text(), "utf-8-sig", newline="\r\n")
    assert (kept_round(moved), (moved / "notes.txt").read_text()) == (1, "mine")


def test_a_folder_of_other_files_and_one_in_use_are_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(TensorStreamError, match=r"holds thesis\.tex, and no run to resume"):
        RunFolder(tmp_path)
    assert os.listdir(tmp_path) == ["thesis.tex"]
    with closing(RunFolder(tmp_path / "run")), pytest.raises(TensorStreamError, match="another job is using"):
        RunFolder(tmp_path / "run")
