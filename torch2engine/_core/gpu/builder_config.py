"""The settings of TensorRT's builder that a user may choose."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ...errors import InputError

# The names that trtexec has for them, and those of TensorRT's `HardwareCompatibilityLevel`.
HARDWARE_LEVELS = {"ampere+": "AMPERE_PLUS", "sameComputeCapability": "SAME_COMPUTE_CAPABILITY"}


@dataclass(frozen=True)
class BuilderConfig:
    """Settings for TensorRT's builder. The defaults are TensorRT's own.

    Args:
        optimization_level: From 0 to 5. A higher level searches longer for fast kernels.
        tf32: Whether float32 matmuls and convolutions may round their operands to TF32.
        sparse_weights: Whether to use sparse kernels for weights that are already pruned to the 2:4 pattern.
        version_compatible: Whether the plan carries its own runtime, so that later TensorRT releases load it.
        hardware_compatibility: "ampere+" or "sameComputeCapability", for a plan that other GPUs load.
        timing_cache: The file that keeps kernel timings from build to build, instead of the one in the cache folder.
    """

    optimization_level: int | None = None
    tf32: bool = True
    sparse_weights: bool = False
    version_compatible: bool = False
    hardware_compatibility: str | None = None
    timing_cache: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        level = self.optimization_level
        self._require("optimization_level", level is None or (type(level) is int and 0 <= level <= 5), "from 0 to 5")
        for name in ("tf32", "sparse_weights", "version_compatible"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        levels = (None, *HARDWARE_LEVELS)
        self._require("hardware_compatibility", self.hardware_compatibility in levels, f"one of {levels}")
        self._require("timing_cache", isinstance(self.timing_cache, str | os.PathLike | None), "a path, or None")

    def _require(self, name: str, fine: bool, allowed: str) -> None:
        if not fine:
            raise InputError(f"{name}={getattr(self, name)!r} is not allowed. It must be {allowed}.")
