"""Whether two sets of outputs are the same result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from .._core.arrays import Array, is_float
from .._core.comparison import Comparison, compare_arrays
from .rows import compare_as_rows
from .ties import Ties

_NEAR_TIE_SHARE = 0.05


def compare_outputs(
    expected: Sequence[Array], actual: Sequence[Array], tolerance: float, outliers: bool, find_ties: Callable[[], Ties]
) -> list[Comparison]:
    """Strict, unless the original made choices that rounding could have turned. Only then is `find_ties` called."""

    def plain(want: Array, got: Array) -> Comparison:
        return compare_arrays(want, got, tolerance, outliers)

    comparisons = list(map(plain, expected, actual))
    if not any(comparison.problem for comparison in comparisons):
        return comparisons
    ties = find_ties()
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        if comparisons[index].problem and want.shape == got.shape and not is_float(want):
            wrong = np.count_nonzero(want != got)
            few = max(1, _NEAR_TIE_SHARE * want.size)
            rounded = ties.rounds and wrong <= few and np.abs(want.astype(np.int64) - got.astype(np.int64)).max() <= 1
            if rounded or wrong <= ties.exact + min(ties.near, few):
                comparisons[index] = Comparison(comparisons[index].error, note="differs only at ties")
    if ties.ranks:
        for index in [index for index, comparison in enumerate(comparisons) if comparison.problem]:
            if comparisons[index].problem and (matched := compare_as_rows(expected, actual, index, ties)):
                again = {member: plain(want, got) for member, (want, got) in matched.pairs.items()}
                if not any(comparison.problem for comparison in again.values()):
                    for member, comparison in again.items():
                        comparisons[member] = Comparison(comparison.error, note=matched.note)
    return comparisons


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
