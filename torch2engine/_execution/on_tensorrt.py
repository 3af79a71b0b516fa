"""Runs an engine on a GPU, from any thread and stream."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Sequence

from .. import _cuda
from .._calls.contract import DATA_CHECK, SEED, SEED_PRIME, SEED_SHAPE
from .._engine import Engine
from ..errors import EnvironmentProblem
from .lane import Lane, Route
from .loaded import LoadedEngine
from .memory import Memory, Tensor

MAX_LANES = 8
_MAX_ROUTES = 4096


class TensorRTExecutor:
    def __init__(
        self, engine: Engine, memory: Memory, device: int, cuda_graphs: bool, plugins: tuple[str, ...]
    ) -> None:
        self._memory = memory
        self._device = _cuda.Device(device)
        self._contract = contract = engine.graph.contract
        with self._device:
            self._loaded = loaded = LoadedEngine(engine, plugins, device)
        self._cuda_graphs = cuda_graphs
        self._seeded = any(binding.name == SEED for binding in loaded.inputs)
        self._checks = loaded.outputs[len(contract.outputs) :]
        self._dtypes = [spec.dtype for spec in contract.outputs] + [binding.dtype for binding in self._checks]
        self._shape_inputs = [binding for binding in loaded.inputs if binding.on_host]
        self._routes: dict[object, Route] = {}
        self._lanes: list[Lane] = []
        self._lane_of: dict[int, Lane] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close, self._lanes, self._device, os.getpid())

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        key: tuple[object, ...] = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
        values = [tuple(self._memory.to_host(tensors[b.index]).reshape(-1).tolist()) for b in self._shape_inputs]
        key += tuple(values)
        route = self._routes.get(key) or self._admit(key, tensors, values)
        if self._seeded:
            tensors = [*tensors, self._memory.random_integers(SEED_SHAPE, SEED_PRIME)]
        stream = self._memory.stream()
        with self._device:
            lane = self._lane_of.get(stream) or self._assign_lane(stream)
            with lane.lock:
                outputs = lane.run(route, tensors, stream)
        for binding in reversed(self._checks):
            report = outputs.pop()
            number = self._memory.to_host(report).item() if binding.name == DATA_CHECK else report.shape[0]
            self._contract.raise_if_failed(number, route.shapes)
        return outputs

    def reset(self) -> None:
        """Frees all contexts and CUDA graphs. No call may be under way."""
        self._lane_of.clear()
        _close(self._lanes, self._device, os.getpid())

    def _admit(self, key: object, tensors: Sequence[Tensor], values: Sequence[Sequence[int]]) -> Route:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        profile = self._contract.admit(shapes, [self._memory.dtype_name(tensor) for tensor in tensors])
        for binding, held in zip(self._shape_inputs, values, strict=True):
            self._contract.admit_values(binding.name, held)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        route = self._routes[key] = Route(key, profile, [*shapes, SEED_SHAPE], values)
        return route

    def _assign_lane(self, stream: int) -> Lane:
        """Each stream gets a lane of its own until there are `MAX_LANES`; further streams share them."""
        with self._lock:
            if stream not in self._lane_of:
                if len(self._lanes) < MAX_LANES:
                    self._lanes.append(Lane(self._loaded, self._memory, self._dtypes, self._cuda_graphs))
                self._lane_of[stream] = self._lanes[len(self._lane_of) % MAX_LANES]
            return self._lane_of[stream]


def _close(lanes: list[Lane], device: _cuda.Device, owner: int) -> None:
    """A forked data loader worker must not touch CUDA, and a context that has failed has nothing left to free."""
    if os.getpid() == owner:
        with contextlib.suppress(EnvironmentProblem), device:
            while lanes:
                lanes.pop().close()
        if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)  # glibc would keep what TensorRT's compiler has freed.
