"""Replacing functions that an exporter lacks, or gets wrong, while it traces."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..errors import InputError
from .decompositions import complex_numbers
from .decompositions.catalog import DECOMPOSITIONS
from .decompositions.form import Decomposition, key_of, replaces
from .torchscript import numbers

_Function = TypeVar("_Function", bound=Callable[..., Any])
_registered: list[Decomposition] = []


def register_decomposition(*functions: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Makes the decorated function stand in for torch functions, operators or plain functions in every later export.

    It gets the same arguments, and computes the same result with other operators, or returns `NotImplemented`.
    """
    if not functions or not all(map(callable, functions)):
        raise InputError("Name what to replace: @register_decomposition(torch.polygamma, torch.Tensor.polygamma).")

    def register(replacement: _Function) -> _Function:
        _registered.append(replaces(*functions)(replacement))
        return replacement

    return register


class _Decomposing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.table = {target: each for each in (*DECOMPOSITIONS, *_registered) for target in each.targets}
        self._active: list[object] = []
        self._thread = threading.get_ident()

    def replaced(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The replacement's result, or NotImplemented. A replacement that calls its own target gets the real one."""
        key = key_of(func)
        if key not in self.table or key in self._active or threading.get_ident() != self._thread:
            return NotImplemented
        self._active.append(key)
        try:
            return self.table[key](*args, **kwargs)
        finally:
            self._active.pop()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if key_of(func) in self.table:
            with self:  # A replacement may use functions that are replaced in turn.
                result = self.replaced(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        operands = tree_leaves(args) if torch.jit.is_tracing() and name not in ("__get__", "size", "dim") else ()
        if any(map(complex_numbers.is_complex, operands)):
            with self:
                return complex_numbers.apply(name, func, args, kwargs)
        result = complex_numbers.widened(name, func, args, kwargs) if operands else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result


@contextmanager
def decomposing(model: nn.Module, readers: Iterable[dict[str, Any]] = ()) -> Iterator[None]:
    """torch's functions are replaced through its own hook; plain ones, by name in the modules that may call them.

    `len` is one of those. The built-in must return a plain int, which would freeze the size. In `readers`,
    the globals of some modules, `int` and its like are replaced too.
    """
    mode = _Decomposing()
    own = [inspect.unwrap(type(m).forward) for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    scopes = [function.__globals__ for function in own if inspect.isfunction(function)]
    spaces = {scope.get("__name__", f"generated{id(scope)}"): scope for scope in scopes}
    changes = [
        (space, "len", numbers.length)
        for name, space in spaces.items()
        if "len" not in space and name.split(".")[0] != "torch"
    ]
    changes += [(space, name, value) for space in readers for name, value in numbers.stand_ins(space).items()]
    homes = {key.rpartition(".")[0] for key in mode.table if isinstance(key, str)}
    homes |= {home.rpartition(".")[0] for home in homes}
    spaces.update({home: vars(sys.modules[home]) for home in homes if home in sys.modules})

    def stand_in(function: Any) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = mode.replaced(function, *args, **kwargs)
            return function(*args, **kwargs) if result is NotImplemented else result

        return call

    hooked = torch.overrides.get_testing_overrides()
    for space in spaces.values():
        functions = {name: value for name, value in space.items() if inspect.isfunction(value) and value not in hooked}
        changes += [(space, name, stand_in(value)) for name, value in functions.items() if key_of(value) in mode.table]
    before = [space.get(name) for space, name, _ in changes]
    for space, name, value in changes:
        space[name] = value
    try:
        with mode:
            yield
    finally:
        for (space, name, _), earlier in zip(changes, before, strict=True):
            space.pop(name, None)
            space.update({} if earlier is None else {name: earlier})
