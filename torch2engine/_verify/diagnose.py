"""Finding the step that made a conversion wrong, and the first layer that diverges."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from .._core.arrays import Array, is_float
from .._core.calls.spec import TensorSpec
from .._core.comparison import compare_arrays
from .._core.graph.analysis import Source, dependences, typed
from .._core.graph.graph import Graph
from .._core.graph.origin import Origin
from .._runtime.observation import observe_values
from .._runtime.on_onnxruntime import OnnxRuntimeExecutor
from ..errors import Blocker, EnvironmentProblem, Error, VerificationError
from .verifier import MismatchError, Run, Verifier

EXPORT, ONNXSIM, REWRITE, PRECISION, TENSORRT = "export", "onnxsim", "a rewrite", "precision", "TensorRT"
_REMEDIES = {
    EXPORT: "Rewrite this step with tensor operators that do not depend on Python values, or narrow the profile.",
    ONNXSIM: "Pass simplify=False.",
    REWRITE: "If the rewrite is your own, correct it. Otherwise write this step with other operators.",
    PRECISION: "Leave precision= out, or pass a larger tolerance=.",
    TENSORRT: (
        "If the error is small enough to be rounding, pass precision='fp32' or a larger tolerance=. Otherwise "
        "try another version of TensorRT."
    ),
}


def failing_step(mismatch: MismatchError, steps: Mapping[str, Graph], verifier: Verifier, ran_on_gpu: bool) -> str:
    """`steps` has the graph after each step, in order. Gives the first that fails on ONNX Runtime too."""
    for step, graph in steps.items():
        try:
            # The last spec has the exceptions for size 1. The guards are each graph's own.
            conditions = list(steps.values())[-1].engine_spec.conditions
            executor = OnnxRuntimeExecutor(graph.with_spec(conditions=conditions))
            verifier.compare(executor.run_arrays, mismatch.test_input, graph.engine_spec, mismatch.tolerances)
        except MismatchError:
            return step
        except EnvironmentProblem:
            continue
    return TENSORRT if ran_on_gpu else list(steps)[-1]


def explain(
    mismatch: MismatchError, steps: Mapping[str, Graph], verifier: Verifier, build: Callable[[Graph], Run] | None = None
) -> VerificationError:
    """Names the step and the layer at fault. `build` makes an engine of a graph, where the mismatch was on a GPU."""
    if mismatch.refused:
        remedy = (
            "Write that code with tensor operators, such as torch.where, or convert with a profile and "
            "samples that all take the same branch."
        )
        return VerificationError(f"The exported graph does not cover all calls. {mismatch.summary} {remedy}")
    step = failing_step(mismatch, steps, verifier, ran_on_gpu=build is not None)
    arrays, tolerance, order = mismatch.test_input.arrays, mismatch.tolerance, list(steps)
    graph = steps.get(step) or steps[order[-1]]
    if step == TENSORRT:
        node = _first_in_engine(graph, arrays, tolerance, build) if build else None
    elif step == order[0]:
        node = _first_against_submodules(graph, arrays, tolerance, verifier)
    else:
        before = observe_values(steps[order[order.index(step) - 1]], arrays)
        node = _first_difference(graph, before, observe_values(graph, arrays), tolerance)
    message = f"The result differs from that of {verifier.reference.name}, and {step} caused it. {mismatch.summary}"
    if node is None:
        return VerificationError(f"{message} No single layer could be shown to diverge. {_REMEDIES[step]}")
    origin = Origin.parse(node.doc_string)
    reason = "the first layer that diverges from the original"
    blocker = Blocker(node.op_type, reason, _REMEDIES[step], origin.submodule, origin.location, node.name or "")
    return VerificationError(message, [blocker])


def _first_difference(
    graph: Graph, expected: Mapping[str, Array], actual: Mapping[str, Array], tolerance: float
) -> ir.Node | None:
    for node in graph.edit().graph:
        for name in (str(value.name) for value in node.outputs):
            if name in expected and name in actual and compare_arrays(expected[name], actual[name], tolerance).problem:
                return node
    return None


def _first_against_submodules(
    graph: Graph, arrays: Sequence[Array], tolerance: float, verifier: Verifier
) -> ir.Node | None:
    """The last node of the first submodule whose result is nowhere among the values that its nodes compute."""
    nodes = [node for node in graph.edit().graph if node.op_type not in ("Constant", "Identity")]
    values = observe_values(graph, arrays)
    if not values:
        return _first_that_fails(graph, nodes, arrays)
    for path, expected in verifier.reference.submodule_outputs(arrays):
        inside = [
            node for node in nodes if f"{Origin.parse(node.doc_string).submodule}.".startswith(path and path + ".")
        ]
        computed = [(node, values[v.name]) for node in inside for v in node.outputs if v.name in values]
        if computed and all(compare_arrays(expected, array, tolerance).problem for _, array in computed):
            return next((node for node, array in reversed(computed) if is_float(array) == is_float(expected)), None)
    return None


def _first_that_fails(graph: Graph, nodes: Sequence[ir.Node], arrays: Sequence[Array]) -> ir.Node | None:
    def fails(count: int) -> bool:
        return not observe_values(graph, arrays, [str(node.outputs[0].name) for node in nodes[:count]])

    index = bisect.bisect_left(range(1, len(nodes)), True, key=fails)  # All of them are known to fail.
    return nodes[index] if index else None


def _first_in_engine(
    graph: Graph, arrays: Sequence[Array], tolerance: float, build: Callable[[Graph], Run]
) -> ir.Node | None:
    """Builds the graph once more, with the results of its layers as outputs."""
    model = typed(graph)
    sources = dependences(model.graph, graph.weights)
    expected = observe_values(graph, arrays)
    values = [v for node in model.graph for v in node.outputs if v.name in expected and sources[v].value == Source.DATA]
    values = [value for value in values if value.dtype is not None and value.dtype.is_floating_point()]
    if not values:
        return None
    model.graph.outputs[:] = values
    specs = tuple(TensorSpec(str(value.name), "float32") for value in values)
    opened = graph.edited(model, engine_spec=replace(graph.engine_spec, outputs=specs, checks=()))
    try:
        actual = dict(zip((spec.name for spec in specs), build(opened)(arrays), strict=True))
    except Error:
        return None
    return _first_difference(graph, expected, actual, tolerance)
