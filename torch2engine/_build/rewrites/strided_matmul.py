"""Keeps TensorRT from running a matmul straight on a transposed operand."""

from __future__ import annotations

import functools

import onnx_ir as ir

from ..._core.graph.analysis import static_shape
from .form import Replacement, RewriteContext, rewrite

# TensorRT moves a transpose past these, so that their results keep the order in memory from before it.
_KEEP_THE_LAYOUT = frozenset(
    {
        *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Reciprocal", "Where", "Cast", "Identity", "Clip", "Erf"),
        *("Relu", "LeakyRelu", "Gelu", "Sigmoid", "Tanh", "LayerNormalization", "RMSNormalization"),
    }
)


def _has_swapped_rows(value: ir.Value) -> bool:
    """Whether it comes from a transpose that leaves the last axis in place, as between batch-first and time-first."""
    pending, seen = [value], set()
    while pending:
        if (node := pending.pop().producer()) is None or node in seen:
            continue
        seen.add(node)
        if node.op_type == "Transpose":
            order = list(node.attributes.get_ints("perm", ()))
            if order != sorted(order) and order[-1] == len(order) - 1:
                return True
        elif node.op_type in _KEEP_THE_LAYOUT:
            pending += filter(None, node.inputs)
    return False


@rewrite("MatMul", name="matmul_of_flat_rows")
def matmul_of_flat_rows(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Flattens such an operand of varying size to a matrix. TensorRT-RTX gets the batched form wrong at a few sizes."""
    data, weight = ctx.operand(0), ctx.operand(1)
    if static_shape(data) is not None or not _has_swapped_rows(data) or ctx.rank(weight) != 2 or ctx.rank(data) < 3:
        return None
    *leading, width = (ctx.static_size(data, axis) or ctx.size(data, axis) for axis in range(ctx.rank(data)))
    rows = functools.reduce(ctx.Mul, map(ctx.vector, leading))
    columns = ctx.static_size(weight, 1) or ctx.size(weight, 1)
    return ctx.reshape(ctx.again(ctx.reshape(data, rows, width), weight), *leading, columns)
