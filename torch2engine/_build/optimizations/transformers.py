"""The projections and feed-forward layers of transformers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from ..._core.graph.analysis import constant, producer, static_shape
from ..rewrites.form import NotHereError, Replacement, RewriteContext, rewrite
from .matching import length, private_producer, usual_shape, weight_shape

_FEW_ROWS = 256
_MANY_ROWS = 2048
_PARTS = 4


@dataclass(frozen=True)
class _Projection:
    """`scale * (source @ weight + bias)`, split into `heads`, with the head axis moved forward."""

    source: ir.Value
    weight: ir.Value
    bias: ir.Value | None
    scale: float
    heads: int

    @classmethod
    def of(cls, ctx: RewriteContext, value: ir.Value | None, order: list[int]) -> _Projection:
        scale = 1.0
        if (scaling := private_producer(value, "Mul")) and (factor := constant(scaling.inputs[1])) is not None:
            value, scale = (scaling.inputs[0], float(factor.item())) if factor.size == 1 else (None, 1.0)
        transpose = private_producer(value, "Transpose")
        reshape = transpose and private_producer(transpose.inputs[0], "Reshape")
        if not (transpose and reshape) or list(transpose.attributes.get_ints("perm", [])) != order:
            raise NotHereError
        linear, bias = reshape.inputs[0], None
        if addition := private_producer(linear, "Add"):
            linear, bias = addition.inputs if producer(addition.inputs[0], "MatMul") else addition.inputs[::-1]
        matmul = private_producer(linear, "MatMul")
        if matmul is None or matmul.inputs[0] is None or matmul.inputs[1] is None:
            raise NotHereError
        shape, split = weight_shape(ctx, matmul.inputs[1]), usual_shape(ctx, reshape.outputs[0])
        whole = len(shape) == 2 and usual_shape(ctx, matmul.outputs[0]) == (*split[:2], math.prod(split[2:]))
        if not whole or (bias is not None and weight_shape(ctx, bias) != shape[1:]):
            raise NotHereError
        return cls(matmul.inputs[0], matmul.inputs[1], bias, scale, split[2])

    def by_head(self, ctx: RewriteContext, value: ir.Value | None, *lead: int) -> ir.Value:
        scaled = value if self.scale == 1 else ctx.Mul(value, self.scale)
        split: ir.Value = ctx.Reshape(scaled, [*lead, self.heads, -1])
        return split


@rewrite("MatMul", name="fused_projections")
def fused_projections(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Computes self-attention's query, key and value in one matmul, laid out so that one kernel splits the heads."""
    softmax = private_producer(ctx.operand(0), "Softmax")
    masking = softmax and private_producer(softmax.inputs[0], "Add")
    scores = softmax and private_producer((masking or softmax).inputs[0], "MatMul")
    if softmax is None or scores is None:
        return None
    roles = zip((*scores.inputs, ctx.operand(1)), ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    parts = [_Projection.of(ctx, value, order) for value, order in roles]
    if len({(p.source, p.heads, static_shape(p.weight), p.bias is None) for p in parts}) > 1:
        return None
    (depth, width), heads = weight_shape(ctx, parts[0].weight), parts[0].heads
    weight = ctx.Concat(*(part.by_head(ctx, part.weight, depth) for part in parts), axis=-1)
    joined = ctx.MatMul(parts[0].source, ctx.Reshape(weight, [depth, 3 * width]))
    if parts[0].bias is not None:
        joined = ctx.Add(joined, ctx.Reshape(ctx.Concat(*(p.by_head(ctx, p.bias) for p in parts), axis=-1), [-1]))
    size = width // heads
    by_head = ctx.Transpose(ctx.Reshape(joined, [0, 0, heads, 3 * size]), perm=[0, 2, 1, 3])
    query, key, value = (ctx.cut(by_head, 3, index * size, (index + 1) * size) for index in range(3))
    result = ctx.MatMul(query, ctx.Transpose(key, perm=[0, 1, 3, 2]))
    result = ctx.Add(result, masking.inputs[1]) if masking else result
    return ctx.MatMul(ctx.Softmax(result, **softmax.attributes), value)


@rewrite("MatMul", name="split_depth")
def split_depth(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Splits a matmul of few rows along its long inner axis (split-K), so that it uses more of the GPU's cores."""
    data, shape = ctx.operand(0), weight_shape(ctx, ctx.operand(1))
    sizes = static_shape(data)  # With many rows the parts are slower, so the number must be known.
    if sizes is None or len(sizes) != 3 or not 16 <= sizes[0] * sizes[1] <= _FEW_ROWS:
        return None
    if len(shape) != 2 or shape[0] < max(2048, 2 * shape[1]) or shape[0] % (8 * _PARTS):
        return None
    each, width = shape[0] // _PARTS, shape[1]
    left = ctx.Transpose(ctx.reshape(data, sizes[0] * sizes[1], _PARTS, each), perm=[1, 0, 2])
    partial = ctx.MatMul(left, ctx.reshape(ctx.operand(1), _PARTS, each, width))
    return ctx.reshape(ctx.ReduceSum(partial, axes=[0], keepdims=0), *sizes[:2], width)


@rewrite("Gelu", name="gelu_apart")
def gelu_apart(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Puts a reshape between a large matmul and GELU. Fused into the matmul, the error function halves its speed."""
    data = ctx.operand(0)
    addition = producer(data, "Add")
    matmul = addition and next(filter(None, (producer(value, "MatMul") for value in addition.inputs)), None)
    if matmul is None or ctx.attribute("approximate", "none") != "none" or ctx.rank(data) != 3:
        return None
    width, sizes = weight_shape(ctx, matmul.inputs[1])[-1], static_shape(data)
    if width < 1024 or width % (8 * _PARTS) or (sizes is not None and sizes[0] * sizes[1] < _MANY_ROWS):
        return None
    batch, rows = (length(ctx, data, axis) for axis in (0, 1))
    if sizes is not None:
        reshaped = ctx.reshape(data, batch, sizes[1] * _PARTS, width // _PARTS)
    else:  # With few rows the shape stays as it is. TensorRT works that out for each profile of a single shape.
        beyond = ctx.Sub(ctx.Div(ctx.Reshape(ctx.Size(data), [1]), width), _MANY_ROWS - 1)
        parts = ctx.Add(ctx.Mul(ctx.Min(ctx.Max(beyond, 0), 1), _PARTS - 1), 1)
        reshaped = ctx.reshape(data, batch, ctx.Mul(ctx.vector(rows), parts), ctx.Div(width, parts))
    return ctx.reshape(ctx.Gelu(reshaped), batch, rows, width)
