"""PyTorch's results for NaN and infinity, where ONNX defines others or none.

These leave a graph from an ONNX file as it is, because it has to give ONNX Runtime's results.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import Source, constant
from ..._core.graph.graph import operands
from ..._core.graph.operators import COMPUTE_OPS
from ..._core.graph.ops import SETTLED
from .form import NotHereError, Replacement, RewriteContext, rewrite
from .resizing import by_gathers

_FAR_OUTSIDE = 8.0  # An image spans -1 to 1. From here no cubic filter reaches it, even if it has one pixel.


def _float_data(ctx: RewriteContext, place: int = 0) -> ir.Value:
    data: ir.Value = ctx.operand(place)
    if not (ctx.is_from_pytorch and data.dtype and data.dtype.is_floating_point() and ctx.source(data) == Source.DATA):
        raise NotHereError
    return data


def _exposed_data(ctx: RewriteContext, place: int = 0) -> ir.Value:
    """The operand, if an input or an infinite mask reaches it with no matmul or convolution between.

    There NaN and infinity can be data, such as the holes in a depth map. Behind those layers they are a fault that has
    spread already, and a network should not pay for placing them.
    """
    data = _float_data(ctx, place)
    pending, seen = [data], {data}
    while pending:
        value = pending.pop()
        node, array = value.producer(), constant(value)
        if not ((node or ctx.is_weight(value)) if array is None else np.isfinite(array).all()):
            return data
        if node is not None and node.op_type not in COMPUTE_OPS:
            floats = {each for each in operands(node) if each.dtype and each.dtype.is_floating_point()}
            pending += floats - seen
            seen |= floats
    raise NotHereError


@rewrite("MaxPool", name="max_pool_with_nan")
def max_pool_with_nan(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A second pooling finds the windows that hold a NaN, and those that hold only -inf."""
    if len(node.outputs) > 1:
        return None
    data = _exposed_data(ctx)
    marks = ctx.Where(ctx.IsNaN(data), 2, ctx.cast(ctx.Greater(data, -math.inf), data.dtype))
    worst, largest = (ctx.MaxPool(each, **node.attributes) for each in (marks, data))
    return ctx.Where(ctx.Greater(worst, 1), math.nan, ctx.Where(ctx.Less(worst, 1), -math.inf, largest))


@rewrite("Resize", name="linear_resize_of_rows")
def linear_resize_of_rows(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Resize takes the channels for an image's rows, so a NaN would reach the next one with a weight of 0."""
    if ctx.attribute("mode") != "linear" or ctx.rank(ctx.operand(0)) != 3:
        return None
    _exposed_data(ctx)
    return by_gathers(node, ctx)


@rewrite("GridSample", name="far_grid_coordinates")
def far_grid_coordinates(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A coordinate that is NaN, or too large for an integer, would pick a pixel inside. It moves to just outside."""
    if ctx.attribute("padding_mode") == "reflection" or SETTLED in node.metadata_props:
        return None
    grid = _exposed_data(ctx, 1)
    near = ctx.Where(ctx.Greater(grid, -_FAR_OUTSIDE), ctx.Min(grid, _FAR_OUTSIDE), -_FAR_OUTSIDE)
    result = ctx.again(ctx.operand(0), near)
    ctx.nodes[-1].metadata_props[SETTLED] = "yes"
    return result


@rewrite("Clip", name="one_sided_clip")
def one_sided_clip(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """In ONNX a missing bound is the largest finite number, so infinity would become that. NaN stays NaN."""
    data, low, high = _float_data(ctx), ctx.operand(1), ctx.operand(2)
    if (low is None) == (high is None):
        return None
    return ctx.Where(ctx.IsNaN(data), data, ctx.Min(data, high) if low is None else ctx.Max(data, low))


@rewrite("Clip", name="clip_with_nan")
def clip_with_nan(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """On a GPU, NaN would become one of the bounds."""
    if ctx.operand(1) is None or ctx.operand(2) is None or SETTLED in node.metadata_props:
        return None
    data = _exposed_data(ctx)
    clipped = ctx.again(data, ctx.operand(1), ctx.operand(2))
    ctx.nodes[-1].metadata_props[SETTLED] = "yes"
    return ctx.Where(ctx.IsNaN(data), data, clipped)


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
