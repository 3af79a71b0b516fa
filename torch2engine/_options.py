"""The options of a conversion, checked once."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from ._calls.axes import DynamicAxes, Profiles
from ._files import PathLike
from .errors import InputError

BACKENDS = ("auto", "tensorrt", "onnxruntime")
_CHOICES = {"exporter": ("auto", "dynamo", "torchscript"), "backend": BACKENDS, "fallback": ("torch", "error")}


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

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {choices}")
        for name in ("simplify", "cuda_graphs"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name, kind in {"max_items": Integral, "workspace": Integral, "tolerance": Real, "timeout": Real}.items():
            value = getattr(self, name)
            self._require(name, value is None or _is_positive(value, kind), "a positive number, or None")
        self._require("max_loop_steps", _is_positive(self.max_loop_steps, Integral, 2**31 - 1), "a positive integer")
        self._require("opset", self.opset is None or (isinstance(self.opset, int) and self.opset >= 9), "9 or more")
        self._require("verify", isinstance(self.verify, bool) or callable(self.verify), "True, False or a function")
        self._require("progress", self.progress in (None, True, False), "True, False or None")
        self._require("plugins", isinstance(self.plugins, (list, tuple)), "a list of paths")

    def _require(self, name: str, fine: bool, allowed: str) -> None:
        if not fine:
            raise InputError(f"{name}={getattr(self, name)!r} is not allowed. It must be {allowed}.")

    @property
    def plugin_paths(self) -> tuple[str, ...]:
        return tuple(os.path.abspath(path) for path in self.plugins)


def _is_positive(value: Any, kind: type, limit: int = 2**62) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and 0 < value < limit  # type: ignore[operator]
