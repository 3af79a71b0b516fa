"""`convert` on a class, on a function that makes a module, or on a module without an example."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..._core.calls.call import Call
from ..._core.options import Options
from ..._export.describe import unwrapped
from ..._runtime.pytorch.interception import Interception
from ..._runtime.pytorch.view import function_of
from ...errors import InputError
from ...runtime import EngineModule
from ..dispatch.dispatcher import IN_PYTORCH, is_being_traced
from .building import BuildingDispatcher

# Engines are kept beside the models, so that a copy or a pickle has none. A subclass can add a second decorator.
_dispatchers: weakref.WeakKeyDictionary[nn.Module, dict[int, BuildingDispatcher]] = weakref.WeakKeyDictionary()


_methods: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


def engine_of(model: nn.Module) -> EngineModule | None:
    """Returns the `EngineModule` that a decorated model used last, or None if it has none yet.

        engine_of(model).save("model.t2e")

    A model gets its engine at its first call in eval mode with gradients off. If a rebuild is under way, this waits.
    """
    model = unwrapped(model, usable=False)
    dispatchers = list(_dispatchers.get(model, {}).values())
    for dispatcher in dispatchers:
        dispatcher.finish(model)
    modules = (each.module for each in dispatchers)
    return next((module for module in modules if module is not None), None)


def wants_an_engine(model: nn.Module) -> bool:
    return not (model.training or torch.is_grad_enabled() or is_being_traced(model))


def decorated(target: Any, options: Options, samples: Sequence[Call]) -> Any:
    if isinstance(target, EngineModule):
        raise InputError("This module is converted already. Call it as it is, or pass the original model.")
    if isinstance(target, nn.Module):
        model = unwrapped(target, usable=False)
        earlier = vars(model).get("forward")
        _dispatchers.pop(model, None)
        inner = earlier.earlier if isinstance(earlier, _Forward) else earlier
        vars(model)["forward"] = _Forward(model, inner, options, samples)
        return target
    if isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = _method(_own_forward(target), options, samples)
        return target
    if isinstance(target, type) or not callable(target):
        raise InputError(
            f"convert decorates an nn.Module, its class, or a function that returns one, not {target!r:.80}."
        )

    @functools.wraps(target)
    def factory(*args: Any, **kwargs: Any) -> nn.Module:
        model = target(*args, **kwargs)
        if not isinstance(model, nn.Module):
            raise InputError(
                f"A decorated function must return an nn.Module, but this returned {type(model).__name__}. "
                "To convert a computation, make it a module's forward and decorate that class."
            )
        return decorated(model, options, samples)

    return factory


def _own_forward(cls: type[nn.Module]) -> Any:
    """The class's undecorated `forward`, so that a second decorator replaces the first."""
    return cls.forward.__wrapped__ if cls.forward in _methods else cls.forward  # type: ignore[attr-defined]


def _answer(
    model: nn.Module, key: object, own: Callable[..., Any], options: Options, samples: Sequence[Call], call: Call
) -> Any:
    known = _dispatchers.setdefault(model, {})
    if id(key) not in known:
        known[id(key)] = BuildingDispatcher(own, options, samples)
    return known[id(key)](model, call)


def _method(own: Callable[..., Any], options: Options, samples: Sequence[Call]) -> Callable[..., Any]:
    @functools.wraps(own)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = IN_PYTORCH
        if wants_an_engine(self):
            result = _answer(self, forward, own, options, samples, Call(*args, **kwargs))
        return own(self, *args, **kwargs) if result is IN_PYTORCH else result

    _methods.add(forward)
    return forward


class _Forward(Interception):
    """Replaces one module's `forward`. Pickles name this class, so it must keep its name, module and attributes."""

    def __init__(
        self, model: nn.Module, earlier: Callable[..., Any] | None, options: Options, samples: Sequence[Call]
    ) -> None:
        self.model, self.earlier, self.options, self.samples = model, earlier, options, samples

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.earlier or _own_forward(type(self.model)).__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = IN_PYTORCH
        if wants_an_engine(self.model):
            own = _own_forward(type(self.model)) if self.earlier is None else function_of(self.model, self.earlier)
            result = _answer(self.model, self, own, self.options, self.samples, Call(*args, **kwargs))
        return self.__wrapped__(*args, **kwargs) if result is IN_PYTORCH else result
