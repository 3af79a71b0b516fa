"""A new engine from a saved graph, for when the saved plan does not fit this GPU or TensorRT."""

from __future__ import annotations

from dataclasses import replace

from .._build.builder.choice import choose_flavour, require_working
from .._core.calls.probes import made_up_call
from .._core.calls.spec import BrokenAssumption, corner
from .._core.options import Options
from .._core.program import Part
from .._core.retry import Setback
from .._verify.compare import compare_outputs
from .._verify.reference import graph_ties
from .._verify.verifier import Run, default_tolerance
from ..build import compile_graph, settings_for
from ..errors import LoadError


def rebuild(part: Part, gpu: int | None, options: Options) -> Part:
    contract = part.graph.contract
    settings = settings_for(choose_flavour(gpu) or require_working(gpu), gpu, options)
    settings = replace(settings, tf32=part.engine is None or part.engine.tf32)
    try:
        engine = compile_graph(part.graph, settings, [made_up_call(contract, corner(contract.profiles[0], 1))])
    except Setback as setback:
        raise setback.explain() from None
    return replace(part, graph=engine.graph, engine=engine)


def check_reference(part: Part, run: Run, allowed: float | None) -> bool:
    """Raises if the outputs are not the stored ones. False if there are none that the engine can be tried on.

    `allowed` is the tolerance of the conversion.
    """
    if part.reference is None:
        return False
    inputs, expected = ([stored.read() for stored in side] for side in (part.reference.inputs, part.reference.outputs))
    try:
        actual = run(inputs)
    except BrokenAssumption:
        return False
    tolerance = max(allowed or 0, default_tolerance(part.graph, tf32=True))
    verdicts = compare_outputs(expected, actual, tolerance, True, lambda: graph_ties(part.graph, inputs, tolerance))
    for spec, verdict in zip(part.graph.contract.outputs, verdicts, strict=True):
        if verdict.problem:
            raise LoadError(
                f"The rebuilt engine is wrong: {spec.name!r} {verdict.problem}. Convert the model again here."
            )
    return True
