"""Sending the calls of a module, or of one of its methods, to a handler."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from ..._core.program import site_name

CALL = "__call__"
Handler = Callable[..., Any]  # Of the call that it replaces, and of that call's arguments.


class Site(NamedTuple):
    """A method of the module at `path`. `CALL` stands for the whole call of the module, hooks included."""

    path: str
    method: str = CALL

    def __str__(self) -> str:
        return site_name(*self)


class Interception:
    """An attribute of a module that hides one of its methods. `earlier` is what the instance held there, or None."""

    earlier: Callable[..., Any] | None


class _Method(Interception):
    """It answers as the method does when code inspects it. A copy or a pickle of the module gets the plain method."""

    def __init__(self, module: nn.Module, name: str, handler: Handler) -> None:
        self.__wrapped__ = getattr(module, name)
        self.earlier, self.handler = vars(module).get(name), handler

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        """A transformers pipeline asks for it at every call."""
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name not in (
            "__name__",
            "__qualname__",
            "__code__",
            "__self__",
            "__func__",
            "__annotations__",
            "__globals__",
        ):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self.__wrapped__, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        method = self.__wrapped__
        return functools.partial, (method.__func__, method.__self__) if inspect.ismethod(method) else (method,)


def intercept(module: nn.Module, method: str, handler: Handler) -> Callable[[], None]:
    """Sends the calls to `handler(own_call, *args, **kwargs)`, and gives a function that ends that."""
    own = vars(module)
    name = "_compiled_call_impl" if method == CALL else method  # The slot that `Module.compile` uses.
    had, earlier = name in own, own.get(name)
    stand_in = functools.partial(handler, module._call_impl) if method == CALL else _Method(module, name, handler)
    own[name] = stand_in

    def remove() -> None:
        if isinstance(stand_in, _Method):  # Other code may have wrapped it meanwhile, or kept it.
            stand_in.handler = lambda own_call, /, *args, **kwargs: own_call(*args, **kwargs)
        if own.get(name) is stand_in:
            own.update({name: earlier}) if had else own.pop(name)

    return remove


def underneath(method: Any) -> Any:
    """The method that interceptions hide."""
    while isinstance(method, Interception):
        method = method.__wrapped__  # type: ignore[attr-defined]
    return method


def without_interceptions(attributes: Mapping[str, Any]) -> dict[str, Any]:
    found = dict(attributes)
    for name, value in attributes.items():
        while isinstance(value, Interception):
            found[name] = value = value.earlier
            if value is None:
                del found[name]
    return found
