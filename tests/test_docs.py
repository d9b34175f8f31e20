"""The examples of the README and of every page under docs/.

A page's Python blocks run in order, in a folder that holds client.py, model.py, model.safetensors and model.pt. They
are given `model` and a stock `recipe`, and what would simulate a job exports it instead. A block that follows a line
`<!-- not run: REASON -->` only has to compile.
"""

import json
import re
import runpy
import shlex
import sys
import textwrap
from itertools import takewhile
from pathlib import Path
from pydoc import locate
from typing import NamedTuple

import pytest
import torch
import yaml
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.job_config.api import FedJob
from nvflare.recipe import SimEnv
from safetensors.torch import save_file

from nvflare_tensor_stream.cli import PROGRAM, parse_arguments

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^( *<!-- not run: [^\n]+ -->\n+)?( *)```(\w*)\n(.*?)^\2```$", re.MULTILINE | re.DOTALL)
MODEL = """\
import torch


class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
"""
CLIENT = """\
import nvflare.client as flare

flare.init()
while flare.is_running():
    flare.send(flare.FLModel(params=flare.receive().params))
"""


class Block(NamedTuple):
    line: int
    text: str
    runs: bool


def blocks(page, *languages):
    text = page.read_text()
    return [
        Block(text.count("\n", 0, found.start(4)), textwrap.dedent(found[4]), not found[1])
        for found in FENCE.finditer(text)
        if found[3] in languages
    ]


def pages_with(*languages):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, *languages)], ids=lambda page: page.name)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "client.py").write_text(CLIENT)
    weights = runpy.run_path(str(tmp_path / "model.py"))["Net"]().state_dict()
    save_file(weights, tmp_path / "model.safetensors")
    torch.save(weights, tmp_path / "model.pt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "model", raising=False)
    monkeypatch.setattr(FedJob, "simulator_run", lambda job, *_, **__: job.export_job(str(tmp_path / "exported")))
    monkeypatch.setattr(SimEnv, "deploy", lambda _, job: job.simulator_run() or job.name)
    yield
    sys.modules.pop("model", None)


@pages_with("python")
def test_python_examples_run(page, project):
    from model import Net

    names, given = {"__name__": "__main__", "model": Net()}, None
    for block in blocks(page, "python"):
        # The padding makes a traceback point at the page's own line.
        code = compile("\n" * block.line + block.text, str(page), "exec")
        if block.runs:
            if names.get("recipe") is given:
                names["recipe"] = given = FedAvgRecipe(name="job", model=Net(), min_clients=2, train_script="client.py")
            exec(code, names)


def build_classes(value):
    """Finds NVFlare's classes, and builds ours with their arguments."""
    if isinstance(value, dict) and str(value.get("path")).startswith("nvflare"):
        found = locate(value["path"])
        assert isinstance(found, type), f"there is no class {value['path']}"
        if value["path"].startswith("nvflare_tensor_stream."):
            found(**value.get("args", {}))
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        build_classes(item)


@pages_with("json", "yaml")
def test_config_examples_are_valid(page, project):
    for block in blocks(page, "json"):
        text = block.text.strip().removesuffix(",")
        build_classes(json.loads(f"{{{text}}}" if text.startswith('"') else f"[{text}]"))
    for block in blocks(page, "yaml"):
        build_classes(yaml.safe_load(block.text))


@pages_with("sh", "bash", "console")
def test_commands_are_accepted(page):
    for block in blocks(page, "sh", "bash", "console"):
        for line in re.findall(rf"^(?:\$ )?\S*\b{PROGRAM} (.*)", block.text.replace("\\\n", " "), re.MULTILINE):
            words = takewhile(lambda word: word not in ("|", ">", "&&"), shlex.split(line, comments=True))
            try:
                parse_arguments(list(words))
            except SystemExit as stop:
                assert not stop.code, f"{page.name}: {PROGRAM} {line}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        if anchor and target.suffix == ".md":
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
