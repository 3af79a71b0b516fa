"""The few CUDA driver calls that streams and graphs need, on the primary context that PyTorch uses too.

Capturing through the driver leaves torch's random generators alone, so other threads can go on drawing.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_ulonglong, c_void_p
from typing import Any

from .errors import EnvironmentProblem

_NON_BLOCKING = 1
_NO_TIMING = 2
_RELAXED_CAPTURE = 2
_CAPABILITY = (75, 76)


@functools.cache
def _driver() -> Any:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _call(name: str, *args: Any) -> None:
    if status := getattr(_driver(), name)(*args):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise EnvironmentProblem(f"CUDA failed in {name}: {(text.value or b'').decode()} (error {status}).")


def _get(name: str, kind: Any, *args: Any) -> int:
    result = kind()
    _call(name, byref(result), *args)
    return int(result.value or 0)


def device_count() -> int:
    return _get("cuDeviceGetCount", c_int) if _driver() else 0


def driver_version() -> str | None:
    """The newest CUDA release that the driver serves."""
    if not _driver():
        return None
    number = _get("cuDriverGetVersion", c_int)
    return f"{number // 1000}.{number % 1000 // 10}"


def describe(index: int) -> str:
    device = _get("cuDeviceGet", c_int, index)
    name = ctypes.create_string_buffer(256)
    _call("cuDeviceGetName", name, len(name), device)
    major, minor = (_get("cuDeviceGetAttribute", c_int, part, device) for part in _CAPABILITY)
    return f"{name.value.decode()} (compute capability {major}.{minor})"


@functools.cache
def _primary_context(index: int) -> int:
    return _get("cuDevicePrimaryCtxRetain", c_void_p, _get("cuDeviceGet", c_int, index))


class Device:
    """Makes a GPU's primary context current in this thread for the length of a `with` block."""

    def __init__(self, index: int) -> None:
        self._context = c_void_p(_primary_context(index))

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


class Stream:
    """A private stream, with an event to order it against others."""

    def __init__(self) -> None:
        self.handle = _get("cuStreamCreate", c_void_p, _NON_BLOCKING)
        self._event = c_void_p(_get("cuEventCreate", c_void_p, _NO_TIMING))

    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for the work now on `first`, without blocking the host."""
        _call("cuEventRecord", self._event, c_void_p(first))
        _call("cuStreamWaitEvent", c_void_p(then), self._event, 0)

    def capture(self, enqueue: Callable[[int], bool]) -> CudaGraph | None:
        """What `enqueue` puts on this stream as a graph, or None if it cannot be captured."""
        stream, graph = c_void_p(self.handle), c_void_p()
        _call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
        try:
            enqueued = enqueue(self.handle)
        finally:
            captured = _driver().cuStreamEndCapture(stream, byref(graph)) == 0
        if not captured:
            return None
        try:
            return CudaGraph(_get("cuGraphInstantiateWithFlags", c_void_p, graph, c_ulonglong(0))) if enqueued else None
        finally:
            _call("cuGraphDestroy", graph)

    def close(self) -> None:
        _call("cuEventDestroy_v2", self._event)
        _call("cuStreamDestroy_v2", c_void_p(self.handle))


class CudaGraph:
    def __init__(self, handle: int) -> None:
        self._handle = c_void_p(handle)

    def launch(self, stream: int) -> None:
        _call("cuGraphLaunch", self._handle, c_void_p(stream))

    def close(self) -> None:
        _call("cuGraphExecDestroy", self._handle)


def synchronize(stream: int) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


def is_capturing(stream: int) -> bool:
    status = c_int()
    _call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return bool(status.value)
