"""A new engine from a saved graph, for when the saved plan does not fit this GPU or TensorRT."""

from __future__ import annotations

from dataclasses import replace

from .._build.builder.choice import choose_variant, require_working
from .._core.calls.probes import synthetic_call
from .._core.calls.spec import BrokenAssumption, corner
from .._core.options import Options
from .._core.program import Part
from .._core.retry import AttemptFailed
from .._verify.compare import compare_outputs
from .._verify.reference import graph_ties
from .._verify.verifier import Run, default_tolerance
from ..build import compile_graph, settings_for
from ..errors import LoadError


def rebuild(part: Part, gpu: int | None, options: Options) -> Part:
    engine_spec = part.graph.engine_spec
    settings = settings_for(choose_variant(gpu) or require_working(gpu), gpu, options)
    settings = replace(settings, tf32=part.engine is None or part.engine.tf32)
    if part.engine is not None and part.engine.variant == settings.variant:  # Another may lack some of the settings.
        settings = replace(settings, config=part.engine.info.config)
    try:
        engine = compile_graph(part.graph, settings, [synthetic_call(engine_spec, corner(engine_spec.profiles[0], 1))])
    except AttemptFailed as failure:
        raise failure.explain() from None
    return replace(part, graph=engine.graph, engine=engine)


def check_test_case(part: Part, run: Run, allowed: float | None) -> bool:
    """Raises if the outputs are not the stored ones. False if there are none that the engine can be tried on.

    `allowed` is the tolerance of the conversion.
    """
    if part.test_case is None:
        return False
    inputs, expected = ([stored.read() for stored in side] for side in (part.test_case.inputs, part.test_case.outputs))
    try:
        actual = run(inputs)
    except BrokenAssumption:
        return False
    tolerance = max(allowed or 0, default_tolerance(part.graph, tf32=True))
    comparisons = compare_outputs(expected, actual, tolerance, True, lambda: graph_ties(part.graph, inputs, tolerance))
    for spec, comparison in zip(part.graph.engine_spec.outputs, comparisons, strict=True):
        if comparison.problem:
            raise LoadError(
                f"The rebuilt engine is wrong: {spec.name!r} {comparison.problem}. Convert the model again here."
            )
    return True
