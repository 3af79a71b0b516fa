"""Adding every range guard that a graph needs."""

from __future__ import annotations

from ..._core.arrays import Calls
from ..._core.graph.element_types import reduced_types
from ..._core.graph.graph import Graph
from .clipping import guard_clipping
from .indices import guard_indices
from .overflow import guard_overflow
from .writer import GuardWriter


def with_range_guards(graph: Graph, calls: Calls) -> Graph:
    """`graph` is prepared, and `calls` are the samples.

    Only what `precision=` has reduced is guarded. A model's own types overflow and clip as they do in the original.
    """
    writer, reduced = GuardWriter(graph), reduced_types(graph)
    if set(reduced) - {"float16", "bfloat16"}:
        guard_clipping(writer)
    if "float16" in reduced:
        guard_overflow(writer, calls)
    guard_indices(writer)
    return writer.finished()
