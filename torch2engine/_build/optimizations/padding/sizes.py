"""Following counts through the arithmetic that makes shapes."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from ...._core.graph.analysis import Source, constant, static_shape
from ...._core.graph.ops import INT64
from ...rewrites.form import NotHereError, Replacement, RewriteContext
from .buffers import rows_of
from .counts import Count, Least, Size

_KEY = "t2e.sizes"
_CARRIERS = ("Identity", "Squeeze", "Unsqueeze", "Reshape", "Cast")
_LONGEST = 8

Entry = Size | Count


def shape_with_count(node: ir.Node, ctx: RewriteContext) -> Replacement:
    if (rows := rows_of(ctx.operand(0))) is None:
        return None
    axes = range(len(rows.shape))[ctx.attribute("start", 0) : ctx.attribute("end")]
    entries: list[Any] = [rows.count if axis == rows.axis else rows.size(ctx, axis) for axis in axes]
    result = ctx.Identity(ctx.vector(*(rows.length if each is rows.count else each for each in entries)))
    result.meta[_KEY] = entries
    return result


def part_of_shape(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Takes sizes from the buffer's shape. On the sliced value, TensorRT would wait for the count to learn any size."""
    if _KEY not in ctx.operand(0).meta:
        return None
    entries: list[Any] = entries_of(ctx, node.outputs[0])
    if any(isinstance(each, Count) for each in entries):
        return None
    result = ctx.Identity(ctx.scalar(ctx.vector(*entries)) if ctx.rank(node.outputs[0]) == 0 else ctx.vector(*entries))
    result.meta[_KEY] = entries
    return result


def entries_of(ctx: RewriteContext, value: ir.Value | None) -> list[Entry]:
    """A short integer vector, or one integer, in terms of counts and of sizes that the data does not decide."""
    if value is None or value.dtype != INT64:
        raise NotHereError
    if _KEY in value.meta:
        return list(value.meta[_KEY])
    if (array := constant(value)) is not None and array.size <= _LONGEST and array.ndim < 2:
        return list(array.reshape(-1).tolist())
    if ctx.source(value) <= Source.INPUT_SHAPES and static_shape(value) in ((), (1,)):
        return [ctx.Reshape(value, [1])]
    if (node := value.producer()) is None or ctx.source(value) == Source.DATA or ctx.rank(value) > 1:
        raise NotHereError
    return _computed(ctx, node.op_type, [entries_of(ctx, each) for each in node.inputs[: _arity(node)]])


def _arity(node: ir.Node) -> int | None:
    return 1 if node.op_type in (*_CARRIERS, "ReduceMin") else None


def _computed(ctx: RewriteContext, operator: str, operands: list[list[Any]]) -> list[Entry]:
    joined = [entry for operand in operands for entry in operand]
    if operator in (*_CARRIERS, "Concat"):
        return joined
    if operator in ("Gather", "Slice") and all(isinstance(each, int) for each in joined[len(operands[0]) :]):
        if operator == "Gather":
            return [operands[0][index] for index in operands[1]]
        return operands[0][operands[1][0] : operands[2][0] : operands[4][0] if len(operands) > 4 else 1]
    if len(joined) != 2 or any(isinstance(each, ir.Value) for each in joined):
        raise NotHereError
    first, second = joined if operator == "Sub" else sorted(joined, key=lambda each: isinstance(each, int))
    if operator in ("Add", "Sub"):
        result = Count.of(first) + (second if operator == "Add" else second * -1)
    elif operator == "Mul" and isinstance(second, int):
        result = Count.of(first) * second
    elif operator in ("Min", "ReduceMin") and isinstance(second, int):
        result = at_most(Count.of(first), second)
    else:
        raise NotHereError
    return [result if result.terms else result.constant]


def at_most(count: Count, limit: int) -> Count:
    if limit < 1 or not count.is_never_negative:
        raise NotHereError
    return count if count.has_fixed_capacity and count.usual <= limit else Count.of(Least(count, limit))
