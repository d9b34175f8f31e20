"""Finds code that a script runs only in a run's first rounds, such as a set-up under `if current_round == 0`.

A trainer that joins the run later would train without it, and it may be what adds privacy. The script is read, not
run: each condition is worked out for each round, with everything else in it taken as unknown.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .program import UNKNOWN, Expression, Program, key_of

# A script's author puts this comment on the line of a condition, or of a filter's count, to say nothing depends on it.
HARMLESS = "# resume: ok"

_ROUNDS_TRIED = 100  # how many rounds are tried before the trainer's first, and how many from it on
_REPORTS = re.compile(r"p?print|debug|info|warn|warning|error|write|sleep|log|log_\w+|add_(scalars?|text)")
_STOPS = ("exit", "abort", "kill")
_PURE = (
    "len",
    "int",
    "float",
    "str",
    "bool",
    "sum",
    "min",
    "max",
    "sorted",
    "list",
    "keys",
    "items",
    "values",
    "numel",
)


class SkippedCode(NamedTuple):
    file: str
    line: int
    round: int  # the last round in which the code runs


class _Condition(NamedTuple):
    test: ast.expr
    yes: Sequence[ast.stmt]
    no: Sequence[ast.stmt]
    lines: range


def skipped_setup(sources: Mapping[str, str], start_round: int, first_round: int) -> SkippedCode | None:
    """Returns the first code that a trainer skips by starting at `first_round`. `sources` has each file's text."""
    program = Program(sources, start_round)
    tried = [*range(start_round, first_round)[:_ROUNDS_TRIED], *range(first_round, first_round + _ROUNDS_TRIED)]
    for file, node, scopes in program.nodes:
        for condition in _conditions(node):
            if not program.follows_the_round(test := Expression(condition.test, scopes)):
                continue
            if HARMLESS in "".join(sources[file].split("\n")[condition.lines[0] - 1 : condition.lines[-1]]):
                continue
            if program.value(test, first_round) is UNKNOWN:  # either branch may then run
                continue
            values = {number: program.value(test, number) for number in tried}
            for outcome, branch, other in ((True, condition.yes, condition.no), (False, condition.no, condition.yes)):
                rounds = [number for number, value in values.items() if value is UNKNOWN or bool(value) == outcome]
                # Two branches that each have several rounds are the phases of a schedule.
                is_skipped = rounds and rounds[-1] < first_round and (len(rounds) == 1 or not other)
                if is_skipped and not _is_harmless(branch, _may_set(branch, other, scopes[-1])):
                    return SkippedCode(file, condition.lines[0], rounds[-1])
    return None


def _conditions(node: ast.AST) -> Iterator[_Condition]:
    """Yields each condition directly in a node."""
    match node:
        case ast.IfExp(test=test, body=yes, orelse=no, lineno=first, end_lineno=last):
            yield _Condition(test, [ast.Expr(yes)], [ast.Expr(no)], range(first, (last or first) + 1))
        case ast.Match(subject=subject, cases=cases):
            for case in cases:
                if isinstance(pattern := case.pattern, ast.MatchValue):
                    equal = ast.Compare(subject, [ast.Eq()], [pattern.value])
                    yield _Condition(equal, case.body, [], range(pattern.lineno, pattern.lineno + 1))
    for block in (value for _, value in ast.iter_fields(node) if isinstance(value, list)):
        for place, each in enumerate(block):
            if isinstance(each, ast.If):
                leaves = not each.orelse and isinstance(each.body[-1], ast.Return | ast.Continue)
                lines = range(each.lineno, max(each.body[0].lineno, each.lineno + 1))
                yield _Condition(each.test, each.body, block[place + 1 :] if leaves else each.orelse, lines)


def _may_set(branch: Sequence[ast.stmt], other: Sequence[ast.stmt], module: ast.AST) -> set[str]:
    """Returns what `branch` can assign without harm: what `other` assigns too, and names that only `branch` uses."""

    def uses(nodes: Iterable[ast.AST]) -> Counter[str]:
        return Counter(each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))

    both = {ast.unparse(target) for each in other if isinstance(each, ast.Assign) for target in each.targets}
    everywhere = uses([module])
    return both | {name for name, count in uses(branch).items() if count == everywhere[name] > 1}


def _is_harmless(branch: Sequence[ast.stmt], may_set: set[str]) -> bool:
    """Tells whether a branch leaves nothing behind that the other rounds could use."""
    for statement in branch:
        match statement:
            case ast.Raise():
                return True
            case ast.Expr(value=ast.Call(func=function)) if key_of(function) in _STOPS:
                return True
            case ast.Expr(value=ast.Call(func=function)) if _REPORTS.fullmatch(key_of(function)):
                pass
            case ast.Assign(targets=[target], value=value) if ast.unparse(target) in may_set and _is_pure(value):
                pass
            case ast.Expr(value=value) if _is_pure(value):
                pass
            case ast.Pass() | ast.Continue() | ast.Break() | ast.Assert() | ast.Return(value=None):
                pass
            case ast.If(body=yes, orelse=no) | ast.For(body=yes, orelse=no):
                if not (_is_harmless(yes, may_set) and _is_harmless(no, may_set)):
                    return False
            case _:
                return False
    return True


def _is_pure(node: ast.expr) -> bool:
    return all(key_of(each.func) in _PURE for each in ast.walk(node) if isinstance(each, ast.Call))
