"""Keeping a few replayed steps for later calls, as capturing a CUDA graph takes far longer than a step."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from ..._runtime.pytorch.replay import Replay
from ...runtime import EngineModule

_MOST_IDLE = 4


class _Replayed(Protocol):
    replay: Replay


_Steps = TypeVar("_Steps", bound=_Replayed)


class Pool(Generic[_Steps]):
    """Each borrower has its own, so threads share none."""

    def __init__(self) -> None:
        self._idle: list[tuple[object, _Steps]] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def lending(self, module: EngineModule, tensors: Sequence[Tensor], make: Callable[[], _Steps]) -> Iterator[_Steps]:
        """One for this engine and these shapes. At the end it waits, and raises `InputError` if a guard has tripped."""
        key = module._executors[0], [each.shape for each in tensors]
        with self._lock:
            place = next((place for place, (other, _) in enumerate(self._idle) if other == key), None)
            steps = None if place is None else self._idle.pop(place)[1]
        steps = steps or make()
        try:
            yield steps
            steps.replay.finish()
        except BaseException:
            steps.replay.close()
            raise
        with self._lock:
            self._idle.insert(0, (key, steps))
            while len(self._idle) > _MOST_IDLE:
                self._idle.pop()[1].replay.close()
