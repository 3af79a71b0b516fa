"""Keeping sizes symbolic where the model calls `len`, `int` or `float`, which must return plain numbers.

The built-in functions do not change: each module gets copies of its methods, with globals of their own.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ..._runtime.pytorch.snapshot import is_library
from ..decomposing import Patch
from ..lookups import Lookup, is_only_a_message, is_users
from ..stand_ins import class_like, length

_SYMBOLS = (torch.SymInt, torch.SymFloat)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.dtype != torch.bool else value


def _int(value: Any = 0, *base: Any, **options: Any) -> Any:
    number = _number(value)
    return torch.sym_int(number) if isinstance(number, _SYMBOLS) else int(number, *base, **options)


def _float(value: Any = 0.0) -> Any:
    number = _number(value)
    return torch.sym_float(number) if isinstance(number, _SYMBOLS) else float(number)


_STAND_INS = {
    "len": length,
    "int": class_like(int, _int, torch.SymInt),
    "float": class_like(float, _float, torch.SymFloat),
}


def method_patches(model: nn.Module) -> list[Patch]:
    """Each module's methods that use one of the built-in functions, with the stand-in in its place."""
    patches = []
    for module in model.modules():
        for name, function in _methods(type(module)).items():
            if name not in vars(module):
                patches.append((vars(module), name, types.MethodType(_with_stand_ins(function), module)))
    return patches


def _methods(kind: type) -> dict[str, Any]:
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in members.items() if not name.startswith("__") and _needs_stand_ins(value)}


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=4096)
def _globals_called(code: types.CodeType) -> frozenset[str]:
    """None for code that assigns a global, as a copy would lose that, and not a name that is also passed as a dtype."""
    steps = [step for each in _codes(code) for step in dis.get_instructions(each)]
    if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or step.argval == "globals" for step in steps):
        return frozenset()
    loads = [step for step in steps if step.opname == "LOAD_GLOBAL"]
    # From Python 3.11, the lowest bit says whether the name is about to be called.
    called = {step.argval for step in loads if sys.version_info < (3, 11) or (step.arg or 0) & 1}
    passed = {step.argval for step in loads if sys.version_info >= (3, 11) and not (step.arg or 0) & 1}
    return frozenset(called if "isinstance" in called else called - (passed & {"int", "float"}))


def _needs_stand_ins(function: Any) -> bool:
    """Whether it calls one of the built-in functions: itself, under a decorator, or through other plain functions."""
    pending, seen = [function], set()
    while pending:
        each = pending.pop()
        if not inspect.isfunction(each) or each in seen:
            continue
        seen.add(each)
        scope = each.__globals__
        if hasattr(each, "__wrapped__"):
            pending.append(each.__wrapped__)
        elif not is_library(scope.get("__name__")):
            called = _globals_called(each.__code__)
            if any(name in called and name not in scope for name in _STAND_INS):
                return True
            pending += map(scope.get, called)
    return False


def _with_stand_ins(function: Any) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _copy(function)(*args, **kwargs)

    return call


def _copy(function: Any) -> Any:
    """Made at each call, so that it sees the globals as they are then."""
    scope, cells = function.__globals__, function.__closure__
    if hasattr(function, "__wrapped__"):
        inner = function.__wrapped__
        cells = tuple(types.CellType(_with_stand_ins(inner)) if _holds(cell, inner) else cell for cell in cells or ())
    else:
        called = _globals_called(function.__code__)
        stand_ins = {name: stand_in for name, stand_in in _STAND_INS.items() if name in called}
        helpers = {name: _with_stand_ins(scope[name]) for name in called if _needs_stand_ins(scope.get(name))}
        scope = {**stand_ins, **scope, **helpers}
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _holds(cell: types.CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # It is empty.
        return False


@contextmanager
def numbers_as_text() -> Iterator[None]:
    """Makes a symbol show as its value where the model's code turns it into text, and guards that value.

    torch would show its name, such as "s0". One that is used as a key needs no care, as torch refuses to hash it.
    """
    thread, shown = threading.get_ident(), []

    def showing(own: Callable[[Any], str]) -> Callable[[Any], str]:
        def text(symbol: Any) -> str:
            caller = sys._getframe(1)
            if threading.get_ident() != thread or not is_users(caller) or is_only_a_message(caller):
                return own(symbol)
            shown.append((Lookup.at(caller), symbol))
            return repr(_plain(symbol) if symbol.node.hint is None else symbol.node.hint)

        return text

    with ExitStack() as stack:
        for kind in _SYMBOLS:
            stack.enter_context(mock.patch.object(kind, "__repr__", showing(kind.__repr__)))
        yield
    for lookup, symbol in shown:
        if not lookup.fills_a_cache:
            _plain(symbol)


def _plain(symbol: Any) -> int | float:
    """torch guards the value that it gives."""
    return int(symbol) if isinstance(symbol, torch.SymInt) else float(symbol)
