"""Keeps operators out of a compute op's kernel, above all one that reads what another kernel is still writing.

`_core/graph/overlap.py` finds those.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from ..._core.graph.ops import UNFUSED
from .form import ANY_OPERATOR, Replacement, RewriteContext, rewrite


@rewrite(ANY_OPERATOR, name="unfused_operands")
def unfused_operands(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Passes each racing operand through a NaN test. That changes no value, but cannot be fused into a compute op."""
    if not (racing := ctx.racing_operands()):
        return None
    inputs = list(node.inputs)
    for index in racing:
        inputs[index] = ctx.Where(ctx.IsNaN(inputs[index]), math.nan, inputs[index])
    return ctx.add(node.op_type, *inputs, results=[node.outputs[0].dtype], **node.attributes)


@rewrite("MatMul", name="unfused_result")
def unfused_result(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Puts that NaN test after a marked matmul. With GELU or a transpose fused in, it is compiled at each size."""
    if UNFUSED not in node.metadata_props:
        return None
    result = ctx.again(*node.inputs)
    del ctx.nodes[-1].metadata_props[UNFUSED]
    return ctx.Where(ctx.IsNaN(result), math.nan, result)
