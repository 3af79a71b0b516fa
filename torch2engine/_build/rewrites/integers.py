"""Bit operations, and integer and truth types that TensorRT does not compute in."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import constant, producer
from ..._core.graph.graph import bodies
from ..._core.graph.ops import BOOL, FLOAT, INT32, INT64, SETTLED
from .form import ANY_OPERATOR, Replacement, Site, rewrite

_LOGIC = {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor"}
_NARROW = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.INT16)
_CAN_OVERFLOW = {"Cast", "Add", "Sub", "Mul", "Neg", "Abs", "Pow", "BitShift", "BitwiseNot", "ReduceSum", "CumSum"}
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear")


@rewrite(*_LOGIC)
def bitwise_logic(node: ir.Node, site: Site) -> Replacement:
    """A mask of low bits is a remainder. Otherwise each number is taken apart into its bits."""
    left, right = site.operand(0), site.operand(1)
    if left.dtype not in (INT32, INT64):
        return None
    mask = constant(right)
    if (
        node.op_type == "BitwiseAnd"
        and mask is not None
        and ((mask >= 0) & (mask < 2**30) & ((mask & (mask + 1)) == 0)).all()
    ):
        return site.Mod(left, mask + 1)
    powers = 2 ** np.arange(left.dtype.bitwidth - 1, dtype=np.int64)

    def flipped(value: ir.Value, where: ir.Value) -> ir.Value:
        return site.Where(where, site.Sub(-1, value), value)

    signs, bits = [site.Less(value, 0) for value in (left, right)], []
    for value, sign in zip((left, right), signs, strict=True):
        shifted = site.Div(site.Unsqueeze(flipped(value, sign), axes=[-1]), powers)
        bits.append(site.Xor(site.Greater(site.Mod(shifted, 2), 0), site.Unsqueeze(sign, axes=[-1])))
    sign = site.add(_LOGIC[node.op_type], *signs)
    ones = site.cast(site.Xor(site.add(_LOGIC[node.op_type], *bits), site.Unsqueeze(sign, axes=[-1])), left.dtype)
    return flipped(site.ReduceSum(site.Mul(ones, powers), axes=[-1], keepdims=0), sign)


@rewrite("BitwiseNot")
def bitwise_not(node: ir.Node, site: Site) -> Replacement:
    """In two's complement, it is -1 - x."""
    return site.Sub(-1, site.operand(0))


@rewrite("BitShift")
def bit_shift(node: ir.Node, site: Site) -> Replacement:
    """ONNX shifts only unsigned numbers, which is multiplying or dividing by a power of two."""
    data = site.operand(0)
    if data.dtype not in _NARROW:
        return None
    factor = site.Gather(site.constant(2 ** np.arange(17), INT32), site.Min(_wide(site, site.operand(1)), 16))
    shifted = site.add("Mul" if site.attribute("direction") == "LEFT" else "Div", _wide(site, data), factor)
    return _narrow(site, shifted, data.dtype, wrap=True)


def _wide(site: Site, value: ir.Value) -> ir.Value:
    if (array := constant(value)) is not None:
        return site.constant(array, INT32)
    if (narrowing := producer(value, "Cast")) and SETTLED in narrowing.metadata_props:
        through = producer(narrowing.inputs[0], "Cast")
        assert through is not None and through.inputs[0] is not None
        return through.inputs[0]
    return site.cast(_edge_cast(site, value, FLOAT), INT32)


def _edge_cast(site: Site, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """TensorRT casts bytes only to and from floats, and only at a network's edge."""
    result = site.Cast(value, to=int(dtype))
    site.nodes[-1].metadata_props[SETTLED] = "yes"
    return result


def _narrow(site: Site, value: ir.Value, dtype: ir.DataType, wrap: bool) -> ir.Value:
    if wrap:
        low = int(np.iinfo(dtype.numpy()).min)
        value = site.cast(site.Add(site.Mod(site.Sub(value, low), 2**dtype.bitwidth), low), INT32)
    return _edge_cast(site, site.Cast(value, to=int(FLOAT)), dtype)


@rewrite(ANY_OPERATOR)
def narrow_integers(node: ir.Node, site: Site) -> Replacement:
    """Computes in int32, wrapping around as the narrow type would. Only the casts at the graph's edges stay in use."""
    operands = [value for value in node.inputs if value is not None]
    if not any(value.dtype in _NARROW for value in (*operands, *node.outputs)) or not operands:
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
    inputs = [_wide(site, value) if value is not None and value.dtype in _NARROW else value for value in node.inputs]
    kinds = [INT32 if value.dtype in _NARROW else value.dtype for value in node.outputs]
    attributes: dict[str, object] = dict(node.attributes)
    if node.op_type == "Cast" and result in _NARROW:
        wide = INT64 if operands[0].dtype == INT64 else INT32
        kinds, attributes["to"] = [wide], int(wide)
    elif node.op_type == "ConstantOfShape":
        attributes["value"] = ir.tensor(site.attribute("value").numpy().astype(np.int32))
    outputs = site.add(node.op_type, *inputs, results=kinds, **attributes)
    pairs = zip(node.outputs, outputs if isinstance(outputs, list) else [outputs], strict=True)
    return [
        _narrow(site, new, old.dtype, node.op_type in _CAN_OVERFLOW) if old.dtype in _NARROW else new
        for old, new in pairs
    ]


@rewrite("Add", "Equal", "Pad", "ReduceMax", "ReduceMin", "ScatterElements", "ScatterND", "GatherND", "Trilu")
def truth_values_as_integers(node: ir.Node, site: Site) -> Replacement:
    """These layers take no bool tensors."""
    if site.operand(0).dtype != BOOL:
        return None
    inputs = [site.cast(value, INT32) if value is not None and value.dtype == BOOL else value for value in node.inputs]
    return site.cast(getattr(site, node.op_type)(*inputs, **node.attributes), BOOL)
