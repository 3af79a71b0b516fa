"""Splitting a method at its loop, from its source: the body as a function, and the method with a way to skip it."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..._runtime.pytorch.view import Function
from ...errors import ExportError
from .body import Body, body_of, statements
from .variables import assigned_in, live_before, read_in

_STEP = "t2e_step"


@dataclass(frozen=True, eq=False)
class Split:
    """`step` takes the model, a `Notes`, and by name the variables that the body `reads`. It returns variables by name.

    `kept` are those that the body assigns and later code reads. `index` is a `for` loop's variable.
    """

    step: Function
    body: Body
    reads: Sequence[str]
    assigned: frozenset[str]
    kept: Sequence[str]
    index: str | None
    _original: Function
    _code: types.CodeType

    def method(self, progress: Any) -> Function:
        """For one call. Each iteration first asks `progress.take_over(locals())` whether the loop is done with."""
        inner = inspect.unwrap(self._original)
        function = _like(inner, self._code)
        function.__defaults__ = inner.__defaults__
        function.__kwdefaults__ = {**(inner.__kwdefaults__ or {}), "t2e_loop": progress}
        return _decorated_like(self._original, function)


def split_at_loop(method: Function) -> Split:
    """Raises `ExportError`, with a clause for its message, unless the method has one loop that a step can replace."""
    function = inspect.unwrap(method)
    module, definition = _parsed(function)
    loops = list(_loops(definition.body, []))
    if len(loops) != 1 or not definition.args.args:
        raise ExportError("it has several such loops" if loops else "that loop is not at the top of its own code")
    (loop, later), own = loops[0], definition.args.args[0].arg
    if loop.orelse or (isinstance(loop, ast.For) and not isinstance(loop.target, ast.Name)):
        raise ExportError("its loop has an else, or several loop variables")
    index = loop.target.id if isinstance(loop, ast.For) and isinstance(loop.target, ast.Name) else None
    body = body_of(loop)
    closures = (node for node in ast.walk(definition) if isinstance(node, ast.Lambda | ast.FunctionDef))
    after = live_before(later, set()) | read_in(node for node in closures if node is not definition)
    after |= read_in(each for stop in body.stops for each in stop.then)
    if index in after | live_before(body.code, set()):
        if index in assigned_in(body.code):
            raise ExportError(f"its loop assigns to its own variable {index!r}")
        body.code.extend(statements(f"{index} = {index} + 1"))
    assigned = assigned_in(body.code)
    kept = sorted(assigned & after)
    for stop in body.stops:
        stop.call.args.append(_dictionary(kept))
    local = {*function.__code__.co_varnames, *function.__code__.co_cellvars, *assigned} - {own}
    reads = sorted(live_before(body.code, set(kept)) & local)
    if own in assigned or {*reads, *assigned} & set(body.lists):
        raise ExportError("its loop uses a list for more than to append to it")
    for stop in body.stops:
        stop.call.args[-1] = _dictionary([*reads, *kept])

    (step,) = statements(f"def {_STEP}({own}, t2e, {', '.join(reads)}): pass")
    assert isinstance(step, ast.FunctionDef)
    step.body = [*body.code, ast.Return(_dictionary([*reads, *kept]))]
    _add_way_out(loop, body, kept)
    definition.args.kwonlyargs.append(ast.arg("t2e_loop"))
    definition.args.kw_defaults.append(ast.Constant(None))
    next(each for each in _blocks(module) if definition in each).append(ast.copy_location(step, definition))
    codes = list(_codes(ast.fix_missing_locations(module), function))
    step_code, code = next(each for each in codes if each.co_name == _STEP), _own(codes, function)
    assert code is not None
    made = Split(_like(function, step_code), body, reads, frozenset(assigned), kept, index, method, code)
    made.method(None)
    return made


def _parsed(function: Any) -> tuple[ast.Module, ast.FunctionDef]:
    """The whole file, as how a function compiles depends on what surrounds it."""
    try:
        module = ast.parse("".join(inspect.findsource(function)[0]))
    except (OSError, TypeError, SyntaxError):
        raise ExportError("its source is not available") from None
    if _own(_codes(module, function), function) != function.__code__:
        raise ExportError("its source file does not match the code that runs")
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef) and not inspect.isgeneratorfunction(function):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if (node.name, first) == (function.__code__.co_name, function.__code__.co_firstlineno):
                return module, node
    raise ExportError("it is no ordinary method")


def _codes(module: ast.Module, function: Any) -> Iterator[types.CodeType]:
    """Compiles the file, and runs none of it."""
    pending = [compile(module, function.__code__.co_filename, "exec", dont_inherit=True)]
    while pending:
        yield (code := pending.pop())
        pending += [each for each in code.co_consts if isinstance(each, types.CodeType)]


def _own(codes: Any, function: Any) -> types.CodeType | None:
    place = function.__code__.co_name, function.__code__.co_firstlineno
    return next((each for each in codes if (each.co_name, each.co_firstlineno) == place), None)


def _blocks(module: ast.Module) -> Iterator[list[Any]]:
    return (value for node in ast.walk(module) for _, value in ast.iter_fields(node) if isinstance(value, list))


def _loops(block: list[ast.stmt], later: list[ast.stmt]) -> Iterator[tuple[ast.For | ast.While, list[ast.stmt]]]:
    """Those that a test ends, outside all blocks but `with`, and the statements that follow each."""
    for place, each in enumerate(block):
        rest = [*block[place + 1 :], *later]
        if isinstance(each, ast.With):
            yield from _loops(each.body, rest)
        elif isinstance(each, ast.While) or (
            isinstance(each, ast.For) and any(isinstance(node, ast.Break) for node in ast.walk(each))
        ):
            yield each, rest


def _dictionary(names: Sequence[str]) -> ast.expr:
    return ast.Dict([ast.Constant(name) for name in names], [ast.Name(name, ast.Load()) for name in names])


def _add_way_out(loop: ast.For | ast.While, body: Body, kept: Sequence[str]) -> None:
    (way_out,) = statements("if t2e_loop.take_over(locals()): pass", loop)
    assert isinstance(way_out, ast.If)
    way_out.body = statements("\n".join(f"{name} = t2e_loop.kept[{name!r}]" for name in kept), loop)
    for number, stop in enumerate(body.stops, 1):
        test = ast.parse(f"t2e_loop.stop == {number}", mode="eval").body
        way_out.body += [ast.If(test, copy.deepcopy(stop.then), [])] if stop.then else []
    way_out.body.append(ast.Break())
    loop.body.insert(0, way_out)
    if isinstance(loop, ast.For):
        loop.iter = ast.Call(ast.parse("t2e_loop.over", mode="eval").body, [loop.iter], [])


def _like(function: Any, code: types.CodeType) -> Any:
    """Other code with the function's globals and closure."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return types.FunctionType(code, function.__globals__, closure=tuple(cells[name] for name in code.co_freevars))


def _decorated_like(method: Any, function: Callable[..., Any]) -> Any:
    """Inside copies of the method's decorators, such as `torch.no_grad()`."""
    if (wrapped := getattr(method, "__wrapped__", None)) is None:
        return function
    cells = list(getattr(method, "__closure__", None) or ())
    if (own := types.CellType(wrapped)) not in cells:
        raise ExportError("it has a decorator that cannot be copied")
    cells[cells.index(own)] = types.CellType(_decorated_like(wrapped, function))
    twin = types.FunctionType(method.__code__, method.__globals__, None, method.__defaults__, tuple(cells))
    twin.__kwdefaults__ = method.__kwdefaults__
    return functools.update_wrapper(twin, method)
