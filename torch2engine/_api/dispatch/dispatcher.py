"""Whether a call runs on an engine, and on which."""

from __future__ import annotations

import functools
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.calls.call import Call
from ..._core.calls.signature import Signature
from ..._core.calls.spec import BrokenAssumption, OutOfRange
from ..._runtime.pytorch.calls import without_autocast
from ..._runtime.pytorch.capture import is_capturing
from ..._runtime.pytorch.model_state import IS_UNDECORATED, storage_of
from ..._runtime.pytorch.tracking.attributes import obstacle
from ..._runtime.pytorch.view import Function, view_of
from ...errors import ConversionWarning, InputError, VerificationError, brief
from ...runtime import EngineModule
from .tracked_engine import TrackedEngine

IN_PYTORCH: Any = object()


def is_being_traced(model: nn.Module) -> bool:
    """Whether the call is made to be recorded or converted, or is a replica's. PyTorch answers those silently."""
    return (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or IS_UNDECORATED.get() or "_is_replica" in vars(model)
    )


class Dispatcher:
    """The engines of one method of a model. It holds no reference to the model, and builds nothing.

    `missed` counts the calls that ran in PyTorch, by reason.
    """

    def __init__(self, function: Function, name: str = "") -> None:
        self.function = function
        self.tracked: list[TrackedEngine] = []
        self.served = 0
        self.missed: Counter[str] = Counter()
        self._name = name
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
            tracked, tensors = self._find(call)
            if tracked is None:
                return self._on_new_kind(model, call)
            if _writes_shared_memory(tracked.module._signature, tensors):
                return self.in_pytorch(model, "it writes into an argument that shares memory with another")
            # The engine starts at once, and the model is checked while it runs. A stale result is thrown away.
            aside = tracked.side_stream()
            started = self._start(tracked, tensors)
            with aside:
                is_current = tracked.is_current(model)
            if not is_current:
                if reason := obstacle(model):
                    return self.in_pytorch(model, reason)
                if reason := self._catch_up(model, tracked, call):
                    return self._on_stale(model, tracked, call, reason)
                started = self._start(tracked, tensors)
            try:
                if isinstance(started, InputError):
                    raise started
                if started[1] is not None:
                    started[1].wait()
            except OutOfRange as refusal:
                return self.in_pytorch(model, "some calls have values beyond its engine's range", refusal.summary)
            except InputError as refusal:
                return self._on_refusal(model, tracked, call, refusal)
            self.served += 1
            view = functools.partial(view_of, model, self.function)
            result = tracked.as_pytorch_gives(started[0], view, given, tensors)
            return tracked.module._signature.delivered(result, given.args, given.kwargs)

    def ready_for(self, model: nn.Module, call: Call) -> EngineModule | None:
        """The engine that takes this call as it is, with no refit or check first, for a caller that repeats it."""
        with self._lock:
            tracked, tensors = self._find(call)
            if tracked is None or is_capturing() or not tracked.covers(call) or tracked.module._needs_check(tensors):
                return None
            return tracked.module if tracked.is_current(model) else None

    def _find(self, call: Call) -> tuple[TrackedEngine | None, Sequence[Tensor]]:
        for index, tracked in enumerate(self.tracked):
            if (tensors := tracked.tensors(call)) is not None:
                self.tracked.insert(0, self.tracked.pop(index))
                return tracked, tensors
        return None, ()

    def _start(self, tracked: TrackedEngine, tensors: Sequence[Tensor]) -> Any:
        try:
            return tracked.module._start(tensors)
        except InputError as refusal:
            return refusal
        except VerificationError as failure:  # The engine has failed its check at this shape.
            return BrokenAssumption(failure.summary)

    def _prepare(self, model: nn.Module, call: Call) -> None:
        """A dispatcher that builds engines adds them here."""

    def _catch_up(self, model: nn.Module, tracked: TrackedEngine, call: Call) -> str:
        return tracked.catch_up(model, self.function, call)

    def _on_new_kind(self, model: nn.Module, call: Call) -> Any:
        known = " or ".join(str(each.module._program.signature) for each in self.tracked)
        return self.in_pytorch(model, "it has no engine for this kind of call", f"Its engines take {known}.")

    def _on_stale(self, model: nn.Module, tracked: TrackedEngine, call: Call, reason: str) -> Any:
        return self.in_pytorch(model, reason)

    def _on_refusal(self, model: nn.Module, tracked: TrackedEngine, call: Call, refusal: InputError) -> Any:
        return self.in_pytorch(model, "its engine does not cover some calls", refusal.summary)

    def in_pytorch(self, model: nn.Module, reason: str, detail: str = "") -> Any:
        self.missed[reason] += 1
        if self.missed[reason] == 1:
            message = f"{self._name or type(model).__name__} runs in PyTorch, as {reason}. {brief(detail)}"
            warnings.warn(message.strip(), ConversionWarning, stacklevel=2)
        return IN_PYTORCH


def _writes_shared_memory(signature: Signature, tensors: Sequence[Tensor]) -> bool:
    if not signature.writes:
        return False
    storages = list(map(storage_of, tensors))
    return any(storages.count(storages[signature.tensor_names.index(name)]) > 1 for name in signature.writes)
