"""Finds code that a script runs in one round only, such as a set-up under `if current_round == 0`.

A trainer that joins a run after that round would train without it, and it may be what adds privacy. The script is
read, not run: each condition is worked out for each round, with everything else in it taken as unknown.
"""

from __future__ import annotations

import ast
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# A comment on the line of a condition, or of a filter's count, by which its author says that nothing depends on it.
HARMLESS = "# resume: ok"

_UNKNOWN: Any = object()
_ROUND, _START = "current_round", "start_round"
_ROUNDS_TRIED = 100  # before the trainer's first, and again from it
_DEEPEST_ALIAS = 6
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mod: operator.mod,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
}
_ONLY_REPORT = {"print", "debug", "info", "warning", "error", "write", "sleep"}
_STOP = {"exit", "_exit", "abort", "kill"}
_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Skipped(NamedTuple):
    file: str
    line: int
    round: int  # the only one in which it runs


class _Term(NamedTuple):
    """An expression, with the functions and the module that it stands in, innermost first."""

    node: ast.expr | None  # None for a value that cannot be read, such as a loop's variable
    scopes: tuple[ast.AST, ...]


def skipped_setup(sources: Mapping[str, str], start_round: int, first_round: int) -> Skipped | None:
    """Returns the first such code that a trainer misses by starting at `first_round`. `sources` are files, by name."""
    program = _Program(sources, start_round)
    tried = {*range(start_round, first_round)[:_ROUNDS_TRIED], *range(first_round, first_round + _ROUNDS_TRIED)}
    for file, test, branches in program.conditions:
        assert test.node is not None
        if not program.follows_the_round(test) or HARMLESS in sources[file].splitlines()[test.node.lineno - 1]:
            continue
        values = {number: program.value(test, number) for number in tried}
        for outcome, (branch, other) in ((True, branches), (False, branches[::-1])):
            rounds = [number for number, value in values.items() if value is _UNKNOWN or bool(value) == outcome]
            if len(rounds) == 1 and rounds[0] < first_round and not _is_harmless(branch, other):
                return Skipped(file, test.node.lineno, rounds[0])
    return None


class _Program:
    """The conditions in some files, and what each variable, attribute and parameter is given there."""

    def __init__(self, sources: Mapping[str, str], start_round: int) -> None:
        self.conditions: list[tuple[str, _Term, tuple[Sequence[ast.AST], Sequence[ast.AST]]]] = []
        self._start_round = start_round
        self._following: dict[ast.expr | None, bool] = {}
        self._given: dict[tuple[ast.AST | None, str], list[_Term]] = defaultdict(list)
        self._functions: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        nodes = [(file, *each) for file, text in sources.items() for each in _walk(_parse(text))]
        for _, node, _ in nodes:
            if isinstance(node, ast.FunctionDef):
                self._functions[node.name].append(node)
            elif isinstance(node, ast.ClassDef):
                makers = (each for each in node.body if isinstance(each, ast.FunctionDef) and each.name == "__init__")
                self._functions[node.name] += makers
        for file, node, scopes in nodes:
            self._note_values(node, scopes)
            self.conditions += [(file, _Term(test, scopes), (yes, no)) for test, yes, no in _conditions(node)]

    def follows_the_round(self, term: _Term) -> bool:
        """Tells whether an expression depends on the round's number."""
        if term.node is not None and term.node not in self._following:
            self._following[term.node] = False  # a variable may be given in terms of itself
            parts = [_Term(each, term.scopes) for each in ast.walk(term.node) if isinstance(each, ast.expr)]
            given = (each for part in parts for each in self._values_given(part) if _is_simple(each.node))
            named = any(_key_of(part.node) == _ROUND for part in parts)
            self._following[term.node] = named or any(map(self.follows_the_round, given))
        return self._following.get(term.node, False)

    def value(self, term: _Term, round: int, depth: int = 0) -> Any:
        """Returns what an expression is in a round, or `_UNKNOWN`."""

        def of(part: ast.expr) -> Any:
            return self.value(_Term(part, term.scopes), round, depth)

        if (key := _key_of(term.node)) in (_ROUND, _START):
            return round if key == _ROUND else self._start_round
        match term.node:
            case ast.Constant(value=value):
                return value
            case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                return _apply(lambda *values: values, *map(of, items))
            case ast.NamedExpr(value=inner) | ast.Call(func=ast.Name(id="int" | "bool"), args=[inner]):
                return of(inner)
            case ast.UnaryOp(op=how, operand=inner):
                return _apply(_OPERATORS.get(type(how)), of(inner))
            case ast.BinOp(left=left, op=how, right=right) | ast.Compare(left=left, ops=[how], comparators=[right]):
                return _apply(_OPERATORS.get(type(how)), of(left), of(right))
            case ast.BoolOp(op=how, values=parts):
                values = list(map(of, parts))
                deciding = [each for each in values if each is not _UNKNOWN and bool(each) == isinstance(how, ast.Or)]
                return deciding[0] if deciding else _apply(lambda *known: known[-1], *values)
        given = self._values_given(term) if depth < _DEEPEST_ALIAS else []
        given = [each for each in given if len(given) == 1 or self.follows_the_round(each)]
        values = [self.value(each, round, depth + 1) for each in given]
        return next((each for each in values if each is not _UNKNOWN), _UNKNOWN)

    def _values_given(self, term: _Term) -> list[_Term]:
        if isinstance(node := term.node, ast.Name):
            return next(filter(None, (self._given.get((scope, node.id)) for scope in term.scopes)), [])
        return self._given.get((None, node.attr), []) if isinstance(node, ast.Attribute) else []

    def _note_values(self, node: ast.AST, scopes: tuple[ast.AST, ...]) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, value, scopes)
            case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target=target, value=value):
                self._assign(target, value, scopes)
            case ast.AugAssign(target=target) | ast.For(target=target):
                self._assign(target, None, scopes)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments, keywords=keywords):
                for function in self._functions.get(name, ()):
                    names = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
                    passed = dict(zip(names, arguments, strict=False)) | {each.arg: each.value for each in keywords}
                    for parameter, argument in passed.items():
                        self._given[function, str(parameter)].append(_Term(argument, scopes))

    def _assign(self, target: ast.expr, value: ast.expr | None, scopes: tuple[ast.AST, ...]) -> None:
        if isinstance(target, ast.Name):
            self._given[scopes[0], target.id].append(_Term(value, scopes))
        elif isinstance(target, ast.Attribute):
            self._given[None, target.attr].append(_Term(value, scopes))
        elif isinstance(target, ast.Tuple):
            values = value.elts if isinstance(value, ast.Tuple) else [None] * len(target.elts)
            for part, its_value in zip(target.elts, values, strict=False):
                self._assign(part, its_value, scopes)


def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # no trainer can have imported it
        return ast.Module([], [])


def _walk(module: ast.Module) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    """Yields each node with its scopes."""
    todo: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(module, ())]
    while todo:
        node, scopes = todo.pop()
        scopes = (node, *scopes) if isinstance(node, _SCOPES) else scopes
        yield node, scopes
        todo += [(child, scopes) for child in ast.iter_child_nodes(node)][::-1]


def _conditions(node: ast.AST) -> Iterator[tuple[ast.expr, Sequence[ast.AST], Sequence[ast.AST]]]:
    """Yields each condition directly in a node, what runs if it holds, and what runs if not."""
    match node:
        case ast.IfExp(test=test, body=yes, orelse=no):
            yield test, [ast.Expr(yes)], [ast.Expr(no)]
        case ast.Match(subject=subject, cases=cases):
            for case in cases:
                if isinstance(case.pattern, ast.MatchValue):
                    equal = ast.Compare(subject, [ast.Eq()], [case.pattern.value])
                    yield ast.copy_location(equal, case.pattern), case.body, []
    for block in (value for _, value in ast.iter_fields(node) if isinstance(value, list)):
        for place, statement in enumerate(block):
            if isinstance(statement, ast.If):
                leaves = not statement.orelse and isinstance(statement.body[-1], ast.Return | ast.Continue)
                yield statement.test, statement.body, block[place + 1 :] if leaves else statement.orelse


def _key_of(node: ast.expr | None) -> str:
    """Returns the name by which a value is read, as in `model.current_round` or `meta.get("current_round")`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name.lower().lstrip("_")
        case ast.Subscript(slice=key):
            pass
        case ast.Call(func=ast.Attribute(attr=method), args=[key, *_]) if method.startswith("get"):
            pass
        case _:
            return ""
    if isinstance(key, ast.Constant):
        return str(key.value)
    return _key_of(key) if ast.unparse(key).rpartition(".")[2].isupper() else ""  # one of NVFlare's constants


def _is_simple(node: ast.expr | None) -> bool:
    """Tells whether `_Program.value` could work out an expression."""
    return bool(_key_of(node)) or not isinstance(node, ast.Call) or _key_of(node.func) in ("int", "bool")


def _apply(function: Callable[..., Any] | None, *values: Any) -> Any:
    try:
        return _UNKNOWN if function is None or any(each is _UNKNOWN for each in values) else function(*values)
    except (TypeError, ValueError, ZeroDivisionError):
        return _UNKNOWN


def _is_harmless(branch: Sequence[ast.AST], other: Sequence[ast.AST]) -> bool:
    """Tells whether a branch leaves nothing behind that the other rounds could use."""
    also_set = {ast.unparse(target) for each in other if isinstance(each, ast.Assign) for target in each.targets}
    for statement in branch:
        match statement:
            case ast.Raise():
                return True
            case ast.Expr(value=ast.Call(func=function)) if _key_of(function) in _STOP | _ONLY_REPORT:
                if _key_of(function) in _STOP:
                    return True
            case ast.Assign(targets=[target], value=value) if ast.unparse(target) in also_set and not _calls(value):
                pass
            case ast.Expr(value=value) if not _calls(value):
                pass
            case ast.Pass() | ast.Continue() | ast.Break() | ast.Assert() | ast.Return(value=None):
                pass
            case ast.If(body=yes, orelse=no) if _is_harmless(yes, other) and _is_harmless(no, other):
                pass
            case _:
                return False
    return True


def _calls(node: ast.expr) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))
