"""The bundled jobs, judged by the models that they leave."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from nvflare_tensor_stream import mx
from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.data import parse_tensorboard_as_dict
from nvflare_tensor_stream.journal import Metrics

from . import tiny_gpt2
from .command import own_data, records, share_sent

JOBS = Path(__file__).resolve().parents[1] / "jobs"
JOB_PY = JOBS / "causal_lm/job.py"
DIGITS_TASK = JOBS / "digits/app/custom/digits_task.py"


@pytest.fixture
def python(tmp_path):
    """Runs Python in the test's folder, with a cache folder of its own and no model hub."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}

    def run(*arguments, status=0):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny_gpt2.build(tmp_path_factory.mktemp("models") / "tiny {gpt2} 100%")


@pytest.fixture(scope="module")
def corpus():
    return runpy.run_path(str(JOBS / "causal_lm/corpus.py"))


def simulate(python, job, workspace):
    python("-m", "nvflare.cli", "simulator", job, "-w", workspace, "-n", 2, "-t", 2)
    return workspace / "server/simulate_job"


def assert_loss_falls_at_both_sites(results, rounds=2):
    losses = parse_tensorboard_as_dict(results / "tb_events", ["loss"])["loss"].pivot(index="step", columns="run")
    assert losses["value"].shape == (rounds, 2)
    assert (losses["value"].loc[1] < 0.95 * losses["value"].loc[0]).all()


@pytest.mark.parametrize("sites", [1, 2, 3, 25])
def test_the_sites_share_the_training_images_unevenly_and_none_is_held_out(sites):
    task = runpy.run_path(str(DIGITS_TASK))
    train, validation, test = task["load_splits"]()
    indices = [task["site_index"](f"site-{number}", sites) for number in range(1, sites + 1)]
    shares = [task["site_share"](train, index, sites).indices for index in indices]
    assert sorted(image for share in shares for image in share) == list(range(len(train)))
    assert all(shares) and not set(train.indices) & {*validation.indices, *test.indices}
    assert sites == 1 or max(map(len, shares)) > 1.3 * min(map(len, shares))
    assert task["site_index"]("hospital", sites) in indices


@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        ({"features": lambda x: x[:, :3]}, "features.npy has 15 values a sample, and the model takes 20"),
        ({"features": lambda x: x[:, 0, 0]}, r"features.npy has the shape \(300,\)"),
        ({"features": lambda x: x[:9]}, "features.npy .* 10 or more samples"),
        ({"features": lambda x: np.where(x == x[7, 1, 1], np.nan, x)}, "features.npy .* not finite, first in row 7"),
        ({"labels": lambda y: y[1:]}, "labels.pt .* each of the 300 samples"),
        ({"labels": lambda y: np.eye(3)[y]}, r"labels.pt has the shape \(300, 3\)"),
        ({"labels": lambda y: y + 1}, "labels.pt has the label 3; expected whole numbers from 0 to 2"),
        ({"labels": lambda y: y / 2}, "labels.pt has the label 0.5"),
        ({"name": "x.npy"}, "one file such as .*features.npy, and there is none"),
    ],
)
def test_wrong_data_is_named_by_its_file(tmp_path, spoilt, message):
    own_data(tmp_path / "data", **spoilt)
    with pytest.raises(ValueError, match=message):
        runpy.run_path(str(DIGITS_TASK))["read_samples"](tmp_path / "data", 20, 3)


def test_the_digits_jobs_share_their_task_and_a_copy_has_its_own(tmp_path):
    assert (JOBS / "digits_mx/app/custom/digits_task.py").samefile(DIGITS_TASK)
    assert main(["copy", "digits_mx", str(tmp_path)]) == 0
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))
    assert len(runpy.run_path(str(tmp_path / "app/custom/digits_task.py"))["load_splits"]()[0]) > 1000


def test_digits_mx_makes_up_in_later_updates_for_what_packing_lost(monkeypatch):
    monkeypatch.syspath_prepend(JOBS / "digits_mx/app/custom")
    pack_update = runpy.run_path(str(JOBS / "digits_mx/app/custom/trainer.py"))["pack_update"]
    mx.set_seed(0)
    received, residuals, total = {"w": torch.randn(64, 64), "b": torch.randn(64)}, {}, 0
    trained = {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in received.items()}
    for _ in range(10):
        update = mx.from_params(pack_update(trained, received, residuals, "mxfp4"))
        total += update["w"].dequantize()
    wanted = 10 * (trained["w"] - received["w"])
    assert (total - wanted).norm() < 0.02 * wanted.norm()
    assert torch.equal(update["b"], trained["b"] - received["b"])


@pytest.mark.xdist_group("causal_lm")
@pytest.mark.job
def test_causal_lm_trains_its_last_layer_on_each_sites_files(python, gpt2, tmp_path):
    from transformers import AutoModelForCausalLM

    for site, text in (("site-1", "the cat sat on the mat. "), ("site-2", "a dog dug in the fog. ")):
        (tmp_path / "my text" / site).mkdir(parents=True)
        (tmp_path / "my text" / site / "notes.txt").write_text(text * 100)
    output = python(JOB_PY, "--model", gpt2, "--data", "my text", "--train-layers", 1, "--learning-rate", 0.01)
    results = tmp_path / "workspace/recipes/causal_lm/server/simulate_job"
    saved = results / "app_server/FL_global_model.safetensors"
    assert f"The trained model is {saved}" in output
    assert_loss_falls_at_both_sites(results)

    folder = saved.with_name("model")
    before, after = (dict(AutoModelForCausalLM.from_pretrained(path).named_parameters()) for path in (gpt2, folder))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith(("transformer.h.1.", "transformer.ln_f."))}
    trained_share = sum(before[name].numel() for name in changed) / sum(map(torch.numel, before.values()))
    assert share_sent(results, 1) < trained_share + 0.05


@pytest.mark.xdist_group("causal_lm")
@pytest.mark.job
def test_exported_causal_lm_trains_in_bf16_with_mxfp4(python, gpt2, tmp_path):
    options = ["--model", gpt2, "--dtype", "bf16", "--codec", "mxfp4", "--learning-rate", 0.003, "--rounds", 3]
    python(JOB_PY, "--export", "--export-dir", "out", *options)
    (exported,) = (tmp_path / "out").iterdir()
    job = exported.rename(tmp_path / "moved")
    assert {path.name for path in job.glob("*/custom/*")} == {"client.py", "corpus.py", "flags.py", "models.py"}
    client = json.loads((job / "app/config/config_fed_client.json").read_text())
    assert client["executors"][0]["executor"]["args"]["command"][:3] == ["python3", "-u", "custom/client.py"]

    results = simulate(python, job, tmp_path / "simulator")
    assert_loss_falls_at_both_sites(results, 3)
    assert share_sent(results, 2) < 0.35
    saved = load_file(results / "app_server/FL_global_model.safetensors")
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}


@pytest.mark.job
@pytest.mark.xdist_group("causal_lm")
def test_causal_lm_trains_an_adapter(python, gpt2, tmp_path):
    python(JOB_PY, "--model", gpt2, "--lora", 4, "--learning-rate", 0.02, "--clients", 1, "--steps", 20)
    results = tmp_path / "workspace/recipes/causal_lm/server/simulate_job"
    first, second = (record.values["eval_loss"] for record in records(results, Metrics))
    assert second < 0.95 * first
    adapter = load_file(results / "app_server/model/adapter_model.safetensors")
    assert all("lora_" in name and 4 in tensor.shape and tensor.any() for name, tensor in adapter.items())
    assert json.loads((results / "app_server/model/adapter_config.json").read_text())["r"] == 4


@pytest.mark.job
@pytest.mark.xdist_group("causal_lm")
def test_causal_lm_shards_an_adapter_and_its_base(python, gpt2, tmp_path, monkeypatch):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    python(JOB_PY, "--model", gpt2, "--lora", 4, "--learning-rate", 0.02, "--clients", 1, "--ranks", 2)
    results = tmp_path / "workspace/recipes/causal_lm/server/simulate_job"
    first, second = (record.values["eval_loss"] for record in records(results, Metrics))
    corpus = runpy.run_path(str(JOBS / "causal_lm/corpus.py"))
    blocks = corpus["token_blocks"](corpus["documents"](None, "site-1", 1), AutoTokenizer.from_pretrained(gpt2), 64)[1]
    best = AutoPeftModelForCausalLM.from_pretrained(results / "app_server/best_model")
    assert best(**corpus["as_batch"](list(blocks))).loss.item() == pytest.approx(second, rel=1e-4) and second < first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--codec", "fp4"], 2, "mxfp4"),
        (["--rounds", "0"], 2, "at least 1"),
        (["--lora", "4", "--train-layers", "1"], 2, "leave out --train-layers"),
        (["--workspace", "a b"], 2, "without spaces"),
        (["--workspace", ".", "--checkpoint", "causal_lm/model.safetensors"], 2, "would be emptied"),
        (["--checkpoint", "absent.safetensors"], 1, "absent.safetensors does not exist"),
        (["--data", "absent"], 1, "site-1 has no text"),
    ],
)
def test_causal_lm_refuses_bad_arguments_before_it_starts(python, tmp_path, arguments, status, message):
    output = python(JOB_PY, *arguments, status=status)
    assert message in output.splitlines()[-1] and "Traceback" not in output
    assert not list(tmp_path.iterdir())


def test_text_reads_alike_however_it_was_saved(corpus, tmp_path):
    text = "Grüße\nagain\n"
    for name, encoding in (("a.txt", "utf-8"), ("b.TXT", "utf-8-sig"), ("c.md", "utf-16")):
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    (tmp_path / "site-2").mkdir()
    (tmp_path / "site-2/private.txt").write_bytes(text.encode("latin-1"))
    assert corpus["documents"](str(tmp_path), "site-1", 2) == [text] * 3
    with pytest.raises(ValueError, match=r"private\.txt is neither UTF-8 nor UTF-16"):
        corpus["documents"](str(tmp_path), "site-2", 2)


@pytest.mark.parametrize("encoding", ["utf-32", "utf-32-be", "utf-16-le", "utf-16-be"])
def test_text_that_would_be_read_with_nuls_is_refused(corpus, tmp_path, encoding):
    (tmp_path / "notes.txt").write_text("A plain line\n", encoding)
    with pytest.raises(ValueError, match=r"notes\.txt has NULs, as UTF-32 does, or UTF-16 without"):
        corpus["documents"](str(tmp_path), "site-1", 2)


def test_the_default_text_differs_by_site(corpus):
    texts = [corpus["documents"](None, f"site-{number}", 3)[0] for number in (1, 2, 3)]
    assert min(map(len, texts)) > 50_000
    assert not any(texts[a][:2000] in texts[b] for a in range(3) for b in range(3) if a != b)
