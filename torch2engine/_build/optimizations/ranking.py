"""Top-k of long rows."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import static_shape
from ..._core.graph.ops import INT64
from ..rewrites.form import Replacement, RewriteContext, rewrite

_LONG = 1 << 15


@rewrite("TopK", name="top_k_in_parts")
def top_k_in_parts(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Takes the top k of each part of a long row in parallel, then of those. TensorRT ranks a row on one core."""
    data, shape = ctx.operand(0), static_shape(ctx.operand(0))
    if shape is None or len(shape) != 2 or ctx.attribute("axis", -1) not in (-1, 1) or shape[0] > 8 or shape[1] < _LONG:
        return None
    (rows, length), count = shape, int(ctx.known(ctx.operand(1)).item())
    parts = next((n for n in range(math.isqrt(length // max(count, 1)), 3, -1) if length % n == 0), None)
    if parts is None or not 0 < count <= 2048 or count * parts >= _LONG:
        return None
    how = {"axis": -1, "largest": ctx.attribute("largest", 1), "results": [data.dtype, INT64]}
    values, places = ctx.TopK(ctx.Reshape(data, [rows, parts, -1]), [count], **how)
    places = ctx.Reshape(ctx.Add(places, np.arange(parts)[:, None] * (length // parts)), [rows, -1])
    best, chosen = ctx.TopK(ctx.Reshape(values, [rows, -1]), [count], **how)
    return [best, ctx.GatherElements(places, chosen, axis=1)]
