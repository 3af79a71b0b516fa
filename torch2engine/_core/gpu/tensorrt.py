"""How TensorRT 10, TensorRT 11 and TensorRT-RTX differ. Features are detected, never version numbers."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import IO, Any

from ...errors import EnvironmentProblem, InputError, brief
from . import cuda

VARIANT_VARIABLE = "TORCH2ENGINE_TENSORRT"
NATIVE_LAYERS_VARIABLE = "TORCH2ENGINE_NATIVE_LAYERS"
HOST_CODE_VARIABLE = "TORCH2ENGINE_ALLOW_HOST_CODE"

_compiling = threading.RLock()
_loading_plugins = threading.Lock()
_loaded_plugins: set[tuple[str, str]] = set()


def is_switched_on(variable: str) -> bool:
    value = os.environ.get(variable) or "0"
    if value not in ("0", "1"):
        raise InputError(f"{variable} is {value!r}, but must be 0 or 1.")
    return value == "1"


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
    def uses_native_layers(self) -> bool:
        """Whether the user wants this variant's own layers and plugins in place of the rewrites that RTX needs.

        By default all variants get the rewrites, as several of those layers are wrong on some inputs without an error.
        """
        return "plugins" not in self.lacks and is_switched_on(NATIVE_LAYERS_VARIABLE)

    @property
    def has_races(self) -> bool:
        """Whether its kernels may race as `_core/graph/overlap.py` describes. RTX's do, and all share its compiler."""
        return not self.uses_native_layers

    @property
    def install_hint(self) -> str:
        """The plain extras bring builds for CUDA 13, which a driver for CUDA 12 cannot run."""
        suffix = "-cu12" if (cuda.driver_version() or "").startswith("12.") else ""
        return f'pip install "torch2engine[{self.extra}{suffix}]"'

    def load(self) -> Any:
        try:
            return importlib.import_module(self.module)
        except (ImportError, OSError) as error:
            raise EnvironmentProblem(
                f"{self.title} does not import ({brief(error)}). Run: {self.install_hint}"
            ) from error

    def load_supported(self) -> Any:
        """Like `load`, but refuses a release that is too old to run an engine. A system's install may be one."""
        trt = self.load()
        if not hasattr(trt.ICudaEngine, "device_memory_size_v2"):
            raise EnvironmentProblem(
                f"{self.title} {trt.__version__} is too old: torch2engine needs 10.8 or newer. Run: {self.install_hint}"
            )
        return trt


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
            "version compatibility",
            "hardware compatibility",
        }
    ),
)
VARIANTS = {variant.module: variant for variant in (STANDARD, RTX)}


def chosen_variant() -> TensorRTVariant | None:
    """The variant that the user has chosen to build with, if any."""
    name, by_name = os.environ.get(VARIANT_VARIABLE), {"standard": STANDARD, "rtx": RTX}
    if name and name.lower() not in by_name:
        raise InputError(f"{VARIANT_VARIABLE} is {name!r}, but must be standard or rtx.")
    return by_name[name.lower()] if name else None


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
        with _loading_plugins:  # TensorRT refuses a library whose plugins it has registered already.
            if (key := (trt.__name__, os.path.realpath(path))) not in _loaded_plugins:
                _load_library(trt, path)
                _loaded_plugins.add(key)


def _load_library(trt: Any, path: str) -> None:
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
