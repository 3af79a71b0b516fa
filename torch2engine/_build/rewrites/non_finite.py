"""PyTorch's results for NaN and infinity, where ONNX defines others or none.

These leave a graph from an ONNX file as it is, because it has to give ONNX Runtime's results.
"""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import Source
from ..._core.graph.ops import SETTLED
from .form import NotHereError, Replacement, RewriteContext, rewrite


def _float_data(ctx: RewriteContext) -> ir.Value:
    data: ir.Value = ctx.operand(0)
    if not (ctx.is_from_pytorch and data.dtype and data.dtype.is_floating_point() and ctx.source(data) == Source.DATA):
        raise NotHereError
    return data


@rewrite("Clip", name="one_sided_clip")
def one_sided_clip(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """In ONNX a missing bound is the largest finite number, so infinity would become that. NaN stays NaN."""
    data, low, high = _float_data(ctx), ctx.operand(1), ctx.operand(2)
    if (low is None) == (high is None):
        return None
    return ctx.Where(ctx.IsNaN(data), data, ctx.Min(data, high) if low is None else ctx.Max(data, low))


@rewrite("ReduceMax", "ReduceMin", name="extreme_with_nan")
def extreme_with_nan(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Adds the sum of the NaNs, so that the result is NaN if any element is."""
    data = _float_data(ctx)
    if not (axes := ctx.reduced_axes()):
        return None
    options = {"axes": axes, "keepdims": ctx.attribute("keepdims", 1)}
    nans = ctx.ReduceSum(ctx.Where(ctx.IsNaN(data), data, 0), **options)
    return ctx.Add(ctx.add(node.op_type, data, **options), nans)


@rewrite("ArgMax", "ArgMin", name="index_of_nan")
def index_of_nan(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """NaN is both the maximum and the minimum. So in a row that has one, only the NaNs are ranked."""
    data = _float_data(ctx)
    if SETTLED in node.metadata_props:
        return None
    marks = ctx.cast(ctx.IsNaN(data), data.dtype)
    has_nan = ctx.Greater(ctx.ReduceMax(marks, axes=[ctx.attribute("axis", 0)]), 0)
    keys = ctx.Where(has_nan, marks if node.op_type == "ArgMax" else ctx.Neg(marks), data)
    result = ctx.again(keys)
    ctx.nodes[-1].metadata_props[SETTLED] = "yes"
    return result


@rewrite("Sign", name="sign_of_nan")
def sign_of_nan(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """In PyTorch it is 0."""
    data = _float_data(ctx)
    return ctx.Sign(ctx.Where(ctx.IsNaN(data), 0, data))
