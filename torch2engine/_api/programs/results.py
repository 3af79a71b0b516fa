"""Comparing what a program returns before and after its engines are installed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..._core.arrays import DTYPES, Array
from ..._core.calls import structure
from ..._core.comparison import compare_arrays
from ..._runtime.pytorch.memory import dtype_name, is_tensor, to_numpy
from ..._runtime.pytorch.randomness import PrivateRandomness, fresh_generators

Leaves = Mapping[str, Array | str]


def seeded(run: Callable[[], Any]) -> Any:
    """Runs with the same random numbers each time, and leaves torch's own generators alone."""
    with fresh_generators(seed=0), PrivateRandomness():
        return run()


def leaves_of(result: Any) -> Leaves:
    """The tensors, arrays, images, numbers and strings in a result, by their paths."""

    def is_array(value: Any) -> bool:
        return is_tensor(value) or hasattr(value, "__array_interface__")

    tree = structure.describe(result, "result", is_array)
    found: dict[str, Array | str] = {}
    for name, leaf in zip(tree.tensor_names, structure.flatten(tree, result, is_array, lambda a, b: True), strict=True):
        if not is_tensor(leaf) or dtype_name(leaf) in DTYPES:
            array = np.array(to_numpy(leaf) if is_tensor(leaf) else leaf)
            # The pixels of an image are measurements, and not labels that must be equal.
            found[name] = array.astype(np.float32) if array.dtype == np.uint8 else array
    for each in tree.walk():
        if type(each.value) in (float, int, bool, str):
            found[each.path] = each.value if type(each.value) is str else np.asarray(each.value)
    return {name: leaf for name, leaf in found.items() if isinstance(leaf, str) or leaf.dtype.name in DTYPES}


def _difference(expected: Array | str, actual: Array | str | None, tolerance: float) -> tuple[float, str]:
    if isinstance(expected, str) or isinstance(actual, str) or actual is None:
        is_same = isinstance(expected, str) and isinstance(actual, str) and expected == actual
        return (0.0, "") if is_same else (np.inf, f"is {actual!r:.60}, and was {expected!r:.60}")
    comparison = compare_arrays(expected, actual, tolerance, outliers=False)
    return comparison.error, comparison.problem or ""


def repeatable(first: Leaves, second: Leaves, tolerance: float) -> Leaves:
    """The leaves that two runs agree on. Others, such as times, say nothing about the engines."""
    steady = {name: leaf for name, leaf in first.items() if not _difference(leaf, second.get(name), tolerance / 100)[1]}
    changing = {name.rpartition(".")[0] for name in first.keys() - steady.keys() if np.ndim(first[name]) == 0}
    return {name: leaf for name, leaf in steady.items() if np.ndim(leaf) or name.rpartition(".")[0] not in changing}


def compare_results(expected: Leaves, actual: Leaves, tolerance: float) -> tuple[float, str]:
    """The largest error, and the first problem, if there is one."""
    found = {name: _difference(leaf, actual.get(name), tolerance) for name, leaf in expected.items()}
    problem = next((f"{name!r} {problem}." for name, (_, problem) in found.items() if problem), "")
    return max((error for error, _ in found.values()), default=0.0), problem
