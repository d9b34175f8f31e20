"""Checks a Recipe's job.py without running it: its syntax, and the options that it gives `enable_streaming`."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path

from ..errors import ConfigError
from ..options import OPTION_NAMES, Options
from ..system.documents import read_bytes
from .finding import Finding


def check_script(file: Path) -> Iterator[Finding]:
    try:
        tree = ast.parse(read_bytes(file))
    except (MemoryError, RecursionError, SyntaxError, ValueError) as error:
        yield Finding("error", file, f"is not valid Python: {error}", "correct the syntax")
        return
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("enable_streaming"):
            given = dict(zip(["codec"], call.args[1:], strict=False))
            given |= {each.arg: each.value for each in call.keywords if each.arg}
            # With no positional argument, one keyword is the recipe itself.
            for name in (name for name in given if call.args or name in OPTION_NAMES):
                try:
                    Options.parse({name: _literal(given[name])})
                except ConfigError as error:
                    yield Finding("error", file, f"line {call.lineno}: {error}", "correct the call of enable_streaming")
    problem = "builds its configs when it runs, so only the options written in it were checked"
    yield Finding(
        "note", file, problem, "export the job, with recipe.export(FOLDER), and check the folder that this makes"
    )


def _literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except (TypeError, ValueError):
        return None
