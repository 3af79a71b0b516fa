"""Deciding whether a result for one test input is right, allowing for ties, randomness and the original's rounding."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._core.arrays import Array
from .._core.calls.spec import EngineSpec
from .._core.comparison import Comparison, compare_arrays
from .compare import compare_draws, compare_each
from .findings import MismatchError, TestInput
from .perturbed import perturbed_results
from .reference import Reference, ReferenceFailedError
from .ties import Ties

Accept = Callable[[Sequence[Array], Sequence[Array]], bool]

_DRAWS = 6
_OWN_ROUNDING = 3  # Tolerances. The most by which an engine may differ from a 16-bit original.
_IN_FLOAT32 = "was compared with the original in float32, as the original's own rounding is too coarse"


@dataclass
class Judge:
    """Serves all of an engine's runs on one test input, so that the original's ties and draws are found once.

    `accept` is the user's own test. `has_default_tolerance` is false where the user has set one.
    """

    reference: Reference
    test_input: TestInput
    engine_spec: EngineSpec
    tolerances: Sequence[float]
    accept: Accept | None
    has_default_tolerance: bool
    _ties: dict[float, Ties] = field(default_factory=dict, init=False)

    def compare(self, actual: Sequence[Array]) -> list[Comparison]:
        """Raises `MismatchError` unless every output is right."""
        expected, tolerances = self.test_input.expected, self.tolerances
        found: list[Ties] = []

        def ties_at(tolerance: float) -> Ties:
            found.append(self._find_ties(tolerance))
            return found[0]

        comparisons = compare_each(expected, actual, tolerances, ties_at)
        if self.accept is not None:
            if not self.accept(expected, actual):
                raise self._mismatch("the verify function returned False.", comparisons, actual)
            return [
                Comparison(v.error if math.isfinite(v.error) else 0.0, note="was accepted by the verify function")
                for v in comparisons
            ]
        if self.reference.is_random and any(comparison.problem for comparison in comparisons):
            for index, own in enumerate(zip(*self._draws, strict=True)):
                varies = (compare_arrays(own[0], draw, tolerances[index] / 4).problem for draw in own)
                if comparisons[index].problem and any(varies):
                    comparisons[index] = compare_draws(own, actual[index])
        if self.has_default_tolerance:
            comparisons = self._excusing_own_rounding(actual, comparisons)
        if wrong := [index for index, comparison in enumerate(comparisons) if comparison.problem]:
            problem = f"{self.engine_spec.outputs[wrong[0]].name!r} {comparisons[wrong[0]].problem}."
            mismatch = self._mismatch(problem, comparisons, actual)
            mismatch.is_behind_ties = all(any(each.is_close for each in found[0].of(index)) for index in wrong)
            raise mismatch
        return comparisons

    def _find_ties(self, tolerance: float) -> Ties:
        if tolerance not in self._ties:
            reference, arrays = self.reference, self.test_input.arrays
            if self.accept is not None:
                self._ties[tolerance] = reference.ties(arrays, tolerance)
            else:
                nearby = perturbed_results(reference, arrays, self.test_input.expected, tolerance)
                self._ties[tolerance] = replace(reference.ties(arrays, tolerance), nearby=nearby)
        return self._ties[tolerance]

    @functools.cached_property
    def _draws(self) -> list[Sequence[Array]]:
        return [self.test_input.expected, *(self.reference.run(self.test_input.arrays) for _ in range(_DRAWS - 1))]

    @functools.cached_property
    def _in_float32(self) -> Sequence[Array] | None:
        try:
            return self.reference.run_in_float32(self.test_input.arrays)
        except ReferenceFailedError:
            return None

    def _excusing_own_rounding(self, actual: Sequence[Array], found: list[Comparison]) -> list[Comparison]:
        """A 16-bit original has an error of its own. So a near miss is compared with its result in float32 too."""
        tolerances, failed = self.tolerances, [index for index, comparison in enumerate(found) if comparison.problem]
        is_near = all(tolerances[index] < found[index].error <= _OWN_ROUNDING * tolerances[index] for index in failed)
        if not failed or not is_near or (exact := self._in_float32) is None:
            return found
        again = {index: compare_arrays(exact[index], actual[index], tolerances[index]) for index in failed}
        if any(comparison.problem for comparison in again.values()):
            return found
        self.reference.is_too_coarse = True
        return [replace(again[n], note=_IN_FLOAT32) if n in again else each for n, each in enumerate(found)]

    def _mismatch(self, problem: str, comparisons: Sequence[Comparison], actual: Sequence[Array]) -> MismatchError:
        mismatch = MismatchError(self.test_input, problem, self.tolerances)
        each = list(zip(comparisons, self.tolerances, strict=True))
        failed = (tolerance for comparison, tolerance in each if comparison.problem)
        mismatch.tolerance = next(failed, mismatch.tolerance)
        mismatch.error = max(comparison.error * (mismatch.tolerance / tolerance) for comparison, tolerance in each)
        pairs = zip(self.test_input.expected, actual, strict=True)
        mismatch.overflowed = any(
            np.isfinite(want).sum() > np.isfinite(got).sum() for want, got in pairs if want.shape == got.shape
        )
        return mismatch
