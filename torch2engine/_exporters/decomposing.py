"""Replacing torch functions that an exporter lacks, or gets wrong, while it traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from .._decompositions.catalog import DECOMPOSITIONS
from .._decompositions.form import Decomposition, key_of
from ..errors import InputError

_Function = TypeVar("_Function", bound=Callable[..., Any])
_registered: dict[object, Decomposition] = {}


def register_decomposition(*functions: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Makes the decorated function stand in for torch functions or operators in every later export.

    It gets the same arguments, and computes the same result with other operators, or returns `NotImplemented`.
    """
    if not functions or not all(map(callable, functions)):
        raise InputError("Name what to replace: @register_decomposition(torch.lgamma, torch.Tensor.lgamma).")

    def register(replacement: _Function) -> _Function:
        _registered.update(dict.fromkeys(map(key_of, functions), replacement))
        return replacement

    return register


class Decomposing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._active: list[object] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        key = key_of(func)
        replacement = _registered.get(key) or DECOMPOSITIONS.get(key)
        if replacement is not None and key not in self._active:
            self._active.append(key)
            try:
                with self:  # A replacement may use functions that are replaced in turn.
                    result = replacement(*args, **kwargs)
            finally:
                self._active.pop()
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)
