"""What stays on the disk, and the limits of a container."""

import gc
import multiprocessing
import os
import signal

import numpy as np
import psutil
import pytest

from nvflare_tensor_stream import TensorStreamError
from nvflare_tensor_stream.scratch.blobs import Space
from nvflare_tensor_stream.scratch.claim import ClaimedFolder, clear_abandoned
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.scratch.quota import Quota
from nvflare_tensor_stream.system import memory
from nvflare_tensor_stream.transfer.client.client import Client

from ..ends import Federation, assert_same, dxo, moved, random_model, stored_files
from ..transfer.test_packed_results import fold, on_disk

MIB = 1 << 20


@pytest.mark.parametrize("packed", [False, True])
def test_a_used_result_is_deleted(tmp_path, packed):
    federation, model = Federation(tmp_path, codec="raw", chunk_bytes=MIB), random_model(size=300_000)
    result = federation.fetch("a", model, packed=packed).submit(moved(model, 1))
    mean = fold(tmp_path, model, [(result, 1), (moved(model, 2), 1)])
    assert stored_files(tmp_path / "server")
    del result, mean
    gc.collect()
    assert stored_files(tmp_path / "server") == stored_files(tmp_path / "sums") == {}


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["raw", "lossless", "mxfp4"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_small_array_that_is_kept_from_each_result_keeps_no_file(tmp_path, codec, packed):
    federation, model, kept, counts = Federation(tmp_path, codec=codec, chunk_bytes=MIB), on_disk(tmp_path), [], []
    for round in range(6):
        task = federation.fetch("a", model, packed=packed)
        sent = {"DXO": {"data": moved(task.model, round), "meta": {"counts": np.full(5, round)}}}
        kept.append(task.take(task.upload(sent))["DXO"]["meta"]["counts"])
        gc.collect()
        opened = sum(str(tmp_path) in file.path for file in psutil.Process().open_files())
        counts.append((len(stored_files(tmp_path / "server")), opened))
    assert counts[-1] == counts[1]
    assert_same(kept, [np.full(5, round) for round in range(6)])


def _die_holding(path):
    folder = ClaimedFolder(path)
    file = folder.create(10)
    os.kill(os.getpid(), signal.SIGKILL)
    return file


@pytest.mark.slow
def test_a_dead_jobs_folder_is_cleared_and_a_live_ones_is_not(tmp_path):
    process = multiprocessing.get_context("spawn").Process(target=_die_holding, args=(tmp_path / "dead",))
    process.start()
    process.join()
    live = ClaimedFolder(tmp_path / "live")
    file = live.create(10)
    assert stored_files(tmp_path / "dead")
    clear_abandoned([tmp_path / "dead", tmp_path / "live"])
    assert file.path.exists()
    live.remove()
    assert not list(tmp_path.iterdir())


def test_the_cap_counts_both_folders_and_small_tensors_and_frees_what_has_ended(tmp_path):
    quota = Quota(5 * MIB)
    first, second = Folder(tmp_path / "first", quota), Folder(tmp_path / "second", quota)
    for _ in range(4):
        first.create(3 * MIB)
    held, space = [first.create(3 * MIB)], Space(second)
    held += [space.take(MIB // 2) for _ in range(4)]
    with pytest.raises(TensorStreamError, match=r"take 5\.5 MiB, and the option 'max_disk_bytes' allows 5\.0 MiB"):
        space.take(MIB // 2)
    assert sum(len(data) for folder in (first, second) for data in stored_files(folder.path).values()) == 5 * MIB


def test_the_cap_counts_what_a_sites_last_process_left(tmp_path):
    federation, model = Federation(tmp_path, codec="mxfp4"), random_model()
    federation.client = lambda site: Client(Folder(tmp_path / site, Quota(260_000)), federation.options)
    federation.fetch("a", model)
    federation.fetch("a", model)
    with pytest.raises(TensorStreamError, match="max_disk_bytes"):
        federation.fetch("a", random_model(1), training=False)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": "4096"}),
        ("0::/", {"memory.max": "4096"}),
        ("4:memory:/docker/seen/only/by/the/host", {"memory/memory.limit_in_bytes": "4096"}),
        ("4:cpu,memory:/a", {"memory/a/memory.limit_in_bytes": "4096", "memory/memory.limit_in_bytes": str(2**63)}),
    ],
)
def test_the_memory_limit_is_the_least_of_the_cgroups(tmp_path, line, files):
    assert memory.limit_bytes(tmp_path) == psutil.virtual_memory().total
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": f"5:pids:/other\n{line}", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.limit_bytes(tmp_path) == 4096


def test_downloads_go_by_that_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "limit_bytes", lambda: 16 * MIB)
    huge = np.broadcast_to(np.uint8(1), 17 * MIB + psutil.swap_memory().total)
    with pytest.raises(TensorStreamError, match="raise its container's memory limit"):
        Federation(tmp_path).assign("a", dxo({"w": huge})).download()
