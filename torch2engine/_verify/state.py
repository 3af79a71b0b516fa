"""Finding a model's state: the attributes that one call sets and that change a later call's output.

It is found by experiment. The model runs a short stream of calls with noise for values, since silence hides state.
Then the attributes that it has set are reset, disturbed or advanced, to see whether the output follows.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._core.arrays import Array
from .._core.calls import structure
from .._core.calls.signature import Signature
from .._runtime.pytorch.memory import is_tensor
from .._runtime.pytorch.model_state import ModelChangesStateError, owned_tensors, storage_of
from .._runtime.pytorch.randomness import fresh_generators
from .._runtime.pytorch.snapshot import Attribute, Snapshot
from .model_runner import ModelRunner
from .reference import ReferenceFailedError
from .state_values import NUMBERS, differing, leaves, mapped

Values = dict[Attribute, Any]
_Outputs = list[Any] | None  # None where the model fails.

_SHORTEST_STREAM, _LONGEST_STREAM = 3, 16
_ADVANCES = (1, 7, 1001, 1_000_003)
_LONGER = 256
_NUMPY = (np.ndarray, np.number)


@dataclass(frozen=True)
class Effects:
    """What calls do to a model. `state` must be carried from call to call.

    `written` has every attribute that a call sets, and `evolving` those that each call sets to something new.
    With the `cold` values, a model builds its lazy tables anew, so that a trace shows how for every size.
    """

    state: tuple[Attribute, ...] = ()
    evolving: tuple[Attribute, ...] = ()
    written: tuple[Attribute, ...] = ()
    cold: Mapping[Attribute, Any] = field(default_factory=dict)


class KeepsStateError(ModelChangesStateError):
    """`convert` carries the state. Everything else that needs one graph is refused with this."""

    def __init__(self, state: Sequence[Attribute]) -> None:
        names = ", ".join(repr(str(attribute)) for attribute in state)
        super().__init__(
            f"The model keeps state in {names}: a call sets it, and a later call's output depends on it. "
            "torch2engine.convert(model, samples=calls) carries it. Otherwise pass it in as an argument, and return it."
        )
        self.state = tuple(state)


class _Counter(int):
    """An integer that notes what it is compared with or divided by, to show at which counts a model may change."""

    marks: set[int]


def _noting(name: str) -> Any:
    def method(self: _Counter, other: Any) -> Any:
        result = getattr(int, name)(self, other)
        if name in ("__add__", "__sub__") and type(result) is int:
            result = _Counter(result)
            result.marks = self.marks
        elif type(other) in NUMBERS and abs(other) < 2**62:
            self.marks.add(int(other))
        return result

    return method


for _name in ("add", "sub", "eq", "ne", "lt", "le", "gt", "ge", "mod", "floordiv"):
    setattr(_Counter, f"__{_name}__", _noting(f"__{_name}__"))


class Experiment:
    """Runs a model from given values of its attributes, and leaves it as it was."""

    def __init__(self, model: nn.Module, signature: Signature, devices: Sequence[torch.device]) -> None:
        self._model, self._signature, self._devices = model, signature, devices
        self._snapshot = Snapshot(model)
        self._protected = ModelRunner(model, signature, devices)
        self.in_place: list[Attribute] = []

    def run(self, values: Values, arrays: Sequence[Array]) -> tuple[_Outputs, Values]:
        """The outputs, and the attributes that then differ from the model's own."""
        while True:
            try:
                given = {**{each: each.get(self._model) for each in self.in_place}, **values}
                for attribute, value in given.items():
                    attribute.set(self._model, mapped(value, "", lambda _, leaf: _cloned(leaf)))
                with fresh_generators(seed=0):
                    result = self._protected.call(arrays)
                changed = self._snapshot.changed()
                return _outputs(result), {each: mapped(each.get(self._model), "", _plain) for each in changed}
            except ReferenceFailedError:
                return None, values
            except ModelChangesStateError as error:
                self._snapshot.restore()
                owners = [each for each in self._owners(error.written) if each not in self.in_place]
                if not owners:
                    raise
                self.in_place += owners
            finally:
                self._snapshot.restore()

    def _owners(self, written: Tensor | None) -> Iterator[Attribute]:
        for name, tensor in owned_tensors(self._model).items() if written is not None else ():
            if storage_of(tensor) == storage_of(written) and not isinstance(tensor, nn.Parameter):
                path, _, last = name.rpartition(".")
                yield Attribute(path, last)


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter) else leaf


def _plain(_name: str, leaf: Any) -> Any:
    return int(leaf) if isinstance(leaf, _Counter) else leaf


def _outputs(result: Any) -> list[Any]:
    tree = structure.describe(result, "", is_tensor)
    plain = [each.value for each in tree.walk() if type(each.value) in (*NUMBERS, bool, str, _Counter)]
    return [*(tensor.clone() for tensor in structure.flatten(tree, result, is_tensor)), *plain]


def _distance(a: _Outputs, b: _Outputs) -> float:
    """The largest relative difference."""
    if a is None or b is None or len(a) != len(b):
        return 0.0 if a is b else np.inf
    worst = 0.0
    for x, y in zip(a, b, strict=True):
        if not (is_tensor(x) and is_tensor(y)):
            worst = max(worst, 0.0 if not (is_tensor(x) or is_tensor(y)) and x == y else np.inf)
        elif x.shape != y.shape:
            return np.inf
        elif x.numel():
            x, y = (each.double().nan_to_num(0, 0, 0) for each in (x, y))
            worst = max(worst, float((x - y).abs().max() / x.abs().max().clamp(min=1e-30)))
    return worst


def _noisy(arrays: Sequence[Array], seed: int) -> list[Array]:
    random = np.random.default_rng(seed)

    def noisy(array: Array) -> Array:
        if "float" not in array.dtype.name:
            return np.roll(array, seed, -1) if array.ndim > 1 else array
        usual = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        scale = 0.5 * (float(np.median(np.abs(usual))) if array.size else 0.0) or 0.5
        return np.asarray(array.astype(np.float64) + scale * random.random(array.shape)).astype(array.dtype)

    return list(map(noisy, arrays))


def find_effects(runner: ModelRunner, signature: Signature, example: Sequence[Array]) -> Effects:
    """Raises `ModelChangesStateError` where the model writes to a parameter or to an argument."""
    experiment = Experiment(runner.model, signature, runner.devices)
    calls = (_noisy(example, seed) for seed in itertools.count(1))
    stream = list(itertools.islice(calls, _SHORTEST_STREAM))
    if experiment.run({}, stream[0])[0] is None:  # It takes only real values.
        calls, stream = (list(example) for _ in itertools.count()), [list(example)] * _SHORTEST_STREAM

    def streamed(dropped: Sequence[Attribute] = ()) -> Iterator[tuple[_Outputs, Values]]:
        values: Values = {}
        for arrays in stream:
            outputs, values = experiment.run({k: v for k, v in values.items() if k not in dropped}, arrays)
            yield outputs, values

    steps = list(streamed())
    # A value may be handed on from one attribute to the next, and reach the output only from the last.
    while len(steps) < _LONGEST_STREAM and _changes(*steps[-2:]).keys() - _changes(*steps[-3:-1]).keys():
        stream.append(next(calls))
        steps.append(experiment.run(steps[-1][1], stream[-1]))
    (_, before), (last, after) = steps[-2:]
    written, changes = list({**steps[0][1], **before, **after}), _changes(*steps[-2:])
    evolving = list(changes)
    fresh, _ = experiment.run({}, stream[-1])
    # A GPU's atomic additions make small differences.
    noise = 1e-6 + (4 * _distance(fresh, experiment.run({}, stream[-1])[0]) if runner.device.type == "cuda" else 0)

    def matters(attribute: Attribute) -> bool:
        marks: set[int] = set()
        for value in _disturbed(before.get(attribute), str(attribute), changes[attribute], marks):
            if _distance(last, experiment.run({**before, attribute: value}, stream[-1])[0]) > noise:
                return True
        return False

    state = [each for each in evolving if each in before and matters(each)]
    weights = runner.model.state_dict(keep_vars=True)
    state += [each for each in written if each in experiment.in_place or (each in evolving and str(each) in weights)]
    if state or _distance(fresh, last) > noise:
        # A table and its length can only be dropped in one order, so each is tried twice.
        dropped: list[Attribute] = []
        for each in itertools.chain(written, written):
            if each not in state and each not in dropped:
                pairs = zip(steps, streamed([*dropped, each]), strict=True)
                dropped += [each] * all(_distance(a[0], b[0]) <= noise for a, b in pairs)
        state = [each for each in written if each not in dropped]
    lazy = {each: each.get(runner.model) for each in written if each not in evolving and not state}
    cold = {
        each: _emptied(value) for each, value in lazy.items() if isinstance(value, (*NUMBERS, tuple, dict)) and value
    }
    is_same = cold and _distance(fresh, experiment.run(cold, stream[-1])[0]) <= noise
    return Effects(tuple(state), tuple(evolving), tuple(written), cold if is_same else {})


def _emptied(value: Any) -> Any:
    """A cached length becomes 0, a cached shape None, and a cache empty."""
    return None if isinstance(value, tuple) else {} if isinstance(value, dict) else type(value)()


def _changes(before: tuple[_Outputs, Values], after: tuple[_Outputs, Values]) -> dict[Attribute, set[str]]:
    """The attributes that differ between two steps, with the names of the leaves that do."""
    sides = (before[1], after[1])
    found = {each: differing(*(dict(leaves(side.get(each), str(each))) for side in sides)) for each in after[1]}
    return {each: names for each, names in found.items() if names}


def _disturbed(value: Any, name: str, changing: set[str], marks: set[int]) -> Iterator[Any]:
    """Values that an attribute might have later in a stream: other tensors, higher counts, longer lists."""
    # In a delay line, the tensors at the far end have yet to change.
    changing = changing | {key for key, leaf in leaves(value, name) if is_tensor(leaf)}
    found = [leaf for key, leaf in leaves(value, name) if key in changing]

    def changed(kinds: Any, change: Any) -> Any:
        def apply(key: str, leaf: Any) -> Any:
            return change(leaf) if key in changing and isinstance(leaf, kinds) and type(leaf) is not bool else leaf

        return mapped(value, name, apply)

    def watched(count: Any) -> Any:
        if type(count) is int:
            count = _Counter(count)
            count.marks = marks
        return count

    if any(map(is_tensor, found)):
        yield changed(Tensor, lambda t: ~t if t.dtype == torch.bool else t + 1 + t.flip(-1 if t.dim() else ()))
    if any(is_tensor(leaf) and leaf.numel() == 1 for leaf in found):
        yield changed(Tensor, lambda t: t + _ADVANCES[-1] if t.numel() == 1 and t.element_size() >= 4 else t)
    if any(isinstance(leaf, _NUMPY) for leaf in found):
        for step in _ADVANCES:
            yield changed(_NUMPY, lambda array, step=step: (array + np.int64(step)).astype(array.dtype))
    if any(type(leaf) in NUMBERS for leaf in found):
        yield changed(NUMBERS, watched)
        yield from (changed(NUMBERS, lambda count, step=step: count + step) for step in _ADVANCES)
        for mark in sorted(marks)[:8]:
            yield from (changed(int, lambda _, count=count: count) for count in (mark - 1, mark))
    if type(value) in (list, deque) and value:
        longer = [item for _ in range(_LONGER) for item in value]
        yield longer if type(value) is list else deque(longer, value.maxlen)
