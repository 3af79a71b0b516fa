"""A second engine without range guards, for runtimes that would not read their output. Imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from .._core.arrays import Array
from .._core.engine import Engine
from .._core.options import Options
from .._core.program import Part

# Starts a part on the GPU, and gives a function that runs it on arrays.
Start = Callable[[Part], Callable[[Sequence[Array]], Sequence[Array]]]


def with_raw_plan(part: Part, gpu: int | None, options: Options, tolerance: float | None, start: Start | None) -> Part:
    """The part with an engine that builds that second one when it is asked for it.

    On a GPU, `start` runs the second engine on the part's stored test case, unless a refit has outdated that.
    """
    if part.engine is None or not any(guard.is_on_range for guard in part.graph.engine_spec.checks):
        return part

    def build(engine: Engine) -> Engine:
        from .rebuild import check_test_case, rebuild  # Only now is the builder needed.

        built = rebuild(replace(part, graph=engine.graph.without_range_guards()), gpu, options)
        if gpu is not None and start is not None and engine.graph.weights is weights:
            check_test_case(built, start(built), tolerance)
        assert built.engine is not None
        return built.engine

    weights = part.engine.graph.weights
    return replace(part, engine=replace(part.engine, build_unguarded=build))
