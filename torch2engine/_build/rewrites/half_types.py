"""Graphs from models that are in a 16-bit type themselves, as after `model.half()`."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import Source
from ..._core.graph.ops import FLOAT
from .form import Replacement, RewriteContext, rewrite

_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_SQUARING = ("ReduceL2", "ReduceSumSquare")


@rewrite(*_SQUARING, "ReduceSum", "ReduceMean", "ReduceL1", name="sum_in_float32")
def sum_in_float32(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Sums in float32, as PyTorch does. In 16 bits squares overflow, and NumPy's sum over weights stops growing."""
    data, *rest = node.inputs
    if data is None or data.dtype not in _HALF or not (node.op_type in _SQUARING or ctx.source(data) <= Source.WEIGHTS):
        return None
    return ctx.cast(ctx.add(node.op_type, ctx.cast(data, FLOAT), *rest, results=[FLOAT], **node.attributes), data.dtype)


@rewrite(
    "LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization", name="norm_of_one_type"
)
def norm_of_one_type(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT needs a norm's scale and bias in its input's type. They are cast up, so no accuracy is lost."""
    given = [value for value in node.inputs if value is not None and value.dtype is not None]
    if len(given) != len(node.inputs) or len({value.dtype for value in given}) < 2 or len(node.outputs) > 1:
        return None
    result = ctx.add(node.op_type, *(ctx.cast(value, FLOAT) for value in given), results=[FLOAT], **node.attributes)
    return ctx.cast(result, node.outputs[0].dtype or given[0].dtype)
