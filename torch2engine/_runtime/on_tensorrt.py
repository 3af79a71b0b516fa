"""Runs an engine on a GPU, from any thread and stream."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Mapping, Sequence

from .._core.calls.spec import DATA_CHECK, SEED, SEED_PRIME, SEED_SHAPE
from .._core.engine import Engine
from .._core.gpu import cuda as _cuda
from .._core.graph.graph import Graph
from ..errors import EnvironmentProblem
from .kernels import returning_memory
from .layer_times import Timing, time_layers
from .loaded import LoadedEngine
from .memory import Memory, Tensor
from .stream_state import Lane, Route

MAX_LANES = 8
_MAX_ROUTES = 4096


class TensorRTExecutor:
    def __init__(
        self, engine: Engine, memory: Memory, device: int, cuda_graphs: bool, plugins: tuple[str, ...]
    ) -> None:
        self._memory = memory
        self._device = _cuda.Device(device)
        self._contract = contract = engine.graph.contract
        self._loaded: LoadedEngine
        with self._device:
            self._loaded = loaded = LoadedEngine(engine, plugins, device)
        self._cuda_graphs = cuda_graphs
        self._seeded = any(binding.name == SEED for binding in loaded.inputs)
        self._checks = loaded.outputs[len(contract.outputs) :][::-1]
        pairs = zip(contract.outputs, loaded.outputs, strict=False)
        self._casts = [(binding.index, spec.dtype) for spec, binding in pairs if spec.dtype != binding.dtype]
        self._shape_inputs = [binding for binding in loaded.inputs if binding.on_host]
        self._routes: dict[object, Route] = {}
        self._lanes: list[Lane] = []
        self._lane_of: dict[int, Lane] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close, self._lanes, loaded, self._device, os.getpid())

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        memory = self._memory
        route = self._route(tensors)
        if self._seeded:
            tensors = [*tensors, memory.random_integers(SEED_SHAPE, SEED_PRIME)]
        stream = memory.stream()
        with self._device:
            lane = self._lane_of.get(stream) or self._assign_lane(stream)
            with lane.lock:
                outputs = lane.run(route, tensors, stream)
        for binding in self._checks:
            report = outputs.pop()
            number = memory.to_host(report).item() if binding.name == DATA_CHECK else report.shape[0]
            self._contract.raise_if_failed(number, route.shapes)
        for index, dtype in self._casts:
            outputs[index] = memory.prepare(outputs[index], dtype)
        return outputs

    def _route(self, tensors: Sequence[Tensor]) -> Route:
        key: tuple[object, ...] = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
        values: Sequence[Sequence[int]] = ()
        if self._shape_inputs:
            values = [tuple(self._memory.to_host(tensors[b.index]).reshape(-1).tolist()) for b in self._shape_inputs]
            key += tuple(values)
        return self._routes.get(key) or self._admit(key, tensors, values)

    def _admit(self, key: object, tensors: Sequence[Tensor], values: Sequence[Sequence[int]]) -> Route:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        profile = self._contract.admit(shapes, [self._memory.dtype_name(tensor) for tensor in tensors])
        for binding, held in zip(self._shape_inputs, values, strict=True):
            self._contract.admit_values(binding.name, held)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        return self._routes.setdefault(key, Route(profile, [*shapes, SEED_SHAPE], values))

    def _assign_lane(self, stream: int) -> Lane:
        """Each stream gets a lane of its own until there are `MAX_LANES`; further streams share them."""
        with self._lock:
            if stream not in self._lane_of:
                if len(self._lanes) < MAX_LANES:
                    self._lanes.append(Lane(self._loaded, self._memory, self._cuda_graphs))
                self._lane_of[stream] = self._lanes[len(self._lane_of) % MAX_LANES]
            return self._lane_of[stream]

    def time_layers(self, tensors: Sequence[Tensor]) -> list[Timing]:
        self(tensors)  # A call that is refused is refused here too.
        route, memory, loaded = self._route(tensors), self._memory, self._loaded
        tensors = [*tensors, memory.random_integers(SEED_SHAPE, SEED_PRIME)] if self._seeded else tensors
        inputs = [None if b.on_host else memory.prepare(tensors[b.index], b.dtype) for b in loaded.inputs]
        lane = self._lane_of[memory.stream()]
        with self._device, lane.lock, loaded.compile_lock:
            context = lane.new_context(route, one_shape=True)
            outputs = context.bind(inputs, memory.empty)
            lane.forget_graphs()
            timings = time_layers(loaded, context)
            del context, outputs
        return timings

    def refit(self, weights: Mapping[str, Tensor]) -> None:
        """Takes dense tensors on the GPU, of the engine's own types. Calls wait meanwhile."""
        with self._lock, self._device, contextlib.ExitStack() as locks:
            for lane in self._lanes:
                locks.enter_context(lane.lock)
                lane.forget_graphs()
            self._loaded.refit(weights, self._memory)

    def take_weights_of(self, graph: Graph) -> None:
        self.refit({name: self._memory.from_host(stored.read()) for name, stored in graph.weights.items()})

    def serialized(self) -> bytes:
        """The plan, with the weights that it has now."""
        with self._device:
            return self._loaded.serialized()

    @property
    def kernels(self) -> bytes:
        """What TensorRT has compiled for this engine so far."""
        with self._device, self._loaded.compile_lock:
            return self._loaded.kernels.factory.serialized()

    def reset(self) -> None:
        """Frees all contexts and CUDA graphs. No call may be under way."""
        self._lane_of.clear()
        with self._device:
            while self._lanes:
                self._lanes.pop().close()


def _close(lanes: list[Lane], loaded: LoadedEngine, device: _cuda.Device, owner: int) -> None:
    """A forked data loader worker must not touch CUDA, and a context that has failed has nothing left to free."""
    if os.getpid() == owner:
        with contextlib.suppress(EnvironmentProblem), device:
            while lanes:
                lanes.pop().close()
            with returning_memory():
                loaded.close()
