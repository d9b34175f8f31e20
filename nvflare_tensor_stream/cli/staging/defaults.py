"""Finds the default counts of a workflow's class. An exported job leaves out an argument that has its default."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

from ... import PACKAGE

_COUNTS = ("num_rounds", "num_clients")


def default_counts(class_path: str, custom: Path, below: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the class's defaults for `num_rounds` and `num_clients`, where it takes them.

    A class of the job's own, in the folder `custom`, is parsed and not run. `below` guards against a cycle of bases.
    """
    if class_path.startswith(("nvflare.", f"{PACKAGE}.")):
        return _of_installed(class_path)
    module, _, name = class_path.rpartition(".")
    try:
        tree = ast.parse((custom / f"{module.replace('.', '/')}.py").read_bytes())
    except (OSError, SyntaxError, ValueError):
        return {}
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    paths = {each.asname or each.name: f"{node.module}.{each.name}" for node in imports for each in node.names}
    found: dict[str, Any] = {}
    for kind in (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name):
        for base in map(ast.unparse, reversed(kind.bases)):
            if (path := paths.get(base, base if "." in base else f"{module}.{base}")) not in below:
                found |= default_counts(path, custom, [*below, path])
        for given in (each.args for each in kind.body if isinstance(each, ast.FunctionDef) and each.name == "__init__"):
            pairs = zip([*given.args[::-1], *given.kwonlyargs], [*_padded(given), *given.kw_defaults], strict=True)
            found |= {each.arg: getattr(value, "value", None) for each, value in pairs if each.arg in _COUNTS}
    return found


def _padded(given: ast.arguments) -> list[ast.expr | None]:
    """Returns the default of each ordinary argument, from the last to the first."""
    return [*given.defaults[::-1], *[None] * len(given.args)][: len(given.args)]


def _of_installed(class_path: str) -> dict[str, Any]:
    from pydoc import ErrorDuringImport, locate

    try:
        found = locate(class_path)
    except ErrorDuringImport:  # it needs a library that only the server has
        return {}
    bases = [base for base in found.__mro__ if "__init__" in vars(base)] if isinstance(found, type) else []
    parameters = (each for base in reversed(bases) for each in signature(vars(base)["__init__"]).parameters.values())
    return {each.name: each.default for each in parameters if each.name in _COUNTS}
