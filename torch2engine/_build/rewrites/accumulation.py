"""TensorRT can accumulate a float16 matmul or convolution in float16. The error grows with the number of terms."""

from __future__ import annotations

import math

import onnx_ir as ir

from ..._core.graph.analysis import producer, static_shape
from ..._core.graph.graph import operands
from ..._core.graph.ops import ACCUMULATES, FLOAT
from .form import Replacement, RewriteContext, rewrite

_MANY_TERMS = 1024


@rewrite("MatMul", "Gemm", "Conv", name="float32_accumulation")
def float32_accumulation(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Puts casts around the layer. That is how a graph asks TensorRT to accumulate in float32.

    Every matmul gets them, as attention with casts around only one of its two crashes TensorRT-RTX. A convolution may
    then run in TF32, so it gets them only if it has many terms.
    """
    given = operands(node)
    if given[0].dtype != ir.DataType.FLOAT16 or any(producer(value, "DequantizeLinear") for value in given):
        return None
    if node.op_type == "Conv" and math.prod((static_shape(given[1]) or ())[1:]) < _MANY_TERMS:
        return None
    total = ctx.again(*(ctx.cast(value, FLOAT) for value in given))
    ctx.nodes[-1].metadata_props[ACCUMULATES] = "yes"
    return ctx.cast(total, ir.DataType.FLOAT16)
