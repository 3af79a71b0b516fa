"""How TensorRT 10, TensorRT 11 and TensorRT-RTX differ. Features are detected, never version numbers."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import IO, Any

from ...errors import EnvironmentProblem, brief

_compiling = threading.RLock()


@dataclass(frozen=True)
class TensorRTVariant:
    """`lacks` names what other variants have and this one rejects; a rewrite can ask for it."""

    module: str
    title: str
    extra: str
    builds_without_gpu: bool
    lacks: frozenset[str]

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    @property
    def has_races(self) -> bool:
        """Whether its kernels can race as `_core/graph/overlap.py` describes."""
        return "steady fused operands" in self.lacks

    @property
    def install_hint(self) -> str:
        return f'pip install "torch2engine[{self.extra}]"'

    def load(self) -> Any:
        try:
            return importlib.import_module(self.module)
        except (ImportError, OSError) as error:
            raise EnvironmentProblem(
                f"{self.title} does not import ({brief(error)}). Run: {self.install_hint}"
            ) from error


STANDARD = TensorRTVariant("tensorrt", "TensorRT", "tensorrt", False, frozenset())
RTX = TensorRTVariant(
    "tensorrt_rtx",
    "TensorRT-RTX",
    "rtx",
    True,
    frozenset(
        {
            "NonZero",
            "NonMaxSuppression",
            "plugins",
            "Resize behind control flow",
            "TF32 switch",
            "timed kernels",
            "steady fused operands",
        }
    ),
)
VARIANTS = {variant.module: variant for variant in (STANDARD, RTX)}


def create_network(trt: Any, builder: Any) -> Any:
    """All three make explicit-batch networks only, and all accept this flag, which 11 and RTX imply."""
    return builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))


def build_into(trt: Any, builder: Any, network: Any, config: Any, file: IO[bytes], large: bool) -> bool:
    """Builds, and writes the plan. Releases that can stream it save a large model one copy of its weights in memory."""
    if large and hasattr(builder, "build_serialized_network_to_stream"):

        class Writer(trt.IStreamWriter):  # type: ignore[misc]
            def write(self, data: bytes) -> int:
                return file.write(data)

        return bool(builder.build_serialized_network_to_stream(network, config, Writer()))
    plan = builder.build_serialized_network(network, config)
    return plan is not None and file.write(plan) > 0


def load_plugins(trt: Any, logger: Any, paths: Sequence[str]) -> None:
    """Registers NVIDIA's own plugins, where there are any, and the user's libraries."""
    if not trt.init_libnvinfer_plugins(logger, "") and not hasattr(trt, "IRuntimeCache"):
        raise EnvironmentProblem(f"TensorRT could not register its plugins. Run: {STANDARD.install_hint}")
    for path in paths:
        try:
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise EnvironmentProblem(f"The plugin library {path} does not load: {error}.") from error
        # Older libraries register their plugins as they load; newer ones wait to be asked.
        if hasattr(library, "getCreators") and not trt.get_plugin_registry().load_library(path):
            raise EnvironmentProblem(f"TensorRT refuses the plugin library {path}. Build it for this TensorRT version.")


def compile_lock(trt: Any) -> AbstractContextManager[object]:
    """The lock to hold for all work with an engine, except launching a CUDA graph.

    RTX may compile kernels at any enqueue, and crashes if two threads do so at once.
    """
    return _compiling if hasattr(trt, "IRuntimeCache") else nullcontext()


class ContextFactory:
    """Makes execution contexts that use the caller's scratch memory. It must outlive them.

    RTX compiles kernels for each new context and shape, unless it finds them in the cache that these contexts share.
    """

    def __init__(self, trt: Any, engine: Any, kernels: bytes = b"") -> None:
        self._trt = trt
        self._engine = engine
        self._configs: dict[bool, Any] = {}
        self._cache: Any = None
        if hasattr(trt, "IRuntimeCache"):
            strategies = trt.DynamicShapesKernelSpecializationStrategy
            for one_shape, strategy in ((False, strategies.NONE), (True, strategies.EAGER)):
                config = self._configs[one_shape] = engine.create_runtime_config()
                config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
                config.dynamic_shapes_kernel_specialization_strategy = strategy
                if self._cache is None:
                    self._cache = config.create_runtime_cache()
                    # A cache from another GPU is rejected and leaves this one empty, which costs only time.
                    if kernels and not self._cache.deserialize(kernels):
                        self._cache.reset()
                if not config.set_runtime_cache(self._cache):
                    raise EnvironmentProblem("TensorRT-RTX refused its own kernel cache. Run: torch2engine doctor")

    @property
    def specializes(self) -> bool:
        return bool(self._configs)

    def create(self, one_shape: bool) -> Any:
        """A context, or None on failure. One that serves `one_shape` may compile kernels for just that shape."""
        if self._configs:
            return self._engine.create_execution_context(self._configs[one_shape])
        return self._engine.create_execution_context(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)

    def serialized(self) -> bytes:
        return b"" if self._cache is None else bytes(self._cache.serialize() or b"")

    def with_kernels(self, kernels: bytes) -> ContextFactory:
        return ContextFactory(self._trt, self._engine, kernels)


def keeps_timings(trt: Any) -> bool:
    """Standard TensorRT times its kernels as it builds, and can reuse the timings. RTX times none."""
    return not hasattr(trt, "IRuntimeCache")


def can_capture(context: Any, stream: int) -> bool:
    """Whether to try capturing a CUDA graph. RTX can tell beforehand; with the others, trying is the test."""
    return not hasattr(context, "is_stream_capturable") or bool(context.is_stream_capturable(stream))
