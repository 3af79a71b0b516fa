"""Integer arithmetic that is exact for every int64.

ONNX Runtime computes these operators in float64, and TensorRT does not say how it does. Here they are written with
sums of small numbers, and with products of two.
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from ..._core.graph.analysis import Source, constant, producer
from ..._core.graph.ops import INT32, INT64, SETTLED, Ops
from ..precision.operators import MOVES
from .form import Replacement, RewriteContext, rewrite

_DIGIT = 2**22  # Three digits hold an int64, and float64 holds the sum of 2^31 of them.
_MOST_FACTORS = 16  # More are multiplied in a loop.
_DEEPEST_SEARCH = 8


def _is_small(value: ir.Value | None, depth: int = 0) -> bool:
    """Whether it is known to hold only truth values, or integers of a narrower type."""
    node = producer(value, "Cast", *MOVES - {"Concat", "Where", "Pad", "ScatterElements"})
    if node is None or (source := node.inputs[0]) is None or source.dtype is None or depth > _DEEPEST_SEARCH:
        return False
    return _is_small(source, depth + 1) if source.dtype == INT64 else not source.dtype.is_floating_point()


def _holds_integer_data(node: ir.Node, ctx: RewriteContext) -> bool:
    """Sizes are left alone: they are small, and TensorRT must be able to work them out before a call."""
    sources = {ctx.source(value) for value in node.inputs if value is not None}
    return ctx.operand(0).dtype in (INT32, INT64) and max(sources) in (Source.WEIGHTS, Source.DATA)


@rewrite("ReduceSum", name="integer_sum")
def integer_sum(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Splits each number into three digits, sums each digit, and puts the sums together."""
    data = ctx.operand(0)
    if data.dtype != INT64 or ctx.source(data) != Source.DATA or SETTLED in node.metadata_props or _is_small(data):
        return None
    middle = ctx.Div(data, _DIGIT)
    high = ctx.Div(middle, _DIGIT)
    sums = []
    for digit in (high, ctx.Sub(middle, ctx.Mul(high, _DIGIT)), ctx.Sub(data, ctx.Mul(middle, _DIGIT))):
        sums.append(ctx.ReduceSum(digit, *node.inputs[1:], **node.attributes))
        ctx.nodes[-1].metadata_props[SETTLED] = "yes"
    return functools.reduce(lambda total, digit: ctx.Add(ctx.Mul(total, _DIGIT), digit), sums)


@rewrite("ReduceProd", name="integer_product")
def integer_product(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Multiplies one factor after another, along each axis in turn."""
    if not _holds_integer_data(node, ctx) or ctx.is_sized_by_data(ctx.operand(0)) or not (axes := ctx.reduced_axes()):
        return None
    result = data = ctx.operand(0)
    for axis in reversed(axes):
        length = ctx.static_size(data, axis)
        if length and length <= _MOST_FACTORS:
            result = functools.reduce(ctx.Mul, [ctx.Gather(result, place, axis=axis) for place in range(length)])
        else:
            result = _product_in_a_loop(ctx, result, axis)
    return ctx.Unsqueeze(result, axes=axes) if ctx.attribute("keepdims", 1) else result


def _product_in_a_loop(ctx: RewriteContext, data: ir.Value, axis: int) -> ir.Value:
    """A last factor of 1 gives the loop something to read where the axis is empty."""
    shape = ctx.Shape(data)
    ones = ctx.full(ctx.vector(ctx.cut(shape, 0, 0, axis), 1, ctx.cut(shape, 0, axis + 1)), 1, data.dtype)
    factors, length = ctx.Concat(data, ones, axis=axis), ctx.scalar(ctx.size(data, axis))

    def step(ops: Ops, place: ir.Value, product: ir.Value) -> list[ir.Value]:
        following = ops.Add(place, 1)
        return [ops.Less(following, length), following, ops.Mul(product, ops.Gather(factors, place, axis=axis))]

    return ctx.repeat([ctx.constant(0), ctx.Squeeze(ones, axes=[axis])], step)[1]


@rewrite("Pow", name="integer_power")
def integer_power(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Multiplies the repeated squares that the exponent's bits select. A negative power is 0, unless of 1 or -1."""
    base, exponent = ctx.operand(0), ctx.operand(1)
    if not _holds_integer_data(node, ctx) or exponent.dtype not in (INT32, INT64):
        return None
    fixed = constant(exponent)
    if fixed is not None and fixed.ndim == 0 and fixed > 0:
        result = base
        for bit in f"{int(fixed):b}"[1:]:
            result = ctx.Mul(result, result)
            result = ctx.Mul(result, base) if bit == "1" else result
        return result
    vanishes = ctx.And(ctx.Less(exponent, 0), ctx.Not(ctx.Equal(ctx.Abs(base), 1)))
    result, rest = ctx.Where(vanishes, ctx.constant(0, base.dtype), 1), exponent
    for _ in range(exponent.dtype.bitwidth - 1 if fixed is None else int(abs(fixed).max(initial=0)).bit_length()):
        is_odd = ctx.cast(ctx.Mod(rest, 2), base.dtype)
        result = ctx.Mul(result, ctx.Add(ctx.Mul(is_odd, ctx.Sub(base, 1)), 1))
        base, rest = ctx.Mul(base, base), ctx.Div(rest, 2)
    return result


@rewrite("Mod", name="truncated_remainder")
def truncated_remainder(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes `fmod` with a division of integers."""
    if not ctx.attribute("fmod") or not _holds_integer_data(node, ctx):
        return None
    return ctx.Sub(ctx.operand(0), ctx.Mul(ctx.Div(*node.inputs), ctx.operand(1)))
