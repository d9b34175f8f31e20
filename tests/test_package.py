"""What `help()`, an editor and `--version` show."""

import ast
import inspect
import pydoc
import re
from collections import Counter
from pathlib import Path

import pytest
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe

import nvflare_tensor_stream as package
from nvflare_tensor_stream.cli import main
from nvflare_tensor_stream.flare.streaming.streamers import _OtherOptions
from nvflare_tensor_stream.options import OPTION_NAMES

ROOT = Path(__file__).parent.parent
NAMED = ("enable_streaming", "StreamingFedAvgRecipe", "TensorSender", "TensorReceiver", "ContextCleaner")


def test_the_version_is_the_changelogs_first_and_the_commands(capsys):
    assert re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == package.__version__
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith(f"nvflare-tensor-stream {package.__version__} ")


@pytest.mark.parametrize("name", [*NAMED, "TensorServerStreamer", "TensorClientStreamer"])
def test_help_explains_every_option_and_an_editor_offers_it(name):
    text = pydoc.render_doc(getattr(package, name), renderer=pydoc.plaintext)
    assert [option for option in OPTION_NAMES if not re.search(rf"^[ |]+{option}: [A-Z]", text, re.MULTILINE)] == []
    offered = {
        *inspect.signature(getattr(package, name)).parameters,
        *(() if name in NAMED else _OtherOptions.__annotations__),
    }
    assert offered >= {*OPTION_NAMES}


def test_the_recipe_names_all_of_nvflares_arguments_with_their_defaults():
    ours, theirs = (inspect.signature(each).parameters for each in (package.StreamingFedAvgRecipe, FedAvgRecipe))
    assert [name for name in theirs if ours[name].default != theirs[name].default] == ["server_expected_format"]
    for part in (package.DiskAggregator, package.SafetensorsPersistor):
        assert {*inspect.signature(part).parameters} - {*ours} <= {
            "checkpoint",
            "module",
            "exchange_format",
        }  # other spellings


def test_the_reference_has_every_option():
    assert [name for name in OPTION_NAMES if f"`{name}`" not in (ROOT / "docs/reference.md").read_text()] == []


def test_no_two_classes_share_a_name():
    trees = (ast.parse(file.read_text()) for file in Path(package.__file__).parent.rglob("*.py"))
    names = Counter(it.name.lstrip("_") for tree in trees for it in ast.walk(tree) if isinstance(it, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
