"""A job with a server optimiser is aborted or killed at each step of a round, and is then resumed."""

import builtins
import io
import itertools
import os
import random
import shutil
import threading

import pytest
import torch
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from safetensors.torch import save_file

from nvflare_tensor_stream import DiskAggregator, SafetensorsPersistor

from ..ends import assert_same
from .fedavg import Job

ROUNDS, LOSSES = 4, [9, 3, 5, 1]
OF_FILES = ("open", "replace", "rename", "link", "unlink", "fsync", "pwrite", "pwritev", "sendfile", "chmod")


class Steps:
    """Calls `strike(job, number)` before each event, and before each file operation from a save to the next round."""

    def __init__(self, monkeypatch):
        self.thread, self.job, self.saving = threading.current_thread(), None, False
        for module, name in [(builtins, "open"), (io, "open"), *((os, name) for name in OF_FILES)]:
            monkeypatch.setattr(module, name, self.watched(name, getattr(module, name)))

    def run(self, job, strike):
        self.job, self.strike, self.seen, self.saving = job, strike, [], False
        job.run_manager.handlers.insert(0, self)
        job.run()
        self.job = None
        return job

    def handle_event(self, event, fl_ctx):
        self.saving = event == AppEventType.BEFORE_LEARNABLE_PERSIST or (self.saving and "persist" in event)
        self.step(event)

    def watched(self, name, function):
        def watched(*arguments, **keywords):
            if self.saving and threading.current_thread() is self.thread:
                self.step(name)
            return function(*arguments, **keywords)

        return watched

    def step(self, name):
        job, self.job = self.job, None
        if job:
            self.seen.append((job.fedavg.current_round, name))
            self.strike(job, len(self.seen) - 1)
        self.job = job


def train(site, task, job):
    draws = torch.Generator().manual_seed(10 * task.current_round + int(site[-1]))
    params = {
        name: each + torch.randn(each.shape, generator=draws).to(each.dtype) for name, each in task.params.items()
    }
    return params, {"loss": LOSSES[task.current_round]}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["abort", "kill"])
@pytest.mark.parametrize("kind", ["adam, bf16", "nesterov, NVFlare's persistor"])
def test_it_ends_with_the_bits_of_an_unbroken_run(tmp_path, monkeypatch, kind, how):
    steps, numbers = Steps(monkeypatch), itertools.count()

    def job(resume):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2)
        if kind.startswith("adam"):
            persistor, optimizer = SafetensorsPersistor(tmp_path / "start.safetensors"), ("adam", {"lr": 0.1})
            if not (tmp_path / "start.safetensors").exists():
                save_file(model.bfloat16().state_dict(), tmp_path / "start.safetensors")
        else:
            persistor = PTFileModelPersistor(model=model, allow_numpy_conversion=False)
            optimizer = "sgd", {"lr": 0.7, "momentum": 0.9, "nesterov": True}
        aggregator = DiskAggregator(optimizer=optimizer[0], optimizer_args=optimizer[1])
        folder = tmp_path / f"job-{next(numbers)}"
        return Job(folder, tmp_path / resume, persistor, train, num_rounds=ROUNDS, aggregator=aggregator)

    def leave_as_a_kill_would(job, number):
        if how == "kill" and job.resume.exists():
            shutil.copytree(job.resume, tmp_path / f"run-{number}")

    whole = steps.run(job("whole"), leave_as_a_kill_would)
    seen, draws = steps.seen, random.Random(0)
    chosen = [number for number, (round, _) in enumerate(seen) if round == 1 or draws.random() < 0.15]
    assert {AppEventType.AFTER_AGGREGATION, "fsync", "replace"} <= {seen[number][1] for number in chosen}
    assert len(whole.saved()) == 2 and not whole.panics

    for number in chosen:
        if how == "abort":
            assert steps.run(job(f"run-{number}"), lambda job, at: at == number and job.abort()).signal.triggered  # noqa: B023
        resumed = job(f"run-{number}").run()
        assert not resumed.panics and resumed.rounds[:1] != [(seen[number][0] or 0) + 2], seen[number]
        assert_same(resumed.saved(), whole.saved(), f"after {seen[number]}")


@pytest.mark.parametrize("event", [AppEventType.AFTER_SHAREABLE_TO_LEARNABLE, AppEventType.BEFORE_LEARNABLE_PERSIST])
def test_a_round_that_was_aborted_before_its_save_is_done_again(tmp_path, monkeypatch, event):
    def job(name):
        def add_one(site, task, job):
            return {"w": task.params["w"] + 1}, {}

        persistor = SafetensorsPersistor(tmp_path / "start.safetensors")
        return Job(tmp_path / name, tmp_path / "run", persistor, add_one, num_rounds=4, aggregator=DiskAggregator())

    save_file({"w": torch.zeros(1)}, tmp_path / "start.safetensors")
    steps = Steps(monkeypatch)
    steps.run(job("first"), lambda job, at: steps.seen[at] == (1, event) and job.abort())
    assert job("second").run().saved()["FL_global_model.safetensors"]["w"] == 4
