"""Batch normalization."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import producer
from ..._core.graph.ops import FLOAT
from .form import Replacement, RewriteContext, rewrite


@rewrite("BatchNormalization", name="batch_norm_into_conv")
def batch_norm_into_conv(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Folds batch norm into the convolution with nodes, which a refit can rerun. onnxsim would fold only the values."""
    data = ctx.operand(0)
    conv = producer(data, "Conv")
    if conv is None or len(data.uses()) > 1 or data.is_graph_output() or ctx.attribute("training_mode"):
        return None
    source, kernel, bias = (*conv.inputs, None)[:3]
    parts = [value for value in (kernel, bias, *node.inputs[1:]) if value is not None]
    if kernel is None or not all(map(ctx.is_weight, parts)):
        return None
    gain, shift, mean, variance = (ctx.cast(value, FLOAT) for value in parts[-4:])
    scale = ctx.Div(gain, ctx.Sqrt(ctx.Add(variance, ctx.attribute("epsilon", 1e-5))))
    centre = ctx.Neg(mean) if bias is None else ctx.Sub(ctx.cast(bias, FLOAT), mean)
    scaled = ctx.Mul(ctx.cast(kernel, FLOAT), ctx.Reshape(scale, [-1] + [1] * (ctx.rank(kernel) - 1)))
    merged = (ctx.cast(value, kernel.dtype) for value in (scaled, ctx.Add(ctx.Mul(centre, scale), shift)))
    result: ir.Value = ctx.Conv(source, *merged, **conv.attributes)
    ctx.nodes[-1].doc_string = conv.doc_string
    return result


@rewrite("BatchNormalization", name="batch_norm_as_scale")
def batch_norm_as_scale(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes batch norm as a scale and a shift. TensorRT's parser would merge its weights into unrefittable ones."""
    data = ctx.operand(0)
    if ctx.attribute("training_mode"):
        return None
    gain, shift, mean, variance = (ctx.cast(ctx.operand(index), FLOAT) for index in range(1, 5))
    scale = ctx.Div(gain, ctx.Sqrt(ctx.Add(variance, ctx.attribute("epsilon", 1e-5))))
    shape = [-1] + [1] * (ctx.rank(data) - 2)
    scaled = ctx.Mul(ctx.cast(data, FLOAT), ctx.Reshape(scale, shape))
    return ctx.cast(ctx.Add(scaled, ctx.Reshape(ctx.Sub(shift, ctx.Mul(mean, scale)), shape)), data.dtype)
