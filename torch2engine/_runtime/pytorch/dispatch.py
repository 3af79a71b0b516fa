"""Sending each call of a module to the engine that takes it, or else to PyTorch."""

from __future__ import annotations

import abc
from collections import Counter
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from ..._core.calls.call import Call
from ..._core.calls.signature import Signature
from ..._core.calls.spec import EngineSpec, OutOfRange
from ..._core.warn import warn
from ...errors import InputError, brief
from .calls import input_tensors
from .memory import TORCH_DTYPES
from .model_state import storage_of

IN_PYTORCH: Any = object()


class DispatchedEngine:
    """An engine for one kind of call."""

    def __init__(self, signature: Signature, engine_spec: EngineSpec) -> None:
        self.signature, self.inputs = signature, engine_spec.inputs
        self._types = [(len(spec.shape), TORCH_DTYPES[spec.dtype]) for spec in engine_spec.inputs]

    def tensors(self, call: Call) -> Sequence[Tensor] | None:
        """The call's tensors, if it differs from this engine's calls only in their sizes and values."""
        try:
            tensors = input_tensors(self.signature, call.args, call.kwargs)
        except InputError:
            return None
        return tensors if [(tensor.ndim, tensor.dtype) for tensor in tensors] == self._types else None


_Engine = TypeVar("_Engine", bound=DispatchedEngine)


class BaseDispatcher(abc.ABC, Generic[_Engine]):
    """The engines of one method of a model, with the one that was used last in front.

    `missed` counts the calls that ran in PyTorch, by reason.
    """

    def __init__(self, name: str = "") -> None:
        self.tracked: list[_Engine] = []
        self.served = 0
        self.missed: Counter[str] = Counter()
        self._name = name

    def dispatch(self, model: nn.Module, call: Call, given: Call) -> Any:
        """The result, or `IN_PYTORCH` if the model must compute it. `call` is `given` in the model's own types."""
        engine, tensors = self._find(call)
        if engine is None:
            return self._on_new_kind(model, call)
        if _writes_shared_memory(engine.signature, tensors):
            return self.in_pytorch(model, "it writes into an argument that shares memory with another")
        while True:
            try:
                result = self._run(model, engine, tensors, call, given)
                break
            except InputError as refusal:  # A later engine may take the same kind of call, as at a stream's start.
                later = self.tracked[self.tracked.index(engine) + 1 :]
                if (other := next((each for each in later if each.tensors(call) is not None), None)) is None:
                    return self._on_refusal(model, engine, call, refusal)
                engine, tensors = other, other.tensors(call) or ()
        if result is IN_PYTORCH:
            return result
        self.served += 1
        return engine.signature.delivered(result, given.args, given.kwargs)

    @abc.abstractmethod
    def _run(self, model: nn.Module, engine: _Engine, tensors: Sequence[Tensor], call: Call, given: Call) -> Any:
        """The engine's result, once its guards are known to hold, or `IN_PYTORCH`."""

    def _find(self, call: Call) -> tuple[_Engine | None, Sequence[Tensor]]:
        for index, engine in enumerate(self.tracked):
            if (tensors := engine.tensors(call)) is not None:
                if index:
                    self.tracked.insert(0, self.tracked.pop(index))
                return engine, tensors
        return None, ()

    def _on_new_kind(self, model: nn.Module, call: Call) -> Any:
        known = " or ".join(f"{each.signature} with {', '.join(map(str, each.inputs))}" for each in self.tracked)
        detail = f"To get one, convert again with such a call in `run` or in the samples. Its engines take {known}."
        return self.in_pytorch(model, "it has no engine for this kind of call", detail)

    def _on_refusal(self, model: nn.Module, engine: _Engine, call: Call, refusal: InputError) -> Any:
        if isinstance(refusal, OutOfRange):
            return self.in_pytorch(model, "some calls have values beyond its engine's range", refusal.summary)
        return self.in_pytorch(model, "its engine does not cover some calls", refusal.summary)

    def in_pytorch(self, model: nn.Module, reason: str, detail: str = "") -> Any:
        self.missed[reason] += 1
        if self.missed[reason] == 1:
            self._tell(f"{self._name or type(model).__name__} runs in PyTorch, as {reason}. {brief(detail)}".strip())
        return IN_PYTORCH

    def _tell(self, message: str) -> None:
        warn(message)


def _writes_shared_memory(signature: Signature, tensors: Sequence[Tensor]) -> bool:
    if not signature.writes:
        return False
    storages = list(map(storage_of, tensors))
    return any(storages.count(storages[signature.tensor_names.index(name)]) > 1 for name in signature.writes)
