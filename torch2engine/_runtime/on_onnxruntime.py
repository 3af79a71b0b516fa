"""Runs a graph on ONNX Runtime's CPU provider."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from .._core.arrays import Array, numpy_dtype
from .._core.calls.spec import DATA_CHECK, SEED, SEED_PRIME, SEED_SHAPE, SHAPE_CHECK, EngineSpec
from .._core.graph.element_types import mentions, reduced_types, retyped
from .._core.graph.graph import Graph
from .._core.graph.rounding import with_roundings
from .._core.storage.files import temporary_folder
from ..errors import EnvironmentProblem, InputError, brief
from .layer_times import RUNS, Timing
from .memory import Memory, Tensor

_FATAL_ONLY = 4
_RENAMED = {"float": "float32", "double": "float64"}
_MOST_PREPACKED = 256 << 20  # Bytes of weights. Prepacking holds several copies of them while the graph loads.
_QUICK = 0.1  # Seconds for which Ctrl-C may go unnoticed.


def thread_count() -> int:
    """OMP_NUM_THREADS where it is set, or else the number of cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CpuSession:
    """A graph on ONNX Runtime, without testing guards. Types that it has no kernels for are computed in float32."""

    def __init__(self, graph: Graph, trace: Path | None = None, prepack: bool = False) -> None:
        """Loads the graph. Its weights are inputs that are mapped from their spool, so none is copied.

        With `prepack`, ONNX Runtime gets its own copy of a smaller graph's weights. That slows the load, but makes
        matmuls of few rows up to twice as fast. `trace` is a folder for ONNX Runtime's record of each node's time.
        """
        graph.require_graph()
        self._trace = trace
        self._prepack = prepack
        self._has_loop = "Loop" in graph.operators
        self._largest_quick_call = -1  # In input elements.
        if halves := {"float16", "bfloat16"}.intersection(reduced_types(graph)):
            graph = with_roundings(graph, halves.pop())
        elif mentions(graph, "bfloat16"):
            graph = retyped(graph, "bfloat16", "float32")
        try:
            self._session = self._open(graph)
        except EnvironmentProblem:
            other = next((dtype for dtype in ("float16", "float64") if mentions(graph, dtype)), None)
            if other is None:
                raise
            self._session = self._open(retyped(graph, other, "float32"))
        self._names = [spec.name for spec in graph.engine_spec.inputs]
        kinds = {value.name: value.type.removeprefix("tensor(").rstrip(")") for value in self._session.get_inputs()}
        self._dtypes = {name: _RENAMED.get(kind, kind) for name, kind in kinds.items()}
        self._outputs = [value.name for value in self._session.get_outputs()]

    def _open(self, graph: Graph) -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.enable_cpu_mem_arena = False
        # In the graph's own order. The default one can keep every value alive until the end.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        if self._trace:
            options.enable_profiling, options.profile_file_prefix = True, str(self._trace / "trace")
        options.intra_op_num_threads = thread_count()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Its optimizer merges equal random draws, and is one more thing that can be wrong in a reference.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        prepack = self._prepack and graph.weight_bytes < _MOST_PREPACKED
        self._weights = {} if prepack else {name: weight.mapped() for name, weight in graph.weights.items()}
        source = (graph.with_weights() if prepack else graph.skeleton).SerializeToString()
        try:
            return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise EnvironmentProblem(f"ONNX Runtime cannot load the graph: {brief(str(error))}") from error

    def run(self, arrays: Sequence[Array]) -> dict[str, Array]:
        seed = np.random.default_rng().integers(SEED_PRIME, size=SEED_SHAPE)
        named = [*zip(self._names, arrays, strict=True), (SEED, seed)]
        feeds = {name: array.astype(self._dtypes[name], copy=False) for name, array in named if name in self._dtypes}
        try:
            return dict(zip(self._outputs, self._run_interruptibly(feeds), strict=True))
        except Exception as error:
            shapes = ", ".join(f"{name!r} of shape {array.shape}" for name, array in feeds.items())
            raise InputError(
                f"The call has {shapes}, which the model's layers cannot take: {brief(str(error))}"
            ) from error

    def _run_interruptibly(self, feeds: dict[str, Array]) -> list[Array]:
        """Python handles Ctrl-C only in the main thread, and not during native code. So a long run gets a thread.

        A thread would slow small calls, so one that is no larger than an earlier quick call goes without.
        """
        size, start = sum(array.size for array in feeds.values()), time.perf_counter()
        is_quick = size <= self._largest_quick_call and not self._has_loop
        if is_quick or threading.current_thread() is not threading.main_thread():
            results = self._session.run(None, feeds | self._weights)
        else:
            results = self._run_in_thread(feeds | self._weights)
        if time.perf_counter() - start < _QUICK:
            self._largest_quick_call = max(self._largest_quick_call, size)
        else:
            self._largest_quick_call = min(self._largest_quick_call, size - 1)
        return results

    def _run_in_thread(self, feeds: dict[str, Array]) -> list[Array]:
        options, pool = onnxruntime.RunOptions(), ThreadPoolExecutor(1, "torch2engine")
        options.log_severity_level = _FATAL_ONLY
        try:
            running = pool.submit(self._session.run, None, feeds, options)
            while not running.done():
                wait([running], _QUICK)  # Short waits let Ctrl-C through on Windows.
            return running.result()
        finally:
            options.terminate = True  # After Ctrl-C, the run ends with the node that it is at.
            pool.shutdown(wait=False)

    def node_times(self) -> list[Timing]:
        """Of the runs so far, on average. It ends the trace."""
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        runs = sum(event["name"] == "model_run" for event in events)
        totals: Counter[str] = Counter()
        for event in events:
            if event["name"].endswith("_kernel_time"):
                totals[event["name"].removesuffix("_kernel_time")] += event["dur"]
        return [Timing(node, [node], microseconds / 1000 / runs) for node, microseconds in totals.items()]


class OnnxRuntimeExecutor:
    """Runs a graph on the CPU, and refuses the same calls as its engine would."""

    def __init__(self, graph: Graph, memory: Memory | None = None) -> None:
        self._graph = graph
        self._engine_spec = graph.engine_spec
        self._memory = memory
        self._sessions: dict[int, CpuSession] = {}

    @property
    def _session(self) -> CpuSession:
        """Each process has its own, as a session's threads do not survive a fork."""
        if (process := os.getpid()) not in self._sessions:
            # An executor with memory serves the user.
            self._sessions.setdefault(process, CpuSession(self._graph, prepack=self._memory is not None))
        return self._sessions[process]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        memory, engine_spec = self._memory, self._engine_spec
        assert memory is not None
        engine_spec.admit(
            [tuple(tensor.shape) for tensor in tensors], [memory.dtype_name(tensor) for tensor in tensors]
        )
        arrays = [memory.to_host(tensor) for tensor in tensors]
        for spec, array in zip(engine_spec.inputs, arrays, strict=True):
            if spec.name in engine_spec.shape_inputs:
                engine_spec.admit_values(spec.name, array.reshape(-1).tolist())
        return [memory.from_host(array) for array in self._compute(arrays, engine_spec)]

    def start(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], None]:
        """A call on the CPU leaves no guards to wait for."""
        return self(tensors), None

    def time_layers(self, tensors: Sequence[Tensor]) -> list[Timing]:
        self(tensors)  # A call that is refused is refused here too.
        assert self._memory is not None
        with temporary_folder() as folder:
            session = CpuSession(self._graph, folder, prepack=True)
            for _ in range(RUNS):
                session.run([self._memory.to_host(tensor) for tensor in tensors])
            return session.node_times()

    def run_arrays(self, arrays: Sequence[Array], engine_spec: EngineSpec | None = None) -> list[Array]:
        """Runs at any sizes that the conditions allow, inside the profiles or not."""
        engine_spec = engine_spec or self._engine_spec
        engine_spec.check_conditions(engine_spec.sizes_of(arrays))
        return self._compute(arrays, engine_spec)

    def _compute(self, arrays: Sequence[Array], engine_spec: EngineSpec) -> list[Array]:
        shapes, sizes = [array.shape for array in arrays], engine_spec.sizes_of(arrays)
        results = self._session.run(arrays)
        for number, guard in enumerate(engine_spec.checks, 1):
            waived = any(sizes[axis] == 1 for axis in guard.unless_one)
            if guard.name in results and not (waived or results[guard.name].all()):
                engine_spec.raise_if_failed(number, shapes)
        if SHAPE_CHECK in results:
            engine_spec.raise_if_failed(len(results[SHAPE_CHECK]), shapes)
        if DATA_CHECK in results:
            engine_spec.raise_if_failed(results[DATA_CHECK].item(), shapes)
        return [results[spec.name].astype(numpy_dtype(spec.dtype), copy=False) for spec in engine_spec.outputs]
