"""The few CUDA driver calls that streams and graphs need, on the primary context that PyTorch uses too.

Capturing through the driver leaves torch's random generators alone, so other threads can go on drawing.
Each function of cuda-bindings returns a tuple: the status, then any results. Streams are passed as plain integers.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ...errors import EnvironmentProblem, brief

_LONGEST_NAME = 256


@functools.cache
def _driver() -> Any:
    """The initialized `cuda.bindings.driver`, or None if there is no driver or no GPU."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError, OSError) as error:  # The package is missing, or cannot load the driver.
        if not _has_gpu():
            return None
        raise EnvironmentProblem(
            f"This machine has an NVIDIA GPU, but cuda-bindings is missing or cannot use it ({brief(error)}). "
            "Run: pip install cuda-bindings"
        ) from error
    return None if status else driver


def _has_gpu() -> bool:
    """Asks the driver without cuda-bindings, so that a missing package does not pass for a missing GPU."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def _call(name: str, *args: Any) -> Any:
    """Calls a driver function, raises if it failed, and returns its last result."""
    returned = getattr(_driver(), name)(*args)
    if returned[0]:
        _fail(name, returned[0])
    return returned[-1]


def _fail(name: str, status: Any) -> NoReturn:
    unknown, text = _driver().cuGetErrorString(status)
    raise EnvironmentProblem(f"CUDA failed in {name}: {'unknown' if unknown else text.decode()} (error {int(status)}).")


def device_count() -> int:
    return _call("cuDeviceGetCount") if _driver() else 0


def driver_version() -> str | None:
    """The newest CUDA release that the driver serves."""
    if not _driver():
        return None
    number = _call("cuDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def describe(index: int) -> str:
    device, attributes = _call("cuDeviceGet", index), _driver().CUdevice_attribute
    name = _call("cuDeviceGetName", _LONGEST_NAME, device).partition(b"\0")[0]
    major = _call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = _call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return f"{name.decode()} (compute capability {major}.{minor})"


@functools.cache
def _primary_context(index: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


class Device:
    """Makes a GPU's primary context current in this thread for the length of a `with` block."""

    def __init__(self, index: int) -> None:
        self._context = _primary_context(index)
        self._push, self._pop = _driver().cuCtxPushCurrent, _driver().cuCtxPopCurrent

    def owns(self, address: int) -> bool:
        """Whether this context may use the memory. That from CUDA's own pools belongs to no context."""
        attribute = _driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        status, context = _driver().cuPointerGetAttribute(attribute, int(address))
        return not status and int(context) in (0, int(self._context))

    def __enter__(self) -> None:
        if status := self._push(self._context)[0]:
            _fail("cuCtxPushCurrent", status)

    def __exit__(self, *_: object) -> None:
        if status := self._pop()[0]:
            _fail("cuCtxPopCurrent", status)


class Stream:
    """A private stream, with an event to order it against others."""

    def __init__(self) -> None:
        self.handle = int(_call("cuStreamCreate", int(_driver().CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self._event = _call("cuEventCreate", int(_driver().CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for the work now on `first`, without blocking the host."""
        _call("cuEventRecord", self._event, first)
        _call("cuStreamWaitEvent", then, self._event, 0)

    def capture(self, enqueue: Callable[[int], bool]) -> CudaGraph | None:
        """What `enqueue` puts on this stream as a graph, or None if it cannot be captured."""
        _call("cuStreamBeginCapture", self.handle, _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            enqueued = enqueue(self.handle)
        finally:
            failed, graph = _driver().cuStreamEndCapture(self.handle)
        if failed:
            return None
        try:
            return CudaGraph(graph) if enqueued else None
        finally:
            _call("cuGraphDestroy", graph)

    def close(self) -> None:
        _call("cuEventDestroy", self._event)
        _call("cuStreamDestroy", self.handle)


class Readback:
    """Copies one int32 to pinned host memory. It has a stream of its own, so that later work need not wait for it."""

    def __init__(self) -> None:
        self._stream = Stream()
        self._host = int(_call("cuMemAllocHost", ctypes.sizeof(ctypes.c_int32)))
        self._value = ctypes.c_int32.from_address(self._host)

    def start(self, address: int, after: int) -> None:
        """The copy follows the work that is now on the stream `after`."""
        self._stream.order(after, self._stream.handle)
        _call("cuMemcpyDtoHAsync", self._host, address, ctypes.sizeof(self._value), self._stream.handle)

    def result(self) -> int:
        synchronize(self._stream.handle)
        return self._value.value

    def close(self) -> None:
        synchronize(self._stream.handle)
        _call("cuMemFreeHost", self._host)
        self._stream.close()


class CudaGraph:
    """One that `is_self_contained` has every address in its kernels' arguments, and reads nothing from the host."""

    def __init__(self, captured: Any) -> None:
        kinds = _driver().CUgraphNodeType
        plain = (kinds.CU_GRAPH_NODE_TYPE_KERNEL, kinds.CU_GRAPH_NODE_TYPE_MEMSET, kinds.CU_GRAPH_NODE_TYPE_EMPTY)
        self.is_self_contained = all(_call("cuGraphNodeGetType", node) in plain for node in _nodes(captured))
        self._handle = _call("cuGraphInstantiate", captured, 0)
        self._launch = _driver().cuGraphLaunch

    def launch(self, stream: int) -> None:
        if status := self._launch(self._handle, stream)[0]:
            _fail("cuGraphLaunch", status)

    def close(self) -> None:
        _call("cuGraphExecDestroy", self._handle)


def _nodes(graph: Any) -> list[Any]:
    count = _call("cuGraphGetNodes", graph, 0)
    status, nodes, _ = _driver().cuGraphGetNodes(graph, count)
    if status:
        _fail("cuGraphGetNodes", status)
    return nodes


class Kernel:
    """A function in PTX, which the driver compiles for the current device. Its parameters are 64-bit integers."""

    def __init__(self, source: str, name: str) -> None:
        module = _call("cuModuleLoadData", source.encode() + b"\0")
        self._function = _call("cuModuleGetFunction", module, name.encode())

    def launch(self, blocks: int, threads: int, stream: int, *arguments: int) -> None:
        parameters = arguments, (ctypes.c_ulonglong,) * len(arguments)
        _call("cuLaunchKernel", self._function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, 0)


def fill(address: int, size: int, byte: int, stream: int) -> None:
    _call("cuMemsetD8Async", address, byte, size, stream)


def copy(target: int, source: int, size: int, stream: int) -> None:
    _call("cuMemcpyDtoDAsync", target, source, size, stream)


def synchronize(stream: int) -> None:
    _call("cuStreamSynchronize", stream)


def is_capturing(stream: int) -> bool:
    status, capture = _driver().cuStreamIsCapturing(stream)  # On the path of every call, so without `_call`.
    if status:
        _fail("cuStreamIsCapturing", status)
    return bool(capture)
