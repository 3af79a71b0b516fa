"""Ranges for integer inputs that count up from call to call, such as the position in a stream.

TensorRT needs the range of an input that sets a shape, and a count soon leaves the range that the samples show.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._core.arrays import Array
from .._core.calls.axes import furthest
from .._core.calls.spec import EngineSpec
from .._verify.reference import ReferenceFailedError
from .._verify.verifier import Verifier

LARGEST_COUNT = 2**20


class _Work(TorchDispatchMode):
    """Stops a run that makes too many calls or too large a tensor, as where the count is that of a loop's steps."""

    def __init__(self, most_operators: float, most_elements: float) -> None:
        super().__init__()
        self.operators = self.elements = 0
        self._limits = most_operators, most_elements

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self.operators > self._limits[0] or self.elements > self._limits[1]:
            self._limits = math.inf, math.inf  # The run must still be able to clean up.
            raise ReferenceFailedError("The work grows with the count.")
        result = func(*args, **(kwargs or {}))
        self.operators += 1
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def with_counter_ranges(engine_spec: EngineSpec, verifier: Verifier, given: Container[str]) -> EngineSpec:
    """Lets the counts go as far as the model gives outputs of the same shapes. Those in `given` have their ranges."""
    if len(verifier.calls) < 2:
        return engine_spec
    first, second = verifier.calls[0], verifier.calls[1]
    counters = {
        index: spec.name
        for index, spec in enumerate(engine_spec.inputs)
        if spec.name in engine_spec.values and spec.name not in given and first[index].size
        if len(set(engine_spec.values[spec.name][1])) == 1 and (first[index] < second[index]).all()
    }
    if not counters or any(a.shape != b.shape for a, b in zip(first, second, strict=True)):
        return engine_spec

    def shapes(step: int, work: _Work) -> Sequence[tuple[int, ...]] | None:
        arrays: list[Array] = [np.asarray(a + step, a.dtype) if i in counters else a for i, a in enumerate(second)]
        try:
            with work:
                return [output.shape for output in verifier.reference.run(arrays)]
        except ReferenceFailedError:
            return None

    usual, values, step = shapes(0, base := _Work(math.inf, math.inf)), dict(engine_spec.values), 0
    limits = 2 * base.operators, 4 * max(base.elements, LARGEST_COUNT)

    def takes(step: int) -> bool:
        return shapes(step, work := _Work(*limits)) == usual and work.operators <= limits[0]

    for goal in (1, 2**10, LARGEST_COUNT) if usual else ():
        if (step := furthest(step, goal, takes)) < goal:
            break
    for index, name in counters.items():
        low, opt, high = values[name]
        values[name] = low, opt, tuple(np.maximum(high, second[index].reshape(-1) + step).tolist())
    return replace(engine_spec, values=values)
