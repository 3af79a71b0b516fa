"""Elementwise arithmetic."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import Source, constant, producer, static_shape
from ..._core.graph.ops import FLOAT, SETTLED
from .control_flow import is_behind_control_flow
from .form import Replacement, RewriteContext, rewrite


@rewrite("Add", name="add_of_filled_tensor")
def add_of_filled_tensor(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """After a 1-D convolution, TensorRT takes `x + full_like(x, c)` for a bias of the wrong rank, and fails."""
    for data, other in (node.inputs, node.inputs[::-1]):
        filled, fill = producer(other, "ConstantOfShape", "Expand"), None
        shape = filled and producer(filled.inputs[-1], "Shape")
        is_whole = shape and shape.attributes.get_int("start", 0) == 0 and "end" not in shape.attributes
        if filled and shape and shape.inputs[0] is data and is_whole:
            if filled.op_type == "Expand":
                fill = constant(filled.inputs[0])
            else:
                fill = filled.attributes["value"].as_tensor().numpy() if "value" in filled.attributes else np.zeros(())
        if fill is not None and fill.size == 1 and (fill.ndim == 0 or producer(other, "ConstantOfShape")):
            return ctx.Add(data, fill.item()) if fill.item() else data
    return None


@rewrite("EyeLike", name="identity_matrix")
def identity_matrix(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT takes only a fixed size. The diagonal is where the row's number equals the column's."""
    like = ctx.operand(0)
    rows, columns = (ctx.count(ctx.size(like, axis)) for axis in (0, 1))
    on_diagonal = ctx.Equal(ctx.Unsqueeze(ctx.Add(rows, ctx.attribute("k", 0)), axes=[1]), columns)
    return ctx.cast(on_diagonal, ir.DataType(ctx.attribute("dtype", like.dtype)))


@rewrite("Elu", lacking="Resize behind control flow", name="elu_by_exp")
def elu_by_exp(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes Elu with Exp. After a recurrent layer, an Elu of varying size can fail in TensorRT's shape inference."""
    data = ctx.operand(0)
    if static_shape(data) is not None or not is_behind_control_flow(data):
        return None
    below = ctx.Sub(ctx.Exp(ctx.cast(ctx.Min(data, 0.0), FLOAT)), 1.0)
    return ctx.Add(ctx.Relu(data), ctx.cast(ctx.Mul(below, ctx.attribute("alpha", 1.0)), data.dtype))


@rewrite("Softmax", "Hardmax", "ArgMax", "ArgMin", name="vector_as_row")
def vector_as_row(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT takes these only with two axes or more."""
    data = ctx.operand(0)
    if ctx.rank(data) != 1:
        return None
    return ctx.Squeeze(ctx.again(ctx.Unsqueeze(data, axes=[0]), axis=1), axes=[0])


@rewrite("MatMul", name="vector_as_matrix")
def vector_as_matrix(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT gets the shape wrong for the product of a vector and a batch of matrices."""
    left, right = ctx.operand(0), ctx.operand(1)
    if len(left.shape or ()) != 1 or len(right.shape or ()) < 3:
        return None
    return ctx.Squeeze(ctx.again(ctx.Unsqueeze(left, axes=[0]), right), axes=[-2])


@rewrite("Trilu", name="triangle_by_mask")
def triangle_by_mask(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT-RTX 1.6 gave a wrong triangle of integers below the main diagonal. Either trait may be the cause."""
    data, offset = ctx.operand(0), ctx.operand(1)
    fixed = None if offset is None else constant(offset)
    has_integers = data.dtype is not None and data.dtype.is_integer() and ctx.source(data) == Source.DATA
    if not (has_integers or (fixed is not None and fixed.item() < 0)):
        return None
    rows, columns = (ctx.count(ctx.size(data, axis)) for axis in (-2, -1))
    beyond = ctx.Sub(ctx.Sub(columns, ctx.Unsqueeze(rows, axes=[1])), 0 if offset is None else ctx.scalar(offset))
    is_kept = ctx.Greater(beyond, -1) if ctx.attribute("upper", 1) else ctx.Less(beyond, 1)
    return ctx.Where(is_kept, data, ctx.constant(0, data.dtype))


@rewrite("Mod", name="float_remainder")
def float_remainder(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Corrects a remainder that is off by one divisor, or NaN for an infinite divisor.

    TensorRT computes x - trunc(x / y) * y, and its quotient can fall on the wrong side of a whole number.
    """
    data, divisor = ctx.operand(0), ctx.operand(1)
    is_float = data.dtype is not None and data.dtype.is_floating_point()
    if not is_float or SETTLED in node.metadata_props or ctx.source(node.outputs[0]) != Source.DATA:
        return None
    size, step = ctx.Abs(data), ctx.Abs(divisor)
    rest = ctx.Mod(size, step, fmod=1)
    ctx.nodes[-1].metadata_props[SETTLED] = "yes"
    rest = ctx.Where(ctx.Less(rest, 0), ctx.Add(rest, step), rest)
    rest = ctx.Where(ctx.Less(rest, step), rest, ctx.Sub(rest, step))
    rest = ctx.Where(ctx.Less(size, step), data, ctx.Where(ctx.Less(data, 0), ctx.Neg(rest), rest))
    if ctx.attribute("fmod"):
        return rest
    # Newer opsets also have the remainder that takes the divisor's sign.
    against = ctx.Where(ctx.Less(divisor, 0), rest, ctx.Neg(rest))
    return ctx.Where(ctx.Greater(against, 0), ctx.Add(rest, divisor), rest)


@rewrite("CumProd", name="cumulative_product")
def cumulative_product(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Multiplies by copies that are shifted by 1, 2, 4 and so on, up to the length at the largest inputs."""
    result = data = ctx.operand(0)
    rank = ctx.rank(data)
    axis, direction = int(ctx.known(ctx.operand(1)).item()) % rank, -1 if ctx.attribute("reverse") else 1
    longest = ctx.static_size(data, axis) or max((shape[axis] for shape in ctx.largest_shapes(data)), default=0)
    steps, length = longest.bit_length(), ctx.size(data, axis)
    if ctx.static_size(data, axis) is None:
        ctx.check(ctx.Less(length, 2**steps + 1), "bound", f"was converted for lengths of up to {2**steps}")

    def shifted(value: ir.Value, distance: int) -> ir.Value:
        sources = ctx.Sub(ctx.count(length), direction * distance)
        clamped = ctx.Max(ctx.Min(sources, ctx.Sub(length, 1)), 0)
        is_inside = ctx.along(ctx.Equal(sources, clamped), axis, rank)
        chosen: ir.Value = ctx.Where(is_inside, ctx.Gather(value, clamped, axis=axis), 1)
        return chosen

    for step in range(steps):
        result = ctx.apart(ctx.Mul(result, shifted(result, 2**step)))
    return shifted(result, 1) if ctx.attribute("exclusive") else result
