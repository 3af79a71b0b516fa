"""Lengths that the data decides."""

from __future__ import annotations

import onnx_ir as ir

from .._graph.analysis import Source, constant
from .._graph.ops import INT64
from .form import Replacement, Site, rewrite

_MARGIN = 4
_LEAST_BOUND = 1024


@rewrite("Range")
def bounded_range(node: ir.Node, site: Site) -> Replacement:
    """TensorRT plans memory from upper bounds. A number computed from data has none, but a cut of a constant has."""
    start, limit, step = map(site.operand, range(3))
    if max(map(site.source, node.inputs)) < Source.DATA or constant(step) is None:
        return None
    seen = [shape[0] for shape in (*site.seen_shapes(node.outputs[0]), *site.largest_shapes(node.outputs[0]))]
    bound = site.limits.max_items or max(_LEAST_BOUND, _MARGIN * max(seen, default=0))
    span = site.Div(site.cast(site.Sub(limit, start), ir.DataType.FLOAT), site.cast(step, ir.DataType.FLOAT))
    length = site.Reshape(site.Max(site.cast(site.Ceil(span), INT64), 0), [1])
    site.check(site.Less(length, bound + 1), "bound", f"counts past max_items={bound}. Convert with a larger max_items")
    steps = site.cut(site.Range(0, site.constant(bound), 1), 0, 0, length)
    return site.Add(site.Mul(site.cast(steps, start.dtype), step), start)
