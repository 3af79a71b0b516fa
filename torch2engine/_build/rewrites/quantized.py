"""Quantized operators that TensorRT lacks, computed in floats with the same rounding and clipping."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from ..._core.graph.analysis import Source, constant, producer, static_shape
from ..._core.graph.operators import QUANTIZED_IN_FLOAT
from ..._core.graph.ops import FLOAT, INT32, SETTLED
from .form import NotHereError, Replacement, RewriteContext, rewrite
from .integers import as_int32, cast_down

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_ON_INTEGERS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")
_NATIVE = (ir.DataType.INT8, ir.DataType.INT4, INT32)  # int32 is a bias's type, and says nothing of the layers.
_MOST_EXACT_TERMS = 4096  # That many products of 4 bits by 8 bits add up to less than 2^24.


def _code_type(node: ir.Node) -> ir.DataType | None:
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    return None if codes is None else codes.dtype


def _exceeds_tensorrt(ctx: RewriteContext, node: ir.Node) -> bool:
    """TensorRT takes only signed types, with a constant scale and a zero point of 0."""
    if node.op_type not in _PAIR or (dtype := _code_type(node)) is None or not dtype.is_integer():
        return node.op_type in _ON_INTEGERS
    given = [value for value in node.inputs[1:] if value is not None]
    if dtype not in _NATIVE or any(constant(value) is None and ctx.source(value) > Source.WEIGHTS for value in given):
        return True
    return any((ctx.seen_value(zero) if constant(zero) is None else ctx.known(zero)).any() for zero in given[1:])


def _float(ctx: RewriteContext, codes: ir.Value) -> ir.Value:
    if (array := constant(codes)) is not None:
        return ctx.constant(array, FLOAT)
    cast = producer(codes, "Cast")
    return ctx.cast(as_int32(ctx, codes) if cast and SETTLED in cast.metadata_props else codes, FLOAT)


def _is_single(value: ir.Value) -> bool:
    return (shape := static_shape(value)) is not None and math.prod(shape) == 1


def _laid(ctx: RewriteContext, value: ir.Value | None, later_axes: int) -> Any:
    """A scale or a zero point as floats. A vector is laid along the axis that has so many others after it."""
    if value is None:
        return None
    floats = ctx.cast(value, FLOAT) if value.dtype and value.dtype.is_floating_point() else _float(ctx, value)
    if _is_single(value):
        return ctx.scalar(floats)
    return ctx.along(floats, 0, later_axes + 1) if ctx.rank(value) == 1 else floats


def _centred(ctx: RewriteContext, codes: ir.Value, zero_point: ir.Value | None) -> ir.Value:
    return _float(ctx, codes) if zero_point is None else ctx.Sub(_float(ctx, codes), zero_point)


def _coded(ctx: RewriteContext, steps: ir.Value, zero_point: ir.Value | None, dtype: Any) -> ir.Value:
    rounded = ctx.Round(steps) if zero_point is None else ctx.Add(ctx.Round(steps), zero_point)
    return cast_down(ctx, ctx.Clip(rounded, dtype.min, dtype.max), dtype, wrap=False)


def _pair(node: ir.Node, ctx: RewriteContext) -> Replacement:
    x, scale, zero_point = map(ctx.operand, range(3))
    axis, block = ctx.attribute("axis", 1), ctx.attribute("block_size")
    later_axes = 0 if _is_single(scale) else ctx.rank(x) - 1 - axis % ctx.rank(x)
    scale, zero_point = (_laid(ctx, each, 0 if block else later_axes) for each in (scale, zero_point))
    if block and not _is_single(ctx.operand(1)):
        owners = ctx.Div(ctx.count(ctx.size(x, axis)), block)
        scale, zero_point = (each and ctx.Gather(each, owners, axis=axis) for each in (scale, zero_point))
    if node.op_type == "QuantizeLinear":
        return _coded(ctx, ctx.Div(ctx.cast(x, FLOAT), scale), zero_point, node.outputs[0].dtype)
    return ctx.cast(ctx.Mul(_centred(ctx, x, zero_point), scale), node.outputs[0].dtype)


def _dynamic(ctx: RewriteContext) -> Replacement:
    x, byte = ctx.operand(0), ir.DataType.UINT8
    low, high = ctx.Min(ctx.ReduceMin(x, keepdims=0), 0), ctx.Max(ctx.ReduceMax(x, keepdims=0), 0)
    scale = ctx.Where(ctx.Greater(high, low), ctx.Div(ctx.Sub(high, low), 255), 1)
    zero_point = ctx.Round(ctx.Clip(ctx.Div(ctx.Neg(low), scale), 0, 255))
    return [_coded(ctx, ctx.Div(x, scale), zero_point, byte), scale, _coded(ctx, zero_point, None, byte)]


def _product(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Whole numbers of 8 bits are multiplied as floats, and scaled afterwards, as the integer kernels do."""
    is_conv, is_scaled = "Conv" in node.op_type, node.op_type.startswith("QLinear")
    a, b, a_zero, b_zero = map(ctx.operand, (0, 3, 2, 5) if is_scaled else range(4))
    left = _centred(ctx, a, _laid(ctx, a_zero, 1))
    right = _centred(ctx, b, _laid(ctx, b_zero, ctx.rank(b) - 1 if is_conv else 0))
    channel = ctx.rank(b) - 2 if is_conv else 0

    def times_right(value: ir.Value) -> Any:
        return (ctx.Conv if is_conv else ctx.MatMul)(value, right, **node.attributes)

    if is_scaled:
        total = times_right(left)
        total = total if ctx.operand(8) is None else ctx.Add(total, _laid(ctx, ctx.operand(8), channel))
        a_scale, b_scale, scale, zero_point = (
            _laid(ctx, ctx.operand(index), later_axes) for index, later_axes in ((1, 1), (4, channel), (6, 1), (7, 1))
        )
        steps = ctx.Mul(total, ctx.Div(ctx.Mul(a_scale, b_scale), scale))
        return _coded(ctx, steps, zero_point, node.outputs[0].dtype)

    def as_integers(value: ir.Value) -> ir.Value:
        """The sums are stored first. TensorRT-RTX gets a cast to integers wrong if it fuses it into the matmul."""
        return ctx.cast(ctx.apart(times_right(value)), INT32)

    if _ends_as_float(node.outputs[0]):
        return as_integers(left)
    axes = range(1, ctx.rank(b)) if is_conv else [max(ctx.rank(b) - 2, 0)]
    if math.prod(ctx.fixed_size(b, axis) for axis in axes) > _MOST_EXACT_TERMS:
        raise NotHereError
    high = ctx.Floor(ctx.Mul(left, 1 / 16))
    return ctx.Add(ctx.Mul(as_integers(high), 16), as_integers(ctx.Sub(left, ctx.Mul(high, 16))))


def _ends_as_float(total: ir.Value) -> bool:
    """Whether it is only cast to a float, perhaps after a bias is added. Its lowest bits are then lost anyway."""
    return not total.is_graph_output() and all(
        _ends_as_float(user.outputs[0])
        if user.op_type == "Add"
        else user.op_type == "Cast" and ir.DataType(user.attributes["to"].as_int()).is_floating_point()
        for user in total.consumers()
    )


@rewrite(*_PAIR, *_ON_INTEGERS, name=QUANTIZED_IN_FLOAT)
def quantized_in_float(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT needs both operands of a layer quantized, so one node that it cannot take sends all of them here."""
    if node.op_type not in _PAIR:
        return _dynamic(ctx) if node.op_type == "DynamicQuantizeLinear" else _product(node, ctx)
    if (dtype := _code_type(node)) is None or not dtype.is_integer():
        return None
    return _pair(node, ctx) if dtype == INT32 or ctx.holds_for_any_node(_exceeds_tensorrt) else None
