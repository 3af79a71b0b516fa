"""Everything that calls on one stream share: scratch memory, contexts and CUDA graphs."""

from __future__ import annotations

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .. import _cuda
from .._arrays import Shape, numpy_dtype
from .._tensorrt import ContextFactory
from ..errors import InputError
from .context import Context
from .loaded import LoadedEngine, release_host_memory
from .memory import Memory, Tensor
from .replay import Replay

MAX_GRAPHS = 8
MAX_GRAPH_BYTES = 512 << 20
_CALLS_BEFORE_CAPTURE = 2
_CALLS_BEFORE_REPLACING = 64
_WINDOW = 1024
_QUICKEST_COMPILATION = 0.05  # Seconds. A run that took less has compiled no kernel.


@dataclass(frozen=True, eq=False)
class Route:
    """One combination of input shapes, and of values for inputs that are shapes, that has passed the checks."""

    profile: int
    shapes: Sequence[Shape]
    values: Sequence[Sequence[int]]


class Lane:
    """Callers hold `lock`, and have the device current. Outputs have the engine's types."""

    def __init__(self, loaded: LoadedEngine, memory: Memory, cuda_graphs: bool) -> None:
        self.lock = threading.Lock()
        self._loaded = loaded
        self._memory = memory
        self._cuda_graphs = cuda_graphs
        self._scratch = memory.buffer((max(loaded.scratch_bytes, 256),), "uint8")
        self._stream = memory.stream()
        self._side = _cuda.Stream()
        self._contexts: dict[int, Context] = {}
        self._replays: dict[Route, Replay] = {}
        self._uses: Counter[Route] = Counter()
        self._calls = 0

    def run(self, route: Route, tensors: Sequence[Tensor], stream: int) -> list[Tensor]:
        if stream != self._stream:
            self._side.order(self._stream, stream)
            self._stream = stream
        if stream and _cuda.is_capturing(stream):
            raise InputError("An EngineModule keeps its own CUDA graphs, and cannot be called while one is captured.")
        self._uses[route] += 1
        self._calls += 1
        if self._calls % _WINDOW == 0:  # Counts fade, so that they tell recent use and their number stays bounded.
            self._uses = Counter({key: count // 2 for key, count in self._uses.items() if count > 1})
        replay = self._replays.get(route)
        if replay is None and self._cuda_graphs and self._uses[route] >= _CALLS_BEFORE_CAPTURE:
            with self._loaded.compile_lock:
                replay = self._new_replay(route, tensors)
        if replay is not None:
            outputs, launched = replay.run_in_place(tensors, stream)
            if launched:
                return outputs
            if replay.prepare():
                replay.run_by_copying(tensors, outputs, stream, self._loaded.has_one_caller())
                return outputs
            self._give_up_graphs()
        with self._loaded.compile_lock:
            return self._run_directly(route, tensors)

    def _run_directly(self, route: Route, tensors: Sequence[Tensor]) -> list[Tensor]:
        memory, start = self._memory, time.perf_counter()
        context = self._general_context(route)
        inputs = [None if b.on_host else memory.prepare(tensors[b.index], b.dtype) for b in self._loaded.inputs]
        outputs = context.bind(inputs, memory.empty)
        self._enqueue(context)
        outputs = context.collect(outputs)
        if time.perf_counter() - start > _QUICKEST_COMPILATION and self._loaded.adopt_kernels(context.factory):
            del context
            self._drop_contexts()
        return outputs

    def _general_context(self, route: Route) -> Context:
        if any(context.factory is not self._loaded.factory for context in self._contexts.values()):
            self._drop_contexts()
        if route.profile not in self._contexts:
            self._contexts[route.profile] = self.new_context(route, self._loaded.factory, one_shape=False)
        context = self._contexts[route.profile]
        context.set_shapes(route, route.shapes, route.values)
        return context

    def _drop_contexts(self) -> None:
        _cuda.synchronize(self._stream)
        self._contexts.clear()
        release_host_memory()

    def new_context(self, route: Route, factory: ContextFactory, one_shape: bool) -> Context:
        native = self._loaded.create_context(factory, route.profile, self._stream, one_shape)
        context = Context(self._loaded, self._memory, self._scratch, factory, native)
        context.set_shapes(route, route.shapes, route.values)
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

    def _make_room(self, route: Route, size: int) -> bool:
        """A shape takes another's place only when it is used far more, so that mixed traffic does not thrash."""
        if size > MAX_GRAPH_BYTES:
            return False
        while len(self._replays) >= MAX_GRAPHS or size + sum(r.size for r in self._replays.values()) > MAX_GRAPH_BYTES:
            coldest = min(self._replays, key=self._uses.__getitem__)
            if self._uses[route] < _CALLS_BEFORE_REPLACING + 2 * self._uses[coldest]:
                return False
            _cuda.synchronize(self._stream)
            self._replays.pop(coldest).close()
        return True

    def _new_replay(self, route: Route, tensors: Sequence[Tensor]) -> Replay | None:
        loaded, memory, general = self._loaded, self._memory, self._general_context(route)
        sized = [(route.shapes[b.index], b.dtype) for b in loaded.inputs]
        sized += [(shape or (), b.dtype) for shape, b in zip(general.output_shapes, loaded.outputs, strict=True)]
        size = sum(math.prod(shape) * numpy_dtype(dtype).itemsize for shape, dtype in sized)
        if any(0 in shape for shape in route.shapes) or not self._make_room(route, size):
            return None
        if not general.can_capture(self._side.handle):
            self._give_up_graphs()
            return None
        inputs = [None if b.on_host else memory.buffer(route.shapes[b.index], b.dtype) for b in loaded.inputs]
        for binding, buffer in zip(loaded.inputs, inputs, strict=True):
            if buffer is not None:
                memory.copy_into(buffer, tensors[binding.index])
        for _ in range(2):  # If the first context compiled kernels, a second gets them without the compiler's memory.
            context = self.new_context(route, loaded.factory.copy(), one_shape=True)
            outputs = context.bind(inputs, memory.buffer)
            self._enqueue(context)  # The first run at a shape does set-up work that must not be captured.
            if not loaded.adopt_kernels(context.factory):
                break
            _cuda.synchronize(self._stream)
        release_host_memory()
        self._replays[route] = Replay(loaded, memory, context, (inputs, outputs), self._side, size)
        return self._replays[route]

    def _give_up_graphs(self) -> None:
        self.forget_graphs()
        self._cuda_graphs = False
        with self._loaded.compile_lock:
            self._replays.clear()

    def forget_graphs(self) -> None:
        """Waits for the lane's work. Each shape is captured anew at its next call."""
        _cuda.synchronize(self._stream)
        for replay in self._replays.values():
            replay.close()

    def close(self) -> None:
        self._give_up_graphs()
        with self._loaded.compile_lock:
            self._contexts.clear()
        self._side.close()
