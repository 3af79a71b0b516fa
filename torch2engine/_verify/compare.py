"""Whether two sets of outputs are the same result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from .._core.arrays import Array, Shape, is_float
from .._core.comparison import OUTLIER, Comparison, column_scales, compare_arrays
from .reordering import in_the_order_of
from .rows import compare_as_rows
from .ties import Ranking, Threshold, Ties, within

_NEAR_TIE_SHARE = 0.05
_MOST_REPLAYS = 16  # For one output.
_REORDERED = "matches the original once that takes tied scores in the same order"


def compare_outputs(
    expected: Sequence[Array], actual: Sequence[Array], tolerance: float, outliers: bool, find_ties: Callable[[], Ties]
) -> list[Comparison]:
    """Strict, unless the original made choices that rounding could have turned. Only then is `find_ties` called."""
    return compare_each(expected, actual, [tolerance] * len(expected), lambda _: find_ties(), outliers)


def compare_each(
    expected: Sequence[Array],
    actual: Sequence[Array],
    tolerances: Sequence[float],
    find_ties: Callable[[float], Ties],
    outliers: bool = True,
) -> list[Comparison]:
    """Like `compare_outputs`, with a tolerance for each output. `find_ties` gets the largest of those that fail."""
    comparisons = [compare_arrays(*each, outliers) for each in zip(expected, actual, tolerances, strict=True)]
    if not (failing := [index for index, comparison in enumerate(comparisons) if comparison.problem]):
        return comparisons
    ties = find_ties(max(tolerances[index] for index in failing))
    ruled_out = {
        index
        for index in failing
        if any(isinstance(each, Ranking) and each.rules_out(expected[index], actual[index]) for each in ties.of(index))
    }
    tried: set[object] = set()
    for index in failing:
        if comparisons[index].problem and (matched := compare_as_rows(expected, actual, index, ties, tried)):
            again = {n: compare_arrays(*pair, tolerances[n], outliers) for n, pair in matched.pairs.items()}
            if not any(comparison.problem for comparison in again.values()):
                for member in again.keys() - ruled_out:
                    comparisons[member] = Comparison(again[member].error, note=matched.note)
    for index in set(failing) - ruled_out:
        if comparisons[index].problem and _differs_only_at_ties(expected, actual, index, ties):
            comparisons[index] = Comparison(comparisons[index].error, note="differs only at ties")
    if any(comparisons[index].problem for index in failing):
        for outputs in in_the_order_of(actual, expected, failing, ties):
            again = {n: compare_arrays(outputs[n], actual[n], tolerances[n], outliers) for n in range(len(expected))}
            if not any(comparison.problem for comparison in again.values()):
                return [Comparison(each.error, note=_REORDERED * (n in failing)) for n, each in again.items()]
    return comparisons


def _differs_only_at_ties(expected: Sequence[Array], actual: Sequence[Array], index: int, ties: Ties) -> bool:
    """Whether the original itself gives each integer that differs, once a tie behind that output is turned."""
    want, got, choices = expected[index], actual[index], ties.of(index)
    if want.shape != got.shape or is_float(want):
        return False
    wrong, few = np.asarray(want != got), max(1, _NEAR_TIE_SHARE * want.size)
    if wrong.sum() > sum(each.exact for each in choices) + min(sum(each.near for each in choices), few):
        return False
    turns = ((choice, result) for choice in reversed(choices) for result in choice.alternatives(got))
    for choice, result in itertools.islice(turns, _MOST_REPLAYS):
        if not (outputs := ties.replay(choice.key, result)) or (turned := outputs[index]).shape != want.shape:
            continue
        if isinstance(choice, Threshold) and want.size < result.size:  # A count, and only some ties may have turned.
            explained = (np.minimum(want, turned) <= got) & (got <= np.maximum(want, turned))
        else:
            explained = (turned == got) & _floats_agree(outputs, expected, actual, want.shape, ties.tolerance)
        if not (wrong := wrong & ~explained).any():
            return True
    return False


def _floats_agree(
    turned: Sequence[Array], expected: Sequence[Array], actual: Sequence[Array], shape: Shape, tolerance: float
) -> Array:
    """False for the rows where a turned tie changes a float output, and `actual` still has the old values.

    So a label cannot move to another row without its box.
    """
    agree = np.ones(shape, bool)
    for new, old, got in zip(turned, expected, actual, strict=True):
        if is_float(old) and old.size and old.shape[: len(shape)] == shape and new.shape == old.shape == got.shape:
            margin = OUTLIER * tolerance * column_scales(old)
            new, old, got = (array.astype(np.float64) for array in (new, old, got))
            stayed = within(got, old, margin) & ~within(new, old, 2 * margin)
            agree &= ~stayed.reshape(*shape, -1).any(-1)
    return agree


def compare_draws(draws: Sequence[Array], actual: Array) -> Comparison:
    """For a random output: whether `actual` could be one more of the original's `draws`."""
    note = "is random, so only its distribution was compared"
    if actual.ndim != draws[0].ndim or (len({draw.shape for draw in draws}) == 1 and actual.shape != draws[0].shape):
        return Comparison(math.inf, f"has shape {actual.shape} instead of {draws[0].shape}")
    values = [array.astype(np.float64) for array in (*draws, actual)]
    if not all(array.size and np.isfinite(array).all() for array in values[:-1]):
        return Comparison(0.0, note="is random and not finite, so only its shape was compared")
    if not np.isfinite(values[-1]).all() or not actual.size:
        return Comparison(math.inf, "is empty, NaN or infinite where the original is not")
    features = [[array.mean(), array.std(), array.size] for array in values]
    if len({array.shape for array in values}) == 1:
        # Each one's distance from the mean of the other draws tells a wrong signal from other noise.
        total = np.sum(values[:-1], axis=0)
        centres = [(total - array) / (len(draws) - 1) for array in values[:-1]] + [total / len(draws)]
        for row, array, centre in zip(features, values, centres, strict=True):
            row.append(np.sqrt(np.mean((array - centre) ** 2)))
    table = np.array(features)
    spread = np.ptp(table[:-1], axis=0)
    noise = table[:-1, -1 if table.shape[1] == 4 else 1].mean() * (0.15 + 4 / actual.size**0.5)
    allowed = 3 * spread + np.array([noise, noise, 0.25 * actual.size, noise])[: table.shape[1]]
    for name, seen, wanted, capacity in zip(
        ("mean", "spread", "size", "noise"), table[-1], table[:-1].mean(0), allowed, strict=False
    ):
        if abs(seen - wanted) > capacity:
            return Comparison(math.inf, f"is random with a {name} of {seen:.3g}, where the original's is {wanted:.3g}")
    return Comparison(0.0, note=note)
