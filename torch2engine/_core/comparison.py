"""Whether two arrays hold the same numbers, to within a tolerance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .arrays import Array, is_float

FLOOR = 1e-4  # Outputs with a smaller root mean square are compared as if they had this one.
_OUTLIER = 5  # One element may be off by this many tolerances, relative to the largest element.


@dataclass(frozen=True)
class Comparison:
    """`error` is the relative L2 error, or for integers the share that differs. `problem` is empty if it passed."""

    error: float
    problem: str = ""
    note: str = ""


def _capped(values: Array, limit: float) -> Array:
    return np.where(np.isfinite(values), values.clip(-limit, limit), values)


def compare_arrays(expected: Array, actual: Array, tolerance: float, outliers: bool = True) -> Comparison:
    if expected.shape != actual.shape:
        return Comparison(math.inf, f"has shape {actual.shape} instead of {expected.shape}")
    if not is_float(expected):
        wrong = np.count_nonzero(expected != actual)
        return Comparison(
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
            return Comparison(math.inf, "has NaN or infinity where the reference does not, or the other way round")
        want, got = want[finite], got[finite]
    if not want.size:
        return Comparison(0.0)
    scale = max(float(np.abs(want).max()), FLOOR)
    with np.errstate(over="ignore"):
        difference = np.abs(got / scale - want / scale)
        error = float(np.linalg.norm(difference) / max(np.linalg.norm(want / scale), FLOOR / scale * want.size**0.5))
    if not error <= tolerance:
        return Comparison(error, f"has a relative L2 error of {error:.2g}, above the tolerance of {tolerance:g}")
    if outliers and difference.max() > _OUTLIER * tolerance:
        worst = difference.argmax()
        return Comparison(error, f"has {got[worst]:.6g} in one element where the reference has {want[worst]:.6g}")
    return Comparison(error)
