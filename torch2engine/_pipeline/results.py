"""Where a conversion's result runs, and what one converted graph comes with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .._build.precision.mixed import Reduced
from .._core.arrays import Array, StoredArray
from .._core.calls.probes import synthetic_call
from .._core.gpu import cuda
from .._core.gpu.tensorrt import TensorRTVariant
from .._core.graph.element_types import precision_of
from .._core.graph.graph import Graph
from .._core.program import Part, StoredTestCase
from .._core.report.report import Report
from .._core.retry import Strategy
from .._core.storage.spool import Spool
from .._runtime.executor import Executor
from .._verify.reference import ReferenceFailedError
from .._verify.verifier import Findings, Verifier


@dataclass(frozen=True)
class Target:
    """`gpu` is None where calls run on ONNX Runtime, and `variant` where no engine is built."""

    gpu: int | None
    variant: TensorRTVariant | None

    def __str__(self) -> str:
        return "ONNX Runtime (CPU)" if self.gpu is None else cuda.describe(self.gpu)


@dataclass(frozen=True)
class Converted:
    part: Part
    executor: Executor
    report: Report
    exported: str = ""  # A digest of the graph as exported, without its weights.


def report_of(part: Part, strategy: Strategy, reduced: Reduced) -> Report:
    graph, engine_spec = part.graph, part.graph.engine_spec
    return Report(
        exporter=strategy.exporter,
        opset=graph.opset,
        simplified=strategy.simplify,
        precision=precision_of(graph),
        inputs=[str(spec) for spec in engine_spec.inputs],
        profiles=engine_spec.profiles,
        built_with=part.engine.built_with if part.engine else None,
        rewrites=graph.rewrites,
        conditions=[
            *map(str, engine_spec.conditions),
            *dict.fromkeys(guard.message for guard in engine_spec.checks if not guard.is_on_range),
        ],
        notes=(*strategy.notes, *reduced.notes),
        reduced_share=reduced.share,
        kept_in_float32=reduced.kept,
        static_speed_at=engine_spec.pinned,
    )


def with_findings(report: Report, findings: Findings | None, verifier: Verifier, target: Target) -> Report:
    if findings is None:
        return replace(report, unchecked=["everything, as verify=False"])
    untried = ["the TensorRT engine itself, as there is no GPU"] if target.gpu is None and target.variant else []
    return replace(
        report,
        verified_on=str(target),
        verified_against=verifier.reference.name,
        tolerance=findings.tolerance,
        tolerances=findings.tolerances,
        errors=findings.errors,
        checked=findings.checked,
        unchecked=findings.unchecked + untried,
        notes=[*report.notes, *findings.notes],
    )


def stored_test_case(verifier: Verifier, graph: Graph) -> StoredTestCase | None:
    """For checking an engine that is rebuilt from a saved file. The user's samples never go into one."""
    smallest = min(verifier.calls, key=lambda call: sum(array.size for array in call) or float("inf"))
    inputs: Sequence[Array] = synthetic_call(graph.engine_spec, graph.engine_spec.sizes_of(smallest), like=smallest)
    if verifier.reference.is_random:
        return None
    try:
        outputs = verifier.reference.run_as_verified(inputs)
    except ReferenceFailedError:
        return None
    spool = Spool()
    return StoredTestCase(*([StoredArray.of(array, spool) for array in side] for side in (inputs, outputs)))
