"""Whether two sets of outputs are the same result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .._arrays import Array, is_float
from .rows import compare_as_rows
from .ties import Ties

FLOOR = 1e-4  # Outputs with a smaller root mean square are judged as if they had this one.
_OUTLIER = 5  # One element may be off by this many tolerances, relative to the largest element.
_NEAR_TIE_SHARE = 0.05


@dataclass(frozen=True)
class Verdict:
    """`error` is the relative L2 error, or for integers the share that differs. `problem` is empty if it passed."""

    error: float
    problem: str = ""
    note: str = ""


def _capped(values: Array, limit: float) -> Array:
    return np.where(np.isfinite(values), values.clip(-limit, limit), values)


def compare_arrays(expected: Array, actual: Array, tolerance: float, outliers: bool = True) -> Verdict:
    if expected.shape != actual.shape:
        return Verdict(math.inf, f"has shape {actual.shape} instead of {expected.shape}")
    if not is_float(expected):
        wrong = np.count_nonzero(expected != actual)
        return Verdict(
            wrong / max(expected.size, 1), f"differs in {wrong} of {expected.size} elements" if wrong else ""
        )
    wide: Any = np.float64 if expected.dtype == np.float64 or expected.size < 1 << 22 else np.float32
    want, got = expected.astype(wide).reshape(-1), actual.astype(wide).reshape(-1)
    # Masks hold the type's most negative number, which would drown every other element.
    huge = float(ml_dtypes.finfo(expected.dtype if expected.dtype != np.float64 else np.float32).max) / 2
    finite = (np.abs(want) < huge) & np.isfinite(got)
    if not finite.all():
        if not np.allclose(
            _capped(got[~finite], 2 * huge), _capped(want[~finite], 2 * huge), tolerance, equal_nan=True
        ):
            return Verdict(math.inf, "has NaN or infinity where the original does not, or the other way round")
        want, got = want[finite], got[finite]
    if not want.size:
        return Verdict(0.0)
    peak = max(float(np.abs(want).max()), FLOOR)
    with np.errstate(over="ignore"):
        difference = np.abs(got / peak - want / peak)
        error = float(np.linalg.norm(difference) / max(np.linalg.norm(want / peak), FLOOR / peak * want.size**0.5))
    if not error <= tolerance:
        return Verdict(error, f"has a relative L2 error of {error:.2g}, above the tolerance of {tolerance:g}")
    if outliers and difference.max() > _OUTLIER * tolerance:
        worst = difference.argmax()
        return Verdict(error, f"has {got[worst]:.6g} in one element where the original has {want[worst]:.6g}")
    return Verdict(error)


def compare_outputs(
    expected: Sequence[Array], actual: Sequence[Array], tolerance: float, outliers: bool, find_ties: Callable[[], Ties]
) -> list[Verdict]:
    """Strict, unless the original made choices that rounding could have turned. Only then is `find_ties` called."""

    def plain(want: Array, got: Array) -> Verdict:
        return compare_arrays(want, got, tolerance, outliers)

    verdicts = list(map(plain, expected, actual))
    if not any(verdict.problem for verdict in verdicts):
        return verdicts
    ties = find_ties()
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        if verdicts[index].problem and want.shape == got.shape and not is_float(want):
            wrong = np.count_nonzero(want != got)
            few = max(1, _NEAR_TIE_SHARE * want.size)
            rounded = ties.rounds and wrong <= few and np.abs(want.astype(np.int64) - got.astype(np.int64)).max() <= 1
            if rounded or wrong <= ties.exact + min(ties.near, few):
                verdicts[index] = Verdict(verdicts[index].error, note="differs only at ties")
    if ties.ranks:
        for index in [index for index, verdict in enumerate(verdicts) if verdict.problem]:
            if verdicts[index].problem and (matched := compare_as_rows(expected, actual, index, ties)):
                again = {member: plain(want, got) for member, (want, got) in matched.pairs.items()}
                if not any(verdict.problem for verdict in again.values()):
                    for member, verdict in again.items():
                        verdicts[member] = Verdict(verdict.error, note=matched.note)
    return verdicts


def compare_draws(draws: Sequence[Array], actual: Array) -> Verdict:
    """For a random output: whether `actual` could be one more of the original's `draws`."""
    note = "is random, so only its distribution was compared"
    if actual.ndim != draws[0].ndim or (len({draw.shape for draw in draws}) == 1 and actual.shape != draws[0].shape):
        return Verdict(math.inf, f"has shape {actual.shape} instead of {draws[0].shape}")
    values = [array.astype(np.float64) for array in (*draws, actual)]
    if not all(array.size and np.isfinite(array).all() for array in values[:-1]):
        return Verdict(0.0, note="is random and not finite, so only its shape was compared")
    if not np.isfinite(values[-1]).all() or not actual.size:
        return Verdict(math.inf, "is empty, NaN or infinite where the original is not")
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
    for name, seen, wanted, room in zip(
        ("mean", "spread", "size", "noise"), table[-1], table[:-1].mean(0), allowed, strict=False
    ):
        if abs(seen - wanted) > room:
            return Verdict(math.inf, f"is random with a {name} of {seen:.3g}, where the original's is {wanted:.3g}")
    return Verdict(0.0, note=note)
