"""docs/tutorial.md as it is written, with a tiny model under distilgpt2's name."""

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

pytestmark = [pytest.mark.job, pytest.mark.xdist_group("transformers")]
PAGE = ROOT / "docs/tutorial.md"


def test_the_tutorial_goes_from_nothing_to_better_models(tmp_path):
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    start = tiny_gpt2.build(revision(tmp_path / "hub", "distilbert/distilgpt2"))
    for block in blocks(PAGE, "python"):
        (tmp_path / re.match(r"# (\S+)", block.text)[1]).write_text(block.text)
    _, *commands = (block.text for block in blocks(PAGE, "sh"))  # the first installs
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        ["sh", "-ec", "".join(commands)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "\nA class is" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]

    full, lora = (tmp_path / f"workspace/{name}/server/simulate_job" for name in ("full", "lora"))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(start)(topics["types"], verbose=False).input_ids[:256])
    models = map(AutoModelForCausalLM.from_pretrained, (start, full / "app_server/model", tmp_path / "merged"))
    before, *after = (model(input_ids=tokens.view(8, 32), labels=tokens.view(8, 32)).loss.item() for model in models)
    assert max(after) < before - 0.01
    whole, adapted = (load_summary(job).by_site_and_round("eval_loss") for job in (full, lora))
    assert all(adapted[site][0] == pytest.approx(whole[site][0]) for site in whole), "a new adapter changes nothing"
    assert {each.round for each in records(lora, Transfer)} == {2} and "Resumed at round 2" in done.stdout
    assert all(
        [round for round, _ in points] == [0, 1, 2] and points[2][1] < points[1][1] for points in adapted.values()
    )

    downloads = [each for each in records(full, Transfer) if (each.round, each.direction) == (0, "down")]
    assert len(downloads) == 2 and all(each.skipped_bytes > 0.99 * each.raw_bytes for each in downloads)
    later = [each for each in records(full, Transfer) if each.round and each.direction == "down"]
    assert sum(each.ahead_bytes for each in later) > 0, "the recipe sends ahead with no setting"
    assert max(each.raw_bytes for each in records(lora, Transfer)) < 0.05 * downloads[0].raw_bytes
