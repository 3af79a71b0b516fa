"""Updates through a mask inside a loop or a branch, where TensorRT allows no size that data decides."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import constant, producer, static_shape
from .form import NotHereError, Replacement, RewriteContext, rewrite

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Min", "Max", "Clip", "Cast", "Identity", "Where"),
    *("Exp", "Log", "Sqrt", "Relu", "Sigmoid", "Tanh", "Not", "And", "Or", "Xor", "Equal", "Less", "Greater"),
)


def _source(value: Any, *operators: str) -> Any:
    """The first operand of the node that makes a value, which must be one of these operators."""
    if (node := producer(value, *operators)) is None:
        raise NotHereError
    return node.inputs[0]


def _mask_of(indices: Any) -> Any:
    return _source(_source(indices, "Transpose"), "NonZero")


def _are_same(a: Any, b: Any) -> bool:
    """Python computes a mask anew each time that it is written."""
    if a is b or a is None or b is None:
        return a is b
    if (first := constant(a)) is not None and (second := constant(b)) is not None:
        return first.dtype == second.dtype and np.array_equal(first, second)
    left, right = producer(a, *_ELEMENTWISE), producer(b, *_ELEMENTWISE)
    if left is None or right is None or (left.op_type, len(left.inputs)) != (right.op_type, len(right.inputs)):
        return False
    settings = [{name: each.value for name, each in node.attributes.items()} for node in (left, right)]
    return settings[0] == settings[1] and all(map(_are_same, left.inputs, right.inputs))


def _everywhere(ctx: RewriteContext, value: Any, mask: ir.Value, target: ir.Value) -> Any:
    """A value that is computed from the masked elements, computed for all elements."""
    if value is None or ((shape := static_shape(value)) is not None and math.prod(shape) == 1 and len(shape) < 2):
        return value
    if (read := producer(value, "GatherND")) and _are_same(_mask_of(read.inputs[1]), mask):
        whole: Any = read.inputs[0]
        if whole is target or ctx.rank(whole) == ctx.rank(target):
            return whole
    node = producer(value, *_ELEMENTWISE)
    if node is None or (node.op_type == "Div" and not (value.dtype and value.dtype.is_floating_point())):
        raise NotHereError  # An integer outside the mask may be 0.
    operands = [_everywhere(ctx, each, mask, target) for each in node.inputs]
    return getattr(ctx, node.op_type)(*operands, **node.attributes)


@rewrite("ScatterND", name="masked_update")
def masked_update(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """`x[mask] = f(y[mask])`, as TorchScript's exporter writes it, is `where(mask, f(y), x)` for an elementwise f."""
    if ctx.can_check or not ctx.is_from_pytorch or ctx.attribute("reduction", "none") != "none":
        return None
    target, indices, updates = map(ctx.operand, range(3))
    mask = spread = _mask_of(indices)
    while widening := producer(mask, "Expand", "Unsqueeze"):
        mask = widening.inputs[0]
    return ctx.Where(spread, _everywhere(ctx, _source(_source(updates, "Slice"), "Reshape"), mask, target), target)
