"""Raw plans, as trtexec and Polygraphy write them. All that is known of one comes from TensorRT."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx

from .._core.calls.signature import Signature
from .._core.calls.spec import DATA_CHECK, SEED, SHAPE_CHECK, EngineSpec, Range, TensorSpec
from .._core.engine import Engine
from .._core.gpu import cuda
from .._core.gpu.tensorrt import VARIANTS, TensorRTVariant
from .._core.graph.graph import Graph
from .._core.program import Part, Program
from .._core.report.report import Report
from .._core.storage.files import PathLike
from .._core.storage.spool import spooled
from ..errors import EnvironmentProblem, LoadError
from .loaded import DTYPE_NAMES, deserialize, last_error, with_remedies


@contextmanager
def opened_plan(
    path: PathLike, plan: bytes, gpu: int | None, plugins: tuple[str, ...] = ()
) -> Iterator[tuple[TensorRTVariant, Any]]:
    """The first installed TensorRT that loads the plan, and its engine."""
    if gpu is None:
        raise EnvironmentProblem(
            f"{path} is a raw TensorRT plan of {len(plan):,} bytes. Reading one takes a GPU, and none is in use. "
            "A .t2e file opens anywhere."
        )
    reasons = []
    for variant in (variant for variant in VARIANTS.values() if variant.installed):
        trt = variant.load()
        with cuda.Device(gpu):
            _runtime, engine = deserialize(trt, plan, plugins)
            if engine is not None:
                yield variant, engine
                return
        reasons.append(f"{variant.title} {trt.__version__}: {with_remedies(last_error())}")
    raise LoadError(
        f"No installed TensorRT loads the plan {path}. {' '.join(reasons)} "
        "If it is whole, use the version and the GPU that built it."
    )


def program_of_plan(path: PathLike, plan: bytes, gpu: int | None, plugins: tuple[str, ...]) -> Program:
    with opened_plan(path, plan, gpu, plugins) as (variant, engine):
        trt = variant.load_supported()
        engine_spec = _engine_spec(path, trt, engine)
    graph = Graph(onnx.ModelProto(), {}, engine_spec, is_prepared=True)
    built = Engine(graph, variant, trt.__version__, spooled(plan), spooled(b""), tf32=True)
    signature = Signature.of_graph(
        [spec.name for spec in engine_spec.inputs], [spec.name for spec in engine_spec.outputs]
    )
    report = Report(
        "unknown",
        0,
        False,
        "precision unknown",
        [str(spec) for spec in engine_spec.inputs],
        engine_spec.profiles,
        built.built_with,
        unchecked=["everything, as a raw plan has no reference"],
    )
    return Program([Part("", signature, graph, built)], report)


def _engine_spec(path: PathLike, trt: Any, engine: Any) -> EngineSpec:
    inputs, outputs, values = [], [], {}
    profiles: list[dict[str, Range]] = [{} for _ in range(engine.num_optimization_profiles)]
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        kind = engine.get_tensor_dtype(name).name
        if kind not in DTYPE_NAMES or engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
            raise LoadError(
                f"{path} has {name!r} as {engine.get_tensor_format_desc(name)}, which is not the layout of "
                "an ordinary tensor. Build it with linear inputs and outputs of ordinary types."
            )
        if name in (SEED, DATA_CHECK, SHAPE_CHECK):  # The executor handles these.
            continue
        if engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT:
            outputs.append(TensorSpec(name, DTYPE_NAMES[kind]))
            continue
        shape = tuple(
            size if size >= 0 else f"{name}_{axis}" for axis, size in enumerate(engine.get_tensor_shape(name))
        )
        inputs.append(TensorSpec(name, DTYPE_NAMES[kind], shape))
        for index, profile in enumerate(profiles):
            ranges = zip(*engine.get_tensor_profile_shape(name, index), strict=True)
            profile.update({axis: sizes for axis, sizes in zip(shape, ranges, strict=False) if isinstance(axis, str)})
        if engine.get_tensor_location(name) == trt.TensorLocation.HOST:
            each = [engine.get_tensor_profile_values(index, name) for index in range(len(profiles))]
            low, opt, high = (list(zip(*bounds, strict=True)) for bounds in zip(*each, strict=True))
            values[name] = (tuple(map(max, low)), tuple(first for first, *_ in opt), tuple(map(min, high)))
    return EngineSpec(tuple(inputs), tuple(outputs), tuple(profiles), values, shape_inputs=tuple(values))
