"""Keeps TensorRT from running a matmul straight on a transposed operand."""

from __future__ import annotations

import functools

import onnx_ir as ir

from ..._core.graph.ops import FLOAT
from ..._core.graph.transposed_rows import has_transposed_rows
from .form import Replacement, RewriteContext, rewrite


@rewrite("MatMul", name="matmul_of_flat_rows")
def matmul_of_flat_rows(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Flattens the rows to a matrix. That cures float32. In float16 the same sizes stay wrong."""
    data, weight = ctx.operand(0), ctx.operand(1)
    if data.dtype != FLOAT or not has_transposed_rows(node) or ctx.rank(data) < 3:
        return None
    *leading, width = (ctx.static_size(data, axis) or ctx.size(data, axis) for axis in range(ctx.rank(data)))
    rows = functools.reduce(ctx.Mul, map(ctx.vector, leading))
    columns = ctx.static_size(weight, 1) or ctx.size(weight, 1)
    return ctx.reshape(ctx.again(ctx.reshape(data, rows, width), weight), *leading, columns)
