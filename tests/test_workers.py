"""The pool, its size, and that no number of threads changes a bit."""

import os
import threading

import pytest
import torch

from nvflare_tensor_stream.codecs.base import PIECE_VALUES
from nvflare_tensor_stream.fold.folding import Output
from nvflare_tensor_stream.fold.mean import Mean
from nvflare_tensor_stream.fold.optimizers import Optimizer
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.scratch.folder import Folder
from nvflare_tensor_stream.system.workers import BUDGET_BYTES, Workers, usable_cpus

from .ends import Federation, assert_same, moved

MIB = 1 << 20


@pytest.mark.parametrize(
    ("line", "files", "cpus"),
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 48),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 48),
    ],
)
def test_the_usable_cpus_are_the_least_of_the_affinity_and_the_quotas(tmp_path, monkeypatch, line, files, cpus):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)))
    for name, text in {"proc/self/cgroup": line, **{f"sys/fs/cgroup/{name}": t for name, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cpus(tmp_path) == cpus


@pytest.mark.parametrize("threads", [0, 1.5, "2", True])
def test_a_bad_number_of_threads_is_named(threads):
    with pytest.raises(ValueError, match="threads must be a whole number"):
        Options(threads=threads)


def test_jobs_run_side_by_side_and_may_wait_for_jobs_of_their_own():
    pool, together = Workers(3), threading.Barrier(3, timeout=20)

    def outer(number):
        together.wait()
        return sum(pool.map(lambda inner: inner * number, range(10), lambda _: MIB))

    assert list(pool.map(outer, range(3), lambda _: MIB)) == [0, 45, 90]


def test_no_more_than_the_budget_is_taken_on():
    taken = []
    results = Workers(64).map(str, (taken.append(n) or n for n in range(99)), lambda _: BUDGET_BYTES // 4)
    assert (next(results), len(taken)) == ("0", 4)


def test_an_error_leaves_no_job_running():
    started, failed, finished = threading.Event(), threading.Event(), []

    def work(number):
        if number == 0:
            started.wait(20)
            failed.set()
            raise KeyError
        started.set()
        failed.wait(20)
        finished.append(sum(range(3_000_000)))

    with pytest.raises(KeyError):
        list(Workers(2).map(work, range(2), lambda _: MIB))
    assert finished


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["zstd", "mxfp4", "compact"])
def test_any_number_of_threads_gives_the_same_bits_and_bytes(tmp_path, codec):
    def rounds(threads):
        generator, history = torch.manual_seed(0), []
        shapes = {"long": (19 * PIECE_VALUES // 500, 500), "small": (40, 50), "half": (700, 600)}
        model = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        model["half"], model["twin"] = model["half"].bfloat16(), model["long"].clone()
        federation = Federation(tmp_path / str(threads), codec=codec, chunk_bytes=MIB, threads=threads)
        optimizer = Optimizer("adam", {"lr": 0.02})
        for round in range(2):
            task = federation.fetch("a", model, audience="a", packed=True)
            trained = moved(task.model, round, sigma=0.02)
            trained["long"] += 0.02 * torch.outer(model["long"][:, 0], model["long"][0])
            mean = Mean(model, Folder(federation.root / "sums"), threads=threads)
            mean.add(mean.check(task.submit({**trained, "twin": trained["long"].clone()}), lambda _: True, False, 1))
            model = mean.result(Output({}, optimizer, model))
            history.append([task.model, dict(model), dict(task.down.frame_bytes), dict(task.up.frame_bytes)])
        return history

    assert_same(rounds(1), rounds(5))
