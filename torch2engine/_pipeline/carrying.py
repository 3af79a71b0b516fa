"""A model that keeps state, as a function that takes the state and returns the next one."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._core.arrays import StoredArray
from .._core.calls.call import Call
from .._core.calls.kinds import LAYOUT, MOST_KINDS, State
from .._runtime.pytorch.memory import is_tensor, to_numpy
from .._runtime.pytorch.model_state import ModelChangesStateError, WriteGuard, owned_tensors, preserve_state
from .._runtime.pytorch.snapshot import Attribute, Snapshot
from .._runtime.pytorch.view import view_of
from .._verify.state import Values
from .._verify.state_values import NUMBERS, differing, fits, leaves, mapped
from ..errors import Error, InputError, brief
from .kinds import Stream

_CALLS_TO_SETTLE = 2  # So many calls in a row must leave the state's layout as it is.
_lock = threading.RLock()  # A call sets the model's attributes, and streams may share a model.


@dataclass(frozen=True)
class Carried:
    """`model` takes and returns the state, and `wrap` makes another such of a model like the original.

    `stream` has its calls.
    """

    model: nn.Module
    wrap: Callable[[nn.Module], nn.Module]
    stream: Stream
    state: State


def _flat(values: Values) -> dict[str, Any]:
    return {name: leaf for each, value in values.items() for name, leaf in leaves(value, str(each))}


def _advance(model: nn.Module, values: Values, call: Call, fill: Callable[[str, Any], Any]) -> tuple[Any, Values]:
    """Runs one call from these values of the attributes, with `fill` for each leaf, and gives their next values."""
    with _lock:
        snapshot = Snapshot(model)
        try:
            for attribute, value in values.items():
                attribute.set(model, mapped(value, str(attribute), fill))
            result = model(*call.args, **call.kwargs)
            return result, {each: mapped(each.get(model), "", lambda _, leaf: leaf) for each in values}
        finally:
            snapshot.restore()


def _copy(_name: str, leaf: Any) -> Any:
    return leaf.clone() if is_tensor(leaf) else leaf


class _Carrier:
    """`layouts` has one example of each form that the state takes, such as None before a tensor."""

    def __init__(self, argument: str) -> None:
        self.argument, self.counters = argument, set[str]()
        self.layouts: list[Values] = []

    def layout_of(self, values: Values) -> int | None:
        found = _flat(values)
        tries = itertools.product((False, True), enumerate(self.layouts))
        return next((i for traced, (i, each) in tries if fits(_flat(each), found, self.counters, traced)), None)

    def packed(self, values: Values, device: torch.device) -> dict[str, Any]:
        if (index := self.layout_of(values)) is None:
            names = differing(_flat(self.layouts[-1]), _flat(values))
            raise ModelChangesStateError(
                f"The model's state takes a form that the samples did not show, in {names}. Convert with samples "
                "that bring the model into that state."
            )
        state: dict[str, Any] = {LAYOUT: index}
        found = _flat(values)
        for name, example in _flat(self.layouts[index]).items():
            if is_tensor(example):
                state[name] = found[name]
            elif name in self.counters and type(example) in NUMBERS:
                count, dtype = found[name], torch.int64 if type(example) is int else torch.float32
                state[name] = count.to(dtype) if is_tensor(count) else torch.full((), count, dtype=dtype, device=device)
        return state

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        state = kwargs.pop(self.argument)

        def fill(name: str, example: Any) -> Any:
            return example if name not in state else state[name].clone() if is_tensor(example) else state[name].item()

        result, values = _advance(model, self.layouts[state[LAYOUT]], Call(*args, **kwargs), fill)
        return result, self.packed(values, _device_of(Call(*args, state, **kwargs)))


def _device_of(call: Call) -> torch.device:
    return next((leaf.device for leaf in tree_leaves((call.args, call.kwargs)) if is_tensor(leaf)), torch.device("cpu"))


def carried(model: nn.Module, attributes: Sequence[Attribute], stream: Stream) -> Carried:
    """Runs the stream to learn the forms that the state takes, and gives each call the state that it starts from."""
    declared = inspect.signature(model.forward)
    argument = next(name for name in ("state", "state_", "t2e_state") if name not in declared.parameters)
    parameters = [*declared.parameters.values(), inspect.Parameter(argument, inspect.Parameter.KEYWORD_ONLY)]
    signature = declared.replace(parameters=sorted(parameters, key=lambda each: each.kind))
    carrier = _Carrier(argument)
    wrap = functools.partial(view_of, function=carrier, signature=signature)
    with preserve_state(model):
        run = _Run(model, attributes)
        while (with_state := _with_state(stream, run, carrier, wrap(model))) is None:
            carrier.layouts.clear()
        initial = carrier.packed(run.initial, torch.device("cpu"))
    stored = {name: StoredArray.of(to_numpy(tensor), None) for name, tensor in initial.items() if name != LAYOUT}
    return Carried(wrap(model), wrap, with_state, State(argument, list(map(str, attributes)), stored))


def _with_state(stream: Stream, run: _Run, carrier: _Carrier, view: nn.Module) -> Stream | None:
    """None if a number turns out to be a counter after the first call, as the calls so far then lack an input."""
    with_state = Stream(view.forward)
    starts: dict[int, list[Values]] = {}

    def add(call: Call, before: Values, after: Values) -> None:
        for values in (before, after):
            if not any(fits(_flat(each), _flat(values), carrier.counters, False) for each in carrier.layouts):
                carrier.layouts.append(values)
        if len(carrier.layouts) > MOST_KINDS:
            odd = (each for each in before if differing(_flat({each: before[each]}), _flat({each: after[each]})))
            grown = (each for each in before if _flat({each: before[each]}).keys() != _flat({each: after[each]}).keys())
            raise ModelChangesStateError(
                f"The model's state in {str(next(itertools.chain(grown, odd)))!r} takes a new form at every call, as a "
                "list that grows does, so it cannot be carried. Keep it in one tensor, or in a list of bounded length."
            )
        state = carrier.packed(before, _device_of(call))
        starts[state[LAYOUT]] = [*starts.get(state[LAYOUT], ())[:1], before]
        with_state.add(Call(*call.args, **call.kwargs, **{carrier.argument: state}))

    for call, before, after in run.steps(stream):
        _refuse_numpy(before, after)
        if new := differing(_numbers(before), _numbers(after)) - carrier.counters:
            carrier.counters |= new
            if starts:
                return None
        add(call, before, after)
    for before, *later in list(starts.values()):  # A form that only one sample met must take the others too.
        for call in _one_of_each_shape(stream) if not later else ():
            if (step := run.tried(before, call)) is not None:
                add(call, before, step[1])
    return with_state


def _refuse_numpy(before: Values, after: Values) -> None:
    """A trace takes a NumPy value for a constant."""
    now = _flat(after)
    for name in sorted(differing(_flat(before), now)):
        if isinstance(now.get(name), (np.ndarray, np.number)):
            raise ModelChangesStateError(
                f"The model's state in {name!r} is held by NumPy, so it cannot be carried. Keep it in a tensor."
            )


def _numbers(values: Values) -> dict[str, Any]:
    return {name: leaf for name, leaf in _flat(values).items() if type(leaf) in NUMBERS}


class _Run:
    def __init__(self, model: nn.Module, attributes: Sequence[Attribute]) -> None:
        self._model = model
        self._guarded = {f"its tensor {name!r}": tensor for name, tensor in owned_tensors(model).items()}
        self.initial: Values = {each: mapped(each.get(model), "", _copy) for each in attributes}

    def step(self, values: Values, call: Call) -> tuple[Any, Values]:
        with WriteGuard(self._guarded):
            return _advance(self._model, values, call, _copy)

    def tried(self, values: Values, call: Call) -> tuple[Any, Values] | None:
        try:
            return self.step(values, call)
        except Exception:  # The model does not take this call from this state.
            return None

    def steps(self, stream: Stream) -> Iterator[tuple[Call, Values, Values]]:
        """Each call, with the state before and after it. The last call is repeated until the state has settled."""
        values = self.initial
        for number, call in enumerate(stream, 1):
            try:
                before, values = values, self.step(values, call)[1]
            except Error:
                raise
            except Exception as error:
                raise InputError(
                    "The model keeps state, so the samples are run in order, as one stream. It fails on "
                    f"call {number}: {brief(error)}"
                ) from error
            yield call, before, values
        seen, settled = [before], 0
        while settled < _CALLS_TO_SETTLE and (step := self.tried(values, call)) is not None:
            names = _flat(values).keys()
            settled = settled + 1 if any(fits(_flat(each), _flat(values), names, False) for each in seen) else 0
            seen.append(values)
            yield call, values, step[1]
            values = step[1]


def _one_of_each_shape(calls: Iterable[Call]) -> Iterator[Call]:
    seen = set()
    for call in calls:
        if (key := repr([getattr(leaf, "shape", leaf) for leaf in tree_leaves((call.args, call.kwargs))])) not in seen:
            seen.add(key)
            yield call
