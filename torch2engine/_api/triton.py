"""A model repository for Triton Inference Server's TensorRT backend. Imports no torch."""

from __future__ import annotations

import itertools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .._core.arrays import Array, Shape
from .._core.calls.conditions import Condition, axes_in
from .._core.calls.probes import synthetic_call
from .._core.calls.spec import DATA_CHECK, SEED, SHAPE_CHECK, EngineSpec, corner
from .._core.comparison import compare_arrays
from .._core.engine import BuildInfo, Engine
from .._core.gpu.devices import gpu_index
from .._core.gpu.tensorrt import STANDARD
from .._core.graph.analysis import Source, dependences, typed
from .._core.graph.element_types import type_name
from .._core.graph.graph import Graph, all_nodes
from .._core.options import Options
from .._core.program import Part, Program
from .._core.storage.archive import load_program
from .._core.storage.files import PathLike, as_path, replacing
from .._core.warn import warn
from .._pipeline.raw_plans import with_raw_plan
from .._runtime.on_onnxruntime import CpuSession, OnnxRuntimeExecutor
from .._verify.verifier import default_tolerance
from ..errors import EnvironmentProblem, Error, InputError, brief

_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}
_MOST_SIZES_TRIED = 200_000
_CANNOT = "Triton's TensorRT backend cannot serve this model as it is"


def export_triton(model: Any, repository: PathLike, *, name: str | None = None, overwrite: bool = False) -> Path:
    """Writes a model into a repository for Triton Inference Server, and returns the model's folder.

    The folder gets `config.pbtxt` and `1/model.plan`. The server loads only plans from its own TensorRT, so run this
    in the server's image, on a module from `load`. It needs the extra "triton".

    Args:
        model: A converted module, or the path of a .t2e file.
        repository: The folder that the server is started on.
        name: The model's name there. By default it is the file's, or else "model".
        overwrite: Whether to replace a model of that name.

    Raises:
        InputError: The server could not run this model correctly, for example because part of it is in PyTorch.
    """
    try:
        from google.protobuf import text_format
        from tritonclient.grpc import model_config_pb2 as schema
    except (ImportError, RuntimeError) as error:
        raise EnvironmentProblem(
            f'Triton\'s schema does not import ({brief(error)}). Run: pip install "torch2engine[triton]"'
        ) from error
    is_path = isinstance(model, str) or hasattr(model, "__fspath__")
    program = load_program(model, {}) if is_path else getattr(model, "_program", None)
    if not isinstance(program, Program):
        raise InputError(f"model must be a converted module or the path of a .t2e file, not {model!r:.80}.")
    if name is None:  # macOS may keep an accent apart from its letter.
        name = unicodedata.normalize("NFC", Path(model).stem) if is_path else "model"
    if not re.fullmatch(r"\w[\w. -]*", name):
        raise InputError(f"The name {name!r} is not a plain folder name. Pass one of letters, digits, _, - and dots.")
    if reason := _objection(program):
        raise InputError(f"{_CANNOT}: {reason}")
    folder, part = as_path(repository) / name, program.parts[0]
    if folder.exists() and not overwrite:
        raise InputError(f"{folder} exists already. Choose another name, or overwrite it (--overwrite).")
    if is_path and any(guard.is_on_range for guard in part.graph.engine_spec.checks):
        part = with_raw_plan(part, gpu_index(None), Options(), None, None)
    assert part.engine is not None
    engine = part.engine.unguarded
    for spec in engine.graph.engine_spec.outputs:
        if spec.name in engine.info.shape_outputs and spec.dtype != "int64":
            raise InputError(f"{_CANNOT}: {spec.name!r} is a shape tensor of type {spec.dtype}. Make it int64.")
    config = _config(schema, name, replace(part, graph=engine.graph, engine=engine))
    bounds = _bounds(engine.graph)
    comments = (f"# {' '.join(line.split())}\n" for line in (_requirements(engine), *bounds))
    text = "".join(comments) + text_format.MessageToString(config)
    if text_format.Parse(text, schema.ModelConfig()) != config:
        raise EnvironmentProblem("Triton's schema does not read its own config back. Upgrade tritonclient.")
    try:
        (folder / "1").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}.") from error
    engine.save(folder / "1" / "model.plan")
    with replacing(folder / "config.pbtxt") as file:
        file.write(text.encode())
    if engine.variant != STANDARD:
        warn(
            f"The plan is {engine.built_with}'s, which NVIDIA's Triton images do not load. Run this again "
            "beside the server's own TensorRT, on the module that torch2engine.load gives there."
        )
    if bounds:
        warn(" ".join(bounds))
    return folder


def _requirements(engine: Engine) -> str:
    """What the server must have to load the plan."""
    info = engine.info
    built = f"Built with {engine.built_with}" + (f" on {info.gpu}." if info.gpu else ", on an unknown GPU or none.")
    version = "that TensorRT version"
    if info.config.version_compatible:
        version += " or a later one, the option --backend-config=tensorrt,version-compatible=true,"
    is_wide = info.config.hardware_compatibility == "ampere+"
    return f"{built} The server needs {version} and {'Ampere or later' if is_wide else 'the same compute capability'}."


def _check_outputs(graph: Graph) -> list[str]:
    return [value.name for value in graph.skeleton.graph.output if value.name in (DATA_CHECK, SHAPE_CHECK)]


def _bounds(graph: Graph) -> list[str]:
    """How a client tells that a request has exceeded a bound, such as that on NMS's boxes, and then each bound."""
    meanings = {DATA_CHECK: f"the value of {DATA_CHECK}", SHAPE_CHECK: f"the length of {SHAPE_CHECK}"}
    if not (signs := [meanings[name] for name in _check_outputs(graph)]):
        return []
    return [
        f"Clients must test that {' and '.join(signs)}, among the outputs, {'are' if signs[1:] else 'is'} 0. "
        "Any other number is that of a bound which the request has exceeded, and the results are then wrong.",
        *(f"{number}: {guard.message}" for number, guard in enumerate(graph.engine_spec.checks, 1)),
    ]


def _objection(program: Program) -> str | None:
    part, engine_spec = program.parts[0], program.engine_spec
    edges = (*part.graph.skeleton.graph.input, *part.graph.skeleton.graph.output)
    types = {value.name: type_name(value.type.tensor_type.elem_type) for value in edges}
    if program.target is not None:
        return "it holds the parts of a program, which only that program can call. Convert one part by itself."
    if program.state is not None:
        return f"it keeps state in {', '.join(program.state.attributes)}. Pass the state in and out as arguments."
    if program.signature.changes:
        return f"it changes its argument {program.signature.changes[0]!r}. Return the new value instead."
    if program.others:
        return f"it has {len(program.kinds)} kinds of call, and a served model has one. Convert each by itself."
    if program.host is not None:
        return "part of it runs in PyTorch."
    if part.engine is None:
        return "it has no TensorRT plan. Convert it with TensorRT installed."
    if part.graph.lacks_graph:
        return "its graph is needed for the outputs' shapes, and was not saved."
    nodes = all_nodes(part.graph.skeleton.graph)
    if plugins := sorted({node.op_type for node in nodes if not onnx.defs.has(node.op_type, node.domain)}):
        return (
            f"it uses the plugins {plugins}, whose output shapes are unknown here. Save its plan with "
            "engines[0].save, and start the server with --backend-config=tensorrt,plugins=LIBRARY."
        )
    if "TensorScatter" in part.graph.operators:
        return "its TensorScatter needs an output at an input's address. Convert it again."
    if SEED in types:
        return "it draws random numbers, and needs a new seed at each call."
    if guard := next((guard for guard in engine_spec.checks if not guard.is_on_range and guard.kind != "bound"), None):
        return f"the server would not test its assumptions. {guard.message}"
    if condition := next((each for each in engine_spec.conditions if not _always_holds(each, engine_spec)), None):
        return f"it holds only where {condition}, which the server would not test."
    for spec in (*engine_spec.inputs, *engine_spec.outputs):
        if types.get(spec.name, spec.dtype) != spec.dtype:
            return f"{spec.name!r} is {spec.dtype}, but {types[spec.name]} in the plan."
    if scalar := next(
        (value.name for value in edges if value.name not in part.graph.weights and _is_scalar(value)), None
    ):
        return f"{scalar!r} is a scalar. Give it one axis."
    return None


def _is_scalar(value: Any) -> bool:
    return value.type.tensor_type.HasField("shape") and not value.type.tensor_type.shape.dim


def _always_holds(condition: Condition, engine_spec: EngineSpec) -> bool:
    for profile in engine_spec.profiles:
        ranges = {axis: range(profile[axis][0], profile[axis][2] + 1) for axis in axes_in(condition.expression)}
        if math.prod(map(len, ranges.values())) > _MOST_SIZES_TRIED:
            return False
        if not all(
            condition.holds(dict(zip(ranges, sizes, strict=True))) for sizes in itertools.product(*ranges.values())
        ):
            return False
    return True


def _config(schema: Any, name: str, part: Part) -> Any:
    graph, engine_spec = part.graph, part.graph.engine_spec
    like = [stored.read() for stored in part.test_case.inputs] if part.test_case else None
    used = {value.name for value in graph.skeleton.graph.input}
    inputs = [spec for spec in engine_spec.inputs if spec.name in used]
    info = part.engine.info if part.engine else BuildInfo()
    outputs, by_data = _output_dims(graph, like, info.output_shapes)
    shape_tensors = {*engine_spec.shape_inputs, *info.shape_outputs}
    may_batch = not (by_data or shape_tensors or _check_outputs(graph)) and all(dims[0] == -1 for dims in outputs)
    batch = _batch_axis(graph, like) if may_batch else None
    config = schema.ModelConfig(name=name, platform="tensorrt_plan")
    if batch is not None:
        config.max_batch_size = max(profile[batch][2] for profile in engine_spec.profiles)
        config.dynamic_batching.SetInParent()
    shapes = [tuple(-1 if isinstance(size, str) else size for size in spec.shape) for spec in inputs]
    for entries, specs, all_dims in ((config.input, inputs, shapes), (config.output, engine_spec.outputs, outputs)):
        for spec, dims in zip(specs, all_dims, strict=True):
            kind = schema.DataType.Value(f"TYPE_{_TYPES.get(spec.dtype, spec.dtype.upper())}")
            entry = entries.add(name=spec.name, data_type=kind, dims=dims[batch is not None :] or [1])
            entry.is_shape_tensor = spec.name in shape_tensors
            if batch is not None and len(dims) == 1:  # One number for each request.
                entry.reshape.SetInParent()
    for check in _check_outputs(graph):
        config.output.add(name=check, data_type=schema.TYPE_INT32, dims=[1 if check == DATA_CHECK else -1])
    profiles = [str(index) for index in range(len(engine_spec.plan_profiles))]
    if len(profiles) > 1:  # Each profile gets a context, by default with the scratch memory of the largest.
        config.parameters["execution_context_allocation_strategy"].string_value = "ON_PROFILE_CHANGE"
    config.instance_group.add(count=1, kind=schema.ModelInstanceGroup.KIND_GPU, profile=profiles)
    return config


def _output_dims(
    graph: Graph, like: Sequence[Array] | None, in_plan: Mapping[str, Sequence[int]]
) -> tuple[list[Shape], bool]:
    """Each output's dims, with -1 for sizes that vary, and whether any size may depend on the data.

    The server refuses -1 for a size that is fixed `in_plan`, and TensorRT can prove more sizes than ONNX can.
    """
    engine_spec, session = graph.engine_spec, CpuSession(graph)  # It lets made-up inputs exceed a bound.
    points = [corner(profile, 1) for profile in engine_spec.profiles]
    points += [{**corner(p, 1), axis: p[axis][end]} for p in engine_spec.profiles for axis in p for end in (0, 2)]
    distinct = {tuple(sizes.values()): sizes for sizes in points}.values()
    results = (session.run(synthetic_call(engine_spec, sizes, like)) for sizes in distinct)
    seen = [[result[spec.name].shape for spec in engine_spec.outputs] for result in results]
    model = typed(graph)
    sources, values = dependences(model.graph, graph.weights), {value.name: value for value in model.graph.outputs}
    found = []
    for spec, shapes in zip(engine_spec.outputs, zip(*seen, strict=True), strict=True):
        value = values[spec.name]
        by_data = sources[value].shape > Source.INPUT_SHAPES
        proven = [isinstance(size, int) for size in value.shape or [None] * len(shapes[0])]
        if len(planned := in_plan.get(spec.name, ())) == len(proven):
            proven = [known or size >= 0 for known, size in zip(proven, planned, strict=True)]
        sizes = zip(zip(*shapes, strict=True), proven, strict=True)
        found.append(tuple(each[0] if len(set(each)) == 1 and (fixed or not by_data) else -1 for each, fixed in sizes))
    return found, any(sources[value].shape > Source.INPUT_SHAPES for value in values.values())


def _batch_axis(graph: Graph, like: Sequence[Array] | None) -> str | None:
    """The axis along which requests may be joined: it leads every tensor, and each row has a result of its own."""
    engine_spec = graph.engine_spec
    axis, profile = next(iter(engine_spec.inputs[0].shape), None), engine_spec.profiles[0]
    leads = all(spec.shape[:1] == (axis,) and axis not in spec.shape[1:] for spec in engine_spec.inputs)
    if not isinstance(axis, str) or not leads:
        return None
    served = {size for each in engine_spec.profiles for size in range(each[axis][0], min(each[axis][2], 1 << 16) + 1)}
    others = {repr({name: sizes[::2] for name, sizes in each.items() if name != axis}) for each in engine_spec.profiles}
    if not served >= set(range(1, max(served) + 1)) or max(served) < 2 or len(others) > 1:
        return None
    executor, tolerance = OnnxRuntimeExecutor(graph), default_tolerance(graph, tf32=False) / 10
    together = synthetic_call(engine_spec, {**corner(profile, 1), axis: min(3, max(served))}, like)
    try:
        rows = [executor.run_arrays([array[row : row + 1] for array in together]) for row in range(len(together[0]))]
        joined = [np.concatenate(parts) for parts in zip(*rows, strict=True)]
        pairs = list(zip(executor.run_arrays(together), joined, strict=True))
    except (Error, ValueError):
        return None
    alike = all(len(a) == len(rows) and not compare_arrays(a, b, tolerance).problem for a, b in pairs)
    return axis if alike else None
