"""Keeping sizes symbolic where the model calls `len`, `int` or `float`, which must return plain numbers.

Nothing outside the model changes: each of its modules gets copies of its methods, with globals of their own.
"""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..decomposing import Patch
from ..stand_ins import class_like, length

_LIBRARIES = ("torch", "torch2engine")
_SYMBOLS = (torch.SymInt, torch.SymFloat)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.dtype != torch.bool else value


def _int(value: Any = 0, *base: Any, **options: Any) -> Any:
    number = _number(value)
    return torch.sym_int(number) if isinstance(number, _SYMBOLS) else int(number, *base, **options)


def _float(value: Any = 0.0) -> Any:
    number = _number(value)
    return torch.sym_float(number) if isinstance(number, _SYMBOLS) else float(number)


_STAND_INS = {"len": length, "int": class_like(int, _int, torch.SymInt), "float": class_like(float, _float, torch.SymFloat)}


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
def _globals_read(code: types.CodeType) -> frozenset[str]:
    """None for code that also assigns a global, as a copy would lose that."""
    steps = [step for each in _codes(code) for step in dis.get_instructions(each)]
    if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or step.argval == "globals" for step in steps):
        return frozenset()
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def _needs_stand_ins(function: Any, callers: tuple[object, ...] = ()) -> bool:
    """Whether it uses one of the built-in functions: itself, under a decorator, or in a function of the same file."""
    if not inspect.isfunction(function) or function in callers:
        return False
    if hasattr(function, "__wrapped__"):
        return _needs_stand_ins(function.__wrapped__, (*callers, function))
    scope = function.__globals__
    if str(scope.get("__name__")).partition(".")[0] in _LIBRARIES:
        return False
    return any(
        _is_sibling(scope[name], scope) and _needs_stand_ins(scope[name], (*callers, function))
        if name in scope
        else name in _STAND_INS
        for name in _globals_read(function.__code__)
    )


def _is_sibling(value: Any, scope: dict[str, Any]) -> bool:
    return inspect.isfunction(value) and getattr(inspect.unwrap(value), "__globals__", None) is scope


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
        cells = tuple(
            types.CellType(_with_stand_ins(inner)) if _holds(cell, inner) else cell for cell in cells or ()
        )
    else:
        helpers = {name: scope.get(name) for name in _globals_read(function.__code__)}
        helpers = {name: each for name, each in helpers.items() if _is_sibling(each, scope) and _needs_stand_ins(each)}
        scope = {**_STAND_INS, **scope, **{name: _with_stand_ins(each) for name, each in helpers.items()}}
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _holds(cell: types.CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # It is empty.
        return False
