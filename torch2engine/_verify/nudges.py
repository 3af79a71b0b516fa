"""The original's results on inputs that differ from a trial's by less than the tolerance."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from .._arrays import Array, is_float
from .original import Original, OriginalFailedError

_STRENGTHS = (0.01, 0.03, 0.1, 0.3)  # In tolerances. How much a model amplifies them is not known.
_DRAWS = 2


def nudged_results(
    original: Original, arrays: Sequence[Array], tolerance: float
) -> list[Callable[[], Sequence[Array]]]:
    """Each runs when it is first asked for, and is empty if the original fails.

    A nudge is also tried in reverse, as one of the two moves any close choice towards turning.
    """

    def run(strength: float, seed: int) -> Sequence[Array]:
        random = np.random.default_rng(seed)
        try:
            return original.run([_nudged(array, strength * tolerance, random) for array in arrays])
        except OriginalFailedError:
            return ()

    if original.is_random or not any(map(is_float, arrays)):
        return []
    return [
        functools.cache(functools.partial(run, sign * strength, seed))
        for seed, (strength, _) in enumerate(itertools.product(_STRENGTHS, range(_DRAWS)))
        for sign in (1, -1)
    ]


def _nudged(array: Array, strength: float, random: np.random.Generator) -> Array:
    """Whole numbers may be masks or sizes, and stay."""
    if not is_float(array):
        return array
    values = array.astype(np.float64)
    moved = values * (1 + strength * random.uniform(-1, 1, array.shape))
    return np.where(values == np.round(values), values, moved).astype(array.dtype)
