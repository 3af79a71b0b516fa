"""An engine on a GPU: its bindings, by name, and TensorRT's reasons when something fails."""

from __future__ import annotations

import functools
import math
import os
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._core.calls.spec import DATA_CHECK, SEED, SHAPE_CHECK
from .._core.engine import Engine
from .._core.gpu import cuda, tensorrt
from ..errors import OUT_OF_MEMORY, BuildError, EnvironmentProblem, LoadError, brief
from .kernels import Kernels
from .memory import Memory, Tensor

DTYPE_NAMES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
_recent = threading.local()


def last_error() -> str:
    """What TensorRT has reported in this thread since the last time of asking."""
    texts = _recent.__dict__.pop("texts", [])
    return brief(" ".join(texts)) or "TensorRT gave no reason"


@functools.cache
def _reporters(trt: Any) -> tuple[Any, Any]:
    """A silent logger and an error recorder. TensorRT keeps bare pointers to them, so they live for ever."""

    class Recorder(trt.IErrorRecorder):  # type: ignore[misc]
        def report_error(self, code: Any, text: str) -> bool:
            _recent.texts = [*getattr(_recent, "texts", [])[-2:], text]
            return False

        def num_errors(self) -> int:
            return 0

        get_num_errors = num_errors

        def has_overflowed(self) -> bool:
            return False

        def clear(self) -> None:
            _recent.texts = []

    return trt.Logger(trt.ILogger.INTERNAL_ERROR), Recorder()


def deserialize(trt: Any, plan: bytes, plugins: tuple[str, ...] = (), host_code: bool = False) -> tuple[Any, Any]:
    """The runtime, which must outlive the engine, and the engine, or None if the plan does not load.

    A plan with `host_code`, such as its own runtime, runs that code on the CPU as it loads.
    """
    logger, recorder = _reporters(trt)
    tensorrt.load_plugins(trt, logger, plugins)
    runtime = trt.Runtime(logger)
    runtime.error_recorder = recorder
    if host_code or tensorrt.is_switched_on(tensorrt.HOST_CODE_VARIABLE):
        runtime.engine_host_code_allowed = True
    recorder.clear()
    return runtime, runtime.deserialize_cuda_engine(plan)


def with_remedies(reason: str, built_with: Sequence[str] = (), given: Sequence[str] = ()) -> str:
    """TensorRT's reason for not loading a plan, and what may help. The others are lists of plugin libraries."""
    sentences = [reason.rstrip(".")]
    if missing := [name for name in built_with if name not in map(os.path.basename, given)]:
        sentences.append(f"It was built with the plugin libraries {missing}. Pass their paths in plugins= or --plugins")
    if re.search(r"host.?code", reason, re.IGNORECASE):
        sentences.append(f"If you trust the plan, set {tensorrt.HOST_CODE_VARIABLE}=1")
    return ". ".join(sentences) + "."


@dataclass(frozen=True)
class Binding:
    """`index` is the tensor's position in the spec. `on_host` marks one whose values TensorRT uses as a shape."""

    name: str
    index: int
    dtype: str
    on_host: bool


class LoadedEngine:
    def __init__(self, engine: Engine, plugins: tuple[str, ...], device: int) -> None:
        self.trt = trt = engine.variant.load_supported()
        self.engine_spec = engine_spec = engine.graph.engine_spec
        self.compile_lock = tensorrt.compile_lock(trt)
        with self.compile_lock:
            runtime, native = deserialize(trt, engine.stored_plan.read(), plugins, engine.allows_host_code)
            factory = None if native is None else tensorrt.ContextFactory(trt, native, engine.kernels.read())
        if factory is None:
            reason = last_error()
            if OUT_OF_MEMORY.search(reason):
                raise EnvironmentProblem(f"The GPU has too little free memory to load the engine: {reason}")
            raise LoadError(
                f"The plan built with {engine.built_with} does not load with version {trt.__version__} "
                f"on {cuda.describe(device)}: {with_remedies(reason, engine.info.plugins, plugins)}"
            )
        self.kernels, self.native, self._runtime = Kernels(factory), native, runtime
        self._refitter: Any = None
        self._callers: set[int] = set()
        self._lock = threading.Lock()
        self.scratch_bytes: int = native.device_memory_size_v2

        def bind(name: str, index: int) -> Binding:
            on_host = native.get_tensor_location(name) == trt.TensorLocation.HOST
            return Binding(name, index, DTYPE_NAMES[native.get_tensor_dtype(name).name], on_host)

        # The engine's order is its own, and it may have dropped inputs that the graph does not use.
        present = {native.get_tensor_name(index) for index in range(native.num_io_tensors)}
        inputs = [*(spec.name for spec in engine_spec.inputs), SEED]
        outputs = [spec.name for spec in engine_spec.outputs]
        outputs += [name for name in (DATA_CHECK, SHAPE_CHECK) if name in present]
        if odd := (present - {*inputs, *outputs}) | (set(outputs) - present):
            raise LoadError(
                f"The plan and its graph disagree about the tensors {sorted(odd)}. Convert the model again."
            )
        self.inputs = [bind(name, index) for index, name in enumerate(inputs) if name in present]
        self.outputs = [bind(name, index) for index, name in enumerate(outputs)]
        # By input, the output that TensorRT writes over it, as with a key-value cache.
        aliased = getattr(native, "get_aliased_input_tensor", lambda name: None)
        self.aliases = {name: output for output in self.outputs if (name := aliased(output.name))}

    def create_context(self, factory: tensorrt.ContextFactory, profile: int, stream: int, one_shape: bool) -> Any:
        with self._lock:
            context = factory.create(one_shape)
        if context is None or (profile and not context.set_optimization_profile_async(profile, stream)):
            raise EnvironmentProblem(
                f"TensorRT could not set up the engine: {last_error()}. If memory ran out, free some."
            )
        context.nvtx_verbosity = self.trt.ProfilingVerbosity.NONE  # Details would cost host time at each enqueue.
        return context

    def has_one_caller(self) -> bool:
        """Whether only this thread has called. Another that synchronises the GPU during a capture gets an error."""
        if len(self._callers) < 2:
            self._callers.add(threading.get_ident())
        return len(self._callers) == 1

    def refit(self, weights: Mapping[str, Tensor], memory: Memory) -> None:
        trt, stream = self.trt, memory.stream()
        kinds = {dtype: getattr(trt.DataType, name) for name, dtype in DTYPE_NAMES.items()}
        with self.compile_lock:
            # Kept, as RTX compiles kernels for a refitter's first use.
            refitter = self._refitter = self._refitter or trt.Refitter(self.native, _reporters(trt)[0])
            for name in refitter.get_all_weights():
                tensor = weights[name]
                held = trt.Weights(kinds[memory.dtype_name(tensor)], memory.pointer(tensor), math.prod(tensor.shape))
                if not refitter.set_named_weights(name, held, trt.TensorLocation.DEVICE):
                    raise BuildError(f"TensorRT refuses the new value of {name!r}: {last_error()}")
            done = refitter.refit_cuda_engine_async(stream)
            cuda.synchronize(stream)
        if not done:
            raise BuildError(f"TensorRT could not refit the engine: {last_error()}")

    def serialized(self) -> bytes:
        with self.compile_lock:
            settings = self.native.create_serialization_config()
            fine = True
            if hasattr(self.trt.SerializationFlag, "INCLUDE_REFIT"):  # Older releases have no such choice.
                fine = settings.set_flag(self.trt.SerializationFlag.INCLUDE_REFIT)
            plan = self.native.serialize_with_config(settings)
        if plan is None or not fine:
            raise BuildError(f"TensorRT could not serialize the refitted engine: {last_error()}")
        return bytes(plan)

    def close(self) -> None:
        """Frees the engine. All of its contexts must be gone by now."""
        with self.compile_lock:
            del self._refitter, self.kernels, self.native, self._runtime
