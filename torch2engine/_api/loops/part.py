"""A method whose loop runs on an engine, while the code before and after it stays in Python."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..._core.calls.call import Call
from ..._runtime.pytorch.calls import autocast_state
from ..._runtime.pytorch.interception import Site, intercept, underneath
from ..._runtime.pytorch.view import function_of
from ...errors import ExportError, InputError, VerificationError
from ..dispatch.dispatcher import IN_PYTORCH, Dispatcher, is_being_traced
from ..dispatch.pool import Pool
from ..programs.part import Part
from ..programs.target import why_not_an_engine
from .iterations import STEPS_BETWEEN_LOOKS, Iterations
from .source import Split, split_at_loop
from .step import Form, Outcome, Progress, Variables, in_pytorch, step_call, step_function


def split_of(site: Site, module: nn.Module) -> Split:
    return split_at_loop(function_of(module, underneath(getattr(module, site.method))))


class Loop(Part):
    def __init__(self, site: Site, module: nn.Module, split: Split, form: Form) -> None:
        self.site, self.module, self.split, self.form = site, module, split, form
        name = str(site) if site.path else f"{type(module).__name__}.{site.method}"
        self.dispatcher = Dispatcher(step_function(split, form), f"The loop of {name}")
        self.roles = {"step": (module, self.dispatcher)}
        self.is_stepping = False
        self._pool = Pool[Iterations]()

    @property
    def description(self) -> Mapping[str, Any]:
        return {"loop": asdict(self.form)}

    def method(self, rest: Callable[[Variables, int | None], Outcome | None]) -> Callable[..., Any]:
        """For one call."""
        return functools.partial(self.split.method(Progress(self.split, self.form, rest)), self.module)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile the loop runs in PyTorch, and `is_stepping` tells the calls inside it from the method's others."""

        def rest(local: Variables, most: int | None) -> Outcome | None:
            self.is_stepping = True
            try:
                step = functools.partial(self.dispatcher.function, self.module)
                return in_pytorch(step, step_call(self.split, self.form, local), most)
            except ExportError:
                return None
            finally:
                self.is_stepping = False

        remove = intercept(self.module, self.site.method, lambda _, /, *a, **k: self.method(rest)(*a, **k))
        try:
            yield
        finally:
            remove()

    def _call(self, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (own_call if is_being_traced(self.module) else self.method(self._rest))(*args, **kwargs)

    def _rest(self, local: Variables, most: int | None) -> Outcome | None:
        try:
            call = step_call(self.split, self.form, local)
            if reason := why_not_an_engine(self.module, call) or any(autocast_state()) * "autocast is on":
                raise ExportError(reason)
            return self._on_engine(call, most)
        except ExportError as refusal:
            self.dispatcher.in_pytorch(self.module, refusal.summary)
        except (InputError, VerificationError) as refusal:
            self.dispatcher.in_pytorch(self.module, "its engine does not cover some calls", refusal.summary)
        return None

    def _on_engine(self, call: Call, most: int | None) -> Outcome | None:
        model, dispatcher = self.module, self.dispatcher
        module = dispatcher.ready_for(model, call)
        if module is None and dispatcher(model, call) is not IN_PYTORCH:  # That refits, or checks a new shape.
            module = dispatcher.ready_for(model, call)
        if module is None:
            return None
        tensors = module._tensors((), call.kwargs)
        device = next(leaf for leaf in tree_leaves(call.kwargs) if isinstance(leaf, Tensor)).device
        make = functools.partial(Iterations, module, tensors, self.form.wanted(self.split))
        with self._pool.lending(module, tensors, make) as iterations:
            try:
                outcome = iterations.run(tensors, most, STEPS_BETWEEN_LOOKS, device)
            except InputError:  # The step at fault may be one after the loop's end.
                outcome = iterations.run(tensors, most, 1, device)
        dispatcher.served += len(outcome.appended)
        return outcome
