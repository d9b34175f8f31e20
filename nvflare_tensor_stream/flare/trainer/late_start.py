"""Refuses to let a site start in the middle of a run if it would train differently from one that began the run."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext

from ...errors import ConfigError
from ...wire.past import Past
from ..job.workflow_facts import is_one_of, is_stock
from ..patches import running, schedules, streaming
from .skipped_setup import HARMLESS, skipped_setup

_SCRIPT = re.compile(r"""(?<=[\s"'=])/[^\s"',]+\.py\b""")
_FRAMEWORK = re.compile(r"\bnvflare\.(client|app_opt)(\.| import )(hf|lightning)\b")
_GROWS = ("append", "extend", "insert", "step")


class Missed(NamedTuple):
    """The part of a run that a trainer has to catch up on with its first task."""

    rounds: int = 0  # how many rounds its site trained in the run's earlier jobs
    has_schedule: bool = False  # the script uses a framework whose schedule this package moves on


def check_site(past: Past, round: int, fl_ctx: FLContext) -> Missed:
    """Returns what the trainer has missed. Raises `ConfigError` if its code or filters cannot start at `round`."""
    sources = dict(_sources(fl_ctx)) if round > past.start_round else {}
    if found := skipped_setup(sources, past.start_round, round):
        raise ConfigError(
            f"line {found.line} of {found.file} chooses code for round {found.round} and no later one, and this "
            f"trainer starts at round {round}. Make it run on the trainer's first task, with a flag such as "
            f"`is_first`. If later rounds need nothing that it does, end that line with `{HARMLESS}`"
        )
    if past.resumed:
        check_filters(fl_ctx.get_prop(FLContextKey.TASK_NAME), fl_ctx)
    if not (past.trained and schedules.keeps_its_trainer(running.executor(fl_ctx))):
        return Missed()
    return Missed(past.trained, any(map(_FRAMEWORK.search, sources.values())))


def check_filters(task_name: str, fl_ctx: FLContext) -> None:
    """Raises `ConfigError` for a filter that adds something up from task to task, such as the privacy it has spent."""
    for each in (each for results in (False, True) for each in streaming.filters(fl_ctx, task_name, results=results)):
        # Of NVFlare's own filters, only SVTPrivacy keeps anything from round to round.
        own = (total for kind in type(each).__mro__ if not is_stock(kind) for total in _totals(kind))
        is_svt = is_one_of(each, ["SVTPrivacy"])
        if total := "its privacy budget" if is_svt else next(own, None):
            raise ConfigError(
                f"the filter {type(each).__name__} adds to {total} from round to round, and a resumed job would count "
                "only its own rounds. Start a new job from the resume folder's model, allowing for the rounds that "
                "are done" + ("" if is_svt else f", or end that line with `{HARMLESS}`")
            )


def _sources(fl_ctx: FLContext) -> Iterator[tuple[str, str]]:
    """Yields the name and text of the job's Python files, and of a script of the site's own that the job runs."""
    custom = Path(fl_ctx.get_workspace().get_app_custom_dir(fl_ctx.get_job_id()))
    files = {str(path.relative_to(custom)): path for path in sorted(custom.rglob("*.py"))}
    for config in custom.with_name("config").glob("config_fed_client.*"):
        files |= {path.name: path for path in map(Path, _SCRIPT.findall(config.read_text(errors="replace")))}
    for name, path in files.items():
        if path.is_file():
            try:
                with tokenize.open(path) as file:
                    yield name, file.read()
            except (SyntaxError, UnicodeError):  # no trainer can have imported such a file
                continue


def _totals(kind: type) -> Iterator[str]:
    """Yields each attribute that a class's methods add to."""
    try:
        source = textwrap.dedent(inspect.getsource(kind))
        tree = ast.parse(source)
    except (OSError, TypeError, SyntaxError):  # the class is built in, or compiled
        return
    methods = (each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) and each.name != "__init__")
    for node in (node for method in methods for node in ast.walk(method)):
        match node:
            case ast.AugAssign(target=target):
                pass
            case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _GROWS:
                pass
            case ast.Assign(targets=[target], value=value) if _own(target) in _summed(value):
                pass
            case _:
                continue
        if (name := _own(target)) and HARMLESS not in source.splitlines()[node.lineno - 1]:
            yield name


def _summed(value: ast.expr) -> set[str | None]:
    """Returns the attributes that an expression does arithmetic on."""
    return {_own(part) for each in ast.walk(value) if isinstance(each, ast.BinOp) for part in ast.walk(each)}


def _own(node: ast.AST) -> str | None:
    """Returns "self.x" for `self.x` and for a part of it, such as `self.x[key]`."""
    match node:
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            return f"self.{name}"
        case ast.Attribute(value=inner) | ast.Subscript(value=inner):
            return _own(inner)
    return None
