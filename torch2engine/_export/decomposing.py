"""Replacing functions that an exporter lacks, or gets wrong, while it traces."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..errors import InputError
from .decompositions import complex_numbers
from .decompositions.attention import encoder_patches
from .decompositions.catalog import DECOMPOSITIONS
from .decompositions.form import Decomposition, is_exporting, key_of, replaces

Patch = tuple[dict[str, Any], str, Any]  # A scope, a name in it, and its value meanwhile.
_ABSENT = object()
_Function = TypeVar("_Function", bound=Callable[..., Any])
_registered: list[Decomposition] = []


def register_decomposition(*functions: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Returns a decorator that registers a replacement for torch functions, for every later export in this process.

        @register_decomposition(torch.special.spherical_bessel_j0)
        def bessel(x):
            return torch.where(x == 0, 1.0, x.sin() / x)

    The function gets the same arguments, and computes the same result with operators that can be exported. It may
    return `NotImplemented` to leave a call as it is. The engine is still verified against the original function.

    Args:
        functions: The torch functions, tensor methods, operators or plain Python functions to replace.
    """
    if not functions or not all(map(callable, functions)):
        raise InputError("Name what to replace: @register_decomposition(torch.polygamma, torch.Tensor.polygamma).")

    def register(replacement: _Function) -> _Function:
        _registered.append(replaces(*functions)(replacement))
        return replacement

    return register


def has_registered_decompositions() -> bool:
    return bool(_registered)


class Decomposing(TorchFunctionMode):
    """Replaces torch's functions through its own hook. `own` has the decompositions that only one exporter needs."""

    def __init__(self, own: Sequence[Decomposition]) -> None:
        super().__init__()
        self.table: dict[object, list[Decomposition]] = {}
        for each in (*DECOMPOSITIONS, *own):
            for target in each.targets:
                self.table.setdefault(target, []).append(each)
        self.table.update({target: [each] for each in _registered for target in each.targets})
        self._active: list[tuple[object, Decomposition]] = []
        self._thread = threading.get_ident()

    def replaced(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The first replacement's result, or NotImplemented. One that calls its own target does not get itself."""
        key = key_of(func)
        for each in self.table.get(key, ()) if threading.get_ident() == self._thread else ():
            if (key, each) not in self._active:
                self._active.append((key, each))
                try:
                    result = each(*args, **kwargs)
                finally:
                    self._active.pop()
                if result is not NotImplemented:
                    return result
        return NotImplemented

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # Inside torch.cond and its like.
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if key_of(func) in self.table:
            with self:  # A replacement may use functions that are replaced in turn.
                result = self.replaced(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        operands = tree_leaves(args) if is_exporting() and name not in ("__get__", "size", "dim") else ()
        if any(map(complex_numbers.is_complex, operands)):
            with self:
                return complex_numbers.apply(name, func, args, kwargs)
        result = complex_numbers.real_as_complex(name, func, args, kwargs) if operands else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result

    def plain_function_patches(self, model: nn.Module) -> list[Patch]:
        """Plain functions have no hook, so those with a decomposition are replaced by name wherever they may be called.

        Other threads get the original through the stand-in.
        """
        homes = {key.rpartition(".")[0] for key in self.table if isinstance(key, str)}
        homes |= {home.rpartition(".")[0] for home in homes}
        scopes = [*scopes_of(model), *(vars(sys.modules[home]) for home in homes if home in sys.modules)]
        hooked = torch.overrides.get_testing_overrides()
        return encoder_patches(model) + [
            (scope, name, self._stand_in(value))
            for scope in {id(scope): scope for scope in scopes}.values()
            for name, value in list(scope.items())
            if inspect.isfunction(value) and value not in hooked and key_of(value) in self.table
        ]

    def _stand_in(self, function: Any) -> Any:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = self.replaced(function, *args, **kwargs)
            return function(*args, **kwargs) if result is NotImplemented else result

        return call


def scopes_of(model: nn.Module) -> list[dict[str, Any]]:
    """The globals of each `forward` in the model."""
    own = [inspect.unwrap(type(m).forward) for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    return list({id(each.__globals__): each.__globals__ for each in own if inspect.isfunction(each)}.values())


@contextmanager
def patched(patches: Sequence[Patch]) -> Iterator[None]:
    """Sets names in dictionaries, and puts back what they held, wherever an interrupt comes."""
    before = [scope.get(name, _ABSENT) for scope, name, _ in patches]
    try:
        for scope, name, value in patches:
            scope[name] = value
        yield
    finally:
        for (scope, name, _), earlier in zip(patches, before, strict=True):
            if earlier is _ABSENT:
                scope.pop(name, None)
            else:
                scope[name] = earlier
