"""Nearly all of float32's precision, on a TensorRT that cannot be told to leave TF32."""

from __future__ import annotations

import functools
import itertools
import math

import onnx_ir as ir

from ..._core.graph.analysis import static_shape
from ..._core.graph.ops import END, FLOAT, SETTLED
from .form import Replacement, RewriteContext, rewrite

_MOST_TAPS = 49


def _interleaved(ctx: RewriteContext, whole: ir.Value, parts: list[ir.Value], axis: int) -> ir.Value:
    """Replaces each element along the axis by its three parts, so that a convolution's groups stay together."""
    stacked = ctx.Concat(*(ctx.Unsqueeze(part, axes=[axis + 1]) for part in parts), axis=axis + 1)
    sizes = [ctx.static_size(whole, each) or ctx.size(whole, each) for each in range(ctx.rank(whole))]
    tripled = sizes[axis] * 3 if isinstance(sizes[axis], int) else ctx.Mul(sizes[axis], 3)
    return ctx.reshape(stacked, *sizes[:axis], tripled, *sizes[axis + 1 :])


@rewrite("Conv", name="depthwise_as_sums")
def depthwise_as_sums(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Multiplies and adds shifted slices, which takes no TF32. With three channels a group, the kernel is very slow."""
    data, weight, bias = map(ctx.operand, range(3))
    shape = static_shape(weight)
    if data.dtype != FLOAT or shape is None or not 1 < ctx.attribute("group", 1) == shape[0] or shape[1] != 1:
        return None
    window, rank = shape[2:], len(shape) - 2
    if math.prod(window) > _MOST_TAPS or ctx.attribute("auto_pad", "NOTSET") != "NOTSET" or ctx.opset < 11:
        return None
    strides, dilations = (list(ctx.attribute(name, [1] * rank)) for name in ("strides", "dilations"))
    pads = list(ctx.attribute("pads", [0] * 2 * rank))
    padded = ctx.Pad(data, [0, 0, *pads[:rank], 0, 0, *pads[rank:]]) if any(pads) else data
    table, by_channel = ctx.Reshape(weight, [shape[0], -1]), [-1, *[1] * rank]
    terms = [] if bias is None else [ctx.Reshape(bias, by_channel)]
    for number, tap in enumerate(itertools.product(*map(range, window))):
        starts = [place * step for place, step in zip(tap, dilations, strict=True)]
        ends = [start - (side - 1) * step or END for start, side, step in zip(starts, window, dilations, strict=True)]
        shifted = ctx.Slice(padded, starts, ends, list(range(2, 2 + rank)), strides)
        terms.append(ctx.Mul(shifted, ctx.Reshape(ctx.Gather(table, number, axis=1), by_channel)))
    return functools.reduce(ctx.Add, terms)


@rewrite("Conv", "ConvTranspose", "Gemm", "MatMul", name="split_products")
def split_products(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Splits each operand into its leading 8 bits and the rest. TF32 keeps 11 bits; three partial products keep 19."""
    left, right, *rest = node.inputs
    if left is None or right is None or left.dtype != FLOAT or SETTLED in node.metadata_props:
        return None
    result = static_shape(node.outputs[0])
    if node.op_type in ("Gemm", "MatMul") and result and math.prod(result[:-1]) == 1:
        return None  # The kernel for a single row does not use tensor cores, and so has no TF32.
    axes = {
        "Conv": (1, 1),
        "ConvTranspose": (1, 0),
        "Gemm": (1 - ctx.attribute("transA", 0), ctx.attribute("transB", 0)),
        "MatMul": (-1, max(ctx.rank(right) - 2, 0)),
    }[node.op_type]
    a, b = (ctx.cast(ctx.cast(value, ir.DataType.BFLOAT16), FLOAT) for value in (left, right))
    sides = [a, ctx.Sub(left, a), a], [b, right, ctx.Sub(right, b)]
    if node.op_type.startswith("Conv") and ctx.attribute("group", 1) > 1:
        factors = [_interleaved(ctx, *each) for each in zip((left, right), sides, axes, strict=True)]
    else:
        factors = [ctx.Concat(*parts, axis=axis) for parts, axis in zip(sides, axes, strict=True)]
    total = getattr(ctx, node.op_type)(*factors, *rest, **node.attributes)
    ctx.nodes[-1].metadata_props[SETTLED] = "yes"
    return total
