"""Converts PyTorch models to TensorRT engines, and checks each engine against its model.

    fast = torch2engine.convert(model, example, precision="fp16")
    engines = torch2engine.accelerate(pipe, lambda: pipe(inputs))

Start with one of these:
    convert: turns a model, a method or an ONNX file into a module that runs on an engine. It is also a decorator.
    accelerate: puts engines inside a whole program, such as a pipeline or `generate`, which then runs unedited.

To get a decorated model's engine:
    engine_of

To deploy a saved model:
    load, load_numpy, export_triton

To take one step alone:
    export_onnx, build_engine

To add an operator:
    register_decomposition, register_rewrite

Every error derives from `Error`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._core import moved as _moved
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

_moved.install()

if TYPE_CHECKING:
    from ._api.convert import convert
    from ._api.load import load
    from ._api.numpy_module import NumpyModule, load_numpy
    from ._api.programs.accelerate import accelerate
    from ._api.programs.engines import Engines
    from ._api.training.decorator import engine_of
    from ._api.triton import export_triton
    from ._build.rewrites.catalog import register_rewrite
    from ._core.calls.call import Call
    from ._core.engine import Engine
    from ._core.gpu.builder_config import BuilderConfig
    from ._core.graph.graph import Graph
    from ._core.report.report import Report
    from ._export.decomposing import register_decomposition
    from .build import build_engine
    from .export import export_onnx
    from .runtime import EngineModule

# Imported at first use, as most of them bring in torch or onnx.
_HOMES = {
    "BuilderConfig": "._core.gpu.builder_config",
    "Call": "._core.calls.call",
    "Engine": "._core.engine",
    "EngineModule": ".runtime",
    "Engines": "._api.programs.engines",
    "Graph": "._core.graph.graph",
    "NumpyModule": "._api.numpy_module",
    "Report": "._core.report.report",
    "accelerate": "._api.programs.accelerate",
    "build_engine": ".build",
    "convert": "._api.convert",
    "engine_of": "._api.training.decorator",
    "export_onnx": ".export",
    "export_triton": "._api.triton",
    "load": "._api.load",
    "load_numpy": "._api.numpy_module",
    "register_decomposition": "._export.decomposing",
    "register_rewrite": "._build.rewrites.catalog",
}

__all__ = [
    "Blocker",
    "BuildError",
    "BuilderConfig",
    "Call",
    "ConversionWarning",
    "Engine",
    "EngineModule",
    "Engines",
    "EnvironmentProblem",
    "Error",
    "ExportError",
    "Graph",
    "InputError",
    "LoadError",
    "NumpyModule",
    "Report",
    "VerificationError",
    "accelerate",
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
