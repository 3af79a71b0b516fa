"""Reading a call's guards after the call has returned, so that the host need not wait for the GPU."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence

from .._core.arrays import Shape
from .._core.calls.spec import EngineSpec
from .._core.gpu import cuda


class Readbacks:
    """The readbacks of one engine. Each serves one call at a time. Callers have the device current."""

    def __init__(self, device: cuda.Device, engine_spec: EngineSpec) -> None:
        self.device, self.engine_spec = device, engine_spec
        self.free: deque[cuda.Readback] = deque()

    def take(self) -> cuda.Readback:
        try:
            return self.free.pop()
        except IndexError:
            return cuda.Readback()

    def close(self) -> None:
        while self.free:
            self.free.pop().close()


class PendingGuards:
    """The guards of one call that may still be running. `owners` live for as long as this does."""

    def __init__(self, readbacks: Readbacks, readback: cuda.Readback, shapes: Sequence[Shape], *owners: object) -> None:
        self._readbacks, self._readback, self._shapes, self._owners = readbacks, readback, shapes, owners

    def wait(self, is_earlier: bool = False) -> None:
        """Waits for the call, and raises `OutOfRange` if a guard tripped. `is_earlier` is for the message."""
        with self._readbacks.device:
            number = self._readback.result()
        self._readbacks.engine_spec.raise_if_failed(number, self._shapes, is_earlier)

    def __del__(self) -> None:
        self._readbacks.free.append(self._readback)


class LastCall(threading.local):
    """Holds the pending guards of each thread's last call."""

    guards: PendingGuards | None = None

    def replace(self, guards: PendingGuards | None) -> None:
        """Waits for the last call, and then remembers the next. After an error, it remembers neither."""
        earlier, self.guards = self.guards, None
        if earlier is not None:
            earlier.wait(is_earlier=True)
        self.guards = guards

    def __deepcopy__(self, memo: object) -> LastCall:
        return LastCall()
