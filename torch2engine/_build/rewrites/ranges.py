"""Lengths that the data decides."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import SIZING_OPERANDS, Source, constant
from ..._core.graph.ops import END, FLOAT, INT32, INT64
from .form import Replacement, RewriteContext, rewrite

_MARGIN = 4
_LEAST_BOUND = 1024
_GPU_OPERATORS = {"Conv", "ConvTranspose", "TopK", "Loop", "RandomUniformLike"}


@rewrite("Range", name="bounded_range")
def bounded_range(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes a Range of data-dependent length as a slice of a constant, as TensorRT needs an upper bound on sizes."""
    start, limit, step = map(ctx.operand, range(3))
    if max(map(ctx.source, (start, limit, step))) < Source.DATA or constant(step) is None:
        return None
    seen = [shape[0] for shape in (*ctx.seen_shapes(node.outputs[0]), *ctx.largest_shapes(node.outputs[0]))]
    bound = ctx.limits.max_items or max(_LEAST_BOUND, _MARGIN * max(seen, default=0))
    span = ctx.Div(ctx.cast(ctx.Sub(limit, start), FLOAT), ctx.cast(step, FLOAT))
    length = ctx.Reshape(ctx.Max(ctx.cast(ctx.Ceil(span), INT64), 0), [1])
    ctx.check(ctx.Less(length, bound + 1), "bound", f"counts past max_items={bound}. Convert with a larger max_items")
    steps = ctx.cut(ctx.Range(0, ctx.constant(bound), 1), 0, 0, length)
    return ctx.Add(ctx.Mul(ctx.cast(steps, start.dtype), step), start)


def _computed_from_input(size: ir.Value | None) -> bool:
    """Whether TensorRT could work the value out on the host from a weight, or an input that is not a size."""
    pending, seen = [(size, False)], set()
    while pending:
        value, reduced = step = pending.pop()
        if value is None or step in seen:
            continue
        seen.add(step)
        if (node := value.producer()) is None:
            is_input = value.is_graph_input() and value.shape is not None and value.shape.is_static()
            if is_input and (reduced or value.dtype not in (INT32, INT64)):
                return True
        elif node.op_type not in (*_GPU_OPERATORS, "Shape", "Size"):
            pending += [(part, reduced or node.op_type.startswith("Reduce")) for part in node.inputs]
    return False


@rewrite("Slice", "Expand", "ConstantOfShape", "Reshape", "Tile", "Pad", "Resize", name="size_from_data")
def size_from_data(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT wants every input that a size could be computed from to be a host-side integer with a known range.

    A layer that only the GPU can run, put between the two, makes it an ordinary input again.
    """
    inputs = list(node.inputs)
    for index, value in enumerate(inputs):
        if index in SIZING_OPERANDS[node.op_type] and _computed_from_input(value):
            assert value is not None
            if ctx.source(value) == Source.DATA and value.dtype in (INT32, INT64):
                column = ctx.Unsqueeze(ctx.cast(ctx.Min(value, END), INT32), axes=[-1])
                same = ctx.TopK(column, [1], results=[INT32, INT64])[0]
                inputs[index] = ctx.cast(ctx.Gather(same, 0, axis=-1), value.dtype)
    if inputs == list(node.inputs):
        return None
    return ctx.add(node.op_type, *inputs, results=[node.outputs[0].dtype], **node.attributes)
