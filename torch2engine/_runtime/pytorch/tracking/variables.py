"""The globals, closure cells and default arguments that a model's code can read, found from its bytecode."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..snapshot import ABSENT, fields_of, is_library

Variables = dict[str, Callable[[], Any]]  # By name, a function that gives the present value.
_SETTINGS = (type(None), bool, int, float, str, torch.dtype, torch.Tensor)
_DEPTH = 4  # Of containers and objects, and of calls inside an installed package.


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code loads, and all the names that it uses, of attributes too."""
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    inner = [_names(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return frozenset(loaded).union(*(a for a, _ in inner)), frozenset(code.co_names).union(*(b for _, b in inner))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is empty.
        return ABSENT


def _environment(name: str) -> str | None:
    """Interned, so that an unchanged value is the same object."""
    value = os.environ.get(name)
    return value and sys.intern(value)


def _own_variables(function: types.FunctionType) -> Iterator[tuple[str, Callable[[], Any]]]:
    scope, (loaded, names) = function.__globals__, _names(function.__code__)
    home = f"{scope.get('__name__')}.{function.__code__.co_name}"
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield f"{name} (in the closure of {home})", functools.partial(_contents, cell)
    if is_library(scope.get("__name__")):
        return
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            yield f"{home}.{name}", functools.partial(getattr, function, name)
    if names & {"environ", "getenv"} and "-packages" not in function.__code__.co_filename:
        for name in function.__code__.co_consts:
            if isinstance(name, str) and name.isidentifier():
                yield f"os.environ[{name!r}]", functools.partial(_environment, name)
    pending = [(f"{scope.get('__name__')}.{name}", functools.partial(scope.get, name, ABSENT)) for name in loaded]
    for _ in range(3):  # As in `project.settings.TEMPERATURE`.
        yield from sorted(pending, key=lambda each: each[0])
        pending = [
            (f"{label}.{name}", functools.partial(inspect.getattr_static, owner, name, ABSENT))
            for label, read in pending
            if isinstance(owner := read(), (type, types.ModuleType))
            and not is_library(owner.__module__ if isinstance(owner, type) else owner.__name__)
            for name in names
            if inspect.getattr_static(owner, name, ABSENT) is not ABSENT and not name.startswith("__")
        ]


def _code_in(value: Any, names: frozenset[str]) -> Iterable[Any]:
    """What calling a value, or one of its members that `names` has, may run."""
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, (types.MethodType, staticmethod, classmethod)):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, (list, tuple, dict)):
        return [] if len(value) > 100 else list(dict.values(value) if isinstance(value, dict) else value)
    if isinstance(value, nn.Module):
        return [inspect.getattr_static(type(each), "forward") for each in value.modules()]
    if (fields := fields_of(value)) is not None:
        return [*fields.values(), *(inspect.getattr_static(type(value), name, None) for name in ("__call__", *names))]
    return [getattr(value, "__wrapped__", None)] if isinstance(value, type(_names)) else []


def variables_of(roots: Iterable[Any], is_model: Callable[[Any], bool]) -> Variables:
    """Follows the functions among `roots`, and those that they name.

    In an installed package only plain settings and tensors are watched, as its other globals are registries.
    """
    found: Variables = {}
    seen: dict[int, Any] = {}
    pending = [(root, frozenset[str](), _DEPTH) for root in roots]
    while pending:
        value, names, depth = pending.pop(0)
        if isinstance(value, _SETTINGS) or id(value) in seen or is_model(value) or not depth:
            continue
        seen[id(value)] = value
        if not isinstance(value, types.FunctionType):
            pending += [(each, names, depth - 1) for each in _code_in(value, names)]
            continue
        is_installed = "-packages" in value.__code__.co_filename or is_library(value.__globals__.get("__name__"))
        for label, read in _own_variables(value):
            held = read()
            if held is not ABSENT and not is_model(held) and (not is_installed or isinstance(held, _SETTINGS)):
                is_taken = label in found and found[label]() is not held
                found[f"{label} #{len(found)}" if is_taken else label] = read
            if not is_installed or isinstance(held, types.FunctionType):
                pending.append((held, _names(value.__code__)[1], depth - 1 if is_installed else _DEPTH))
    return found
