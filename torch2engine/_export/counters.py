"""Ranges for integer inputs that count up from call to call, such as the position in a stream.

TensorRT needs the range of an input that sets a shape, and a count soon leaves the range that the samples show.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from .._core.arrays import Array
from .._core.calls.axes import furthest
from .._core.calls.spec import EngineSpec
from .._verify.reference import ReferenceFailedError
from .._verify.verifier import Verifier

LARGEST_COUNT = 2**20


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

    def shapes(step: int) -> Sequence[tuple[int, ...]] | None:
        arrays: list[Array] = [np.asarray(a + step, a.dtype) if i in counters else a for i, a in enumerate(second)]
        try:
            return [output.shape for output in verifier.reference.run(arrays)]
        except ReferenceFailedError:
            return None

    usual, values = shapes(0), dict(engine_spec.values)
    step = furthest(1, LARGEST_COUNT, lambda step: shapes(step) == usual) if usual and shapes(1) == usual else 0
    for index, name in counters.items():
        low, opt, high = values[name]
        values[name] = low, opt, tuple(np.maximum(high, second[index].reshape(-1) + step).tolist())
    return replace(engine_spec, values=values)
