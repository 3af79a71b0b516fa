"""The arithmetic in one matmul or convolution."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from ..arrays import Shape
from .operators import RECURRENT

ZEROS = "t2e.zeros"  # In a matmul's metadata, how much of its inner axis is padding. That does not count.


def flops_of(node: ir.Node, shape_of: Callable[[ir.Value], Shape | None]) -> int:
    """Where the shapes are unknown, as in a loop's body, each weight counts once."""
    left, right, result = (shape_of(value) if value else None for value in (*node.inputs[:2], node.outputs[0]))
    weights = math.prod(right or (1,))
    if not (left and right and result):
        return 2 * weights
    if node.op_type == "Conv":
        return 2 * math.prod(result) * math.prod(right[1:])
    if node.op_type == "ConvTranspose":
        return 2 * math.prod(left) * math.prod(right[1:])
    if node.op_type in RECURRENT:
        return 2 * math.prod(left[:2]) * math.prod(right[:2]) * (right[2] + result[-1])
    if node.op_type == "Attention":
        return 4 * math.prod(left) * right[-2]
    if node.op_type == "Einsum":  # Exact where every index is in two of the three tensors.
        return 2 * math.isqrt(math.prod(left) * weights * math.prod(result))
    depth = left[0 if node.attributes.get_int("transA") else -1] - int(node.metadata_props.get(ZEROS, 0))
    return 2 * math.prod(result) * depth
