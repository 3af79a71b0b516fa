"""Dispatching the calls of a live model, whose weights and attributes may change between them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.calls.call import Call
from ..._core.calls.spec import BrokenAssumption, OutOfRange
from ..._runtime.pytorch.calls import without_autocast
from ..._runtime.pytorch.capture import is_capturing
from ..._runtime.pytorch.dispatch import IN_PYTORCH, BaseDispatcher
from ..._runtime.pytorch.model_state import IS_UNDECORATED
from ..._runtime.pytorch.tracking.attributes import obstacle
from ..._runtime.pytorch.view import Function, view_of
from ...errors import InputError, VerificationError
from ...runtime import EngineModule
from .tracked_engine import TrackedEngine

__all__ = ["IN_PYTORCH", "Dispatcher", "is_being_traced"]


def is_being_traced(model: nn.Module) -> bool:
    """Whether the call is made to be recorded or converted, or is a replica's. PyTorch answers those silently."""
    return (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or IS_UNDECORATED.get() or "_is_replica" in vars(model)
    )


class Dispatcher(BaseDispatcher[TrackedEngine]):
    """It holds no reference to the model, and builds nothing."""

    def __init__(self, function: Function, name: str = "") -> None:
        super().__init__(name)
        self.function = function
        self._lock = threading.RLock()

    @property
    def module(self) -> EngineModule | None:
        return self.tracked[0].module if self.tracked else None

    def __call__(self, model: nn.Module, given: Call) -> Any:
        """The result, or `IN_PYTORCH` if the model must compute it."""
        if is_capturing():
            return self.in_pytorch(model, "a CUDA graph is being captured")
        call = without_autocast(model, given)
        with self._lock:
            self._prepare(model, call)
            return self.dispatch(model, call, given)

    def _run(self, model: nn.Module, engine: TrackedEngine, tensors: Sequence[Tensor], call: Call, given: Call) -> Any:
        """The engine starts at once, and the model is checked while it runs. A stale result is thrown away."""
        aside = engine.side_stream()
        started = self._start(engine, tensors)
        with aside:
            is_current = engine.is_current(model)
        if not is_current:
            if reason := obstacle(model):
                return self.in_pytorch(model, reason)
            if reason := self._catch_up(model, engine, call if _is_taken(started) else None):
                return self._on_stale(model, engine, call, reason)
            started = self._start(engine, tensors)
        if isinstance(started, InputError):
            raise started
        if started[1] is not None:
            started[1].wait()
        return engine.as_pytorch_gives(started[0], functools.partial(view_of, model, self.function), given, tensors)

    def ready_for(self, model: nn.Module, call: Call) -> EngineModule | None:
        """The engine that takes this call as it is, with no refit or check first, for a caller that repeats it."""
        with self._lock:
            tracked, tensors = self._find(call)
            if tracked is None or is_capturing() or not tracked.covers(call) or tracked.module._needs_check(tensors):
                return None
            return tracked.module if tracked.is_current(model) else None

    def _start(self, tracked: TrackedEngine, tensors: Sequence[Tensor]) -> Any:
        try:
            return tracked.module._start(tensors)
        except InputError as refusal:
            return refusal
        except VerificationError as failure:  # The engine has failed its check at this shape.
            return BrokenAssumption(failure.summary)

    def _prepare(self, model: nn.Module, call: Call) -> None:
        """A dispatcher that builds engines adds them here."""

    def _catch_up(self, model: nn.Module, tracked: TrackedEngine, call: Call | None) -> str:
        return tracked.catch_up(model, self.function, call)

    def _on_stale(self, model: nn.Module, tracked: TrackedEngine, call: Call, reason: str) -> Any:
        return self.in_pytorch(model, reason)


def _is_taken(started: Any) -> bool:
    """Whether the engine has taken the call. One that trips a guard cannot verify a refit."""
    try:
        if not isinstance(started, InputError) and started[1] is not None:
            started[1].wait()
    except InputError as refusal:
        started = refusal
    return not isinstance(started, InputError) or isinstance(started, OutOfRange)
