"""Letting dynamic axes go down to 1, where that verifies."""

from __future__ import annotations

import functools
from collections.abc import Collection
from dataclasses import replace

from .._calls.conditions import axes_in
from .._calls.contract import Contract, corner
from .._execution.on_onnxruntime import OnnxRuntimeExecutor
from .._graph.graph import Graph
from ..errors import EnvironmentProblem
from .judge import Judge, MismatchError


def lower_minimum(graph: Graph, judge: Judge, open_axes: Collection[str]) -> Graph:
    """Lowers the minimum of each open axis that works at 1.

    Models often take a shortcut at size 1 (no mask for one token) that changes nothing. So where the graph is right
    at 1 in spite of a condition on that axis, the condition makes an exception.
    """
    contract = graph.contract
    executor = OnnxRuntimeExecutor(graph)
    for axis in contract.profiles[0]:
        profile = min(contract.profiles, key=lambda profile: profile[axis][0])
        if profile[axis][0] > 1 and axis not in open_axes:
            continue
        sizes = {**corner(profile, 0), axis: 1}
        candidate = _excepting(contract, axis, sizes)
        if axis in open_axes:
            lowered = tuple({**each, axis: (min(1, each[axis][0]), *each[axis][1:])} for each in contract.profiles)
            candidate = replace(candidate, profiles=lowered)
        if candidate == contract or isinstance(trial := judge.probe(contract, [sizes], "size 1"), str):
            continue
        try:
            run = functools.partial(executor.run_arrays, contract=candidate)
            judge.judge(run, trial, contract, judge.tolerance_for(graph, on_gpu=False))
        except (MismatchError, EnvironmentProblem):
            continue
        contract = candidate
    return replace(graph, contract=contract)


def _excepting(contract: Contract, axis: str, sizes: dict[str, int]) -> Contract:
    conditions = tuple(
        replace(condition, expression=["or", condition.expression, ["==", axis, 1]])
        if axes_in(condition.expression) == {axis} and not condition.holds(sizes)
        else condition
        for condition in contract.conditions
    )
    return replace(contract, conditions=conditions)
