"""Pattern-matching helpers that the optimizations share."""

from __future__ import annotations

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Linear:
    """A linear layer, as a MatMul and perhaps an Add, or as a Gemm. `data` is from before a Gemm's flattening."""

    product: ir.Node
    data: ir.Value
    bias: ir.Value | None

    @classmethod
    def of(cls, ctx: RewriteContext, result: ir.Value | None) -> Linear:
        bias, product = None, producer(result, "MatMul", "Gemm")
        if addition := producer(result, "Add"):
            result, bias = addition.inputs if producer(addition.inputs[0], "MatMul") else addition.inputs[::-1]
            product = private_producer(result, "MatMul")
        if product is None or (data := product.inputs[0]) is None or len(weight_shape(ctx, product.inputs[1])) != 2:
            raise NotHereError
        if product.op_type == "Gemm":
            given = product.attributes
            if given.get_int("transA") or (given.get_float("alpha", 1), given.get_float("beta", 1)) != (1, 1):
                raise NotHereError
            bias = product.inputs[2] if len(product.inputs) > 2 else None
            whole = flat.inputs[0] if (flat := producer(data, "Reshape")) else None
            data = whole if whole and usual_shape(ctx, whole)[-1:] == usual_shape(ctx, data)[-1:] else data
        if bias is not None and weight_shape(ctx, bias) != usual_shape(ctx, product.outputs[0])[-1:]:
            raise NotHereError
        return cls(product, data, bias)

    def weight(self, ctx: RewriteContext) -> ir.Value:
        """With a row for each input feature."""
        weight = self.product.inputs[1]
        assert weight is not None
        return ctx.Transpose(weight, perm=[1, 0]) if self.product.attributes.get_int("transB") else weight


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
