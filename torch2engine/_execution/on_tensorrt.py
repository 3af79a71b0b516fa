"""Runs an engine on a GPU, from any thread and stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence

from .. import _cuda
from .._calls.contract import DATA_CHECK, SEED, SEED_PRIME, SEED_SHAPE
from .._engine import Engine
from ..errors import EnvironmentProblem
from .lane import Lane, Route
from .loaded import LoadedEngine
from .memory import Memory, Tensor

MAX_LANES = 8
# A loaded engine keeps host memory for each shape that it has compiled kernels for, so after this many it is reloaded.
MAX_COMPILED_SHAPES = 64
_MAX_KERNEL_BYTES = 256 << 20
_MAX_ROUTES = 4096


class TensorRTExecutor:
    def __init__(self, engine: Engine, memory: Memory, device: int, cuda_graphs: bool, plugins: tuple[str, ...]) -> None:
        self._memory = memory
        self._device = _cuda.Device(device)
        self._contract = contract = engine.graph.contract
        self._load = functools.partial(LoadedEngine, engine, plugins, device)
        with self._device:
            loaded = self._load(engine.kernels.read())
        self._seeded = any(binding.name == SEED for binding in loaded.inputs)
        self._checks = loaded.outputs[len(contract.outputs) :]
        self._shape_inputs = [binding for binding in loaded.inputs if binding.on_host]
        dtypes = [spec.dtype for spec in contract.outputs] + [binding.dtype for binding in self._checks]
        self._new_lane = functools.partial(Lane, memory=memory, dtypes=dtypes, cuda_graphs=cuda_graphs)
        self._lanes = _Lanes(loaded, self._new_lane, self._device)
        self._routes: dict[object, Route] = {}
        self._reloading = threading.Lock()

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        key: tuple[object, ...] = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
        values = [tuple(self._memory.to_host(tensors[b.index]).reshape(-1).tolist()) for b in self._shape_inputs]
        key += tuple(values)
        route = self._routes.get(key) or self._admit(key, tensors, values)
        if self._seeded:
            tensors = [*tensors, self._memory.random_integers(SEED_SHAPE, SEED_PRIME)]
        with self._device:
            if len(self._lanes.compiled) > MAX_COMPILED_SHAPES:
                self._reload()
            outputs = self._lanes.run(route, tensors, self._memory.stream())
        for binding in reversed(self._checks):
            report = outputs.pop()
            number = self._memory.to_host(report).item() if binding.name == DATA_CHECK else report.shape[0]
            self._contract.raise_if_failed(number, route.shapes)
        return outputs

    def reset(self) -> None:
        """Frees all contexts and CUDA graphs."""
        self._lanes = _Lanes(self._lanes.loaded, self._new_lane, self._device)

    def _reload(self) -> None:
        """Calls that are under way finish on the old engine, which goes with the last of them."""
        with self._reloading:
            if len(self._lanes.compiled) > MAX_COMPILED_SHAPES:
                kernels = self._lanes.loaded.kernels()
                loaded = self._load(kernels if len(kernels) <= _MAX_KERNEL_BYTES else b"")
                self._lanes = _Lanes(loaded, self._new_lane, self._device)

    def _admit(self, key: object, tensors: Sequence[Tensor], values: Sequence[Sequence[int]]) -> Route:
        shapes = [tuple(tensor.shape) for tensor in tensors]
        profile = self._contract.admit(shapes, [self._memory.dtype_name(tensor) for tensor in tensors])
        for binding, held in zip(self._shape_inputs, values, strict=True):
            self._contract.admit_values(binding.name, held)
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        route = self._routes[key] = Route(key, profile, [*shapes, SEED_SHAPE], values)
        return route


class _Lanes:
    """One loaded engine's lanes. Each stream gets its own until there are `MAX_LANES`; further streams share them."""

    def __init__(self, loaded: LoadedEngine, new_lane: Callable[[LoadedEngine], Lane], device: _cuda.Device) -> None:
        self.all: list[Lane] = []
        self.compiled = loaded.compiled
        self._held = [loaded]  # In a list, so that `_close` can let go of it before it returns memory.
        self._new_lane = new_lane
        self._by_stream: dict[int, int] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, _close, self.all, self._held, device, os.getpid())

    @property
    def loaded(self) -> LoadedEngine:
        return self._held[0]

    def run(self, route: Route, tensors: Sequence[Tensor], stream: int) -> list[Tensor]:
        if stream not in self._by_stream:
            with self._lock:
                if stream not in self._by_stream:
                    if len(self.all) < MAX_LANES:
                        self.all.append(self._new_lane(self.loaded))
                    self._by_stream[stream] = len(self._by_stream) % MAX_LANES
        lane = self.all[self._by_stream[stream]]
        with lane.lock:
            return lane.run(route, tensors, stream)


def _close(lanes: list[Lane], held: list[LoadedEngine], device: _cuda.Device, owner: int) -> None:
    """A forked data loader worker must not touch CUDA, and a context that has failed has nothing left to free."""
    if os.getpid() != owner:
        return
    with contextlib.suppress(EnvironmentProblem), device, held[0].compile_lock:
        while lanes:
            lanes.pop().close()
        held.clear()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)  # glibc would keep what TensorRT's compiler has freed.
