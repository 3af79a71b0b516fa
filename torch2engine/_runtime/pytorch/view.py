"""A method of a module, as a module of its own."""

from __future__ import annotations

import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from .interception import underneath, without_interceptions

Function = Callable[..., Any]  # Of a module, and of the call's arguments.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def view_of(model: nn.Module, function: Function, signature: inspect.Signature | None = None) -> nn.Module:
    """A shallow copy of the model, whose calls run `function` without the model's own hooks.

    It shares the weights and the submodules, under the same names. Inside `function`, it behaves as the model does.
    """
    view = _shallow_copy(model, without_interceptions(vars(model)))
    own = vars(view)
    hidden = {name: own[name] for name in (*_HOOKS, "forward") if name in own}
    own.update({name: OrderedDict() for name in _HOOKS}, _compiled_call_impl=None)
    own.pop("forward", None)
    if function is not type(model).forward:
        own["forward"] = _Entry(
            view, function, signature or inspect.signature(types.MethodType(function, view)), hidden
        )
    return view


def view_of_method(model: nn.Module, name: str) -> nn.Module:
    return view_of(model, function_of(model, underneath(getattr(model, name))))


def _shallow_copy(model: nn.Module, attributes: dict[str, Any]) -> nn.Module:
    twin = object.__new__(type(model))
    vars(twin).update(attributes)
    return twin


def own_forward(model: nn.Module) -> Function:
    """The function that a call of the model, or of a view, runs."""
    forward = underneath(model.forward)
    return forward.function if isinstance(forward, _Entry) else function_of(model, forward)


def function_of(model: nn.Module, method: Callable[..., Any]) -> Function:
    """A callable attribute of the model, as a function of a module and the arguments."""
    if inspect.ismethod(method) and method.__self__ is model:
        return method.__func__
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
    """A view's `forward`. It runs the function on one more shallow copy, which has the `hidden` attributes again."""

    def __init__(
        self, view: nn.Module, function: Function, signature: inspect.Signature, hidden: dict[str, Any]
    ) -> None:
        self.function, self._view, self.__signature__, self._hidden = function, view, signature, hidden

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._view, *args, **kwargs)

    def _run(self, view: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = vars(view)
        inner = _shallow_copy(view, {**{k: v for k, v in outer.items() if k != "forward"}, **self._hidden})
        own = vars(inner)
        if isinstance(earlier := own.get("forward"), _Entry):
            own["forward"] = functools.partial(earlier._run, inner)
        before = dict(own)
        try:
            return self.function(inner, *args, **kwargs)
        finally:
            outer.update(
                {name: value for name, value in own.items() if name not in before or before[name] is not value}
            )
            for name in before.keys() - own.keys():
                del outer[name]
