"""torch2engine check"""

from __future__ import annotations

import argparse

from .._core.graph.onnx_files import read_onnx
from ..build import build_engine
from ..errors import BuildError
from .main import Result
from .shapes import build_options

_DEFAULT_SIZES = (1, 64)  # For a leading axis and for the others, where no shapes are given.


def run(arguments: argparse.Namespace) -> Result:
    graph, options = read_onnx(arguments.file), build_options(arguments)
    given = options["profiles"] or {}
    known: dict[object, int] = {}
    for spec in graph.engine_spec.inputs:
        known.update(zip(spec.shape, given[spec.name][1], strict=False) if spec.name in given else ())
    assumed = {}
    for spec in graph.engine_spec.inputs:
        if spec.name not in given and any(isinstance(size, str) for size in spec.shape):
            defaults = [_DEFAULT_SIZES[axis > 0] for axis in range(len(spec.shape))]
            pairs = zip(spec.shape, defaults, strict=True)
            assumed[spec.name] = [s if isinstance(s, int) else known.setdefault(s, n) if s else n for s, n in pairs]
    options["profiles"] = {**given, **{name: (shape,) * 3 for name, shape in assumed.items()}}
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
