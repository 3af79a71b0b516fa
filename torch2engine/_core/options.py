"""The options of a conversion, checked once."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from ..errors import InputError
from .calls.axes import DynamicAxes, Profiles
from .gpu.builder_config import BuilderConfig
from .storage.files import PathLike

BACKENDS = ("auto", "tensorrt", "onnxruntime")
PRECISIONS = ("fp32", "fp16", "bf16", "int8", "fp8", "int8+fp16", "fp8+fp16")
_CHOICES = {
    "exporter": ("auto", "dynamo", "torchscript"),
    "backend": BACKENDS,
    "fallback": ("torch", "error"),
    "precision": (None, *PRECISIONS),
}
# These reach an engine only through its spec, or not at all. Every other option is part of the cache's key.
_INCIDENTAL = (
    "dynamic_axes",
    "profiles",
    "fallback",
    "cuda_graphs",
    "check_new_shapes",
    "timeout",
    "time_budget",
    "device",
    "progress",
    "plugins",
    "cache",
)


@dataclass(frozen=True)
class Options:
    dynamic_axes: DynamicAxes | None = None
    profiles: Profiles | None = None
    opset: int | None = None
    simplify: bool = True
    exporter: str = "auto"
    fallback: str = "error"
    verify: bool | Callable[[Any, Any], bool] = True
    tolerance: float | None = None
    backend: str = "auto"
    max_loop_steps: int = 1000
    max_items: int | None = None
    cuda_graphs: bool = True
    workspace: int | None = None
    timeout: float | None = None
    device: Any = None
    progress: bool | None = None
    plugins: Sequence[PathLike] = ()
    precision: str | None = None
    refittable: bool = False
    tune: bool = False
    cache: bool | PathLike = False
    time_budget: float | None = None
    guards: bool = True
    check_new_shapes: bool = False
    builder_config: BuilderConfig | None = None
    _tries_size_one: bool = False  # Not the user's: the profiles were guessed, and their minimums may be lowered.
    _may_decline: bool = False  # Not the user's: PyTorch stands by for the shapes that the graph does not hold for.
    _is_lenient: bool = False  # Not the user's: the axes and profiles may name inputs of other kinds of call.
    _may_write_inputs: bool = False  # Not the user's: PyTorch stands by for calls whose arguments share memory.
    _is_steady_state: bool = False  # Not the user's: another engine stands by for the start of a stream.
    _pins_sizes: bool = True  # Not the user's: off where the sample's sizes are no more likely than others.

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {choices}")
        for name in ("simplify", "cuda_graphs", "refittable", "tune", "guards", "check_new_shapes"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        numbers = {
            "max_items": Integral,
            "workspace": Integral,
            "tolerance": Real,
            "timeout": Real,
            "time_budget": Real,
        }
        for name, kind in numbers.items():
            value = getattr(self, name)
            self._require(name, value is None or _is_positive(value, kind), "a positive number, or None")
        self._require("max_loop_steps", _is_positive(self.max_loop_steps, Integral, 2**31 - 1), "a positive integer")
        self._require("opset", self.opset is None or (isinstance(self.opset, int) and self.opset >= 9), "9 or more")
        self._require("verify", isinstance(self.verify, bool) or callable(self.verify), "True, False or a function")
        self._require("progress", self.progress in (None, True, False), "True, False or None")
        self._require(
            "cache", isinstance(self.cache, (bool, str, os.PathLike)) and self.cache != "", "a folder or a bool"
        )
        self._require("plugins", isinstance(self.plugins, (list, tuple)), "a list of paths")
        self._require("builder_config", isinstance(self.builder_config, BuilderConfig | None), "a BuilderConfig")

    def _require(self, name: str, fine: bool, allowed: str) -> None:
        if not fine:
            raise InputError(f"{name}={getattr(self, name)!r} is not allowed. It must be {allowed}.")

    @classmethod
    def names(cls) -> list[str]:
        return [name for name in cls.__dataclass_fields__ if not name.startswith("_")]

    def that_shape_the_engine(self) -> dict[str, Any]:
        chosen = {name: value for name, value in vars(self).items() if name not in _INCIDENTAL}
        return {**chosen, "verify": "a function" if callable(self.verify) else self.verify}

    @property
    def plugin_paths(self) -> tuple[str, ...]:
        return tuple(os.path.abspath(os.path.expanduser(path)) for path in self.plugins)


def _is_positive(value: Any, kind: type, limit: int = 2**62) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and 0 < value < limit  # type: ignore[operator]
