"""The dispatcher of a decorated model, which converts it: at once for the first call, and later in the background."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..._core.calls.call import Call
from ..._core.calls.signature import Signature
from ..._core.calls.spec import BrokenAssumption
from ..._core.options import Options
from ..._core.progress import log
from ..._pipeline.parts.search import FAILURES
from ..._runtime.pytorch.memory import is_tensor
from ..._runtime.pytorch.model_state import preserve_state
from ..._runtime.pytorch.tracking.attributes import obstacle
from ..._runtime.pytorch.view import Function, view_of
from ..._verify.state import KeepsStateError
from ...errors import Error, InputError
from ..dispatch.dispatcher import IN_PYTORCH, Dispatcher
from ..dispatch.tracked_engine import Reading, TrackedEngine
from .background import Background, NotPortableError, Order

MOST_ENGINES = 8
MOST_WIDENINGS = 5


@dataclass(frozen=True)
class _Pending:
    """`reading` is of the model as it was copied. The new engine takes the place of `replaced`, if there is one."""

    order: Order
    reading: Reading
    replaced: TrackedEngine | None
    job: Background | None


class BuildingDispatcher(Dispatcher):
    def __init__(self, function: Function, options: Options, samples: Sequence[Call]) -> None:
        super().__init__(function)
        self._options, self._samples = options, samples
        self._pending: _Pending | None = None
        self._failures: list[tuple[Signature, Reading, Error]] = []
        self._state: KeepsStateError | None = None

    def finish(self, model: nn.Module) -> None:
        """Waits for the rebuild that is under way, and gives its engine the weights that the model has now."""
        with self._lock:
            while self._pending is not None:
                tracked = self._adopt(model)
                is_usable = tracked is None or tracked.is_current(model) or obstacle(model) or model.training
                if tracked is not None and not is_usable and tracked.catch_up(model, self.function, None):
                    self._begin(model, Order(tracked.calls, tracked.options or self._options, exact=True), tracked)

    def _prepare(self, model: nn.Module, call: Call) -> None:
        if self._pending is not None and (self._pending.job is None or self._pending.job.is_done):
            self._adopt(model)
        if not self.tracked and self._state is None and not _is_empty(call) and not obstacle(model):
            view = view_of(model, self.function)
            calls = [_kept(view, each) for each in (call, *self._samples)]
            try:
                module, options = Order(calls, self._options).carry_out(view)
            except KeepsStateError as error:
                if self._options.fallback == "error":
                    raise
                self._state = error.with_traceback(None)
            else:
                self.tracked.append(TrackedEngine(module, Reading(model, self.function, calls), calls, options))

    def _catch_up(self, model: nn.Module, tracked: TrackedEngine, call: Call | None) -> str:
        pending = self._pending
        is_replaced = pending is not None and pending.replaced is tracked and pending.order.exact
        return "it is being converted again" if is_replaced else super()._catch_up(model, tracked, call)

    def _on_new_kind(self, model: nn.Module, call: Call) -> Any:
        if self._state is not None:
            return self.in_pytorch(model, "it keeps state", self._state.summary)
        if _is_empty(call):
            return IN_PYTORCH
        full = (
            f"it has been called in more than {MOST_ENGINES} ways that differ in more than sizes, and each would "
            "need an engine"
        )
        if reason := full if len(self.tracked) + len(self._failures) >= MOST_ENGINES else obstacle(model):
            return self.in_pytorch(model, reason)
        return self._order(model, call, None, lambda kept: Order([kept], self._options))

    def _on_stale(self, model: nn.Module, tracked: TrackedEngine, call: Call, reason: str) -> Any:
        log.info("Converting again, as %s", reason)
        options, is_covered = tracked.options or self._options, tracked.covers(call)
        return self._order(
            model, call, tracked, lambda kept: Order([*tracked.calls, *[kept] * is_covered], options, exact=True)
        )

    def _on_refusal(self, model: nn.Module, engine: TrackedEngine, call: Call, refusal: InputError) -> Any:
        if _is_empty(call):
            return IN_PYTORCH
        if isinstance(refusal, BrokenAssumption) or engine.widenings >= MOST_WIDENINGS or self._options.profiles:
            return super()._on_refusal(model, engine, call, refusal)
        earlier = engine.module._program.engine_spec
        return self._order(model, call, engine, lambda kept: Order([*engine.calls, kept], self._options, earlier))

    def _order(self, model: nn.Module, call: Call, replaced: TrackedEngine | None, order: Any) -> Any:
        """Starts a rebuild, unless one is under way or the same has failed before."""
        for signature, reading, error in self._failures:
            is_same = _fits(signature, call) and reading.attributes.read(model)[0] == reading.values[0]
            if is_same and (replaced is None or not replaced.is_current(model)):
                return self.in_pytorch(model, "it could not be converted for some calls", error.summary)
        if self._pending is None:
            view = view_of(model, self.function)
            with preserve_state(view):
                copy = _kept(view, call)
                view(*copy.args, **copy.kwargs)  # A call that the model itself refuses gets the model's own error.
            self._begin(model, order(_kept(view, call)), replaced)
        return IN_PYTORCH

    def _begin(self, model: nn.Module, order: Order, replaced: TrackedEngine | None) -> None:
        reading = Reading(model, self.function, order.calls)
        try:
            job = Background(view_of(model, self.function), self.function, order, reading)
        except NotPortableError as error:
            log.info("The model is converted in this process, at its next call: %s", error)
            job = None
        self._pending = _Pending(order, reading, replaced, job)

    def _adopt(self, model: nn.Module) -> TrackedEngine | None:
        assert self._pending is not None
        pending, view = self._pending, view_of(model, self.function)
        order, reading, replaced = pending.order, pending.reading, pending.replaced
        try:
            try:
                made = None if pending.job is None else pending.job.result(view)
            except NotPortableError as error:
                log.info("The model is converted in this process: %s", error)
                made = None
            if made is None:
                made, reading = order.carry_out(view), Reading(model, self.function, order.calls)
        except FAILURES as error:
            self._pending = None
            if order.earlier is not None and replaced is not None:
                replaced.widenings += 1
                self.in_pytorch(model, "its engine's profile could not be extended for some calls", error.summary)
            else:
                signature = Signature.of(view.forward, order.calls[0], is_tensor)
                self._failures.append((signature, reading, error.with_traceback(None)))
                self.in_pytorch(model, "it could not be converted for some calls", error.summary)
            return None
        self._pending = None
        tracked = TrackedEngine(made[0], reading, order.calls, made[1])
        tracked.widenings = (replaced.widenings if replaced else 0) + (order.earlier is not None)
        self.tracked[:] = [tracked, *(each for each in self.tracked if each is not replaced)]
        return tracked


def _is_empty(call: Call) -> bool:
    return any(isinstance(leaf, Tensor) and not leaf.numel() for leaf in tree_leaves((call.args, call.kwargs)))


def _fits(signature: Signature, call: Call) -> bool:
    try:
        signature.flatten(call.args, call.kwargs, is_tensor)
    except InputError:
        return False
    return True


def _kept(view: nn.Module, call: Call) -> Call:
    """A copy, as data loaders may reuse their buffers."""
    signature = Signature.of(view.forward, call, is_tensor)
    with torch.inference_mode(False):
        return signature.call([t.detach().clone() for t in signature.flatten(call.args, call.kwargs, is_tensor)])
