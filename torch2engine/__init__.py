"""One line from a PyTorch module to a verified TensorRT engine."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    Blocker,
    BuildError,
    ConversionWarning,
    EnvironmentProblem,
    Error,
    ExportError,
    InputError,
    LoadError,
    VerificationError,
)

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ._calls.call import Call
    from ._convert import convert
    from ._engine import Engine
    from ._exporters.decomposing import register_decomposition
    from ._graph.graph import Graph
    from ._load import load
    from ._numpy_module import NumpyModule, load_numpy
    from ._report import Report
    from ._rewrites.catalog import register_rewrite
    from ._training.decorator import engine_of
    from ._triton import export_triton
    from .build import build_engine
    from .export import export_onnx
    from .runtime import EngineModule

# Imported at first use, as most of them bring in torch or onnx.
_HOMES = {
    "Call": "._calls.call",
    "Engine": "._engine",
    "EngineModule": ".runtime",
    "Graph": "._graph.graph",
    "NumpyModule": "._numpy_module",
    "Report": "._report",
    "build_engine": ".build",
    "convert": "._convert",
    "engine_of": "._training.decorator",
    "export_onnx": ".export",
    "export_triton": "._triton",
    "load": "._load",
    "load_numpy": "._numpy_module",
    "register_decomposition": "._exporters.decomposing",
    "register_rewrite": "._rewrites.catalog",
}

__all__ = [
    "Blocker",
    "BuildError",
    "Call",
    "ConversionWarning",
    "Engine",
    "EngineModule",
    "EnvironmentProblem",
    "Error",
    "ExportError",
    "Graph",
    "InputError",
    "LoadError",
    "NumpyModule",
    "Report",
    "VerificationError",
    "build_engine",
    "convert",
    "engine_of",
    "export_onnx",
    "export_triton",
    "load",
    "load_numpy",
    "register_decomposition",
    "register_rewrite",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    if name in ("export", "build", "runtime"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
