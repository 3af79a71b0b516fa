"""Indices of one type, where an exporter mixes two."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.ops import INT32, INT64
from .form import Replacement, RewriteContext, rewrite


@rewrite("Slice", name="slice_of_one_index_type")
def slice_of_one_index_type(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A bound that is read from an int32 tensor stands beside int64 constants, which ONNX forbids."""
    if {each.dtype for each in node.inputs[1:] if each is not None} != {INT32, INT64}:
        return None
    return ctx.again(ctx.operand(0), *(each and ctx.cast(each, INT64) for each in node.inputs[1:]))  # type: ignore[arg-type]
