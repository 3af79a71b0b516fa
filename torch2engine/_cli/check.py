"""torch2engine check"""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

from .._core.graph.graph import Graph
from .._core.graph.onnx_files import read_onnx
from .._core.storage.torch_files import is_torch_file
from ..build import build_engine
from ..errors import BuildError
from .main import Result
from .options import shared_options

_DEFAULT_SIZES = (1, 64)  # For a leading axis and for the others, where no shapes are given.


def run(arguments: argparse.Namespace) -> Result:
    if is_torch_file(arguments.file):
        from .torch_files import TorchFile  # It brings in torch.

        graph = TorchFile(arguments.file, arguments).graph
    else:
        graph = read_onnx(arguments.file, has_plugins=bool(arguments.plugins))
    options = shared_options(arguments, lambda: graph)
    guesses = [_assumed_shapes(graph, given) for given in options["profiles"]]
    options["profiles"] = [
        {**given, **{name: (shape,) * 3 for name, shape in guess.items()}}
        for given, guess in zip(options["profiles"], guesses, strict=True)
    ]
    assumed = {name: shape for guess in reversed(guesses) for name, shape in guess.items()}
    note = f" Dynamic inputs were tried at {assumed}; --shapes sets others." if assumed else ""
    try:
        engine = build_engine(graph, **options)
    except BuildError as error:
        raise BuildError(note.strip() + " " * bool(note) + error.summary, error.blockers) from error
    rewrites = dict(engine.graph.rewrites)
    text = f"No blockers: {engine.built_with} builds it" + (
        f" after the rewrites {', '.join(rewrites)}." if rewrites else "."
    )
    return Result(
        {"blockers": [], "built_with": engine.built_with, "rewrites": rewrites, "assumed_shapes": assumed}, text + note
    )


def _assumed_shapes(graph: Graph, given: Mapping[str, Any]) -> dict[str, list[int]]:
    """Shapes for the dynamic inputs that a profile leaves out."""
    known: dict[object, int] = {}
    for spec in graph.engine_spec.inputs:
        known.update(zip(spec.shape, given[spec.name][1], strict=False) if spec.name in given else ())
    assumed = {}
    for spec in graph.engine_spec.inputs:
        if spec.name not in given and any(isinstance(size, str) for size in spec.shape):
            defaults = [_DEFAULT_SIZES[axis > 0] for axis in range(len(spec.shape))]
            pairs = zip(spec.shape, defaults, strict=True)
            assumed[spec.name] = [s if isinstance(s, int) else known.setdefault(s, n) if s else n for s, n in pairs]
    return assumed
