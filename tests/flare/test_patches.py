"""Holds each function of `flare/patches/` to the list of private names that it is checked for."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest
from nvflare.apis.fl_context import FLContext

from nvflare_tensor_stream.flare import patches
from nvflare_tensor_stream.flare.patches.feature import Feature
from nvflare_tensor_stream.flare.patches.simulator import SITE_START

FOLDER = Path(patches.__file__).parent
PACKAGE = FOLDER.parents[1]
FILES = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem not in ("__init__", "feature"))
PYTHONS = {*dir(dict), *dir(list), *dir(str), *dir(type), "parameters", "default"}
# Methods that NVFlare documents, and arguments that its components keep under their own names.
PUBLIC = {
    *(name for name in dir(FLContext) if not name.startswith("_")),
    *(
        "get_cell",
        "get_clients",
        "get_component",
        "set_app_packages",
        "meta",
        "stop_cond",
        "key_metric",
        "negate_key_metric",
    ),
}


def load(name):
    return importlib.import_module(f"{patches.__name__}.{name}")


def names_read(function, known):
    """Its attributes, and what it imports. `known` are its module's own names, whose attributes fail by name."""
    names = set()
    for statement in function.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute):
                root = ast.unparse(node.value)
                if root.partition(".")[0] not in known or node.attr.startswith("_"):
                    names.add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                names.update(alias.name for alias in node.names)
    return names


def names_checked(module, function):
    features = (value for value in vars(module).values() if isinstance(value, Feature))
    paths = (path for feature in features for _, path, user in feature.needs if user == function)
    return {name for path in paths for name in path.split(".")}


@pytest.mark.parametrize("name", FILES)
def test_each_function_is_checked_for_the_private_names_that_it_uses_and_no_others(name):
    module = load(name)
    tree = ast.parse(inspect.getsource(module))
    assert not [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert not {"getattr", "setattr", "hasattr", "vars"} & {n.id for n in ast.walk(tree) if isinstance(n, ast.Name)}
    known = {key for key, value in vars(module).items() if not inspect.isfunction(value)}
    for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
        read, checked = names_read(function, known), names_checked(module, function.name)
        assert read - PYTHONS - PUBLIC <= checked <= read, function.name


def test_no_private_module_is_imported_unchecked():
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_text())
        for node in tree.body if path.parent == FOLDER else ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                words = ast.unparse(node).replace(",", "").split()
                if words[1].partition(".")[0] == "nvflare":
                    assert not words[1].startswith(("nvflare.private", "nvflare.apis.impl")), path
                    assert not any(word.startswith("_") and word != "__version__" for word in words), path


def test_no_checked_name_is_used_outside():
    """Ruff finds those with an underscore in front. Single words such as `data` are too common to judge by."""
    features = [value for name in FILES for value in vars(load(name)).values() if isinstance(value, Feature)]
    checked = {name for feature in features for _, path, _ in feature.needs for name in path.split(".")}
    distinct = {name for name in checked if "_" in name.strip("_")} | {"communicator", "props"}
    for path in (path for part in ("flare", "cli", "checks") for path in (PACKAGE / part).rglob("*.py")):
        used = {node.attr for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)}
        assert path.parent == FOLDER or not used & distinct, path


def test_the_simulators_guard_is_off_if_its_runner_keeps_the_dict_under_another_name(monkeypatch, caplog):
    from nvflare.private.fed.app.simulator.simulator_runner import SimulatorClientRunner

    def init(self, build_ctx):
        self.context = build_ctx

    assert SITE_START.is_available(None)
    monkeypatch.setattr(SimulatorClientRunner, "__init__", init)
    assert not SITE_START.is_available(None)
    assert "has no build_ctx on its SimulatorClientRunner, so the job runs without" in caplog.text
