"""One part of a program on engines."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..._core.calls.call import Call
from ..._runtime.pytorch.interception import Site, intercept, underneath
from ..._runtime.pytorch.view import function_of
from ...runtime import EngineModule
from ..dispatch.dispatcher import IN_PYTORCH, Dispatcher, is_being_traced
from .target import why_not_an_engine


class Part:
    """A method of a module. `roles` has, by name, each dispatcher that serves it, with that dispatcher's module."""

    def __init__(self, site: Site, module: nn.Module) -> None:
        function = function_of(module, underneath(getattr(module, site.method)))
        name = str(site) if site.path else f"{type(module).__name__}.{site.method}"
        self.site, self.module, self.roles = site, module, {"": (module, Dispatcher(function, name))}

    @property
    def dispatchers(self) -> list[Dispatcher]:
        return [dispatcher for _, dispatcher in self.roles.values()]

    @property
    def modules(self) -> list[EngineModule]:
        return [tracked.module for dispatcher in self.dispatchers for tracked in dispatcher.tracked]

    @property
    def description(self) -> Mapping[str, Any]:
        """What a file must hold to make the part again, beside its site."""
        return {}

    def install(self) -> list[Callable[[], None]]:
        """Gives the functions that undo it."""
        return [intercept(self.module, self.site.method, self._call)]

    def _call(self, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
        (module, dispatcher), result = self.roles[""], IN_PYTORCH
        if not is_being_traced(module):
            call = Call(*args, **kwargs)
            reason = why_not_an_engine(module, call)
            result = dispatcher.in_pytorch(module, reason) if reason else dispatcher(module, call)
        return own_call(*args, **kwargs) if result is IN_PYTORCH else result
