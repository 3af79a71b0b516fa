"""Keeping a product's kernel from reading what another is still writing. `_graph/overlap.py` finds the places."""

from __future__ import annotations

import math

import onnx_ir as ir

from .form import ANY_OPERATOR, Replacement, RewriteContext, rewrite


@rewrite(ANY_OPERATOR, name="unfused_operands")
def unfused_operands(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A test for NaN changes no number, but no product's kernel can hold it, nor what follows it."""
    if not (racing := ctx.racing_operands()):
        return None
    inputs = list(node.inputs)
    for index in racing:
        inputs[index] = ctx.Where(ctx.IsNaN(inputs[index]), math.nan, inputs[index])
    return ctx.add(node.op_type, *inputs, results=[node.outputs[0].dtype], **node.attributes)
