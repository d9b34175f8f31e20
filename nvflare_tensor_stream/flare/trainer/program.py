"""Works out, without running a script, what an expression in it is in a given round.

It follows the round's number through variables, attributes, keys, arguments and returned values, in no order of time.
"""

from __future__ import annotations

import ast
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

UNKNOWN: Any = object()

_ROUND, _START = "current_round", "start_round"
_DEEPEST = 20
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
_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

Scopes = tuple[ast.AST, ...]  # the functions and the module that enclose a node, innermost first


class Expression(NamedTuple):
    node: ast.expr | None  # None for a count that the script keeps itself, such as a loop's variable
    scopes: Scopes


class Program:
    """Indexes the values that some Python files give to each variable, attribute and parameter."""

    def __init__(self, sources: Mapping[str, str], start_round: int) -> None:
        self.nodes = [(file, *each) for file, text in sources.items() for each in _walk(_parse(text))]
        self._start_round = start_round
        self._following: dict[ast.expr | None, bool] = {}
        self._values: dict[tuple[ast.expr | None, int], Any] = {}
        self._given: dict[tuple[ast.AST | None, str], list[Expression]] = defaultdict(list)
        self._functions: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        self._returned: dict[str, list[Expression]] = defaultdict(list)  # by the function's name
        self._globals: set[tuple[ast.AST, str]] = set()
        for _, node, scopes in self.nodes:
            self._note_definitions(node, scopes)
        for _, node, scopes in self.nodes:
            self._note_values(node, scopes)

    def follows_the_round(self, term: Expression, depth: int = 0) -> bool:
        """Tells whether an expression may depend on the round's number."""
        if term.node is not None and term.node not in self._following and depth < _DEEPEST:
            self._following[term.node] = False  # a variable may be given in terms of itself
            parts = [Expression(each, term.scopes) for each in ast.walk(term.node) if isinstance(each, ast.expr)]
            given = (self.follows_the_round(each, depth + 1) for part in parts for each in self._values_given(part))
            self._following[term.node] = any(map(self._is_the_round, parts)) or any(given)
        return self._following.get(term.node, False)

    def value(self, term: Expression, round: int, depth: int = 0) -> Any:
        """Returns what an expression is in a round, or `UNKNOWN`."""
        if (term.node, round) not in self._values and depth < _DEEPEST:
            self._values[term.node, round] = UNKNOWN
            self._values[term.node, round] = self._work_out(term, round, depth + 1)
        return self._values.get((term.node, round), UNKNOWN)

    def _work_out(self, term: Expression, round: int, depth: int) -> Any:
        def of(part: ast.expr) -> Any:
            return self.value(Expression(part, term.scopes), round, depth)

        if self._is_the_round(term):
            return round
        if key_of(term.node) == _START:
            return self._start_round
        match term.node:
            case ast.Constant(value=value):
                return value
            case ast.Attribute(attr="first_round") if not self._values_given(term):  # a script's argument
                return self._start_round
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
                deciding = [each for each in values if each is not UNKNOWN and bool(each) == isinstance(how, ast.Or)]
                return deciding[0] if deciding else _apply(lambda *known: known[-1], *values)
            case ast.IfExp(test=test, body=yes, orelse=no) if (holds := of(test)) is not UNKNOWN:
                return of(yes if holds else no)
        given = self._values_given(term)
        values = [self.value(each, round, depth) for each in given if len(given) == 1 or self.follows_the_round(each)]
        return next((each for each in values if each is not UNKNOWN), UNKNOWN)

    def _is_the_round(self, term: Expression) -> bool:
        """Tells whether an expression has the round's name, and is not a count that the script keeps itself."""
        if key_of(node := term.node) != _ROUND:
            return False
        is_own = isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and key_of(node.value) == "self")
        return not (is_own and any(each.node is None for each in self._values_given(term)))

    def _values_given(self, term: Expression) -> list[Expression]:
        match term.node:
            case ast.Name(id=name):
                return next(filter(None, (self._given.get((scope, name)) for scope in term.scopes)), [])
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
                return self._given.get((None, name), [])
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                return self._returned.get(name, [])
            case ast.IfExp(body=yes, orelse=no):
                return [Expression(yes, term.scopes), Expression(no, term.scopes)]
        return []

    def _note_definitions(self, node: ast.AST, scopes: Scopes) -> None:
        match node, scopes[0]:
            case ast.FunctionDef(name=name) as function, _:
                self._functions[name].append(function)
            case ast.ClassDef(name=name, body=body), _:
                methods = (each for each in body if isinstance(each, ast.FunctionDef))
                self._functions[name] += (each for each in methods if each.name == "__init__")
            case ast.Return(value=value), ast.FunctionDef(name=name) if value:
                self._returned[name].append(Expression(value, scopes))
            case ast.Global(names=names), scope:
                self._globals.update((scope, name) for name in names)

    def _note_values(self, node: ast.AST, scopes: Scopes) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, scopes, Expression(value, scopes))
            case ast.AnnAssign(target=target, value=value) | ast.NamedExpr(target=target, value=value) if value:
                self._assign(target, scopes, Expression(value, scopes))
            case ast.AugAssign(target=target) | ast.For(target=target):
                self._assign(target, scopes, Expression(None, scopes))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments, keywords=keywords):
                for function in self._functions.get(name, ()):
                    names = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
                    passed = dict(zip(names, arguments, strict=False)) | {each.arg: each.value for each in keywords}
                    for parameter, argument in passed.items():
                        self._given[function, str(parameter)].append(Expression(argument, scopes))

    def _assign(self, target: ast.expr, scopes: Scopes, value: Expression) -> None:
        match target:
            case ast.Name(id=name):
                self._given[scopes[-1 if (scopes[0], name) in self._globals else 0], name].append(value)
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
                self._given[None, name].append(value)
            case ast.Tuple(elts=parts):
                for node, its_scopes in self._values_given(value) if isinstance(value.node, ast.Call) else [value]:
                    for part, item in zip(parts, node.elts if isinstance(node, ast.Tuple) else (), strict=False):
                        self._assign(part, scopes, Expression(item, its_scopes))


def key_of(node: ast.expr | None) -> str:
    """Returns the name by which a value is read, as in `model.current_round` or `meta.get("current_round")`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name.lower().lstrip("_")
        case ast.Subscript(slice=key) | ast.Call(func=ast.Name(id="getattr"), args=[_, key, *_]):
            pass
        case ast.Call(func=ast.Attribute(attr=method), args=[key, *_]) if method.startswith("get"):
            pass
        case _:
            return ""
    if isinstance(key, ast.Constant):
        return str(key.value)
    return key_of(key) if ast.unparse(key).rpartition(".")[2].isupper() else ""  # one of NVFlare's constants


def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # no trainer can have imported such a file
        return ast.Module([], [])


def _walk(module: ast.Module) -> Iterator[tuple[ast.AST, Scopes]]:
    todo: list[tuple[ast.AST, Scopes]] = [(module, ())]
    while todo:
        node, scopes = todo.pop()
        scopes = (node, *scopes) if isinstance(node, _SCOPES) else scopes
        yield node, scopes
        todo += [(child, scopes) for child in ast.iter_child_nodes(node)][::-1]


def _apply(function: Callable[..., Any] | None, *values: Any) -> Any:
    try:
        return UNKNOWN if function is None or any(each is UNKNOWN for each in values) else function(*values)
    except (TypeError, ValueError, ZeroDivisionError):
        return UNKNOWN
