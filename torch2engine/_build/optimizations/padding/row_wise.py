"""Operators that treat each row by itself, so that padding goes in and padding comes out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir

from ...._core.graph.analysis import constant
from ...rewrites.form import NotHereError, Replacement, RewriteContext
from .buffers import Rows, Sizes, buffer_of, cut_to_size, rows_of, shape_of

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "And", "Or", "Xor", "Not", "Where", "Clip", "Cast"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "IsNaN", "IsInf", "Identity", "Neg", "Abs", "Sign"),
    *("Floor", "Ceil", "Round", "Sqrt", "Exp", "Log", "Reciprocal", "Sin", "Cos", "Atan", "Erf", "Tanh", "Sigmoid"),
    *("Relu", "LeakyRelu", "Gelu", "Elu", "Softplus", "HardSigmoid", "HardSwish"),
}
_PER_ITEM = {
    *("Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool", "MaxPool"),
    *("BatchNormalization", "InstanceNormalization", "Gemm"),
}
_ALONG_AN_AXIS = {"Softmax", "LogSoftmax", "LayerNormalization"}
# Where these work along the rows, ONNX's shape inference loses track of them.
_REARRANGING = {
    *("Squeeze", "Unsqueeze", "Transpose", "Flatten", "Slice", "Split", "Pad", "Gather", "TopK", "ArgMax", "ArgMin"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2", "MatMul"),
}
OPERATORS = _ELEMENTWISE | _PER_ITEM | _ALONG_AN_AXIS | _REARRANGING | {"Concat", "RoiAlign"}
_ROWS = "rows"


def _is_row_wise(node: ir.Node, ctx: RewriteContext, rows: Rows, padded: Sequence[bool]) -> bool:
    kind = node.op_type
    if kind in _ELEMENTWISE:  # Padding could be a divisor of 0.
        return kind not in ("Div", "Mod") or not padded[1] or ctx.operand(1).dtype.is_floating_point()
    if kind in ("Concat", "RoiAlign"):
        return all(padded) if kind == "Concat" else padded == [False, True, True]
    if any(padded[1:]):
        return False
    if kind in _PER_ITEM:
        others = [shape_of(ctx, each) for each in node.inputs[2:] if each is not None]
        return rows.axis == 0 and len(node.outputs) == 1 and all(len(shape) < 2 for shape in others)
    if kind in _ALONG_AN_AXIS:  # Some of these take in all later axes too.
        return rows.axis < ctx.attribute("axis", -1 if ctx.opset >= 13 else 1) % len(rows.shape)
    return True


def _inferred(node: ir.Node, ctx: RewriteContext) -> list[tuple[int, Sizes]]:
    """For each output, the axis of its rows, and its shape."""
    types, known = {}, {}
    for value in filter(None, node.inputs):
        if value.dtype is None:
            raise NotHereError
        rows = rows_of(value)
        shape = [_ROWS if rows and axis == rows.axis else size for axis, size in enumerate(shape_of(ctx, value))]
        types[str(value.name)] = onnx.helper.make_tensor_type_proto(int(value.dtype), shape)
        if not value.dtype.is_floating_point() and (array := constant(value)) is not None:
            known[str(value.name)] = onnx.numpy_helper.from_array(array)
    schema, opsets = onnx.defs.get_schema(node.op_type, ctx.opset), [onnx.helper.make_opsetid("", ctx.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, known, opset_imports=opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        raise NotHereError from None
    results: list[tuple[int, Sizes]] = []
    for value in node.outputs:
        sizes = found.get(str(value.name), onnx.TypeProto()).tensor_type.shape.dim
        if len(axes := [axis for axis, size in enumerate(sizes) if size.dim_param == _ROWS]) != 1:
            raise NotHereError
        results.append((axes[0], [size.dim_value if size.HasField("dim_value") else None for size in sizes]))
    return results


def row_wise(node: ir.Node, ctx: RewriteContext) -> Replacement:
    found = [rows_of(value) for value in node.inputs]
    first, *others = filter(None, found)
    if any(other.count != first.count for other in others):
        return None
    if not _is_row_wise(node, ctx, first, [rows is not None for rows in found]):
        return None
    shapes = _inferred(node, ctx)
    # RoiAlign reads memory at its boxes' coordinates, so padding must be valid boxes.
    inputs = [
        rows.filled(ctx, 0) if rows and node.op_type == "RoiAlign" else buffer_of(value)
        for rows, value in zip(found, node.inputs, strict=True)
    ]
    results = ctx.add(node.op_type, *inputs, results=[value.dtype for value in node.outputs], **node.attributes)
    return [
        cut_to_size(ctx, old, replace(first, buffer=new, axis=axis, shape=shape))
        for old, new, (axis, shape) in zip(node.outputs, results if len(shapes) > 1 else [results], shapes, strict=True)
    ]
