"""Files that released versions wrote. They are never made again: a new format gets a new file beside them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from blake3 import blake3
from nvflare.app_opt.pt.file_model_persistor import PTFileModelPersistor
from safetensors.torch import load_file, save_file
from xxhash import xxh3_128

from nvflare_tensor_stream import DiskAggregator, QuorumFedAvg, SafetensorsPersistor, journal, mx
from nvflare_tensor_stream.checkpoint.files import read_checkpoint
from nvflare_tensor_stream.checkpoint.weights import MappedWeights
from nvflare_tensor_stream.codecs.base import Memory
from nvflare_tensor_stream.options import Options
from nvflare_tensor_stream.scratch.cache_rules import CacheRules
from nvflare_tensor_stream.site_settings import SiteSettings, variable

from .ends import assert_same
from .flare.fedavg import Crash, Job

FIXTURES = Path(__file__).parent / "fixtures"


def test_checkpoint_1(tmp_path):
    got = MappedWeights.of(read_checkpoint(FIXTURES / "checkpoint-1.safetensors", tmp_path / "scratch", as_numpy=False))
    weight = torch.arange(12.0).reshape(3, 4)
    saved = {"weight": weight, "tied": weight, "half": torch.tensor([0.5, -2]).bfloat16(), "count": torch.tensor(7)}
    assert_same(dict(sorted(got.items())), dict(sorted(saved.items())))


def test_journal_1():
    assert list(map(journal.parse_record, (FIXTURES / "journal-1.jsonl").read_text().splitlines())) == [
        journal.Started(1.0, "mxfp4"),
        journal.Progress(2.0, "site-1", "down", 400, 1000, 5.0),
        journal.Transfer(3.0, "site-1", "train", 0, "up", 1000, 140, 16, 0.5, 2, 0.11, 3000, 4000),
        journal.Metrics(4.0, "site-1", "train", 0, {"accuracy": 0.75}),
        journal.Failure(5.0, "site-2", "validate", None, "the disk is full", False),
        journal.Ended(6.0, "finished"),
    ]


def test_mx_params_1():
    got = mx.from_params(load_file(FIXTURES / "mx-params-1.safetensors"))
    values = torch.tensor([0.0, 0.5, -1.0, 1.5, 2.0, -3.0, 4.0, 6.0]).repeat(5, 1)  # each format holds these exactly
    assert_same(got.pop("plain"), torch.ones(2))
    assert sorted(got) == ["mxfp4", "mxfp6", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "mxint8"]
    for format, tensor in got.items():
        assert tensor.format == format
        assert_same(tensor.dequantize(), values)


def test_resume_1(tmp_path):
    """Two rounds of a job with Adam, a best model and a stop condition."""
    shutil.copytree(FIXTURES / "resume-1", tmp_path / "run")
    (tmp_path / "best_of_the_first_job").hardlink_to(tmp_path / "run/round-0.model.safetensors")
    resumed, whole = stored_job(tmp_path / "resumed", tmp_path / "run"), stored_job(tmp_path / "whole", None)
    assert (resumed.rounds, resumed.panics, len(whole.saved())) == ([2, 3], [], 2)
    torch.testing.assert_close(resumed.saved(), whole.saved())
    assert (tmp_path / "run/round-0.model.safetensors").stat().st_nlink == 1
    assert not (tmp_path / "run").stat().st_mode & 0o77


@pytest.mark.parametrize("kind", ["disk", "stock", "module"])
def test_resume_1_of_0_2_0(tmp_path, kind):
    """Three rounds under a stop condition, of which the second was the best. That release saved only such rounds."""

    def train(site, task, job):
        moved = {name: each * 0.75 + 0.01 * int(site[-1]) for name, each in task.params.items()}
        params = {name: moved[name] if each.is_floating_point() else each for name, each in task.params.items()}
        return params, {"loss": [9, 3, 4, 5, 6][task.current_round]}

    def run(name, resume):
        (model := torch.nn.Linear(3, 2)).load_state_dict({"weight": torch.arange(6).view(2, 3), "bias": torch.ones(2)})
        persistor, aggregator = PTFileModelPersistor(model=model, allow_numpy_conversion=False), None
        if kind == "module":  # that release gave a recipe's module to NVFlare's persistor
            persistor = SafetensorsPersistor(model)
        elif kind == "disk":
            persistor = SafetensorsPersistor(FIXTURES / "checkpoint-1.safetensors")
            aggregator = DiskAggregator(optimizer="sgd", optimizer_args={"momentum": 0.5})
        how = {"aggregator": aggregator, "num_rounds": 5, "stop_cond": "loss < 0", "patience": 4}
        return Job(tmp_path / name, resume, persistor, train, **how).run()

    resumed = run(
        "resumed", shutil.copytree(FIXTURES / f"resume-1-0.2.0-{kind.replace('module', 'stock')}", tmp_path / "run")
    )
    whole = run("whole", tmp_path / "another")
    assert (resumed.rounds, resumed.panics, len(whole.saved())) == ([3, 4], [], 2)
    assert_same(resumed.saved(), whole.saved())
    assert resumed.resumption.trained_before("site-1") == 3


def test_resume_1_knows_a_start_by_the_hash_of_each_whole_tensor(tmp_path):
    """The fixture's tensors have one piece each, so it cannot show this."""
    weight = torch.arange(300_000.0)
    save_file({"weight": weight}, tmp_path / "start.safetensors")
    stored_job(tmp_path / "job", tmp_path / "run", crash_in=1, start=tmp_path / "start.safetensors")
    origin = json.loads((tmp_path / "run/resume.json").read_text())["state"]["origin"]
    assert origin["values"] == xxh3_128(xxh3_128(weight.numpy()).digest()).hexdigest()


def stored_job(folder, resume, crash_in=None, start=FIXTURES / "checkpoint-1.safetensors"):
    def train(site, task, job):
        if task.current_round == crash_in:
            raise Crash
        params = {**task.params, "weight": task.params["weight"] * 0.5 + int(site[-1]) + task.current_round}
        return params, {"loss": [9, 3, 4, 5, 1][task.current_round]}

    persistor = SafetensorsPersistor(start)
    arguments = {"aggregator": DiskAggregator(optimizer="adam"), "stop_cond": "loss < 0", "patience": 2}
    return Job(folder, resume, persistor, train, num_rounds=5, workflow=QuorumFedAvg, **arguments).run()


@pytest.mark.parametrize(("version", "named_by"), [(1, "site"), (1, "job"), (2, "site")])
def test_cache(tmp_path, monkeypatch, version, named_by):
    """One tensor that a job stored, and the index of checkpoint 1, which names it by a relative path."""
    folder = str(shutil.copytree(FIXTURES / f"cache-{version}", tmp_path / "cache"))
    environment = {variable("cache"): folder} if named_by == "site" else {"XDG_CACHE_HOME": str(tmp_path)}
    rules = CacheRules.of(SiteSettings.read(environment))
    cache = rules.for_job(Options(cache=folder), "default", tmp_path / "workspace").open()
    monkeypatch.chdir(FIXTURES)
    for tensor in (np.arange(100, dtype="<f4"), np.arange(12, dtype="<f4")):
        out = np.empty(tensor.nbytes, np.uint8)
        assert cache.load(blake3(tensor.tobytes()).digest(), Memory(out), len(out))
        assert out.tobytes() == tensor.tobytes()
