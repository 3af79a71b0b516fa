"""A converted model with several kinds of call, or with state."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .._core.calls.call import Call, collect_calls
from .._core.calls.kinds import State, kind_of
from .._core.calls.spec import TensorSpec
from .._core.engine import Engine
from .._core.program import Program
from .._core.report.report import Report
from .._core.storage.files import PathLike
from .._runtime.pending import LastCall
from .._runtime.profile import LayerTime
from .._runtime.pytorch.memory import from_numpy, is_tensor
from .._runtime.pytorch.view import view_of_method
from ..errors import InputError
from ..runtime import EngineModule


class KindsModule(EngineModule):
    """Each of `kinds` takes one kind of call. With `state`, they take it as an argument and return the next.

    `wrap` makes a module of that form from the original model.
    """

    def __init__(
        self,
        kinds: Sequence[EngineModule],
        state: State | None = None,
        wrap: Callable[[nn.Module], nn.Module] | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.training, self.device = False, kinds[0].device
        self._kinds, self._state, self._wrap = list(kinds), state, wrap
        self._signatures = [kind._program.signature for kind in kinds]
        self._last_call, self._lock = LastCall(), threading.Lock()
        self._initial = None if state is None else state.start(lambda array: from_numpy(array).to(self.device))
        self._carried = self._initial

    @property
    def _program(self) -> Program:  # type: ignore[override]
        first, *others = (kind._program for kind in self._kinds)
        return replace(first, others=others, state=self._state)

    @property
    def engines(self) -> tuple[Engine, ...]:
        return tuple(engine for kind in self._kinds for engine in kind.engines)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._program.inputs

    @property
    def report(self) -> Report:
        first, *others = (kind._as_it_runs for kind in self._kinds)
        program = replace(first, others=others, state=self._state)
        return program.whole_report(self.backend, [kind._timer for kind in self._kinds])

    def _route(self, call: Call, carried: Mapping[str, Any] | None) -> tuple[EngineModule, Call]:
        if self._state is not None:
            call = Call(*call.args, **call.kwargs, **{self._state.argument: carried})
        return self._kinds[kind_of(self._signatures, call.args, call.kwargs, is_tensor)], call

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._state is None:
            kind, _ = self._route(Call(*args, **kwargs), None)
            result, guards = kind._start(kind._tensors(args, kwargs))
            self._last_call.replace(guards)
            return kind._signature.delivered(result, args, kwargs)
        with self._lock:
            kind, call = self._route(Call(*args, **kwargs), self._carried)
            # This waits for the guards, so that a call that trips one leaves the state as it was.
            result, self._carried = _called(kind, call)
            return result

    def reset(self) -> None:
        with self._lock:
            self._carried = self._initial

    def warm_up(self, calls: Iterable[Any]) -> None:
        """The calls of a model with state are one stream, from the state at conversion. The module's own is kept."""
        carried = self._initial
        for given in collect_calls(None, calls):
            kind, call = self._route(given, carried)
            kind.warm_up([call])
            if self._state is not None:
                with torch.no_grad():
                    carried = _called(kind, call)[1]

    def profile(self, /, *args: Any, **kwargs: Any) -> list[LayerTime]:
        kind, call = self._route(Call(*args, **kwargs), self._carried)
        return kind.profile(*call.args, **call.kwargs)

    def save(self, path: PathLike, *, graph: bool = True) -> None:
        if self._state is not None and any(kind._program.host for kind in self._kinds):
            raise InputError(
                "This model keeps state and partly runs in PyTorch, and a file cannot hold both. "
                "The report says what stays in PyTorch. Pass the state in as an argument, or convert the model whole."
            )
        super().save(path, graph=graph)

    def refit(self, model: nn.Module, *, samples: Iterable[Any] | None = None) -> None:
        from .._export.describe import unwrapped  # Running an engine needs none of that.

        if self._state is not None and (self._wrap is None or samples is not None):
            raise InputError(
                "A model with state is refitted on its conversion's samples, and not after load. Call "
                "refit(model) without samples on the module that convert returned, or convert again."
            )
        model, site = unwrapped(model), self._kinds[0]._program.site
        model = view_of_method(model, site[1]) if site else model
        calls = list(collect_calls(None, samples))
        twins = copy.deepcopy(self._kinds)  # So that an error in one leaves all with their old weights.
        for twin, kind in zip(twins, self._kinds, strict=True):
            own = [call for call in calls if self._route(call, None)[0] is kind]
            twin._refit(self._wrap(model) if self._wrap else model, own or None, compares_constants=True)
        self._kinds = twins

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> KindsModule:
        for kind in self._kinds:
            kind._apply(fn)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> KindsModule:
        """Another stream on the same engines, which goes on from where this one is."""
        memo[id(self)] = twin = KindsModule(copy.deepcopy(self._kinds, memo), self._state, self._wrap)
        twin._carried = self._carried
        return twin


def _called(kind: EngineModule, call: Call) -> Any:
    return kind._signature.delivered(kind._run(kind._tensors(call.args, call.kwargs)), call.args, call.kwargs)
