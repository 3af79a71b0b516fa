"""Keeps operators out of a compute op's kernel, above all one that reads what another kernel is still writing.

`_core/graph/overlap.py` finds those.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from ..._core.graph.analysis import producer
from ..._core.graph.ops import UNFUSED
from .form import ANY_OPERATOR, Replacement, RewriteContext, rewrite

_PARTING = ("Slice", "Split")
_IN_A_GATE = ("Cast", "Gelu", "Relu", "Sigmoid", "Tanh", "Erf", "Add", "Mul", "Div", "Pow")
_MOST_STEPS = 10


def _fence(ctx: RewriteContext, value: ir.Value | None) -> ir.Value:
    """A NaN test. It changes no value, but cannot be fused into a compute op."""
    same: ir.Value = ctx.Where(ctx.IsNaN(value), math.nan, value)
    return same


@rewrite(ANY_OPERATOR, name="unfused_operands")
def unfused_operands(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Passes each racing operand through a NaN test."""
    if not (racing := ctx.racing_operands()):
        return None
    inputs = [_fence(ctx, value) if index in racing else value for index, value in enumerate(node.inputs)]
    return ctx.add(node.op_type, *inputs, results=[node.outputs[0].dtype], **node.attributes)


@rewrite("MatMul", name="unfused_result")
def unfused_result(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Puts a NaN test after a marked matmul. With GELU or a cast fused in, it is compiled at each size."""
    if UNFUSED not in node.metadata_props:
        return None
    result = ctx.again(*node.inputs)
    del ctx.nodes[-1].metadata_props[UNFUSED]
    return _fence(ctx, result)


def _is_linear(node: ir.Node | None, steps: int = 3) -> bool:
    if node is None or node.op_type in ("MatMul", "Gemm"):
        return node is not None
    return steps > 0 and any(
        _is_linear(producer(value, "MatMul", "Gemm", "Add", "Cast", "Reshape"), steps - 1) for value in node.inputs
    )


def _reached_from(part: ir.Value) -> set[ir.Node]:
    found: set[ir.Node] = set()
    values = [part]
    for _ in range(_MOST_STEPS):
        new = {user for value in values for user in value.consumers() if user.op_type in _IN_A_GATE} - found
        found, values = found | new, [user.outputs[0] for user in new]
    return found


@rewrite("MatMul", "Gemm", "Add", "Cast", "Reshape", name="unfused_gate")
def unfused_gate(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Puts a NaN test after a linear layer whose parts are multiplied together, as in GEGLU and SwiGLU.

    TensorRT would give each part a kernel. The second could race with the first, and the first can lose its bias.
    """
    result = node.outputs[0]
    parts = [part for user in result.consumers() if user.op_type in _PARTING for part in user.outputs]
    if len(parts) != 2 or result.dtype is None or not result.dtype.is_floating_point() or not _is_linear(node):
        return None
    if not any(user.op_type == "Mul" for user in _reached_from(parts[0]) & _reached_from(parts[1])):
        return None
    whole = ctx.again(*node.inputs)
    whole.type = result.type
    return _fence(ctx, whole)
