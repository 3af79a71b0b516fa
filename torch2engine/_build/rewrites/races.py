"""Keeping a product's kernel from reading what another is still writing. `_graph/overlap.py` finds the places."""

from __future__ import annotations

import math

import onnx_ir as ir

from .form import ANY_OPERATOR, Replacement, Site, rewrite


@rewrite(ANY_OPERATOR)
def unfused_operands(node: ir.Node, site: Site) -> Replacement:
    """A test for NaN changes no number, but no product's kernel can hold it, nor what follows it."""
    if not (racing := site.racing_operands()):
        return None
    inputs = list(node.inputs)
    for index in racing:
        inputs[index] = site.Where(site.IsNaN(inputs[index]), math.nan, inputs[index])
    return site.add(node.op_type, *inputs, results=[node.outputs[0].dtype], **node.attributes)
