"""Whether a call of a decorated model runs on an engine, and on which."""

from __future__ import annotations

import functools
import threading
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._core.calls.call import Call
from ..._core.calls.spec import BrokenAssumption
from ..._core.options import Options
from ..._runtime.pytorch.model_state import IS_UNDECORATED, preserve_state
from ...errors import BuildError, ConversionWarning, ExportError, InputError, VerificationError, brief
from ...runtime import EngineModule
from .attributes import obstacle
from .tracked_engine import MOST_WIDENINGS, TrackedEngine, autocast_state

MOST_ENGINES = 8
IN_PYTORCH: Any = object()
_OWN_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def wants_an_engine(model: nn.Module) -> bool:
    if model.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return not (torch.jit.is_tracing() or IS_UNDECORATED.get() or "_is_replica" in vars(model))


def _view(model: nn.Module, forward: Callable[..., Any]) -> nn.Module:
    """A shallow copy of the model that shares its weights and submodules, with this `forward` and no hooks."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), **{name: OrderedDict() for name in _OWN_HOOKS}, _compiled_call_impl=None)
    vars(view).pop("forward", None)
    if forward is not type(model).forward:
        vars(view)["forward"] = types.MethodType(forward, view)
    return view


class Dispatcher:
    """The engines of one model. It holds no reference to the model."""

    def __init__(self, forward: Callable[..., Any], options: Options, samples: Sequence[Call]) -> None:
        self._forward, self._options, self._samples = forward, options, samples
        self._tracked: list[TrackedEngine] = []
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    @property
    def module(self) -> EngineModule | None:
        return self._tracked[0].module if self._tracked else None

    def __call__(self, model: nn.Module, call: Call) -> Any:
        """The result, or `IN_PYTORCH` if the model must compute it."""
        if any(dtypes := autocast_state()):  # Under autocast, earlier layers give it 16-bit tensors.
            own = next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)
            args, kwargs = tree_map_only(
                Tensor, lambda t: t.to(own) if t.dtype in dtypes else t, (call.args, call.kwargs)
            )
            given, call = call, Call(*args, **kwargs)
        else:
            given = call
        view = functools.partial(_view, model, self._forward)
        with self._lock:
            tracked, tensors = self._tracked_for(model, view, call)
            if tracked is None:
                return IN_PYTORCH
            # The engine starts at once, and the model is checked while it runs. A stale result is thrown away.
            aside = tracked.side_stream()
            result = self._try(tracked, tensors)
            with aside:
                is_current = tracked.is_current(model)
            if not is_current:
                if reason := obstacle(model):
                    return self._in_pytorch(model, reason)
                tracked.catch_up(model, view(), call)
                result = self._try(tracked, tensors)
            if isinstance(result, InputError):
                result = self._with_wider_profile(model, view(), tracked, call, result)
            return result if result is IN_PYTORCH else tracked.as_pytorch_gives(result, view, given, tensors)

    def _tracked_for(
        self, model: nn.Module, view: Callable[[], nn.Module], call: Call
    ) -> tuple[TrackedEngine | None, Sequence[Tensor]]:
        for index, tracked in enumerate(self._tracked):
            if (tensors := tracked.tensors(call)) is not None:
                self._tracked.insert(0, self._tracked.pop(index))
                return tracked, tensors
        if any(isinstance(leaf, Tensor) and not leaf.numel() for leaf in tree_leaves((call.args, call.kwargs))):
            return None, ()
        full = len(self._tracked) >= MOST_ENGINES
        reason = f"it has been called in more than {MOST_ENGINES} ways that differ in more than sizes" * full
        if reason := reason or obstacle(model) or "":
            self._in_pytorch(model, reason)
            return None, ()
        # The samples apply only to the first kind of call that is seen.
        tracked = TrackedEngine(model, view(), [call, *(() if self._tracked else self._samples)], self._options)
        self._tracked.insert(0, tracked)
        return tracked, tracked.tensors(call) or ()

    def _try(self, tracked: TrackedEngine, tensors: Sequence[Tensor]) -> Any:
        try:
            return tracked.module._run(tensors)
        except InputError as refusal:
            return refusal

    def _with_wider_profile(
        self, model: nn.Module, view: nn.Module, tracked: TrackedEngine, call: Call, refusal: InputError
    ) -> Any:
        tensors = tracked.tensors(call) or ()
        if not all(tensor.numel() for tensor in tensors):
            return IN_PYTORCH
        if not isinstance(refusal, BrokenAssumption) and tracked.widenings < MOST_WIDENINGS:
            with preserve_state(view):
                view(*call.args, **call.kwargs)  # A call that the model itself refuses gets the model's own error.
            try:
                tracked.widen(model, view, call)
            except (ExportError, BuildError, VerificationError, InputError) as error:
                return self._in_pytorch(
                    model, "its engine's profile could not be extended for some calls", error.summary
                )
            if not isinstance(result := self._try(tracked, tensors), InputError):
                return result
        return self._in_pytorch(model, "its engine does not cover some calls", refusal.summary)

    def _in_pytorch(self, model: nn.Module, reason: str, detail: str = "") -> Any:
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{type(model).__name__} runs in PyTorch, as {reason}. {brief(detail)}"
            warnings.warn(message.strip(), ConversionWarning, stacklevel=2)
        return IN_PYTORCH
