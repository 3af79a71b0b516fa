"""Everything that calls on one stream share: scratch memory, contexts and CUDA graphs."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from .._core.arrays import Shape, numpy_dtype
from .._core.comparison import compare_arrays
from .._core.gpu import cuda
from ..errors import BuildError, InputError
from .captured_graph import CapturedGraph
from .context import Context
from .kernels import returning_memory
from .loaded import LoadedEngine
from .memory import Memory, Tensor

MAX_GRAPHS = 8
MAX_GRAPH_BYTES = 512 << 20
_CALLS_BEFORE_CAPTURE = 2
_CALLS_AMONG_MANY_SHAPES = 16
_CALLS_BEFORE_REPLACING = 64
_WINDOW = 1024
_MOST_SHAPE_CHANGES = 2048  # TensorRT-RTX keeps over 1 KB of host memory for each, until the context is freed.
_KERNEL_TOLERANCE = 1e-2
_CAPTURES: ContextVar[bool | None] = ContextVar("CAPTURES", default=None)
_SPECIALIZES: ContextVar[bool] = ContextVar("SPECIALIZES", default=True)


@contextmanager
def capturing(captures: bool) -> Iterator[None]:
    """Inside, a shape's second call captures a CUDA graph, or no call does. Outside, the traffic decides."""
    token = _CAPTURES.set(captures)
    try:
        yield
    finally:
        _CAPTURES.reset(token)


@contextmanager
def specializing(specializes: bool) -> Iterator[None]:
    """Whether a capture inside compiles kernels for its shape. The general ones are slower, but cost no wait."""
    token = _SPECIALIZES.set(specializes)
    try:
        yield
    finally:
        _SPECIALIZES.reset(token)


def is_worth_capturing(uses: int, shapes: int, is_compiled: bool) -> bool:
    """`shapes` counts those in recent calls. Among many, one that comes twice may well not come again.

    That matters unless the kernels for just this shape are compiled already, as compiling them takes seconds.
    """
    if (captures := _CAPTURES.get()) is not None:
        return captures and uses >= _CALLS_BEFORE_CAPTURE
    return uses >= (_CALLS_BEFORE_CAPTURE if is_compiled or shapes <= MAX_GRAPHS else _CALLS_AMONG_MANY_SHAPES)


@dataclass(frozen=True, eq=False)
class ShapeKey:
    """One combination of input shapes, and of values for inputs that are shapes, that has passed the checks."""

    profile: int
    shapes: Sequence[Shape]
    values: Sequence[Sequence[int]]


class StreamState:
    """Callers hold `lock`, and have the device current. Outputs have the engine's types."""

    def __init__(self, loaded: LoadedEngine, memory: Memory, cuda_graphs: bool) -> None:
        self.lock = threading.Lock()
        self._loaded = loaded
        self._memory = memory
        self._cuda_graphs = cuda_graphs
        self._scratch = memory.buffer((max(loaded.scratch_bytes, 256),), "uint8")
        self._stream = memory.stream()
        self._side = cuda.Stream()
        self._factory = loaded.kernels.factory
        self._contexts: dict[int, Context] = {}
        self._captured: dict[ShapeKey, CapturedGraph] = {}
        self._uses: Counter[ShapeKey] = Counter()
        self._calls = 0
        profiles = enumerate(loaded.engine_spec.plan_profiles)
        self._static_profiles = {n for n, ranges in profiles if all(low == high for low, _, high in ranges.values())}

    def run(self, shape_key: ShapeKey, tensors: Sequence[Tensor], stream: int) -> list[Tensor]:
        if stream != self._stream:
            self._side.order(self._stream, stream)
            self._stream = stream
        if stream and cuda.is_capturing(stream):
            raise InputError("An EngineModule keeps its own CUDA graphs, and cannot be called while one is captured.")
        self._uses[shape_key] += 1
        self._calls += 1
        if self._calls % _WINDOW == 0:  # Counts fade, so that they tell recent use and their number stays bounded.
            self._uses = Counter({key: count // 2 for key, count in self._uses.items() if count > 1})
        if self._factory is not self._loaded.kernels.factory:
            self._start_afresh()
        captured = self._captured.get(shape_key)
        if (
            captured is None
            and self._cuda_graphs
            and is_worth_capturing(self._uses[shape_key], len(self._uses), self._has_one_set_of_kernels(shape_key))
        ):
            captured = self._new_capture(shape_key, tensors)
        if captured is not None:
            outputs, launched = captured.run_in_place(tensors, stream)
            if launched:
                return outputs
            if captured.prepare():
                captured.run_by_copying(tensors, outputs, stream, self._loaded.has_one_caller())
                return outputs
            del captured
            self._cuda_graphs = False
            self._start_afresh()
        with self._compiling():
            return self._run_directly(shape_key, tensors)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """Around all work with a context, any of which may compile kernels."""
        with self._loaded.compile_lock:
            if self._factory is not self._loaded.kernels.factory:
                self._start_afresh()
            start = time.perf_counter()
            yield
            if self._loaded.kernels.after_run(time.perf_counter() - start):
                self._start_afresh()

    def _start_afresh(self) -> None:
        """Drops all contexts and graphs, and with them the kernel cache that they came from."""
        self.forget_graphs()
        with self._loaded.compile_lock, returning_memory():
            self._captured.clear()
            self._contexts.clear()
            self._factory = self._loaded.kernels.factory

    def _run_directly(self, shape_key: ShapeKey, tensors: Sequence[Tensor]) -> list[Tensor]:
        memory, context = self._memory, self._general_context(shape_key)
        inputs = [None if b.on_host else memory.prepare(tensors[b.index], b.dtype) for b in self._loaded.inputs]
        outputs = context.bind(inputs, self._spoiled if self._uses[shape_key] == 1 else memory.empty)
        try:
            self._enqueue(context)
        except BuildError:  # A run that stopped halfway leaves its context in an unknown state.
            cuda.synchronize(self._stream)
            del self._contexts[shape_key.profile]
            raise
        return context.collect(outputs)

    def _spoiled(self, shape: Shape, dtype: str) -> Tensor:
        """Full of NaN. An output that is never written could pass verification on what the original left there."""
        tensor = self._memory.empty(shape, dtype)
        if size := math.prod(shape) * numpy_dtype(dtype).itemsize:
            cuda.fill(self._memory.pointer(tensor), size, 0xFF, self._stream)
        return tensor

    def _general_context(self, shape_key: ShapeKey) -> Context:
        if (
            shape_key.profile in self._contexts
            and self._contexts[shape_key.profile].shape_changes > _MOST_SHAPE_CHANGES
        ):
            cuda.synchronize(self._stream)
            del self._contexts[shape_key.profile]
        if shape_key.profile not in self._contexts:
            self._contexts[shape_key.profile] = self.new_context(shape_key, one_shape=False)
        context = self._contexts[shape_key.profile]
        context.set_shapes(shape_key, shape_key.shapes, shape_key.values)
        if self._factory.specializes:
            self._loaded.kernels.shapes.add(tuple(shape_key.shapes))
        return context

    def new_context(self, shape_key: ShapeKey, one_shape: bool) -> Context:
        native = self._loaded.create_context(self._factory, shape_key.profile, self._stream, one_shape)
        context = Context(self._loaded, self._memory, self._scratch, self._factory, native)
        context.set_shapes(shape_key, shape_key.shapes, shape_key.values)
        return context

    def _enqueue(self, context: Context) -> None:
        if self._stream:
            context.enqueue(self._stream)
            return
        # TensorRT synchronises when it is handed the default stream, so it gets one that is ordered with it.
        self._side.order(0, self._side.handle)
        try:
            context.enqueue(self._side.handle)
        finally:
            self._side.order(self._side.handle, 0)

    def _evict_for(self, shape_key: ShapeKey, size: int) -> bool:
        """A shape takes another's place only when it is used far more, so that mixed traffic does not thrash."""
        if size > MAX_GRAPH_BYTES:
            return False
        while (
            len(self._captured) >= MAX_GRAPHS or size + sum(r.size for r in self._captured.values()) > MAX_GRAPH_BYTES
        ):
            coldest = min(self._captured, key=self._uses.__getitem__)
            if self._uses[shape_key] < _CALLS_BEFORE_REPLACING + 2 * self._uses[coldest]:
                return False
            cuda.synchronize(self._stream)
            with self._loaded.compile_lock:
                self._captured.pop(coldest).close()
        return True

    def _new_capture(self, shape_key: ShapeKey, tensors: Sequence[Tensor]) -> CapturedGraph | None:
        # An engine for one shape may have an input that is always empty, such as a part of a stream's state.
        is_empty = shape_key.profile not in self._static_profiles and any(0 in shape for shape in shape_key.shapes)
        if is_empty or not self._evict_for(shape_key, 0):
            return None
        for _ in range(2):  # If the first try compiles kernels, its replay goes with the cache that they went into.
            with self._compiling():
                if not self._add_capture(shape_key, tensors):
                    return None
            if shape_key in self._captured:
                break
        return self._captured.get(shape_key)

    def _add_capture(self, shape_key: ShapeKey, tensors: Sequence[Tensor]) -> bool:
        loaded, memory, general = self._loaded, self._memory, self._general_context(shape_key)
        sized = [(shape_key.shapes[b.index], b.dtype) for b in loaded.inputs]
        sized += [(shape or (), b.dtype) for shape, b in zip(general.output_shapes, loaded.outputs, strict=True)]
        size = sum(math.prod(shape) * numpy_dtype(dtype).itemsize for shape, dtype in sized)
        self._cuda_graphs = general.can_capture(self._side.handle)
        if not (self._cuda_graphs and self._evict_for(shape_key, size)):
            return False
        inputs = [None if b.on_host else memory.buffer(shape_key.shapes[b.index], b.dtype) for b in loaded.inputs]
        for binding, buffer in zip(loaded.inputs, inputs, strict=True):
            if buffer is not None:
                memory.copy_into(buffer, tensors[binding.index])
        for one_shape in (True, False) if _SPECIALIZES.get() else (False,):
            context = self.new_context(shape_key, one_shape)
            outputs = context.bind(inputs, memory.buffer)
            self._enqueue(context)  # The first run at a shape does set-up work that must not be captured.
            if not one_shape or self._agrees_with_general_kernels(shape_key, tensors, outputs):
                break
        self._captured[shape_key] = CapturedGraph(loaded, memory, context, (inputs, outputs), self._side, size)
        return True

    def _has_one_set_of_kernels(self, shape_key: ShapeKey) -> bool:
        """Whether the general kernels are those for this shape too."""
        return not self._factory.specializes or shape_key.profile in self._static_profiles

    def _agrees_with_general_kernels(
        self, shape_key: ShapeKey, tensors: Sequence[Tensor], outputs: list[Tensor]
    ) -> bool:
        """Once RTX has compiled kernels for just one pixel, those that it gives for other shapes can be wrong."""
        if self._has_one_set_of_kernels(shape_key):
            return True
        pairs, host = zip(self._run_directly(shape_key, tensors), outputs, strict=True), self._memory.to_host
        return not any(compare_arrays(host(want), host(got), _KERNEL_TOLERANCE).problem for want, got in pairs)

    def forget_graphs(self) -> None:
        """Waits for the lane's work. Each shape is captured anew at its next call."""
        cuda.synchronize(self._stream)
        for captured in self._captured.values():
            captured.close()

    def close(self) -> None:
        self._start_afresh()
        del self._factory
        self._side.close()
