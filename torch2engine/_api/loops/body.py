"""A loop's body, rewritten to run straight through: its appends and stop tests become calls of a `Notes`, `t2e`."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...errors import ExportError

LENGTH = "t2e_length_of_"  # Before a list's name, a variable that stands for its length.
_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.If, ast.For, ast.Pass, ast.Assert)


@dataclass(frozen=True)
class Stop:
    """One `break`. `then` has the statements that lead up to it, and `appends` counts those before its test."""

    call: ast.Call
    then: list[ast.stmt]
    appends: int


@dataclass(frozen=True)
class Body:
    """`lists` names the list of each append. `measured` are the lists whose length the body reads."""

    code: list[ast.stmt] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    measured: set[str] = field(default_factory=set)


def statements(source: str, place: ast.AST | None = None) -> list[ast.stmt]:
    found = ast.parse(source)
    for node in ast.walk(found) if place else ():
        ast.copy_location(node, place)  # type: ignore[arg-type]
    return found.body


def body_of(loop: ast.For | ast.While) -> Body:
    body, given = Body(), copy.deepcopy(loop.body)
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        given.append(ast.If(ast.UnaryOp(ast.Not(), copy.deepcopy(loop.test)), [ast.Break()], []))
    rewriter = _Rewriter({append[0] for each in given if (append := _append(each))}, body.measured)
    appends = []
    for each in given:
        if append := _append(each):
            body.lists.append(append[0])
            appends.append(ast.Expr(_call("append", rewriter.visit(append[1]))))
            body.code.append(appends[-1])
        elif stops := list(_stops(each)):
            for test, then in stops:
                call = _call("stop_if", _as_tensors(rewriter.visit(test)))
                body.stops.append(Stop(call, then, len(body.lists)))
                body.code.append(ast.Expr(call))
        else:
            _require_plain(each)
            body.code.append(rewriter.visit(each))
    for name, statement in zip(body.lists, appends, strict=True):
        place = body.code.index(statement) + 1
        body.code[place:place] = statements(f"{LENGTH}{name} = {LENGTH}{name} + 1") * (name in body.measured)
    return body


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("t2e", ast.Load()), name, ast.Load()), list(arguments), [])


def _append(statement: ast.stmt) -> tuple[str, ast.expr] | None:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [value], [])):
            return name, value
        case ast.AugAssign(ast.Name(name), ast.Add(), ast.List([value])):
            return name, value
    return None


def _stops(statement: ast.stmt) -> Iterator[tuple[ast.expr, list[ast.stmt]]]:
    """Each test of an `if` whose branches all end the loop, with what runs before the `break`."""
    match statement:
        case ast.If(test, [*then, ast.Break()], otherwise):
            others = list(_stops(otherwise[0])) if len(otherwise) == 1 else []
            leaves_early = any(isinstance(node, ast.Break | ast.Continue) for each in then for node in ast.walk(each))
            if (others or not otherwise) and not leaves_early:
                yield from ((test, then), *others)


def _require_plain(statement: ast.stmt) -> None:
    """An engine would drop what a statement does beyond computing tensors, such as printing or calling back."""
    for node in ast.walk(statement):
        match node:
            case ast.Expr(ast.Constant()):
                continue
            case ast.Expr(ast.Call(ast.Attribute(attr=name))) if name.endswith("_"):
                continue
        if isinstance(node, ast.Expr) or (isinstance(node, ast.stmt) and not isinstance(node, _STATEMENTS)):
            raise ExportError(f"line {node.lineno} of its loop does more than compute, append or test for the end")


def _as_tensors(test: ast.expr) -> ast.expr:
    """The test without reading any value on the host."""
    match test:
        case ast.BoolOp(operator, values):
            nothing = ast.arguments([], [], None, [], [], None, [])
            operands = (ast.Lambda(nothing, _as_tensors(value)) for value in values)
            return _call("all" if isinstance(operator, ast.And) else "any", *operands)
        case ast.UnaryOp(ast.Not(), value):
            return _call("negated", _as_tensors(value))
        case ast.Compare(left, [operator], [right]):
            return ast.Compare(_as_tensors(left), [operator], [_as_tensors(right)])
        case ast.Call(ast.Attribute(value, "item"), [], []) | ast.Call(ast.Name("bool" | "float"), [value], []):
            return value
    return test


class _Rewriter(ast.NodeTransformer):
    def __init__(self, lists: set[str], measured: set[str]) -> None:
        self._lists, self._measured = lists, measured

    def visit_Call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(ast.Name("len"), [ast.Name(name)], []) if name in self._lists:
                self._measured.add(name)
                return ast.Name(LENGTH + name, ast.Load())
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        match node:
            case ast.AugAssign(ast.Name(name), operator, value):
                old, target = ast.Name(name, ast.Load()), ast.Name(name, ast.Store())
                new = ast.BinOp(old, operator, value)
                if isinstance(operator, ast.BitOr | ast.BitAnd):  # The quicker exporter lacks their in-place forms.
                    return ast.Assign([target], _call("stored", old, new))
                # A Python integer has become a tensor, and must still not change in place.
                return ast.If(_call("counts", ast.Constant(name)), [ast.Assign([target], new)], [node])
            case ast.AugAssign(ast.Subscript(tensor, ast.Name() | ast.UnaryOp() | ast.Compare() as key), ast.Add()):
                return ast.Expr(_call("add_at", tensor, key, node.value))
        return node
