"""uint32 and uint64, which TensorRT lacks. Both are held in int64: a uint32 by its value, and a uint64 by its bits."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import constant
from ..._core.graph.graph import bodies
from ..._core.graph.ops import INT64, SETTLED
from ...errors import BuildError
from ..precision.operators import MOVES
from .form import ANY_OPERATOR, Replacement, RewriteContext, rewrite

_UINT32, _UINT64 = _WIDE = (ir.DataType.UINT32, ir.DataType.UINT64)
_LOWEST, _HIGHEST = -(2**63), 2**63 - 1
_COPYING = {*MOVES, "Constant", "ConstantOfShape", "Shape", "Size", "Compress", "NonZero", "ScatterND", "Trilu"}
_WHATEVER_THE_SIGN = {
    *(*_COPYING, "Cast", "Add", "Sub", "Mul", "MatMul", "CumSum", "ReduceSum", "ReduceProd", "Equal"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"),
}
_BY_ORDER = {
    *("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Min", "Max", "Clip"),
    *("ReduceMin", "ReduceMax", "ArgMin", "ArgMax", "TopK"),
}


def _relabelled(ctx: RewriteContext, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """This cast does nothing once the graph's unsigned types are changed to int64."""
    if (array := constant(value)) is not None:
        return ctx.constant(array, dtype)
    result: ir.Value = ctx.Cast(value, to=int(dtype))
    ctx.nodes[-1].metadata_props[SETTLED] = "yes"
    return result


def _without_top_bit(ctx: RewriteContext, negative: ir.Value) -> ir.Value:
    """TensorRT-RTX 1.6 gives a wrong difference when it subtracts the lowest int64, so that is not used."""
    return ctx.Sub(_HIGHEST, ctx.Sub(-1, negative))


def _in_order(ctx: RewriteContext, bits: ir.Value) -> ir.Value:
    """Flips the top bit, which turns the unsigned order into the signed one, and back."""
    return ctx.Where(ctx.Less(bits, 0), _without_top_bit(ctx, bits), ctx.Add(bits, _LOWEST))


def _halved(ctx: RewriteContext, bits: ir.Value) -> ir.Value:
    return ctx.Where(ctx.Less(bits, 0), ctx.Add(ctx.Div(_without_top_bit(ctx, bits), 2), 2**62), ctx.Div(bits, 2))


def _quotient(ctx: RewriteContext, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
    """Half the dividend fits int64. Twice the quotient of that is too low by at most 1."""
    rough = ctx.Where(ctx.Less(divisor, 0), 0, ctx.Mul(ctx.Div(_halved(ctx, dividend), divisor), 2))
    rest = ctx.Sub(dividend, ctx.Mul(rough, divisor))
    return ctx.Add(rough, ctx.cast(ctx.Not(ctx.Less(_in_order(ctx, rest), _in_order(ctx, divisor))), INT64))


def _signed(node: ir.Node, ctx: RewriteContext, inputs: list[ir.Value | None]) -> list[ir.Value]:
    kinds = [INT64 if value.dtype in _WIDE else value.dtype for value in node.outputs]
    attributes = {**node.attributes, **({"to": int(INT64)} if ctx.attribute("to") in _WIDE else {})}
    outputs = ctx.add(node.op_type, *inputs, results=kinds, **attributes)
    return outputs if isinstance(outputs, list) else [outputs]


def _of_uint64(node: ir.Node, ctx: RewriteContext, inputs: list[ir.Value | None]) -> list[ir.Value]:
    first, last, result = inputs[0], inputs[-1], node.outputs[0].dtype
    assert first is not None and last is not None
    if node.op_type == "Abs":
        return [first]
    if node.op_type in ("Div", "Mod"):
        quotient = _quotient(ctx, first, last)
        return [quotient if node.op_type == "Div" else ctx.Sub(first, ctx.Mul(quotient, last))]
    if node.op_type == "Cast" and result and result.is_floating_point():
        large = ctx.Mul(ctx.cast(_halved(ctx, first), result), 2)
        return [ctx.Where(ctx.Less(first, 0), large, ctx.cast(first, result))]
    if node.op_type == "Cast" and result == _UINT64 and first.dtype and first.dtype.is_floating_point():
        floats = ctx.cast(first, ir.DataType.FLOAT)
        large = ctx.Add(ctx.cast(ctx.Sub(floats, 2.0**63), INT64), _LOWEST)
        return [ctx.Where(ctx.Less(floats, 2.0**63), ctx.cast(floats, INT64), large)]
    if node.op_type in _BY_ORDER:
        operands = zip(node.inputs, inputs, strict=True)
        flipped = [_in_order(ctx, new) if new and old and old.dtype == _UINT64 else new for old, new in operands]
        results = zip(node.outputs, _signed(node, ctx, flipped), strict=True)
        return [_in_order(ctx, new) if old.dtype == _UINT64 else new for old, new in results]
    if node.op_type not in _WHATEVER_THE_SIGN or ctx.attribute("reduction") in ("min", "max"):
        raise BuildError(f"{node.op_type} node {node.name!r} computes in uint64, which TensorRT lacks. Cast to int64.")
    return _signed(node, ctx, inputs)


@rewrite(ANY_OPERATOR, name="wide_unsigned_integers")
def wide_unsigned_integers(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Computes in int64, with the unsigned type's order and wraparound."""
    types = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
    only_copies = node.op_type in _COPYING and ctx.attribute("reduction", "none") == "none"
    if not types.intersection(_WIDE) or SETTLED in node.metadata_props or only_copies or node.domain or bodies(node):
        return None
    inputs = [_relabelled(ctx, value, INT64) if value and value.dtype in _WIDE else value for value in node.inputs]
    results = _of_uint64(node, ctx, inputs) if _UINT64 in types else _signed(node, ctx, inputs)
    return [
        _relabelled(ctx, ctx.Mod(new, 2**32) if old.dtype == _UINT32 else new, old.dtype) if old.dtype in _WIDE else new
        for old, new in zip(node.outputs, results, strict=True)
    ]
