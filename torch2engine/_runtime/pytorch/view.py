"""A method of a module, as a module of its own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn

_inside: ContextVar[frozenset[int]] = ContextVar("inside", default=frozenset())
Function = Callable[..., Any]  # Of a module, and of the call's arguments.


def view_of(model: nn.Module, function: Function, signature: inspect.Signature | None = None) -> nn.Module:
    """A shallow copy of the model, whose calls run `function` without the model's own hooks.

    It shares the weights and the submodules, under the same names. Inside `function`, it behaves as the model does.
    """
    view = object.__new__(type(model))
    own = vars(view)
    own.update(vars(model))
    earlier = own.get("forward")
    entry = _Entry(view, function, signature, earlier.unbound if isinstance(earlier, _Entry) else unbound(earlier))
    own.update(forward=entry, _compiled_call_impl=entry.call)
    return view


def is_view(model: nn.Module) -> bool:
    return isinstance(vars(model).get("forward"), _Entry)


def unbound(method: Any) -> Function | None:
    """A callable that was set on an instance, as a function of a module and the arguments."""
    if method is None or inspect.ismethod(method):
        return method and method.__func__
    return _WithoutModule(method)


class _WithoutModule:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    @property
    def __signature__(self) -> inspect.Signature:
        module = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
        return inspect.Signature([module, *inspect.signature(self.method).parameters.values()])

    def __call__(self, _module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)


class _Entry:
    def __init__(
        self, view: nn.Module, function: Function, signature: inspect.Signature | None, forward: Function | None
    ) -> None:
        self._view, self.unbound, self._forward = view, function, forward
        self.__signature__ = signature or inspect.signature(functools.partial(function, view))

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._view._call_impl if id(self) in _inside.get() else self)(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if id(self) in _inside.get():
            return (self._forward or type(self._view).forward)(self._view, *args, **kwargs)
        token = _inside.set(_inside.get() | {id(self)})
        try:
            return self.unbound(self._view, *args, **kwargs)
        finally:
            _inside.reset(token)
