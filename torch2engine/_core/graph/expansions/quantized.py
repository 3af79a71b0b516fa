"""ONNX Runtime's quantized operators, as float operators between DequantizeLinear and QuantizeLinear."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from ..ops import FLOAT, INT32
from .form import Expanding, Expansion, Results

_POOL_ATTRIBUTES = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


def _floats(ops: Expanding, triples: Sequence[Any]) -> list[ir.Value]:
    """Each tensor is followed by its scale and its zero point."""
    return [ops.DequantizeLinear(*triples[at : at + 3], results=[FLOAT]) for at in range(0, len(triples), 3)]


def _quantized(ops: Expanding, value: ir.Value, scale: ir.Value, zero_point: Any, like: ir.Value) -> Results:
    zero_point = ops.constant(0, like.dtype) if zero_point is None else zero_point
    return ops.QuantizeLinear(value, scale, zero_point, results=[like.dtype])


def _qlinear(ops: Expanding, operator: str, count: int, attributes: Sequence[str]) -> Results:
    ops.without("channels_last")
    *given, scale, zero_point = ops.operands(3 * count + 2)
    result = ops.add(operator, *_floats(ops, given), **ops.attributes(*attributes))
    return _quantized(ops, result, scale, zero_point, given[0])


def _softmax(ops: Expanding) -> Results:
    *given, scale, zero_point = ops.operands(5)
    (x,), axis = _floats(ops, given), ops.attribute("axis", -1)
    ops.require((ops.attribute("opset") < 13) == (ops.opset < 13) or axis == -1, "another opset than the graph's")
    return _quantized(ops, ops.Softmax(x, axis=axis), scale, zero_point, given[0])


def _concat(ops: Expanding) -> Results:
    scale, zero_point, *given = ops.operands()
    return _quantized(ops, ops.Concat(*_floats(ops, given), axis=ops.attribute("axis")), scale, zero_point, given[0])


def _where(ops: Expanding) -> Results:
    condition, *given, scale, zero_point = ops.operands(9)
    return _quantized(ops, ops.Where(condition, *_floats(ops, given)), scale, zero_point, given[0])


def _gemm(ops: Expanding) -> Results:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero_point = ops.operands(9)
    left, right = (
        ops.Transpose(each) if ops.attribute(f"trans{side}") else each for each, side in ((a, "A"), (b, "B"))
    )
    total = ops.plus(ops.MatMulInteger(left, right, a_zero, b_zero, results=[INT32]), bias)
    result = ops.Mul(ops.cast(total, FLOAT), ops.Mul(ops.Mul(a_scale, b_scale), ops.attribute("alpha", 1.0)))
    return result if scale is None else _quantized(ops, result, scale, zero_point, a)


def scaled_product(ops: Expanding, operands: Sequence[Any]) -> ir.Value:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = operands
    total = ops.cast(ops.MatMulInteger(a, b, a_zero, b_zero, results=[INT32]), FLOAT)
    return ops.plus(ops.cast(ops.Mul(total, ops.cast(ops.Mul(a_scale, b_scale), FLOAT)), a_scale.dtype), bias)


def _dynamic_matmul(ops: Expanding) -> Results:
    x, b, b_scale, b_zero, bias = ops.operands(5)
    a, a_scale, a_zero = ops.DynamicQuantizeLinear(x, results=[ir.DataType.UINT8, FLOAT, ir.DataType.UINT8])
    return scaled_product(ops, [a, b, a_scale, b_scale, a_zero, b_zero, bias])


def _dynamic_lstm(ops: Expanding) -> Results:
    """A float LSTM with the rounded weights. TensorRT's layer cannot round the input and the state at each step."""
    x, w, r, *usual, w_scale, w_zero, r_scale, r_zero = ops.operands(12)

    def floats(codes: ir.Value, scale: ir.Value, zero_point: ir.Value) -> ir.Value:
        scale, zero_point = (ops.Reshape(ops.cast(each, FLOAT), [0, 1, -1]) for each in (scale, zero_point))
        return ops.Transpose(ops.Mul(ops.Sub(ops.cast(codes, FLOAT), zero_point), scale), perm=[0, 2, 1])

    weights = floats(w, w_scale, w_zero), floats(r, r_scale, r_zero)
    return ops.LSTM(
        x, *weights, *usual, results=[FLOAT] * 3, **ops.attributes(*onnx.defs.get_schema("LSTM").attributes)
    )


def _nbits_matmul(ops: Expanding) -> Results:
    """Each byte of the weights and of their zero points holds several, from the lowest bits up."""
    x, packed, scales, zero_points, groups, bias = ops.operands(6)
    bits, depth, width, block = (ops.attribute(name, 4) for name in ("bits", "K", "N", "block_size"))
    ops.require(groups is None and bits in (2, 4, 8), "g_idx" if groups else f"bits={bits}")
    blocks = -(-depth // block)

    def unpacked(codes: ir.Value) -> ir.Value:
        rest, parts = ops.Reshape(ops.cast(codes, FLOAT), [width, -1, 1]), []
        for _ in range(8 // bits):
            above = ops.Floor(ops.Mul(rest, 0.5**bits))
            parts.append(ops.Sub(rest, ops.Mul(above, 2**bits)))
            rest = above
        return ops.Reshape(ops.Concat(*parts, axis=2), [width, -1])

    zero: Any = 2 ** (bits - 1)
    if zero_points is not None:
        is_packed = zero_points.dtype == ir.DataType.UINT8
        zero = ops.cut(unpacked(zero_points), 1, 0, blocks) if is_packed else ops.cast(zero_points, FLOAT)
        zero = ops.Reshape(zero, [width, blocks, 1])
    steps = ops.cast(ops.Sub(ops.Reshape(unpacked(packed), [width, blocks, block]), zero), x.dtype)
    weights = ops.Reshape(ops.Mul(steps, ops.Reshape(scales, [width, blocks, 1])), [width, -1])
    return ops.plus(ops.MatMul(x, ops.Transpose(ops.cut(weights, 1, 0, depth))), bias)


EXPANSIONS: dict[str, Expansion] = {
    **{
        f"QLinear{operator}": functools.partial(_qlinear, operator=operator, count=count, attributes=attributes)
        for operator, count, attributes in (
            ("Add", 2, ()),
            ("Mul", 2, ()),
            ("Sigmoid", 1, ()),
            ("LeakyRelu", 1, ("alpha",)),
            ("GlobalAveragePool", 1, ()),
            ("AveragePool", 1, _POOL_ATTRIBUTES),
        )
    },
    "DynamicQuantizeLSTM": _dynamic_lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": lambda ops: scaled_product(ops, ops.operands(7)),
    "MatMulNBits": _nbits_matmul,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}
