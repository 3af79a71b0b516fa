"""Whether two arrays hold the same numbers, to within a tolerance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .arrays import Array, is_float

FLOOR = 1e-4  # Outputs with a smaller root mean square are compared as if they had this one.
OUTLIER = 5  # One element may be off by this many tolerances, relative to the largest element.
_LEAST_MASK = 1e3
_MOST_COLUMNS, _MANY_ROWS = 16, 16
_GAP = 16  # Values that differ in size by this factor are taken for different quantities.


@dataclass(frozen=True)
class Comparison:
    """`error` is the relative L2 error, or for integers the share that differs. `problem` is empty if it passed."""

    error: float
    problem: str = ""
    note: str = ""


def _widened(array: Array) -> Array:
    wide: Any = np.float64 if array.dtype == np.float64 or array.size < 1 << 22 else np.float32
    return array.astype(wide)


def _huge(array: Array) -> float:
    """Half of the type's largest number. Masks that hold the largest may overflow to infinity, or be clamped."""
    return float(ml_dtypes.finfo(array.dtype if array.dtype != np.float64 else np.float32).max) / 2


def _mask_constants(values: Array, finite: Array) -> Array:
    """Where the values are constants such as -1e4: negative or a power of ten, and far larger than all the others."""
    sizes = np.abs(values)
    large = finite & (sizes >= _LEAST_MASK)
    if large.any():
        apart = _GAP * sizes.max(where=finite & ~large, initial=0) < sizes[large].min()
        powers = np.log10(values[large & (values > 0)])
        if not apart or (np.abs(powers - powers.round()) > 2e-3).any():  # In bfloat16, 1e4 is 9984.
            return np.zeros_like(large)
    return large


def ordinary_values(array: Array) -> Array:
    """The finite values of a float array, without its mask constants."""
    values = _widened(array).reshape(-1)
    finite = np.abs(values) < _huge(array)
    return values[finite & ~_mask_constants(values, finite)]


def column_scales(array: Array) -> Array:
    """For each column of a float array's last axis, the size that an error in one element is measured against."""
    values = _widened(array).reshape(-1)
    finite = np.abs(values) < _huge(array)
    scales = _column_scales(np.where(finite & ~_mask_constants(values, finite), values, 0), array.shape)
    return np.broadcast_to(scales, array.shape[-1:] or (1,))


def _column_scales(values: Array, shape: tuple[int, ...]) -> Array:
    """The largest element. A far smaller column of a short last axis, such as scores beside boxes, has its own.

    A logit or a coordinate that happens to be near zero is no more exact than the others. So no column's own scale is
    below 1, and among few rows only a column that could hold probabilities has one.
    """
    sizes = np.abs(values)
    peak = sizes.max(initial=0)
    if peak <= _GAP or not shape or shape[-1] > _MOST_COLUMNS:
        return np.array([peak])
    own = np.maximum(sizes.reshape(-1, shape[-1]).max(0), 1)
    return np.where((_GAP * own < peak) & ((own == 1) | (sizes.size >= _MANY_ROWS * shape[-1])), own, peak)


def _capped(values: Array, limit: float) -> Array:
    return np.where(np.isfinite(values), values.clip(-limit, limit), values)


def compare_arrays(expected: Array, actual: Array, tolerance: float, outliers: bool = True) -> Comparison:
    """Integers must be equal. Floats must be close in the L2 norm and, with `outliers`, in each element."""
    if expected.shape != actual.shape:
        return Comparison(math.inf, f"has shape {actual.shape} instead of {expected.shape}")
    if not is_float(expected):
        wrong = np.count_nonzero(expected != actual)
        return Comparison(
            wrong / max(expected.size, 1), f"differs in {wrong} of {expected.size} elements" if wrong else ""
        )
    want = _widened(expected).reshape(-1)
    got, huge = actual.astype(want.dtype).reshape(-1), _huge(expected)
    finite = (np.abs(want) < huge) & np.isfinite(got)
    others = [_capped(side[~finite], 2 * huge) for side in (got, want)]
    if not np.allclose(others[0], others[1], min(tolerance, 1), equal_nan=True):
        return Comparison(math.inf, "has NaN or infinity where the reference does not, or the other way round")
    # Mask constants are compared apart, as they would drown every other element.
    masks = _mask_constants(want, finite)
    found = [_compare_part(want, got, part, expected.shape, tolerance, outliers) for part in (finite & ~masks, masks)]
    return max(found, key=lambda comparison: (bool(comparison.problem), comparison.error))


def _compare_part(
    want: Array, got: Array, part: Array, shape: tuple[int, ...], tolerance: float, outliers: bool
) -> Comparison:
    if not (count := np.count_nonzero(part)):
        return Comparison(0.0)
    if count < part.size:
        want, got = np.where(part, want, 0), np.where(part, got, 0)
    scales = np.maximum(_column_scales(want, shape), FLOOR)
    scale = float(scales.max())
    with np.errstate(over="ignore"):
        difference = np.abs(got / scale - want / scale)
        error = float(np.linalg.norm(difference) / max(np.linalg.norm(want / scale), FLOOR / scale * count**0.5))
    if not error <= tolerance:
        return Comparison(error, f"has a relative L2 error of {error:.2g}, above the tolerance of {tolerance:g}")
    if outliers and (relative := difference.reshape(-1, len(scales)) * (scale / scales)).max() > OUTLIER * tolerance:
        worst = relative.argmax()
        return Comparison(error, f"has {got[worst]:.6g} in one element where the reference has {want[worst]:.6g}")
    return Comparison(error)
