"""Memory and streams from pycuda, on the primary context. Tensors are `GPUArray`s, and inputs NumPy arrays too."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._core.arrays import Array, Shape, numpy_dtype
from .._core.gpu import cuda
from ..errors import EnvironmentProblem, InputError, brief
from .memory import ALIGNMENT, Tensor

try:
    from pycuda import driver, tools
    from pycuda.gpuarray import GPUArray
except ImportError as error:
    raise EnvironmentProblem(
        f'load_numpy needs pycuda on a GPU ({brief(error)}). Run: pip install "torch2engine[pycuda]"'
    ) from error


@functools.cache
def _primary_context(index: int) -> Any:
    driver.init()
    return driver.Device(index).retain_primary_context()


class _Slot:
    """One call's stream and memory pools. The stream is ordered with the default one, which pycuda itself uses."""

    def __init__(self) -> None:
        self.stream = driver.Stream()
        self.on_device = tools.DeviceMemoryPool()
        self.pinned = tools.PageLockedMemoryPool()
        self.in_flight: list[Array] = []


class PycudaMemory:
    """All other methods work only inside `call()`."""

    def __init__(self, index: int) -> None:
        self._context = _primary_context(index)
        self._device = cuda.Device(index)
        self._free: queue.LifoQueue[_Slot] = queue.LifoQueue()
        self._local = threading.local()
        self._random = np.random.default_rng()

    @contextmanager
    def call(self) -> Iterator[None]:
        """Lends this thread a stream, and waits for it at the end."""
        self._context.push()
        try:
            try:
                slot = self._free.get_nowait()
            except queue.Empty:
                slot = _Slot()
            self._local.slot = slot
            try:
                yield
            finally:
                del self._local.slot
                slot.stream.synchronize()
                slot.in_flight.clear()
                self._free.put(slot)
        except driver.MemoryError as error:
            raise EnvironmentProblem(
                "The GPU ran out of memory. Free some, or convert with a smaller profile. The module still works."
            ) from error
        finally:
            self._context.pop()

    def close(self, owners: list[Any]) -> None:
        """Drops the `owners` of buffers, and then all else. pycuda frees only where its context is current."""
        self._context.push()
        try:
            owners.clear()
            while not self._free.empty():
                self._free.get().on_device.stop_holding()
        finally:
            self._context.pop()

    def is_tensor(self, value: object) -> bool:
        if not isinstance(value, GPUArray):
            return isinstance(value, np.ndarray)
        if value.size and not self._device.owns(value.ptr):
            raise InputError(
                "A GPUArray belongs to another GPU or CUDA context. Import pycuda.autoprimaryctx, not pycuda.autoinit."
            )
        return True

    def dtype_name(self, tensor: Tensor) -> str:
        return str(tensor.dtype.name)

    def stream(self) -> int:
        return int(self._local.slot.stream.handle)

    def empty(self, shape: Shape, dtype: str) -> Tensor:
        return GPUArray(tuple(shape), numpy_dtype(dtype), allocator=self._local.slot.on_device.allocate)

    buffer = empty

    def empty_like(self, buffer: Tensor) -> Tensor:
        return self.empty(buffer.shape, buffer.dtype.name)

    def random_integers(self, shape: Shape, end: int) -> Tensor:
        return self._random.integers(end, size=shape, dtype=np.int64)

    def pointer(self, tensor: Tensor) -> int:
        return int(tensor.ptr) if tensor.size else 0

    def addresses(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[int, ...]:
        return tuple(self.pointer(tensor) if _is_dense(tensor) else -1 for tensor in (*inputs, *outputs))

    def is_usable(self, tensor: Tensor, dtype: str) -> bool:
        return _is_dense(tensor) and tensor.dtype == numpy_dtype(dtype) and self.pointer(tensor) % ALIGNMENT == 0

    def prepare(self, tensor: Tensor, dtype: str) -> Tensor:
        if self.is_usable(tensor, dtype):
            return tensor
        copy = self.empty(tensor.shape, dtype)
        self.copy_into(copy, tensor)
        return copy

    def copy_all(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self.copy_into(target, source)

    def copy_into(self, target: Tensor, source: Tensor) -> None:
        slot = self._local.slot
        if not target.size:
            return
        if _is_dense(source) and source.dtype == target.dtype:
            driver.memcpy_dtod_async(target.ptr, source.ptr, target.nbytes, slot.stream)
            return
        pinned = slot.pinned.allocate((target.nbytes,), np.uint8)
        np.copyto(pinned.view(target.dtype).reshape(target.shape), self.to_host(source), casting="unsafe")
        driver.memcpy_htod_async(target.ptr, pinned, slot.stream)
        slot.in_flight.append(pinned)

    def view(self, raw: Tensor, shape: Shape, dtype: str) -> Tensor:
        return GPUArray(tuple(shape), numpy_dtype(dtype), gpudata=raw.gpudata, base=raw)

    def to_host(self, tensor: Tensor) -> Array:
        if isinstance(tensor, np.ndarray):
            return tensor
        if not tensor.size:
            return np.empty(tensor.shape, tensor.dtype)
        slot, steps = self._local.slot, list(zip(tensor.shape, tensor.strides, strict=True))
        before = -sum((size - 1) * step for size, step in steps if step < 0)
        span = sum((size - 1) * abs(step) for size, step in steps) + tensor.dtype.itemsize
        pinned = slot.pinned.allocate((span,), np.uint8)
        driver.memcpy_dtoh_async(pinned, tensor.ptr - before, slot.stream)
        slot.stream.synchronize()
        return np.ndarray(tensor.shape, tensor.dtype, pinned, before, tensor.strides).copy()

    def from_host(self, array: Array) -> Tensor:
        return self.prepare(array, array.dtype.name)


def _is_dense(tensor: Tensor) -> bool:
    return isinstance(tensor, GPUArray) and bool(tensor.flags.c_contiguous)
