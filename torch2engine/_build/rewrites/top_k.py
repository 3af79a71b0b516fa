"""TopK, which is also how ONNX sorts."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import Source, constant
from ..._core.graph.ops import INT64, SETTLED
from .form import NotHereError, Replacement, RewriteContext, rewrite

LARGEST_K = 3840
_MOST_ROUNDS = 32


@rewrite("TopK", name="large_top_k")
def large_top_k(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Takes the top 3840, which is TensorRT's limit, masks them out, and repeats."""
    data, k, axis = ctx.operand(0), ctx.operand(1), ctx.attribute("axis", -1)
    if k is None or SETTLED in node.metadata_props:
        return None
    fixed = constant(k)
    if fixed is not None:
        bound = int(fixed.item())
    elif ctx.source(k) > Source.INPUT_SHAPES:
        seen = max((shape[axis] for shape in ctx.largest_shapes(node.outputs[0])), default=0)
        bound = ctx.limits.max_items or max(LARGEST_K, 2 * seen)
    else:
        bound = max((shape[axis] for shape in ctx.largest_shapes(node.outputs[0])), default=0)
    if bound <= LARGEST_K and (fixed is not None or ctx.source(k) <= Source.INPUT_SHAPES):
        return None
    rounds = math.ceil(bound / LARGEST_K)
    if rounds > _MOST_ROUNDS:
        raise NotHereError
    if fixed is None:
        ctx.check(ctx.Less(k, bound + 1), "bound", f"ranks more than {bound} items. Convert with a larger max_items")
        k = ctx.Min(k, bound)
    largest = ctx.attribute("largest", 1)

    def top(values: ir.Value, count: ir.Value | list[int]) -> list[ir.Value]:
        results = ctx.TopK(values, count, axis=axis, largest=largest, results=[data.dtype, INT64])
        ctx.nodes[-1].metadata_props[SETTLED] = "yes"
        return results

    if rounds == 1:
        return top(data, k)
    kind = data.dtype.numpy()
    if data.dtype.is_floating_point():
        worst, struck = (sign * (-1 if largest else 1) for sign in (float(ml_dtypes.finfo(kind).max), math.inf))
    else:
        worst, struck = (
            (np.iinfo(kind).min + 1, np.iinfo(kind).min) if largest else (np.iinfo(kind).max - 1, np.iinfo(kind).max)
        )
    # Real items rank ahead of masked ones, and padding lets every round take a full count.
    along = np.arange(ctx.rank(data)) == axis % ctx.rank(data)
    padding = ctx.full(ctx.Where(along, ctx.constant(rounds * LARGEST_K), ctx.Shape(data)), struck, data.dtype)
    numbers = ctx.Where(ctx.IsNaN(data), math.inf, data) if data.dtype.is_floating_point() else data
    keys = ctx.Concat(ctx.add("Max" if largest else "Min", numbers, worst), padding, axis=axis)
    found = [top(keys, [LARGEST_K])[1]]
    for _ in range(rounds - 1):
        keys = ctx.ScatterElements(keys, found[-1], ctx.full(ctx.Shape(found[-1]), struck, data.dtype), axis=axis)
        found.append(top(keys, [LARGEST_K])[1])
    indices = ctx.cut(ctx.Concat(*found, axis=axis), axis, 0, k)
    return [ctx.GatherElements(data, indices, axis=axis), indices]
