"""Step one: from a model to a simplified ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from ._core.calls.axes import DynamicAxes, Profiles
from ._core.graph.graph import Graph
from ._core.options import Options
from ._core.progress import Clock
from ._core.retry import Budget, InUse, Strategy, search
from ._export.describe import described
from ._export.exporters import KEEPING_NUMBERS
from ._export.stages import ExportStages
from ._runtime.on_onnxruntime import OnnxRuntimeExecutor
from ._verify.attempt import AttemptVerifier
from ._verify.minimum import lower_minimum

__all__ = ["Graph", "export_onnx"]


def export_onnx(
    model: nn.Module,
    example: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    profiles: Profiles | None = None,
    opset: int | None = None,
    simplify: bool = True,
    exporter: str = "auto",
    verify: bool | Callable[[Any, Any], bool] = True,
    tolerance: float | None = None,
    timeout: float | None = None,
    time_budget: float | None = None,
) -> Graph:
    """Exports a model to ONNX, verifies the graph on ONNX Runtime, and returns it as a `Graph`.

        export_onnx(model, example, dynamic_axes={"x": {0: "batch"}}).save("model.onnx")

    It needs neither a GPU nor TensorRT. `model` is an `nn.Module` that keeps no state between calls. Every other
    argument means what it does for `convert`.

    If the graph holds for only one side of a Python branch, it has extra outputs named "t2e.check.N". The other
    outputs are valid only while those are true.
    """
    options = Options(
        dynamic_axes=dynamic_axes,
        profiles=profiles,
        opset=opset,
        simplify=simplify,
        exporter=exporter,
        verify=verify,
        tolerance=tolerance,
        timeout=timeout,
        time_budget=time_budget,
        backend="onnxruntime",
    )
    budget, clock = Budget(time_budget), Clock()
    with described(model, example, samples, options) as source:
        stages = ExportStages(source, options, budget, clock)

        def attempt(strategy: Strategy) -> Graph:
            exported = stages.export(strategy.exporter)
            simplified = stages.simplify(exported, strategy.simplify)
            lowered = lower_minimum(simplified.graph, source.verifier, source.open_minimum, strategy.raised)
            graph = replace(simplified.graph, engine_spec=lowered.after)
            steps = {**simplified.steps, list(simplified.steps)[-1]: graph}
            verifier = AttemptVerifier(source.verifier, lowered, steps, bool(verify), InUse())
            verifier.verify(OnnxRuntimeExecutor(graph).run_arrays, _stretched(graph) if verify else graph)
            return graph

        return search(
            attempt, [Strategy(name, simplify) for name in source.exporters], budget, clock, [KEEPING_NUMBERS]
        ).result


def _stretched(graph: Graph) -> Graph:
    """An ONNX file has no profile, so an axis that was seen at one size must prove itself at larger ones."""
    profiles = tuple(
        {axis: (low, opt, 2 * high + 3 if opt == high else high) for axis, (low, opt, high) in profile.items()}
        for profile in graph.engine_spec.profiles
    )
    return graph.with_spec(profiles=profiles)
