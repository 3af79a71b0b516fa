"""Elementwise arithmetic."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import constant, producer, static_shape
from ..._core.graph.ops import FLOAT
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
