"""Everything that calls on one stream share: scratch memory, contexts and CUDA graphs."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .. import _cuda
from .._arrays import Shape, numpy_dtype
from ..errors import InputError
from .context import Context
from .loaded import LoadedEngine
from .memory import Memory, Tensor

MAX_GRAPHS = 8
MAX_GRAPH_BYTES = 512 << 20
_CALLS_BEFORE_CAPTURE = 2
_CALLS_BEFORE_REPLACING = 64
_WINDOW = 1024


@dataclass(frozen=True, eq=False)
class Route:
    """One combination of input shapes, and of values for inputs that are shapes, that has passed the checks."""

    key: object
    profile: int
    shapes: Sequence[Shape]
    values: Sequence[Sequence[int]]


@dataclass(frozen=True)
class _Replay:
    """A captured graph is valid only while its context and buffers stay as they were, so it owns them."""

    graph: _cuda.CudaGraph
    context: Context
    inputs: list[Tensor]
    outputs: list[Tensor]
    size: int


class Lane:
    """Callers hold `lock`, and have the device current."""

    def __init__(self, loaded: LoadedEngine, memory: Memory, dtypes: Sequence[str], cuda_graphs: bool) -> None:
        self.lock = threading.Lock()
        self._loaded = loaded
        self._memory = memory
        self._dtypes = dtypes
        self._cuda_graphs = cuda_graphs
        self._scratch = memory.buffer((max(loaded.scratch_bytes, 256),), "uint8")
        self._stream = memory.stream()
        self._side = _cuda.Stream()
        self._contexts: dict[int, Context] = {}
        self._replays: dict[object, _Replay] = {}
        self._uses: Counter[object] = Counter()
        self._calls = 0

    def run(self, route: Route, tensors: Sequence[Tensor], stream: int) -> list[Tensor]:
        if stream != self._stream:
            self._side.order(self._stream, stream)
            self._stream = stream
        if stream and _cuda.is_capturing(stream):
            raise InputError("An EngineModule keeps its own CUDA graphs, and cannot be called while one is captured.")
        self._count(route.key)
        replay = self._replays.get(route.key)
        if replay is not None:
            return self._replay(replay, tensors)
        with self._loaded.compile_lock:
            return self._run_directly(route, tensors)

    def _run_directly(self, route: Route, tensors: Sequence[Tensor]) -> list[Tensor]:
        if route.profile not in self._contexts:
            self._contexts[route.profile] = self._new_context(route.profile, one_shape=False)
        context = self._contexts[route.profile]
        context.set_shapes(route.key, route.shapes, route.values)
        if self._cuda_graphs and self._uses[route.key] >= _CALLS_BEFORE_CAPTURE:
            replay = self._capture(route, tensors, context)
            if replay is not None:
                return self._replay(replay, tensors)
        memory = self._memory
        inputs = [None if b.on_host else memory.prepare(tensors[b.index], b.dtype) for b in self._loaded.inputs]
        outputs = context.bind(inputs, memory.empty)
        self._enqueue(context)
        return [memory.prepare(*pair) for pair in zip(context.collect(outputs), self._dtypes, strict=True)]

    def _count(self, key: object) -> None:
        """Counts fade, so that they tell recent use and their number stays bounded."""
        self._uses[key] += 1
        self._calls += 1
        if self._calls % _WINDOW == 0:
            self._uses = Counter({key: count // 2 for key, count in self._uses.items() if count > 1})

    def _new_context(self, profile: int, one_shape: bool) -> Context:
        native = self._loaded.create_context(profile, self._stream, one_shape)
        return Context(self._loaded, self._memory, self._scratch, native)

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

    def _fill(self, buffers: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        for binding, buffer in zip(self._loaded.inputs, buffers, strict=True):
            if buffer is not None:
                self._memory.copy_into(buffer, tensors[binding.index])

    def _replay(self, replay: _Replay, tensors: Sequence[Tensor]) -> list[Tensor]:
        self._fill(replay.inputs, tensors)
        replay.graph.launch(self._stream)
        return list(map(self._memory.copy_of, replay.outputs, self._dtypes))

    def _make_room(self, key: object, size: int) -> bool:
        """A shape takes another's place only when it is used far more, so that mixed traffic does not thrash."""
        if size > MAX_GRAPH_BYTES:
            return False
        while len(self._replays) >= MAX_GRAPHS or size + sum(r.size for r in self._replays.values()) > MAX_GRAPH_BYTES:
            coldest = min(self._replays, key=self._uses.__getitem__)
            if self._uses[key] < _CALLS_BEFORE_REPLACING + 2 * self._uses[coldest]:
                return False
            _cuda.synchronize(self._stream)
            self._replays.pop(coldest).graph.close()
        return True

    def _capture(self, route: Route, tensors: Sequence[Tensor], general: Context) -> _Replay | None:
        loaded, memory = self._loaded, self._memory
        sized = [(route.shapes[b.index], b.dtype) for b in loaded.inputs]
        sized += [(shape or (), b.dtype) for shape, b in zip(general.output_shapes, loaded.outputs, strict=True)]
        size = sum(math.prod(shape) * numpy_dtype(dtype).itemsize for shape, dtype in sized)
        if any(0 in shape for shape in route.shapes) or not self._make_room(route.key, size):
            return None
        graph = None
        if general.can_capture(self._side.handle):
            context = self._new_context(route.profile, one_shape=True)
            context.set_shapes(route.key, route.shapes, route.values)
            inputs = [None if b.on_host else memory.buffer(route.shapes[b.index], b.dtype) for b in loaded.inputs]
            outputs = context.bind(inputs, memory.buffer)
            self._fill(inputs, tensors)
            self._enqueue(context)  # The first run at a shape does set-up work that must not be captured.
            graph = self._side.capture(context.try_enqueue)
        if graph is None:
            _cuda.synchronize(self._stream)
            self._cuda_graphs = False
            return None
        self._replays[route.key] = _Replay(graph, context, inputs, outputs, size)
        return self._replays[route.key]

    def close(self) -> None:
        _cuda.synchronize(self._stream)
        for replay in self._replays.values():
            replay.graph.close()
        with self._loaded.compile_lock:
            self._replays.clear()
            self._contexts.clear()
        self._side.close()
