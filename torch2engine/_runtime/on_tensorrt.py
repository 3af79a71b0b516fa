"""Runs an engine on a GPU, from any thread and stream."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Mapping, Sequence

from .._core.calls.spec import DATA_CHECK, SEED, SEED_PRIME, SEED_SHAPE
from .._core.engine import Engine
from .._core.gpu import cuda
from .._core.graph.graph import Graph
from ..errors import EnvironmentProblem
from .bound_call import BoundCall, Then
from .kernels import returning_memory
from .layer_times import Timing, time_layers
from .loaded import LoadedEngine
from .memory import Memory, Tensor
from .pending import PendingGuards, Readbacks
from .stream_state import ShapeKey, StreamState

MAX_STREAMS = 8
_MAX_SHAPE_KEYS = 4096


class TensorRTExecutor:
    def __init__(
        self, engine: Engine, memory: Memory, device: int, cuda_graphs: bool, plugins: tuple[str, ...]
    ) -> None:
        self._memory = memory
        self._device = cuda.Device(device)
        self._engine_spec = engine_spec = engine.graph.engine_spec
        self._loaded: LoadedEngine
        with self._device:
            self._loaded = loaded = LoadedEngine(engine, plugins, device)
        self._cuda_graphs = cuda_graphs
        self._seeded = any(binding.name == SEED for binding in loaded.inputs)
        self._checks = loaded.outputs[len(engine_spec.outputs) :][::-1]
        pairs = zip(engine_spec.outputs, loaded.outputs, strict=False)
        self._casts = [(binding.index, spec.dtype) for spec, binding in pairs if spec.dtype != binding.dtype]
        self._shape_inputs = [binding for binding in loaded.inputs if binding.on_host]
        self.output_count = len(engine_spec.outputs)
        self.data_check = next((binding.index for binding in self._checks if binding.name == DATA_CHECK), None)
        self._bound: list[StreamState] = []
        self._shape_keys: dict[object, ShapeKey] = {}
        self._states: list[StreamState] = []
        self._state_of: dict[int, StreamState] = {}
        self._lock = threading.Lock()
        self._owner = os.getpid()
        self._readbacks = Readbacks(self._device, engine_spec)
        weakref.finalize(self, _close, (self._states, self._bound), self._readbacks, loaded, self._device, self._owner)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Runs the engine, and waits for its guards."""
        outputs, guards = self.start(tensors)
        if guards is not None:
            guards.wait()
        return outputs

    def start(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], PendingGuards | None]:
        """The outputs, and the guards that have not been waited for. If one of those trips, the outputs are NaN."""
        if os.getpid() != self._owner:
            raise EnvironmentProblem(
                "This process was forked after the engine was loaded, and CUDA does not survive a fork. "
                "Load the file in each worker, and start the workers with spawn or before any use of CUDA."
            )
        memory, guards = self._memory, None
        shape_key = self._shape_key(tensors)
        if self._seeded:
            tensors = [*tensors, memory.random_integers(SEED_SHAPE, SEED_PRIME)]
        stream = memory.stream()
        with self._device:
            state = self._state_of.get(stream) or self._assign_state(stream)
            with state.lock:
                outputs = state.run(shape_key, tensors, stream)
            for binding in self._checks:
                report = outputs.pop()
                if binding.name == DATA_CHECK and self._engine_spec.fills_nan:
                    readback = self._readbacks.take()
                    guards = PendingGuards(self._readbacks, readback, shape_key.shapes, report, self)
                    readback.start(memory.pointer(report), stream)
                    continue
                number = memory.to_host(report).item() if binding.name == DATA_CHECK else report.shape[0]
                self._engine_spec.raise_if_failed(number, shape_key.shapes)
        for index, dtype in self._casts:
            outputs[index] = memory.prepare(outputs[index], dtype)
        return outputs, guards

    def bind(self, tensors: Sequence[Tensor]) -> BoundCall | None:
        """A call to `repeat` on these very tensors until its `release`, or None if the host has a part in each call."""
        loaded, memory = self._loaded, self._memory
        if self._casts or any(each.on_host for each in (*loaded.inputs, *loaded.outputs)):
            return None
        shape_key = self._shape_key(tensors)
        tensors = [*tensors, memory.buffer(SEED_SHAPE, "int64")] if self._seeded else tensors
        if not all(memory.is_usable(tensors[each.index], each.dtype) for each in loaded.inputs):
            return None
        with self._lock, self._device:
            self._bound.append(call := BoundCall(loaded, memory, self._cuda_graphs, shape_key, tensors))
            if call.knows_output_sizes():
                return call
        self.release(call)
        return None

    def repeat(self, call: BoundCall, then: Then) -> None:
        """`then` also gets the output at `data_check`, whose number is for `raise_if_failed`."""
        if self._seeded:
            self._memory.copy_into(call.tensors[-1], self._memory.random_integers(SEED_SHAPE, SEED_PRIME))
        with self._device, call.lock:
            call.repeat(then, self._memory.stream())

    def raise_if_failed(self, number: int, call: BoundCall) -> None:
        self._engine_spec.raise_if_failed(number, call.shape_key.shapes)

    def release(self, call: BoundCall) -> None:
        with self._lock, self._device:
            self._bound.remove(call)
            call.close()

    def _shape_key(self, tensors: Sequence[Tensor]) -> ShapeKey:
        key = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
        of_shapes = self._shape_keys.get(key) or self._admit(key, tensors)
        if not self._shape_inputs:
            return of_shapes
        values = tuple(tuple(self._memory.to_host(tensors[b.index]).reshape(-1).tolist()) for b in self._shape_inputs)
        return self._shape_keys.get((of_shapes, values)) or self._admit_values(of_shapes, values)

    def _admit(self, key: object, tensors: Sequence[Tensor]) -> ShapeKey:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        profile = self._engine_spec.admit(shapes, [self._memory.dtype_name(tensor) for tensor in tensors])
        return self._remember(key, ShapeKey(profile, [*shapes, SEED_SHAPE], ()))

    def _admit_values(self, of_shapes: ShapeKey, values: tuple[tuple[int, ...], ...]) -> ShapeKey:
        """A position in a stream is new at every call, so these keys share their shapes."""
        for binding, held in zip(self._shape_inputs, values, strict=True):
            self._engine_spec.admit_values(binding.name, held)
        return self._remember((of_shapes, values), ShapeKey(of_shapes.profile, of_shapes.shapes, values))

    def _remember(self, key: object, shape_key: ShapeKey) -> ShapeKey:
        if len(self._shape_keys) >= _MAX_SHAPE_KEYS:
            self._shape_keys.clear()
        return self._shape_keys.setdefault(key, shape_key)

    def _assign_state(self, stream: int) -> StreamState:
        """Each stream gets a lane of its own until there are `MAX_STREAMS`; further streams share them."""
        with self._lock:
            if stream not in self._state_of:
                if len(self._states) < MAX_STREAMS:
                    self._states.append(StreamState(self._loaded, self._memory, self._cuda_graphs))
                self._state_of[stream] = self._states[len(self._state_of) % MAX_STREAMS]
            return self._state_of[stream]

    def time_layers(self, tensors: Sequence[Tensor]) -> list[Timing]:
        self(tensors)  # A call that is refused is refused here too.
        shape_key, memory, loaded = self._shape_key(tensors), self._memory, self._loaded
        tensors = [*tensors, memory.random_integers(SEED_SHAPE, SEED_PRIME)] if self._seeded else tensors
        inputs = [None if b.on_host else memory.prepare(tensors[b.index], b.dtype) for b in loaded.inputs]
        state = self._state_of[memory.stream()]
        with self._device, state.lock, loaded.compile_lock:
            context = state.new_context(shape_key, one_shape=True)
            outputs = context.bind(inputs, memory.empty)
            state.forget_graphs()
            timings = time_layers(loaded, context)
            del context, outputs
        return timings

    def refit(self, weights: Mapping[str, Tensor]) -> None:
        """Takes dense tensors on the GPU, of the engine's own types. Calls wait meanwhile."""
        with self._lock, self._device, contextlib.ExitStack() as locks:
            for state in (*self._states, *self._bound):
                locks.enter_context(state.lock)
                state.forget_graphs()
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
        self._state_of.clear()
        with self._device:
            while self._states:
                self._states.pop().close()


def _close(
    lists: Sequence[list[StreamState]], readbacks: Readbacks, loaded: LoadedEngine, device: cuda.Device, owner: int
) -> None:
    """A forked data loader worker must not touch CUDA, and a context that has failed has nothing left to free."""
    if os.getpid() == owner:
        with contextlib.suppress(EnvironmentProblem), device:
            for states in lists:
                while states:
                    states.pop().close()
            readbacks.close()
            with returning_memory():
                loaded.close()
