"""Step two: from an ONNX graph to a TensorRT engine."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from ._build.builder.choice import choose_variant, require_working
from ._build.builder.diagnosis import find_blockers
from ._build.builder.job import BUILD_TIME_LIMIT, Built, Refusal, Settings, run_builder
from ._build.folding import fold_weights
from ._build.guards.apply import with_range_guards
from ._build.optimizations.catalog import in_phases
from ._build.rewrites.apply import apply_rewrites
from ._build.rewrites.catalog import last_rewrites_for, rewrites_at_build, rewrites_for
from ._build.rewrites.form import Limits, Rewrite, Rewriting
from ._core.arrays import Calls
from ._core.calls.axes import Profiles, plan_axes
from ._core.calls.probes import resized_calls, synthetic_call
from ._core.calls.spec import EngineSpec, corner
from ._core.engine import BuildInfo, Engine
from ._core.gpu import cuda
from ._core.gpu.builder_config import BuilderConfig
from ._core.gpu.devices import gpu_index
from ._core.gpu.tensorrt import STANDARD, TensorRTVariant
from ._core.graph.element_types import mentions, retyped
from ._core.graph.graph import Graph
from ._core.graph.guards import merge_guard_outputs, resolve_guards
from ._core.graph.normalize import with_inputs
from ._core.graph.onnx_files import read_onnx
from ._core.options import Options
from ._core.retry import AttemptFailed, Budget, Failure
from ._core.storage.cache import Cache
from ._core.storage.files import PathLike, as_path
from ._core.warn import warn
from ._runtime.observation import Shapes
from .errors import OUT_OF_MEMORY, BuildError, EnvironmentProblem, InputError

__all__ = ["BuilderConfig", "Engine", "build_engine"]

_WIDENED = {"int8": "int32", "int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_SAMPLES_FOR_SHAPES = 4


def build_engine(
    graph_or_path: Graph | PathLike | onnx.ModelProto,
    *,
    profiles: Profiles | None = None,
    workspace: int | None = None,
    max_loop_steps: int = 1000,
    max_items: int | None = None,
    timeout: float | None = None,
    device: Any = None,
    progress: bool | None = None,
    plugins: Sequence[PathLike] = (),
    builder_config: BuilderConfig | None = None,
) -> Engine:
    """Builds a TensorRT engine from an ONNX graph, and returns it as an `Engine`. Nothing is verified.

        build_engine("model.onnx", profiles={"batch": (1, 8, 32)}).save("model.engine")

    Operators that TensorRT rejects are rewritten first. To verify the engine, lower its precision or call it from
    Python, pass the file to `convert` instead.

    `graph_or_path` is a `Graph`, the path of an ONNX file, or an `onnx.ModelProto`. Every other argument means what it
    does for `convert`.
    """
    options = Options(
        profiles=profiles,
        workspace=workspace,
        max_loop_steps=max_loop_steps,
        max_items=max_items,
        timeout=timeout,
        progress=progress,
        plugins=plugins,
        builder_config=builder_config,
        guards=False,
    )
    index = gpu_index(device)
    variant = choose_variant(index) or require_working(index)
    if not isinstance(graph_or_path, (Graph, str, onnx.ModelProto)) and not hasattr(graph_or_path, "__fspath__"):
        raise InputError(
            f"build_engine takes a Graph, an ONNX file's path or an onnx.ModelProto, not {graph_or_path!r:.80}."
        )
    has_plugins = bool(options.plugins)
    graph = graph_or_path if isinstance(graph_or_path, Graph) else read_onnx(graph_or_path, has_plugins=has_plugins)
    if profiles is not None or graph is not graph_or_path:
        planned = plan_axes(graph.engine_spec.inputs, [], None, profiles, declared=True).engine_spec
        values = {**graph.engine_spec.values, **planned.values}
        graph = with_inputs(
            graph,
            replace(graph.engine_spec, inputs=planned.inputs, profiles=planned.profiles, values=values, pinned=()),
        )
    for profile in graph.engine_spec.profiles:
        for which in range(3):
            graph.engine_spec.check_conditions(corner(profile, which))
    calls = [synthetic_call(graph.engine_spec, corner(graph.engine_spec.profiles[0], 1))]
    try:
        if not graph.is_prepared:
            graph = rewritten(graph, variant, rewriting_for(graph, calls, options))
            graph = finished(graph, variant, calls, options, tf32=True)
        return compile_graph(graph, settings_for(variant, index, options), calls)
    except AttemptFailed as failure:
        raise failure.explain() from None


def settings_for(variant: TensorRTVariant, device: int | None, options: Options) -> Settings:
    config, cache = options.builder_config or BuilderConfig(), Cache.of(options.cache)
    wanted = {
        "plugins": options.plugins,
        "version compatibility": config.version_compatible,
        "hardware compatibility": config.hardware_compatibility,
    }
    if missing := [feature for feature, value in wanted.items() if value and feature in variant.lacks]:
        raise EnvironmentProblem(
            f"{variant.title} has no {' and no '.join(missing)}. For standard TensorRT, run: {STANDARD.install_hint}"
        )
    return Settings(
        variant,
        device,
        None if options.workspace is None else int(options.workspace),
        options.plugin_paths,
        options.timeout or BUILD_TIME_LIMIT,
        options.progress,
        refittable=options.refittable,
        timings=_timing_cache(variant, config) or (cache.timings(variant, device) if cache else None),
        config=config,
    )


def _timing_cache(variant: TensorRTVariant, config: BuilderConfig) -> Path | None:
    if config.timing_cache is None:
        return None
    path = as_path(config.timing_cache).absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"Cannot write the timing cache {path}: it is a folder, or its folder does not exist.")
    if "timed kernels" in variant.lacks:
        warn(f"{variant.title} times no kernels, so it does not use {path}. Leave the timing cache out.")
    return path


def rewriting_for(graph: Graph, calls: Calls, options: Options) -> Rewriting:
    """The state for rewriting this graph. `calls` are the samples, the example first."""
    engine_spec = graph.engine_spec

    def largest() -> Calls:
        return [next(resized_calls(engine_spec, calls, corner(profile, 2))) for profile in engine_spec.profiles]

    limits = Limits(int(options.max_loop_steps), options.max_items and int(options.max_items))
    shapes = Shapes(graph, lambda: calls[:_SAMPLES_FOR_SHAPES]), Shapes(graph, largest)
    return Rewriting(*shapes, limits, keep_opset=options.opset is not None)


def _applied(graph: Graph, phases: Sequence[Sequence[Rewrite]], rewriting: Rewriting) -> Graph:
    try:
        for rewrites in filter(None, phases):
            graph = apply_rewrites(graph, rewrites, rewriting)
    except BuildError as error:
        raise AttemptFailed.of(Failure.PARSE, error) from None
    return graph


def rewritten(
    graph: Graph,
    variant: TensorRTVariant | None,
    rewriting: Rewriting,
    optimizations: Sequence[Rewrite] = (),
    refittable: bool = False,
) -> Graph:
    """The graph in operators and types that TensorRT takes. With no variant, it suits them all."""
    if mentions(graph, "float64"):  # TensorRT has no float64.
        graph = replace(retyped(graph, "float64", "float32"), rewrites={"float64_as_float32": 1})
    tidying, needed = rewrites_for(variant if variant and variant.uses_native_layers else None, refittable)
    graph = _applied(graph, [tidying, *in_phases(optimizations), needed], rewriting)
    for dtype, wider in _WIDENED.items():  # Only the edges still have these, and executors convert there.
        if mentions(graph, dtype) and (wider == "int64" or "DequantizeLinear" not in graph.operators):
            graph = retyped(graph, dtype, wider)
    return resolve_guards(graph)


def finished(graph: Graph, variant: TensorRTVariant | None, calls: Calls, options: Options, tf32: bool) -> Graph:
    """A rewritten graph as TensorRT gets it: with its weights folded, and all its guards merged into two outputs."""
    tf32 = tf32 and (options.builder_config or BuilderConfig()).tf32
    graph = _applied(graph, last_rewrites_for(variant, tf32), rewriting_for(graph, calls, options))
    graph = merge_guard_outputs(fold_weights(graph))
    return with_range_guards(graph, calls) if options.guards else graph


def compile_graph(graph: Graph, settings: Settings, calls: Calls, budget: Budget | None = None) -> Engine:
    """Raises `AttemptFailed` if TensorRT refuses the graph."""
    deadline = budget or Budget(None)
    graph = _applied(graph, [rewrites_at_build(settings.variant)], rewriting_for(graph, calls, Options()))
    outcome = run_builder(graph, replace(settings, timeout=deadline.limit(settings.timeout) or settings.timeout))
    if not isinstance(outcome, Refusal):
        return _engine(graph, outcome, settings)
    refusal = outcome
    if settings.device is not None and OUT_OF_MEMORY.search(refusal.reason):
        raise EnvironmentProblem(
            f"The GPU ran out of memory during the build ({refusal.reason}). Free some, or narrow the profile."
        )
    if refusal.stage in ("start", "load"):
        require_working(settings.device)
    if refusal.stage == "start":
        raise EnvironmentProblem(f"{refusal.reason.rstrip('.')}. `torch2engine doctor` checks the installation.")
    explain = functools.partial(_explain, graph, refusal, settings, calls, deadline)
    raise AttemptFailed(_kind_of(refusal), BuildError, refusal.reason, explain)


def _engine(graph: Graph, built: Built, settings: Settings) -> Engine:
    info = BuildInfo(
        replace(settings.config, timing_cache=None),
        tuple(Path(path).name for path in settings.plugins),
        "" if settings.device is None else cuda.describe(settings.device),
        built.shape_outputs,
        built.output_shapes,
    )
    return Engine(
        graph.with_spec(shape_inputs=built.shape_inputs),
        settings.variant,
        built.version,
        built.plan,
        built.kernels,
        settings.allows_tf32,
        built.refittable,
        info=info,
        allows_host_code=settings.config.version_compatible,
    )


def _kind_of(refusal: Refusal) -> Failure:
    if refusal.stage == "timeout":
        return Failure.TIMEOUT
    if refusal.stage == "parse":
        return Failure.UNKNOWN_OPERATOR if refusal.lacks_operator else Failure.PARSE
    return Failure.SMALL_SIZE if refusal.blames_profile else Failure.BUILD


def _explain(graph: Graph, refusal: Refusal, settings: Settings, calls: Calls, budget: Budget) -> BuildError:
    if refusal.stage == "timeout":
        return BuildError(f"{refusal.reason}, and was stopped. Pass a larger timeout=, or narrow the profile.")
    blockers, complete = find_blockers(
        graph, refusal, settings, lambda: _at_corners(graph.engine_spec, calls), budget.left
    )
    message = f"{settings.variant.title} cannot build the graph"
    if not blockers:
        return BuildError(f"{message}: {refusal.reason}. The search for the node at fault ran out of time.")
    return BuildError(f"{message}{'' if complete else ' (the search for more blockers ran out of time)'}:", blockers)


def _at_corners(engine_spec: EngineSpec, calls: Calls) -> Calls:
    return [next(resized_calls(engine_spec, calls, corner(engine_spec.profiles[0], which))) for which in (1, 0, 2)]
