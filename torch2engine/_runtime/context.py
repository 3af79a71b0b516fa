"""One TensorRT execution context: shapes, addresses, and outputs whose size only the run tells."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.arrays import Shape, numpy_dtype
from .._core.calls.spec import SHAPE_CHECK
from .._core.gpu import cuda, tensorrt
from ..errors import BuildError, InputError
from .loaded import LoadedEngine, last_error
from .memory import Memory, Tensor


@functools.cache
def _allocator_class(trt: Any) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self, memory: Memory) -> None:
            super().__init__()
            self.memory = memory
            self.buffers: dict[str, Tensor] = {}
            self.shapes: dict[str, Shape] = {}
            self.failure: Exception | None = None

        def reallocate_output_async(self, name: str, address: int, size: int, alignment: int, stream: int) -> int:
            try:
                self.buffers[name] = self.memory.empty((max(size, 1),), "uint8")
            except Exception as error:  # It cannot travel through TensorRT, so `enqueue` raises it afterwards.
                self.failure = error
                return 0
            return self.memory.pointer(self.buffers[name])

        def notify_shape(self, name: str, shape: Sequence[int]) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator


class Context:
    """Not thread-safe. `output_shapes` has None for each output whose size depends on the data."""

    def __init__(
        self, loaded: LoadedEngine, memory: Memory, scratch: Tensor, factory: tensorrt.ContextFactory, native: Any
    ) -> None:
        self.native = native
        self.factory = factory  # Set second, so that it is freed second.
        self._loaded = loaded
        self._memory = memory
        self._scratch = scratch
        self._allocator = _allocator_class(loaded.trt)(memory)
        self._host_inputs: list[Any] = []
        self._copies: list[tuple[int, int, int]] = []
        self._shapes: Sequence[Shape] = ()
        self._key: object = None
        self.shape_changes = 0
        self.output_shapes: list[Shape | None] = []
        native.set_device_memory(memory.pointer(scratch), scratch.shape[0])

    def _require(self, fine: bool, action: str) -> None:
        if not fine:
            call = self._loaded.engine_spec.show_call(self._shapes)
            raise BuildError(f"{call}, and TensorRT failed to {action}: {last_error()}")

    def set_shapes(self, key: object, shapes: Sequence[Shape], values: Sequence[Sequence[int]]) -> None:
        """`values` has the contents of the inputs that are shapes, and `key` stands for both."""
        if key is self._key:
            return
        self._key, self._shapes = None, shapes
        self.shape_changes += 1
        native, engine_spec = self.native, self._loaded.engine_spec
        supply = iter(values)
        self._host_inputs = []
        for binding in self._loaded.inputs:
            self._require(native.set_input_shape(binding.name, shapes[binding.index]), f"size {binding.name!r}")
            if binding.on_host:
                self._host_inputs.append(np.array(next(supply), binding.dtype))
                self._require(
                    native.set_tensor_address(binding.name, self._host_inputs[-1].ctypes.data), "bind a shape"
                )
        try:
            consistent = not native.infer_shapes()
        except RuntimeError:
            consistent = False
        if not consistent:
            raise InputError(f"{engine_spec.show_call(shapes)}, which the model's layers cannot take: {last_error()}")
        self.output_shapes = []
        for binding in self._loaded.outputs:
            shape = tuple(native.get_tensor_shape(binding.name))
            known = min(shape, default=0) >= 0
            self.output_shapes.append(shape if known else None)
            if not known:
                self._require(native.set_output_allocator(binding.name, self._allocator), f"bind {binding.name!r}")
            elif binding.name == SHAPE_CHECK:
                engine_spec.raise_if_failed(shape[0], shapes)
        self._key = key

    def bind(self, inputs: Sequence[Tensor], allocate: Any) -> list[Tensor]:
        """Points the context at prepared inputs and at new outputs, which it returns.

        An output that the engine writes over an input starts as a copy of it, so that the caller's stays as it is.
        """
        loaded, pointer = self._loaded, self._memory.pointer
        spare = pointer(self._scratch)  # Empty tensors have no address, but TensorRT insists on one.
        for binding, tensor in zip(loaded.inputs, inputs, strict=True):
            if not binding.on_host:
                self._require(self.native.set_tensor_address(binding.name, pointer(tensor) or spare), "bind an input")
        outputs = []
        for binding, shape in zip(loaded.outputs, self.output_shapes, strict=True):
            if shape is None:
                tensor, address = None, 0
            elif binding.on_host:
                tensor = np.empty(shape, numpy_dtype(binding.dtype))
                address = tensor.ctypes.data
            else:
                tensor = allocate(shape, binding.dtype)
                address = pointer(tensor) or spare
            self._require(self.native.set_tensor_address(binding.name, address), "bind an output")
            outputs.append(tensor)
        self._copies = []
        for binding, tensor in zip(loaded.inputs, inputs, strict=True):
            if (output := loaded.aliases.get(binding.name)) is not None:
                address, size = pointer(outputs[output.index]), math.prod(tensor.shape)
                self._require(self.native.set_tensor_address(binding.name, address or spare), "bind an input")
                self._copies += [(address, pointer(tensor), size * numpy_dtype(binding.dtype).itemsize)] * bool(size)
        return outputs

    def try_enqueue(self, stream: int) -> bool:
        for target, source, size in self._copies:
            cuda.copy(target, source, size, stream)
        return bool(self.native.execute_async_v3(stream))

    def enqueue(self, stream: int) -> None:
        done = self.try_enqueue(stream)
        failure, self._allocator.failure = self._allocator.failure, None
        if failure:
            raise failure
        self._require(done, "run the engine")

    def collect(self, outputs: list[Tensor]) -> list[Tensor]:
        """Fills in the outputs that TensorRT allocated or wrote on the host."""
        memory, buffers = self._memory, self._allocator.buffers
        for binding in self._loaded.outputs:
            if outputs[binding.index] is None:
                shape = self._allocator.shapes.pop(binding.name, None)
                self._require(shape is not None and (binding.name in buffers or 0 in shape), f"size {binding.name!r}")
                raw = buffers.pop(binding.name, None)
                empty = raw is None or 0 in shape
                tensor = memory.empty(shape, binding.dtype) if empty else memory.view(raw, shape, binding.dtype)
                outputs[binding.index] = tensor
            elif binding.on_host:
                outputs[binding.index] = memory.from_host(outputs[binding.index])
        return outputs

    def can_capture(self, stream: int) -> bool:
        on_device = not any(binding.on_host for binding in self._loaded.outputs)
        return on_device and None not in self.output_shapes and tensorrt.can_capture(self.native, stream)
