"""TensorRT's fused float16 attention can add up in float16, which loses about 1% over a few thousand keys."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import producer
from ..._core.graph.ops import FLOAT, SETTLED
from .form import Replacement, RewriteContext, rewrite

_MANY_KEYS = 1024
_ON_SCORES = ("Add", "Mul", "Div", "Where", "Cast", "Reshape")
_MOST_STEPS = 4


def _is_long_softmax(node: ir.Node) -> bool:
    shape = node.outputs[0].shape if node.op_type == "Softmax" else (0,)
    return not shape or not isinstance(shape[-1], int) or shape[-1] >= _MANY_KEYS


def _leads_to_one(value: ir.Value, steps: int = _MOST_STEPS) -> bool:
    onward = (each.outputs[0] for each in value.consumers() if steps and each.op_type in _ON_SCORES)
    return any(map(_is_long_softmax, value.consumers())) or any(_leads_to_one(each, steps - 1) for each in onward)


def attends_to_many_keys(node: ir.Node) -> bool:
    """Whether it is a float16 matmul before or after a softmax over many keys, or over a varying number."""
    if node.op_type != "MatMul" or node.outputs[0].dtype != ir.DataType.FLOAT16:
        return False
    weights = node.inputs[0]
    while step := producer(weights, "Cast", "Reshape"):
        weights = step.inputs[0]
    softmax = producer(weights, "Softmax")
    return _is_long_softmax(softmax) if softmax else _leads_to_one(node.outputs[0])


@rewrite("MatMul", name="attention_sums_in_float32")
def attention_sums_in_float32(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Puts casts around attention's matmuls. That is how a graph asks TensorRT to add up in float32."""
    if not attends_to_many_keys(node):
        return None
    total = ctx.again(*(ctx.cast(ctx.operand(index), FLOAT) for index in (0, 1)))
    ctx.nodes[-1].metadata_props[SETTLED] = "yes"  # Its operands are exact in TF32, and need no split.
    return ctx.cast(total, ir.DataType.FLOAT16)
