"""The reference's results on inputs that differ from a test input by less than the tolerance."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from .._core.arrays import Array, Shape, StoredArray, is_float
from .._core.calls.probes import with_fractions_scaled
from .._core.storage.spool import Spool
from .reference import Reference, ReferenceFailedError
from .tolerances import tolerance_of

_STRENGTHS = (0.01, 0.03, 0.1, 0.3)  # In tolerances. How much a model amplifies them is not known.
_DRAWS = 2
_ROUNDED_DRAWS, _NOISY_DRAWS = 8, 32
_NOISE = 3e-3  # As large as the error of adding up 2,000 terms in float16.
_MOST_KEPT = 512 << 20  # Bytes, in a temporary file. Larger results, such as masks, are computed anew each time.


class _Stored(Sequence[Array]):
    """Reads only the outputs that are asked for."""

    def __init__(self, outputs: Sequence[Array]) -> None:
        spool = Spool()
        self._outputs = [StoredArray.of(array, spool) for array in outputs]

    def __len__(self) -> int:
        return len(self._outputs)

    def __getitem__(self, index: int) -> Array:  # type: ignore[override]
        return self._outputs[index].read()


def perturbed_results(
    reference: Reference, arrays: Sequence[Array], expected: Sequence[Array], tolerance: float
) -> list[Callable[[], Sequence[Array]]]:
    """Each runs only when it is asked for, and is empty if the original fails.

    A perturbation is also tried in reverse, as one of the two moves any close choice towards turning. Where the
    tolerance allows for float16, the last runs round the matmuls to it, each on an input that rounds another way.
    On a GPU, more runs add the error that TensorRT makes by accumulating in float16.
    """

    def run(strength: float, seed: int, compute: Callable[[Sequence[Array]], Sequence[Array]]) -> Sequence[Array]:
        random = np.random.default_rng(seed)

        def factors(shape: Shape) -> Array:
            return 1 + strength * tolerance * random.uniform(-1, 1, shape)

        inputs = [with_fractions_scaled(array, factors) for array in arrays]
        try:
            return _Stored(compute(inputs))
        except ReferenceFailedError:
            return ()

    if reference.is_random or not any(map(is_float, arrays)):
        return []
    runs = functools.cache(run) if sum(array.nbytes for array in expected) <= _MOST_KEPT else run
    draws: list[tuple[float, Callable[[Sequence[Array]], Sequence[Array]]]]
    draws = [(strength, reference.run) for strength in _STRENGTHS for _ in range(_DRAWS)]
    if tolerance >= tolerance_of("float16"):
        rounded = functools.partial(reference.run_rounded, dtype="float16")
        draws += [(_STRENGTHS[-1], rounded)] * _ROUNDED_DRAWS
        if reference.runs_on_gpu:
            draws += [(_STRENGTHS[-1], functools.partial(rounded, noise=_NOISE))] * _NOISY_DRAWS
    return [
        functools.partial(runs, sign * strength, seed, compute)
        for seed, (strength, compute) in enumerate(draws)
        for sign in (1, -1)
    ]
