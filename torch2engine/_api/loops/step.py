"""One iteration of a loop as a function of tensors, and what its results mean for the method's variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

from ..._core.calls import structure
from ..._core.calls.call import Call
from ..._runtime.pytorch.model_state import storage_of
from ..._runtime.pytorch.view import Function
from ...errors import ExportError
from .body import LENGTH
from .source import Split

Variables = Mapping[str, Any]
_SETTINGS = (type(None), bool, int, float, str, torch.dtype, torch.device)


@dataclass(frozen=True)
class Form:
    """What a run has shown about a loop. Files hold these fields.

    Python runs the first `peeled` iterations, as where a state starts as None. `counters` are Python integers that
    the step takes as tensors. The body writes into the tensors of `written`, and into the containers of `updated`.
    """

    peeled: int = 0
    counters: Sequence[str] = ()
    written: Sequence[str] = ()
    updated: Sequence[str] = ()

    def carried(self, split: Split) -> list[str]:
        return [name for name in split.reads if name in {*split.assigned, *self.written, *self.updated}]

    def wanted(self, split: Split) -> list[str]:
        """The variables whose last values matter."""
        return sorted({*split.kept, *self.written, *self.updated})


class Outcome(NamedTuple):
    """`stop` is the number of the `break` that was taken, or 0. `appended` has each iteration's values."""

    stop: int
    values: Variables
    appended: Sequence[Sequence[Any]]


class Notes:
    """What the rewritten body calls. Each of `stops` has a test's result, and the `wanted` variables at that time."""

    def __init__(self, counters: Sequence[str], wanted: Sequence[str]) -> None:
        self.appended: list[Any] = []
        self.stops: list[tuple[Any, Variables]] = []
        self.append, self.counts, self._wanted = self.appended.append, counters.__contains__, wanted

    def stop_if(self, test: Any, variables: Variables) -> None:
        self.stops.append((_truth(test), _cloned({name: variables[name] for name in self._wanted})))

    def negated(self, test: Any) -> Any:
        return ~_truth(test) if isinstance(test, Tensor) else not test

    def all(self, *tests: Callable[[], Any]) -> Any:
        result: Any = True
        for test in tests:
            if (value := _truth(test())) is False:
                return False
            result = value if result is True else result if value is True else result & value
        return result

    def any(self, *tests: Callable[[], Any]) -> Any:
        return self.negated(self.all(*(lambda test=test: self.negated(test()) for test in tests)))  # type: ignore[misc]

    def stored(self, old: Any, new: Any) -> Any:
        return old.copy_(new) if isinstance(old, Tensor) else new

    def add_at(self, target: Any, key: Any, value: Any) -> None:
        """Through a mask, PyTorch's own way has a size that the data decides, which no CUDA graph can hold."""
        is_mask = isinstance(key, Tensor) and key.dtype == torch.bool and isinstance(target, Tensor)
        if is_mask and key.dim() == target.dim() and type(value) in (int, float):
            target.copy_(torch.where(key, target + value, target))
        else:
            target[key] += value


def _truth(test: Any) -> Any:
    return test.reshape(()).bool() if isinstance(test, Tensor) else bool(test)


def _cloned(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, values)


def step_function(split: Split, form: Form) -> Function:
    """Of the model, the state, and the variables that stay as they are. It gives an `Outcome`'s fields, as tensors."""
    return functools.partial(_step, split.step, form, form.carried(split), form.wanted(split))


def _step(
    body: Function,
    form: Form,
    carried: Sequence[str],
    wanted: Sequence[str],
    model: nn.Module,
    state: Variables,
    given: Variables,
) -> tuple[Tensor, dict[str, Any], list[Any]]:
    # The others keep their strides, on which a GPU's dropout masks depend.
    copies = _cloned({name: state[name] for name in (*form.written, *form.updated)})
    ended = body(model, notes := Notes(form.counters, wanted), **{**state, **copies}, **given)
    stop = torch.zeros((), dtype=torch.int32, device=next(_tensors(state)).device)
    for number, (test, then) in reversed(list(enumerate(notes.stops, 1))):
        stop = _chosen(test, torch.full_like(stop, number), stop)
        ended.update(tree_map(functools.partial(_chosen, test), then, {name: ended[name] for name in then}))
    return stop, {name: ended[name] for name in (*carried, *wanted)}, notes.appended


def _chosen(test: Any, one: Any, other: Any) -> Any:
    if not isinstance(test, Tensor):
        return one if test else other
    if _layout(one) != _layout(other):
        raise ExportError("a variable has another size or value at the loop's stop test than at its end")
    if not isinstance(one, Tensor):
        return one
    test = test.to(one.device)
    return (test & one) | (~test & other) if one.dtype == torch.bool else torch.where(test, one, other)


def _tensors(value: Any) -> Any:
    return (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))


def _layout(value: Any) -> object:
    leaves, tree = tree_flatten(value)
    return tree, [(leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _inputs(split: Split, counters: Sequence[str], local: Variables) -> dict[str, Any]:
    """Raises `ExportError`, with a clause for its message, unless the step can take the method's variables."""
    lists = {name: local.get(name) for name in split.body.lists}
    if any(type(each) is not list for each in lists.values()) or len(set(map(id, lists.values()))) < len(lists):
        raise ExportError("its loop appends to something other than separate lists")
    local = {**local, **{LENGTH + name: len(local[name]) for name in lists}}
    for name in split.reads:
        leaves = tree_leaves(local.get(name, NotImplemented))
        if not all(type(each) in _SETTINGS or (isinstance(each, Tensor) and not each.is_complex()) for each in leaves):
            raise ExportError(f"its loop reads {name!r}, which holds more than real tensors and plain values")
    found = {name: local[name] for name in split.reads}
    if len(devices := {each.device for each in _tensors(found)}) != 1:
        raise ExportError("its loop's tensors are not on one device")
    if any(type(found[name]) is not int for name in counters):
        raise ExportError("a counter of its loop is no integer")
    device = devices.pop()
    return found | {name: torch.full((), found[name], device=device) for name in counters}


@torch.inference_mode(False)  # In that mode, tensors do not count the writes into them.
@torch.no_grad()
def learned(split: Split, model: nn.Module, local: Variables, peeled: int) -> Form:
    """Runs the body once, on copies. It must leave its variables in the form in which it found them."""
    names = (name for name in split.reads if name in split.assigned)
    counters = [name for name in names if name.startswith(LENGTH) or type(local.get(name)) is int]
    before = _cloned(_inputs(split, counters, local))
    layouts = {name: _layout(value) for name, value in before.items()}
    held = {name: [(each, each._version) for each in _tensors(value)] for name, value in before.items()}
    ended = split.step(model, Notes(counters, ()), **before)
    written, updated = [], []
    for name, value in before.items():
        is_written = any(each._version != version for each, version in held[name])
        is_updated = list(map(id, _tensors(value))) != [id(each) for each, _ in held[name]]
        is_lost = (is_written and is_updated) or ((is_written or is_updated) and ended[name] is not value)
        if is_lost or _layout(ended[name]) != layouts[name]:
            raise ExportError(f"each iteration gives {name!r} another size, type or Python value")
        written += [name] * is_written
        updated += [name] * is_updated
    return Form(peeled, counters, written, updated)


def step_call(split: Split, form: Form, local: Variables) -> Call:
    given = _inputs(split, form.counters, local)
    storages = list(map(storage_of, _tensors(given)))
    if any(storages.count(storage_of(each)) > 1 for name in form.written for each in _tensors(given[name])):
        raise ExportError("its loop writes into a tensor that shares memory with another")
    return Call(state={name: given.pop(name) for name in form.carried(split)}, given=given)


class Progress:
    """Follows one call's loop. `rest` gets the method's variables and how many iterations may follow, if that is known.

    It makes them all and gives their outcome, or None to leave them to Python.
    """

    def __init__(self, split: Split, form: Form, rest: Callable[[Variables, int | None], Outcome | None]) -> None:
        self._split, self._form, self._rest = split, form, rest
        self._items: Any = None
        self.iterations = self.stop = 0
        self.kept: dict[str, Any] = {}

    def over(self, items: Any) -> Any:
        self._items = items
        return items

    def take_over(self, local: Variables) -> bool:
        split, form, items = self._split, self._form, self._items
        self.iterations += 1
        if self.iterations != form.peeled + 1 or not (items is None or (type(items) is range and items.step == 1)):
            return False
        if (outcome := self._rest(local, None if items is None else len(items) - form.peeled)) is None:
            return False
        self.stop, values = outcome.stop, dict(outcome.values)
        for number, appended in enumerate(outcome.appended, 1):
            is_cut = self.stop and number == len(outcome.appended)
            count = split.body.stops[self.stop - 1].appends if is_cut else None
            for name, value in zip(split.body.lists[:count], appended, strict=False):
                local[name].append(value)
        for name in form.written:
            tree_map(lambda own, new: own is None or own.copy_(new), local[name], values[name])
            values[name] = local[name]
        for name in form.updated:
            values[name] = structure.updated(local[name], values[name])
        for name in values.keys() & set(form.counters):
            values[name] = int(values[name]) - (name == split.index and not self.stop)
        self.kept = values
        return True


def in_pytorch(step: Callable[..., Any], call: Call, most: int | None) -> Outcome:
    """The rest of a loop, by calls of the step itself."""
    state, given, appended = call.kwargs["state"], call.kwargs["given"], []
    while True:
        stop, values, new = step(state=state, given=given)
        appended.append(new)
        state = {name: values[name] for name in state}
        if int(stop) or len(appended) == most:
            return Outcome(int(stop), values, appended)
