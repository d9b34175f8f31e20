"""The two tutorials as they are written, with a tiny model under distilgpt2's name."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nvflare_tensor_stream.journal import Transfer
from nvflare_tensor_stream.reporting.summary import load_summary

from . import tiny_gpt2
from .command import records
from .hub import revision
from .test_docs import ROOT, blocks

pytestmark = pytest.mark.job
PAGE = ROOT / "docs/tutorial.md"


def follow(page, folder, skipped=0, **variables):
    """Saves a page's files, and runs its commands but the first `skipped` blocks. Returns their output."""
    for block in blocks(page, "python"):
        if name := re.match(r"# (\S+)", block.text):
            (folder / name[1]).write_text(block.text)
    commands = "".join(block.text for block in blocks(page, "sh")[skipped:])
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **variables}
    done = subprocess.run(["sh", "-ec", commands], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_the_pytorch_tutorial_gives_each_site_a_good_model_and_the_server_no_norm(tmp_path):
    output = follow(ROOT / "docs/pytorch-tutorial.md", tmp_path)
    scores = re.findall(r"Dice at site-\d: (\S+)", output)
    assert len(scores) == 3 and min(map(float, scores)) > 0.8 and "The saved model is not whole" in output
    assert "could not be checked" not in output
    job = tmp_path / "workspace/unet/server/simulate_job"
    shared = torch.load(job / "app_server/FL_global_model.pt")["model"]
    assert len(shared) == 8 and not any("norm" in name for name in shared)
    uploads = {each.raw_bytes for each in records(job, Transfer) if each.direction == "up"}
    assert uploads == {sum(tensor.nbytes for tensor in shared.values())}


@pytest.mark.xdist_group("transformers")
def test_the_tutorial_goes_from_nothing_to_better_models(tmp_path):
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    start = tiny_gpt2.build(revision(tmp_path / "hub", "distilbert/distilgpt2"))
    output = follow(PAGE, tmp_path, 1, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE="1")  # the first installs
    assert "\nA class is" in output

    full, lora = (tmp_path / f"workspace/{name}/server/simulate_job" for name in ("full", "lora"))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(start)(topics["types"], verbose=False).input_ids[:256])
    models = map(AutoModelForCausalLM.from_pretrained, (start, full / "app_server/model", tmp_path / "merged"))
    before, *after = (model(input_ids=tokens.view(8, 32), labels=tokens.view(8, 32)).loss.item() for model in models)
    assert max(after) < before - 0.01
    whole, adapted = (load_summary(job).by_site_and_round("eval_loss") for job in (full, lora))
    # The Trainer may divide by another count of tokens, so the losses are compared as ratios.
    assert adapted["site-1"][0][1] / whole["site-1"][0][1] == pytest.approx(after[0] / before, rel=1e-5)
    assert "could not be checked" not in output and f"distilbert/distilgpt2 at the commit {start.name}" in output
    assert PAGE.read_text().count('"distilbert/distilgpt2"') == 1
    assert {each.round for each in records(lora, Transfer)} == {2} and "Resumed at round 2" in output
    assert all(
        [round for round, _ in points] == [0, 1, 2] and points[2][1] < points[1][1] for points in adapted.values()
    )

    downloads = [each for each in records(full, Transfer) if (each.round, each.direction) == (0, "down")]
    assert len(downloads) == 2 and all(each.skipped_bytes > 0.99 * each.raw_bytes for each in downloads)
    later = [each for each in records(full, Transfer) if each.round and each.direction == "down"]
    assert sum(each.ahead_bytes for each in later) > 0, "the recipe sends ahead with no setting"
    assert max(each.raw_bytes for each in records(lora, Transfer)) < 0.05 * downloads[0].raw_bytes
