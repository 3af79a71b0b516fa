"""Letting dynamic axes go down to 1, where that verifies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

from .._core.calls.conditions import Condition, axes_in
from .._core.calls.spec import BrokenAssumption, Contract
from .._core.graph.graph import Graph
from .._runtime.on_onnxruntime import OnnxRuntimeExecutor
from ..errors import EnvironmentProblem
from .verifier import Judge, MismatchError, Trial


def lower_minimum(graph: Graph, judge: Judge, open_axes: Collection[str]) -> Graph:
    """Lowers the minimum of each open axis that works at 1.

    Models often take a shortcut at size 1 (no mask for one token) that changes nothing. So where the graph is right
    at 1 in spite of a condition on that axis, the condition makes an exception.
    """
    contract = graph.contract
    executor = OnnxRuntimeExecutor(graph)

    def attempt(trial: Trial, terms: Contract) -> None:
        run = functools.partial(executor.run_arrays, contract=terms)
        judge.judge(run, trial, terms, judge.tolerance_for(graph, on_gpu=False))

    seen = [contract.sizes_of(call) for call in judge.calls]
    floor = {axis: max(1, min(sizes[axis] for sizes in seen)) for axis in contract.profiles[0]}
    for axis in floor:
        candidate, sizes = contract, {**floor, axis: 1}
        if axis in open_axes:
            lowered = tuple({**each, axis: (min(1, each[axis][0]), *each[axis][1:])} for each in contract.profiles)
            candidate = replace(candidate, profiles=lowered)
        reaches_one = any(each[axis][0] <= 1 for each in candidate.profiles)
        in_question = candidate != contract or contract.conditions or contract.checks
        if reaches_one and in_question and not isinstance(trial := judge.probe(contract, [sizes], "size 1"), str):
            passing = _passing(_excepting(candidate, sizes), axis, functools.partial(attempt, trial))
            contract, floor = (passing, sizes) if passing else (contract, floor)
    return replace(graph, contract=contract)


def _passing(contract: Contract, axis: str, attempt: Callable[..., object]) -> Contract | None:
    """The contract under which the attempt passes, with the checks on shapes that it trips waived for this axis."""
    while True:
        try:
            attempt(contract)
        except (MismatchError, EnvironmentProblem) as failure:
            check = failure.__cause__.check if isinstance(failure.__cause__, BrokenAssumption) else None
            if check is None or check.on_data or check.kind == "bound":
                return None
            waived = replace(check, unless_one=(*check.unless_one, axis))
            contract = replace(contract, checks=tuple(waived if each is check else each for each in contract.checks))
        else:
            return contract


def _excepting(contract: Contract, sizes: dict[str, int]) -> Contract:
    def relaxed(condition: Condition) -> Condition:
        axis, *others = axes_in(condition.expression) or [""]
        if others or sizes.get(axis) != 1 or condition.holds(sizes):
            return condition
        return replace(condition, expression=["or", condition.expression, ["==", axis, 1]])

    return replace(contract, conditions=tuple(map(relaxed, contract.conditions)))
