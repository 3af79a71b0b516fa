"""Bit operations, and the integer and bool types that TensorRT does not compute in."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import constant, producer
from ..._core.graph.graph import bodies
from ..._core.graph.ops import BOOL, FLOAT, INT32, INT64, SETTLED
from .form import ANY_OPERATOR, Replacement, RewriteContext, rewrite

_LOGIC = {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor"}
_NEGATIVES = {"BitwiseAnd": 2, "BitwiseXor": 1}  # So many negative operands give a negative result.
_SMALL_INTEGERS = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.INT16, ir.DataType.UINT16)
_CAN_OVERFLOW = {"Cast", "Add", "Sub", "Mul", "Neg", "Abs", "Pow", "BitwiseNot", "ReduceSum", "CumSum"}
_ONLY_OF_FLOATS = ("MaxPool", "Resize")
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear")


@rewrite(*_LOGIC, name="bitwise_logic")
def bitwise_logic(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A mask of low bits is a remainder. Otherwise each number is taken apart into its bits."""
    left, right = ctx.operand(0), ctx.operand(1)
    if left.dtype not in (INT32, INT64):
        return None
    mask = constant(right)
    if (
        node.op_type == "BitwiseAnd"
        and mask is not None
        and ((mask >= 0) & (mask < 2**30) & ((mask & (mask + 1)) == 0)).all()
    ):
        return ctx.Mod(left, mask + 1)
    powers = 2 ** np.arange(left.dtype.bitwidth - 1, dtype=np.int64)

    def flipped(value: ir.Value, where: ir.Value) -> ir.Value:
        return ctx.Where(where, ctx.Sub(-1, value), value)

    signs, bits = [ctx.Less(value, 0) for value in (left, right)], []
    for value, sign in zip((left, right), signs, strict=True):
        shifted = ctx.Div(ctx.Unsqueeze(flipped(value, sign), axes=[-1]), powers)
        bits.append(ctx.Xor(ctx.Greater(ctx.Mod(shifted, 2), 0), ctx.Unsqueeze(sign, axes=[-1])))
    # TensorRT-RTX 1.6 fails to build logic on the sign of a constant, so the negative operands are counted.
    negatives = ctx.Add(*(ctx.cast(each, INT32) for each in signs))
    sign = ctx.Greater(negatives, 0) if node.op_type == "BitwiseOr" else ctx.Equal(negatives, _NEGATIVES[node.op_type])
    ones = ctx.cast(ctx.Xor(ctx.add(_LOGIC[node.op_type], *bits), ctx.Unsqueeze(sign, axes=[-1])), left.dtype)
    return flipped(ctx.ReduceSum(ctx.Mul(ones, powers), axes=[-1], keepdims=0), sign)


@rewrite("BitwiseNot", name="bitwise_not")
def bitwise_not(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """In two's complement, it is -1 - x."""
    return ctx.Sub(-1, ctx.operand(0))


@rewrite("BitShift", name="bit_shift")
def bit_shift(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Multiplies or divides by a power of two. A shift that is negative, or not below the width, shifts all out."""
    data, shift = ctx.operand(0), ctx.operand(1)
    dtype, width = data.dtype, data.dtype.bitwidth
    if dtype in _SMALL_INTEGERS:
        data, shift = as_int32(ctx, data), as_int32(ctx, shift)
    shift = ctx.cast(shift, INT64)
    shift = ctx.Where(ctx.Less(shift, 0), width, ctx.Min(shift, width))
    powers = np.array([2**bit for bit in range(width)] + [0], np.uint64).astype(data.dtype.numpy())
    if ctx.attribute("direction") == "LEFT":
        result = ctx.Mul(data, ctx.Gather(ctx.constant(powers, data.dtype), shift))
    else:
        divisors = ctx.Gather(ctx.constant(np.maximum(powers, 1), data.dtype), shift)
        kept = ctx.Gather(ctx.constant(powers > 0, data.dtype), shift)
        if dtype.is_signed():  # It rounds down, so a negative number is divided with its bits inverted.
            sign = ctx.cast(ctx.Less(data, 0), data.dtype)
            result = ctx.Sub(ctx.Mul(ctx.Div(ctx.Add(data, sign), divisors), kept), sign)
        else:
            result = ctx.Mul(ctx.Div(data, divisors), kept)
    return cast_down(ctx, result, dtype, wrap=True) if dtype in _SMALL_INTEGERS else result


@rewrite("BitCast", name="bit_cast_of_integers")
def bit_cast_of_integers(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A cast between integers of one width wraps around, and so keeps the bits."""
    dtype = ir.DataType(ctx.attribute("to"))
    return ctx.Cast(ctx.operand(0), to=int(dtype)) if dtype.is_integer() and ctx.operand(0).dtype.is_integer() else None


def as_int32(ctx: RewriteContext, value: ir.Value) -> ir.Value:
    if (array := constant(value)) is not None:
        return ctx.constant(array, INT32)
    if (narrowing := producer(value, "Cast")) and SETTLED in narrowing.metadata_props:
        through = producer(narrowing.inputs[0], "Cast")
        assert through is not None and through.inputs[0] is not None
        return through.inputs[0]
    return ctx.cast(_edge_cast(ctx, value, FLOAT), INT32)


def _edge_cast(ctx: RewriteContext, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """TensorRT casts bytes only to and from floats, and only at a network's edge."""
    result = ctx.Cast(value, to=int(dtype))
    ctx.nodes[-1].metadata_props[SETTLED] = "yes"
    return result


def cast_down(ctx: RewriteContext, value: ir.Value, dtype: ir.DataType, wrap: bool) -> ir.Value:
    value = ctx.cast(value, INT32) if value.dtype == FLOAT else value
    if wrap:
        low = int(np.iinfo(dtype.numpy()).min)
        value = ctx.cast(ctx.Add(ctx.Mod(ctx.Sub(value, low), 2**dtype.bitwidth), low), INT32)
    return _edge_cast(ctx, ctx.Cast(value, to=int(FLOAT)), dtype)


@rewrite(ANY_OPERATOR, name="narrow_integers")
def narrow_integers(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Computes 8- and 16-bit integers in int32, with their wraparound. Only the casts at the graph's edges remain."""
    operands = [value for value in node.inputs if value is not None]
    if not any(value.dtype in _SMALL_INTEGERS for value in (*operands, *node.outputs)) or not operands:
        return None
    neighbours = [node, *(value.producer() for value in operands), *(n for v in node.outputs for n in v.consumers())]
    if (
        SETTLED in node.metadata_props
        or node.domain
        or bodies(node)
        or any(n and n.op_type in _QUANTIZED for n in neighbours)
    ):
        return None
    result = node.outputs[0].dtype
    if node.op_type == "Cast" and operands[0].is_graph_input() and result in (FLOAT, ir.DataType.FLOAT16):
        return None
    inputs = [
        as_int32(ctx, value) if value is not None and value.dtype in _SMALL_INTEGERS else value for value in node.inputs
    ]
    kinds = [INT32 if value.dtype in _SMALL_INTEGERS else value.dtype for value in node.outputs]
    attributes: dict[str, object] = dict(node.attributes)
    if node.op_type in _ONLY_OF_FLOATS:
        inputs[0], kinds[0] = ctx.cast(as_int32(ctx, operands[0]), FLOAT), FLOAT
    if node.op_type == "Cast" and result in _SMALL_INTEGERS:
        wide = INT64 if operands[0].dtype == INT64 else INT32
        kinds, attributes["to"] = [wide], int(wide)
    elif node.op_type == "ConstantOfShape":
        attributes["value"] = ir.tensor(ctx.attribute("value").numpy().astype(np.int32))
    outputs = ctx.add(node.op_type, *inputs, results=kinds, **attributes)
    pairs = zip(node.outputs, outputs if isinstance(outputs, list) else [outputs], strict=True)
    return [
        cast_down(ctx, new, old.dtype, node.op_type in _CAN_OVERFLOW) if old.dtype in _SMALL_INTEGERS else new
        for old, new in pairs
    ]


@rewrite(
    "Add",
    "Equal",
    "Pad",
    "ReduceMax",
    "ReduceMin",
    "ScatterElements",
    "ScatterND",
    "GatherND",
    "Trilu",
    name="truth_values_as_integers",
)
def truth_values_as_integers(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Casts bool tensors to integers around the layers that do not take bool."""
    if ctx.operand(0).dtype != BOOL:
        return None
    inputs = [ctx.cast(value, INT32) if value is not None and value.dtype == BOOL else value for value in node.inputs]
    return ctx.cast(getattr(ctx, node.op_type)(*inputs, **node.attributes), BOOL)
