"""Probing an engine at more sizes, for as long as a share of the conversion's time allows.

TensorRT picks its kernels by the shape, and some have been wrong at just a few sizes in a range.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence

from .._core.calls.probes import Sizes, scattered_sizes
from .._core.calls.spec import EngineSpec

_SHARE = 0.1
_MOST = 32  # The kernels for each stay in memory, and in the saved file.


class MoreSizes:
    """Serves all attempts on one model, so that together they keep to the share. The time counts from its creation."""

    def __init__(self, timer: Callable[[], float] = time.perf_counter) -> None:
        self.timer = timer
        self._start, self._spent = timer(), 0.0
        self._unsettled: list[Sizes] = []

    def sizes(self, engine_spec: EngineSpec, done: Sequence[Sizes], cost: float) -> Iterator[Sizes]:
        """Sizes that are not `done`, while the next is expected to fit in the time. A probe has taken `cost` seconds.

        The caller asks for the next once a size has passed. One that did not pass comes first in each later attempt,
        whatever the time, so that no retry passes by stopping short of it.
        """
        yield from (sizes for sizes in self._unsettled if _admits(engine_spec, sizes))
        fresh = scattered_sizes(engine_spec.profiles, [*done, *self._unsettled])
        for count, sizes in enumerate(itertools.islice((s for s in fresh if _admits(engine_spec, s)), _MOST), 1):
            begun = self.timer()
            if self._spent + cost > _SHARE * (begun - self._start - self._spent):
                return
            self._unsettled.append(sizes)
            yield sizes
            self._unsettled.pop()
            taken = self.timer() - begun
            self._spent += taken
            cost += (taken - cost) / (count + 1)


def _admits(engine_spec: EngineSpec, sizes: Sizes) -> bool:
    inside = any(
        profile.keys() == sizes.keys() and all(low <= sizes[axis] <= high for axis, (low, _, high) in profile.items())
        for profile in engine_spec.profiles
    )
    return inside and all(condition.holds(sizes) for condition in engine_spec.conditions)
