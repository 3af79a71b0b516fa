"""Stops a compute op's kernel from reading what another is still writing. `_core/graph/overlap.py` finds where."""

from __future__ import annotations

import math

import onnx_ir as ir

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
