"""Pattern-matching helpers that the optimizations share."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.arrays import Shape
from ..._core.graph.analysis import Source, producer, static_shape
from ..rewrites.form import NotHereError, RewriteContext


def weight_shape(ctx: RewriteContext, value: ir.Value | None) -> Shape:
    """The shape of a float value that is known before the build, so that rearranging it costs nothing."""
    shape = None if value is None else static_shape(value)
    if value is None or shape is None or ctx.source(value) > Source.WEIGHTS:
        raise NotHereError
    if value.dtype is None or not value.dtype.is_floating_point():
        raise NotHereError
    return shape


def usual_shape(ctx: RewriteContext, value: ir.Value) -> Shape:
    """The value's shape on the example."""
    shapes = [shape] if (shape := static_shape(value)) is not None else ctx.seen_shapes(value)
    if not shapes:
        raise NotHereError
    return shapes[0]


def private_producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that makes a value, if it is one of these and has only one reader, not counting Shape nodes."""
    node = producer(value, *operators)
    if node is None or value is None or value.is_graph_output():
        return None
    return node if sum(user.op_type != "Shape" for user, _ in value.uses()) == 1 else None


def length(ctx: RewriteContext, value: ir.Value, axis: int) -> ir.Value | int:
    return ctx.static_size(value, axis) or ctx.size(value, axis)


def divided(ctx: RewriteContext, size: ir.Value | int, by: int) -> ir.Value | int:
    return size // by if isinstance(size, int) else ctx.Div(size, by)


def padded_to_multiple(ctx: RewriteContext, value: ir.Value, rank: int, axes: list[int], step: int) -> ir.Value:
    sizes = [length(ctx, value, axis) for axis in axes]
    if all(isinstance(size, int) and size % step == 0 for size in sizes):
        return value
    ends: list[ir.Value | int] = [0] * rank
    for axis, size in zip(axes, sizes, strict=True):
        ends[axis] = -size % step if isinstance(size, int) else ctx.Mod(ctx.Sub(step, ctx.Mod(size, step)), step)
    padded: ir.Value = ctx.Pad(value, ctx.vector(*[0] * rank, *ends))
    return padded
