"""Finds the matmuls that TensorRT-RTX 1.6 computes wrongly at a few sizes, on the H100 and H200."""

from __future__ import annotations

import onnx_ir as ir

from .analysis import static_shape

_WITHIN_ROWS = frozenset(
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
        elif node.op_type in _WITHIN_ROWS:
            pending += filter(None, node.inputs)
    return False


def has_transposed_rows(node: ir.Node) -> bool:
    """Whether it multiplies such rows, of varying size and on several axes, by one matrix."""
    if node.op_type != "MatMul" or (data := node.inputs[0]) is None or (weight := node.inputs[1]) is None:
        return False
    is_batched = data.shape is None or len(data.shape) > 2
    by_a_matrix = weight.shape is not None and len(weight.shape) == 2
    return is_batched and by_a_matrix and static_shape(data) is None and _has_swapped_rows(data)
