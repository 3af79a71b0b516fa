"""The few CUDA driver calls that streams and graphs need, on the primary context that PyTorch uses too.

Capturing through the driver leaves torch's random generators alone, so other threads can go on drawing.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_ulonglong, c_void_p
from typing import Any, NoReturn

from ...errors import EnvironmentProblem

_NON_BLOCKING = 1
_NO_TIMING = 2
_RELAXED_CAPTURE = 2
_POINTER_CONTEXT = 1
_CAPABILITY = (75, 76)
_PLAIN_NODES = (0, 2, 5)  # Kernels, memsets and empty nodes.


@functools.cache
def _driver() -> Any:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _call(name: str, *args: Any) -> None:
    if status := getattr(_driver(), name)(*args):
        _fail(name, status)


def _fail(name: str, status: int) -> NoReturn:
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
        self._push, self._pop, self._popped = _driver().cuCtxPushCurrent_v2, _driver().cuCtxPopCurrent_v2, c_void_p()

    def owns(self, address: int) -> bool:
        """Whether this context may use the memory. That from CUDA's own pools belongs to no context."""
        context = c_void_p()
        known = _driver().cuPointerGetAttribute(byref(context), _POINTER_CONTEXT, c_ulonglong(address)) == 0
        return known and context.value in (None, self._context.value)

    def __enter__(self) -> None:
        if status := self._push(self._context):
            _fail("cuCtxPushCurrent", status)

    def __exit__(self, *_: object) -> None:
        if status := self._pop(byref(self._popped)):
            _fail("cuCtxPopCurrent", status)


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
            return CudaGraph(graph) if enqueued else None
        finally:
            _call("cuGraphDestroy", graph)

    def close(self) -> None:
        _call("cuEventDestroy_v2", self._event)
        _call("cuStreamDestroy_v2", c_void_p(self.handle))


class CudaGraph:
    """One that `is_self_contained` has every address in its kernels' arguments, and reads nothing from the host."""

    def __init__(self, captured: c_void_p) -> None:
        count = c_size_t()
        _call("cuGraphGetNodes", captured, None, byref(count))
        nodes = (c_void_p * count.value)()
        if nodes:
            _call("cuGraphGetNodes", captured, nodes, byref(count))
        self.is_self_contained = all(_node_type(node) in _PLAIN_NODES for node in nodes)
        self._handle = c_void_p(_get("cuGraphInstantiateWithFlags", c_void_p, captured, c_ulonglong(0)))
        self._launch = _driver().cuGraphLaunch

    def launch(self, stream: int) -> None:
        if status := self._launch(self._handle, c_void_p(stream)):
            _fail("cuGraphLaunch", status)

    def close(self) -> None:
        _call("cuGraphExecDestroy", self._handle)


def _node_type(node: int | None) -> int:
    kind = c_int()
    _call("cuGraphNodeGetType", c_void_p(node), byref(kind))
    return kind.value


class Kernel:
    """A function in PTX, which the driver compiles for the current device. Its parameters are 64-bit integers."""

    def __init__(self, source: str, name: str) -> None:
        module = c_void_p(_get("cuModuleLoadData", c_void_p, source.encode()))
        self._function = c_void_p(_get("cuModuleGetFunction", c_void_p, module, name.encode()))

    def launch(self, blocks: int, threads: int, stream: int, *arguments: int) -> None:
        values = (c_ulonglong * len(arguments))(*arguments)
        pointers = (c_void_p * len(arguments))(*(ctypes.addressof(values) + 8 * n for n in range(len(arguments))))
        _call("cuLaunchKernel", self._function, blocks, 1, 1, threads, 1, 1, 0, c_void_p(stream), pointers, None)


def fill(address: int, size: int, byte: int, stream: int) -> None:
    _call("cuMemsetD8Async", c_ulonglong(address), c_ubyte(byte), c_size_t(size), c_void_p(stream))


def synchronize(stream: int) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


def is_capturing(stream: int) -> bool:
    status = c_int()
    _call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return bool(status.value)
