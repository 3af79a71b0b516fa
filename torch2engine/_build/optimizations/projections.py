"""Self-attention's query, key and value, computed in one matmul."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..._core.arrays import Array, Shape
from ..._core.graph.analysis import Source, constant, producer
from ..rewrites.form import NotHereError, Replacement, RewriteContext, rewrite
from .matching import Linear, private_producer, usual_shape

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Identity")
_VIEWS = (*_RESHAPES, "Transpose", "Split", "Slice", "Gather")
_ON_SCORES = ("Softmax", "Add", "Mul", "Div", "Where", "Cast", "Reshape")
_MOST_STEPS = 8


@dataclass(frozen=True)
class _Projection:
    """`scale` times some columns of a linear layer's result, as (batch, heads, tokens, size).

    A head's columns follow each other. Those of the first head begin at `start`, and the next head's `step` later.
    """

    linear: Linear
    values: list[ir.Value]  # The layer's result, and each view of it on the way.
    scale: float
    heads: int
    size: int
    start: int
    step: int

    @classmethod
    def of(cls, ctx: RewriteContext, value: ir.Value, is_transposed: bool) -> _Projection:
        path, scale = list[ir.Value](), 1.0
        while (node := producer(value, *_VIEWS, "Mul")) and node.inputs[0] is not None:
            scale *= _number(node.inputs[1]) if node.op_type == "Mul" else 1
            path.insert(0, value)
            value = node.inputs[0]
        linear = Linear.of(ctx, value)
        values = (linear.data, value, *path)
        runs = zip(*((*ctx.seen_shapes(each), *ctx.largest_shapes(each)) for each in values), strict=False)
        layouts = {_layout(ctx, path, given, shapes, is_transposed) for given, *shapes in runs}
        if len(layouts) != 1:
            raise NotHereError
        return cls(linear, [value, *path], scale, *layouts.pop())

    def by_head(self, ctx: RewriteContext, parameter: ir.Value) -> ir.Value:
        """Its columns of the weight or the bias, with an axis for the heads."""
        columns = self.start + self.step * np.arange(self.heads)[:, None] + np.arange(self.size)
        chosen: ir.Value = ctx.Gather(parameter, columns, axis=-1)
        return chosen if self.scale == 1 else ctx.Mul(chosen, self.scale)


def _number(value: ir.Value | None) -> float:
    if (array := constant(value)) is None or array.size != 1:
        raise NotHereError
    return float(array.item())


def _layout(
    ctx: RewriteContext, path: list[ir.Value], given: Shape, shapes: list[Shape], is_transposed: bool
) -> tuple[int, int, int, int]:
    """Takes the same views of an empty array, and reads the heads, size, start and step from the last one's strides."""
    view = whole = np.empty(shapes[0], np.uint8)
    for value, shape in zip(path, shapes[1:], strict=True):
        view = _viewed(ctx, view, value, shape)
    if view.ndim != 4 or not view.size or not np.may_share_memory(view, whole):
        raise NotHereError
    view = view.swapaxes(2, 3) if is_transposed else view
    (batch, heads, tokens, size), width = view.shape, whole.shape[-1]
    start, step = view.ctypes.data - whole.ctypes.data, view.strides[1] if heads > 1 else 0
    strides = zip(view.shape, view.strides, (tokens * width, step, width, 1), strict=True)
    is_in_order = all(length == 1 or found == wanted for length, found, wanted in strides)
    if not is_in_order or given[:-1] != (batch, tokens) or step < 0 or start + (heads - 1) * step + size > width:
        raise NotHereError
    return heads, size, start, step


def _viewed(ctx: RewriteContext, array: Array, value: ir.Value, shape: Shape) -> Array:
    """What the node that makes `value` makes of the array."""
    node = value.producer()
    assert node is not None
    if node.op_type == "Transpose":
        return array.transpose(node.attributes.get_ints("perm"))
    axis, index = node.attributes.get_int("axis", 0), [slice(None)] * array.ndim
    if node.op_type == "Split":
        start = sum(usual_shape(ctx, each)[axis] for each in node.outputs[: value.index()])
        index[axis] = slice(start, start + shape[axis])
    elif node.op_type == "Gather":
        index[axis] = slice(start := int(_number(node.inputs[1])), start + 1 or None)
    elif node.op_type == "Slice":
        start, end, *rest = (int(_number(each)) for each in node.inputs[1:])
        index[rest[0] if rest else 0] = slice(start, end, *rest[1:])
    if (part := array[tuple(index)]).size != math.prod(shape):
        raise NotHereError
    return part.reshape(shape)


def _scores(ctx: RewriteContext, value: ir.Value | None, steps: int = _MOST_STEPS) -> list[ir.Node]:
    """The nodes from the matmul of query and key to this value, or none."""
    if matmul := private_producer(value, "MatMul"):
        return [matmul]
    node = private_producer(value, *_ON_SCORES)
    if node is None or not steps:
        return []
    earlier = (_scores(ctx, each, steps - 1) for each in node.inputs if each and ctx.source(each) == Source.DATA)
    return next(([*nodes, node] for nodes in earlier if nodes), [])


@rewrite("MatMul", name="fused_projections")
def fused_projections(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Computes self-attention's query, key and value in one matmul, laid out so that one kernel splits the heads."""
    scores, *steps = _scores(ctx, ctx.operand(0)) or [node]
    if not any(step.op_type == "Softmax" for step in steps):
        return None
    roles = zip((*scores.inputs, ctx.operand(1)), (False, True, False), strict=True)
    parts = [_Projection.of(ctx, value, is_transposed) for value, is_transposed in roles if value]
    (heads, size), data = (parts[0].heads, parts[0].size), parts[0].linear.data
    if any((part.linear.data, part.heads, part.size) != (data, heads, size) for part in parts):
        return None
    if parts[0].step == 3 * size or (heads == 1 and len({part.linear.product for part in parts}) == 1):
        return None  # It is laid out so already.
    values = [value for part in parts for value in part.values]
    known = {node, scores, *(value.producer() for value in values)}
    if any(v.is_graph_output() or any(u not in known and u.op_type != "Shape" for u in v.consumers()) for v in values):
        return None  # Something else reads them, such as a cache, so they would be computed twice.
    weights = [part.by_head(ctx, part.linear.weight(ctx)) for part in parts]
    zeros = np.zeros((heads, size))
    biases = [p.by_head(ctx, p.linear.bias) if p.linear.bias else ctx.constant(zeros, data.dtype) for p in parts]
    joined = ctx.MatMul(data, ctx.Reshape(ctx.Concat(*weights, axis=-1), [-1, 3 * heads * size]))
    if any(part.linear.bias for part in parts):
        joined = ctx.Add(joined, ctx.Reshape(ctx.Concat(*biases, axis=-1), [-1]))
    by_head = ctx.Transpose(ctx.Reshape(joined, [0, 0, heads, 3 * size]), perm=[0, 2, 1, 3])
    query, key, value = (ctx.cut(by_head, 3, index * size, (index + 1) * size) for index in range(3))
    result = ctx.MatMul(query, ctx.Transpose(key, perm=[0, 1, 3, 2]))
    for before, step in zip((scores, *steps), steps, strict=False):
        inputs = (result if each is before.outputs[0] else each for each in step.inputs)
        result = getattr(ctx, step.op_type)(*inputs, **step.attributes)
    return ctx.MatMul(result, value)
