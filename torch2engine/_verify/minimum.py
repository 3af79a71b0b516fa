"""Letting dynamic axes go down to 1, where that verifies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

from .._core.calls.conditions import Condition, axes_in
from .._core.calls.spec import BrokenAssumption, EngineSpec
from .._core.graph.graph import Graph
from .._runtime.on_onnxruntime import OnnxRuntimeExecutor
from ..errors import EnvironmentProblem
from .verifier import MismatchError, TestInput, Verifier


def lower_minimum(graph: Graph, verifier: Verifier, open_axes: Collection[str]) -> Graph:
    """Lowers the minimum of each open axis that works at 1.

    Models often take a shortcut at size 1 (no mask for one token) that changes nothing. So where the graph is right
    at 1 in spite of a condition on that axis, the condition makes an exception.
    """
    engine_spec = graph.engine_spec
    executor = OnnxRuntimeExecutor(graph)

    def attempt(test_input: TestInput, terms: EngineSpec) -> None:
        run = functools.partial(executor.run_arrays, engine_spec=terms)
        verifier.compare(run, test_input, terms, verifier.tolerance_for(graph, on_gpu=False))

    seen = [engine_spec.sizes_of(call) for call in verifier.calls]
    floor = {axis: max(1, min(sizes[axis] for sizes in seen)) for axis in engine_spec.profiles[0]}
    for axis in floor:
        candidate, sizes = engine_spec, {**floor, axis: 1}
        if axis in open_axes:
            lowered = tuple({**each, axis: (min(1, each[axis][0]), *each[axis][1:])} for each in engine_spec.profiles)
            candidate = replace(candidate, profiles=lowered)
        reaches_one = any(each[axis][0] <= 1 for each in candidate.profiles)
        in_question = candidate != engine_spec or engine_spec.conditions or engine_spec.checks
        if (
            reaches_one
            and in_question
            and not isinstance(test_input := verifier.probe(engine_spec, [sizes], "size 1"), str)
        ):
            passing = _passing(_excepting(candidate, sizes), axis, functools.partial(attempt, test_input))
            engine_spec, floor = (passing, sizes) if passing else (engine_spec, floor)
    return replace(graph, engine_spec=engine_spec)


def _passing(engine_spec: EngineSpec, axis: str, attempt: Callable[..., object]) -> EngineSpec | None:
    """The contract under which the attempt passes, with the checks on shapes that it trips waived for this axis."""
    while True:
        try:
            attempt(engine_spec)
        except (MismatchError, EnvironmentProblem) as failure:
            guard = failure.__cause__.guard if isinstance(failure.__cause__, BrokenAssumption) else None
            if guard is None or guard.on_data or guard.kind == "bound":
                return None
            waived = replace(guard, unless_one=(*guard.unless_one, axis))
            engine_spec = replace(
                engine_spec, checks=tuple(waived if each is guard else each for each in engine_spec.checks)
            )
        else:
            return engine_spec


def _excepting(engine_spec: EngineSpec, sizes: dict[str, int]) -> EngineSpec:
    def relaxed(condition: Condition) -> Condition:
        axis, *others = axes_in(condition.expression) or [""]
        if others or sizes.get(axis) != 1 or condition.holds(sizes):
            return condition
        return replace(condition, expression=["or", condition.expression, ["==", axis, 1]])

    return replace(engine_spec, conditions=tuple(map(relaxed, engine_spec.conditions)))
