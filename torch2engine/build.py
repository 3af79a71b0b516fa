"""Step two: from an ONNX graph to a TensorRT engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx

from ._build.builder.choice import choose_flavour, require_working
from ._build.builder.diagnosis import find_blockers
from ._build.builder.job import BUILD_TIME_LIMIT, Refusal, Settings, run_builder
from ._build.folding import fold_weights
from ._build.optimizations.catalog import in_phases
from ._build.precision.mixed import in_float32
from ._build.rewrites.apply import apply_rewrites
from ._build.rewrites.catalog import last_rewrites_for, rewrites_at_build, rewrites_for
from ._build.rewrites.form import Limits, Rewrite
from ._core.arrays import Calls
from ._core.calls.axes import Profiles, plan_axes
from ._core.calls.probes import made_up_call, resized_calls
from ._core.calls.spec import Contract, corner
from ._core.engine import Engine
from ._core.gpu.devices import gpu_index
from ._core.gpu.tensorrt import Flavour
from ._core.graph.element_types import mentions, retyped
from ._core.graph.graph import Graph
from ._core.graph.guards import seal_checks, settle_checks
from ._core.graph.normalize import with_inputs
from ._core.graph.onnx_files import read_onnx
from ._core.options import Options
from ._core.retry import Setback
from ._core.storage.cache import Cache
from ._core.storage.files import PathLike
from .errors import OUT_OF_MEMORY, BuildError, EnvironmentProblem, InputError

__all__ = ["Engine", "build_engine"]

_CALLS_SURVEYED = 4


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
) -> Engine:
    """Rewrites what TensorRT rejects, and builds. Nothing is verified. The options are those of `convert`."""
    options = Options(
        profiles=profiles,
        workspace=workspace,
        max_loop_steps=max_loop_steps,
        max_items=max_items,
        timeout=timeout,
        progress=progress,
        plugins=plugins,
    )
    index = gpu_index(device)
    flavour = choose_flavour(index) or require_working(index)
    if not isinstance(graph_or_path, (Graph, str, onnx.ModelProto)) and not hasattr(graph_or_path, "__fspath__"):
        raise InputError(
            f"build_engine takes a Graph, an ONNX file's path or an onnx.ModelProto, not {graph_or_path!r:.80}."
        )
    graph = graph_or_path if isinstance(graph_or_path, Graph) else read_onnx(graph_or_path)
    if profiles is not None or graph is not graph_or_path:
        planned = plan_axes(graph.contract.inputs, [], None, profiles, declared=True).contract
        values = {**graph.contract.values, **planned.values}
        graph = with_inputs(
            graph, replace(graph.contract, inputs=planned.inputs, profiles=planned.profiles, values=values, pinned=())
        )
    for profile in graph.contract.profiles:
        for which in range(3):
            graph.contract.check_conditions(corner(profile, which))
    calls = [made_up_call(graph.contract, corner(graph.contract.profiles[0], 1))]
    try:
        if not graph.is_prepared:
            graph = finished(rewritten(graph, flavour, calls, options), flavour, calls, options, tf32=True)
        return compile_graph(graph, settings_for(flavour, index, options), calls)
    except Setback as setback:
        raise setback.explain() from None


def settings_for(flavour: Flavour, device: int | None, options: Options) -> Settings:
    if options.plugins and "plugins" in flavour.lacks:
        raise EnvironmentProblem(f'{flavour.title} takes no plugins. Run: pip install "torch2engine[tensorrt]"')
    cache = Cache.of(options.cache)
    return Settings(
        flavour,
        device,
        None if options.workspace is None else int(options.workspace),
        options.plugin_paths,
        options.timeout or BUILD_TIME_LIMIT,
        options.progress,
        refittable=options.refittable,
        timings=cache.timings(flavour, device) if cache else None,
    )


def _applied(graph: Graph, phases: Sequence[Sequence[Rewrite]], calls: Calls, options: Options) -> Graph:
    limits = Limits(int(options.max_loop_steps), options.max_items and int(options.max_items))
    contract = graph.contract

    def largest() -> Calls:
        return [next(resized_calls(contract, calls, corner(profile, 2))) for profile in contract.profiles]

    try:
        for rewrites in filter(None, phases):
            graph = apply_rewrites(graph, rewrites, calls[:_CALLS_SURVEYED], largest, limits, options.opset is not None)
    except BuildError as error:
        raise Setback.of(error) from None
    return graph


def rewritten(
    graph: Graph, flavour: Flavour | None, calls: Calls, options: Options, speedups: Sequence[Rewrite] = ()
) -> Graph:
    """The graph in operators and types that TensorRT takes. With no flavour, it suits them all."""
    if mentions(graph, "float64"):  # TensorRT has no float64.
        graph = replace(retyped(graph, "float64", "float32"), rewrites={"float64_as_float32": 1})
    tidying, needed = rewrites_for(flavour, options.refittable)
    graph = _applied(in_float32(graph, options.precision), [tidying, *in_phases(speedups), needed], calls, options)
    for dtype in ("int16", "int8"):  # Only the edges still have these, and executors convert there.
        if mentions(graph, dtype) and "DequantizeLinear" not in graph.operators:
            graph = retyped(graph, dtype, "int32")
    return settle_checks(graph)


def finished(graph: Graph, flavour: Flavour | None, calls: Calls, options: Options, tf32: bool) -> Graph:
    """A rewritten graph as TensorRT gets it: with its weights folded and its checks sealed."""
    return seal_checks(fold_weights(_applied(graph, [last_rewrites_for(flavour, tf32)], calls, options)))


def compile_graph(graph: Graph, settings: Settings, calls: Calls) -> Engine:
    """Raises `Setback` if TensorRT refuses the graph."""
    graph = _applied(graph, [rewrites_at_build(settings.flavour)], calls, Options())
    outcome = run_builder(graph, settings)
    if not isinstance(outcome, Refusal):
        built = graph.with_contract(shape_inputs=outcome.shape_inputs)
        return Engine(
            built, settings.flavour, outcome.version, outcome.plan, outcome.kernels, settings.tf32, outcome.refittable
        )
    refusal = outcome
    if settings.device is not None and OUT_OF_MEMORY.search(refusal.reason):
        raise EnvironmentProblem(
            f"The GPU ran out of memory during the build ({refusal.reason}). Free some, or narrow the profile."
        )
    if refusal.stage in ("start", "load"):
        require_working(settings.device)
    if refusal.stage == "start":
        raise EnvironmentProblem(f"{refusal.reason.rstrip('.')}. `torch2engine doctor` checks the installation.")
    step = "timeout" if refusal.stage == "timeout" else "build"
    raise Setback(BuildError, step, refusal.reason, lambda: _explain(graph, refusal, settings, calls))


def _explain(graph: Graph, refusal: Refusal, settings: Settings, calls: Calls) -> BuildError:
    if refusal.stage == "timeout":
        return BuildError(f"{refusal.reason}, and was stopped. Pass a larger timeout, or narrow the profile.")
    blockers, complete = find_blockers(graph, refusal, settings, lambda: _at_corners(graph.contract, calls))
    message = f"{settings.flavour.title} cannot build the graph"
    if not blockers:
        return BuildError(f"{message}: {refusal.reason}. The search for the node at fault ran out of time.")
    return BuildError(f"{message}{'' if complete else ' (the search for more blockers ran out of time)'}:", blockers)


def _at_corners(contract: Contract, calls: Calls) -> Calls:
    return [next(resized_calls(contract, calls, corner(contract.profiles[0], which))) for which in (1, 0, 2)]
