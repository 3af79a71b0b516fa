"""Q/DQ pairs before each matmul and convolution: a calibrated scale for its input, and one for each weight channel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..._core.arrays import Array, Calls
from ..._core.graph.analysis import producer, static_shape, typed
from ..._core.graph.graph import Graph
from ..._core.graph.ops import FLOAT, Ops, fresh_names
from ..._core.graph.ranges import Magnitude
from ..._runtime.on_onnxruntime import CpuSession
from .operators import SEEN_MAXIMUM
from .placement import Placement, place_pairs

LARGEST = {ir.DataType.INT8: 127.0, ir.DataType.FLOAT8E4M3FN: 448.0}
_MATMULS = ("MatMul", "Gemm")
_BIN_BITS = 19  # A histogram's bins are the floats' own leading bits: 16 for each power of two, at any scale.
_BINS = 1 << (31 - _BIN_BITS)
# In float16 a scale is a normal number, so that its reciprocal is finite.
_LEAST_SCALES = {FLOAT: 1e-20, ir.DataType.FLOAT16: float(np.finfo(np.float16).smallest_normal)}


class Calibration(NamedTuple):
    scale: float
    maximum: float  # The samples' largest value, which int8 may clip.


def calibrate(graph: Graph, calls: Calls, dtype: ir.DataType, between_layers: bool) -> dict[str, Calibration]:
    """That of each activation that can be quantized, by its name. One call's values are in memory at a time."""
    model = typed(graph)
    operands = place_pairs(model, graph, dtype, between_layers).operands
    inputs = {each.name: each.node.inputs[each.index] for each in operands}
    if not inputs:
        return {}
    ops = Ops(graph.opset, fresh_names(model))
    sizes = {name: ops.Abs(value) for name, value in inputs.items()}
    model.graph.extend(ops.nodes)
    model.graph.outputs[:] = sizes.values()
    session = CpuSession(graph.edited(model))
    counts = {name: np.zeros(_BINS, np.int64) for name in sizes}
    for call in calls:
        results = session.run(call)
        for name, value in sizes.items():
            bits = results.pop(str(value.name)).reshape(-1).view(np.uint32)
            counts[name] += np.bincount((bits >> _BIN_BITS) & (_BINS - 1), minlength=_BINS)
    return {name: _calibration(seen, dtype) for name, seen in counts.items()}


def _calibration(counts: Array, dtype: ir.DataType) -> Calibration:
    """For int8, the scale clips where clipping and rounding together cause the least squared error."""
    tops = ((np.arange(_BINS, dtype=np.uint32) + 1 << _BIN_BITS) - 1).view(np.float32)
    used = np.flatnonzero((counts > 0) & np.isfinite(tops))
    used = used[used > 0]
    if not used.size:
        return Calibration(1 / LARGEST[dtype], 1.0)
    values, weights = tops[used].astype(np.float64), counts[used]
    threshold = 2 * values[-1]  # Floats lose nothing by having room.
    if dtype == ir.DataType.INT8:
        limits = values[:, None]
        errors = np.where(values > limits, (values - limits) ** 2, np.minimum(values**2, (limits / 127) ** 2 / 12))
        threshold = values[(errors @ weights).argmin()]
    return Calibration(float(threshold) / LARGEST[dtype], float(values[-1]))


def too_small_for_float16(
    placement: Placement, calibrations: Mapping[str, Calibration], ranges: Mapping[str, Magnitude], dtype: ir.DataType
) -> list[ir.Node]:
    """The int8 convolutions whose input or whole weight needs a finer scale than float16 has. fp8 has range enough."""
    inputs = {each.node: calibrations[each.name].scale for each in placement.operands}

    def finest(node: ir.Node) -> float:
        weight = ranges.get(str(node.inputs[1] and node.inputs[1].name))
        return min(inputs[node], weight.high / LARGEST[dtype] if weight else 0)

    least = _LEAST_SCALES[ir.DataType.FLOAT16]
    convolutions = (node for node in placement.layers if node.op_type not in _MATMULS)
    return [node for node in convolutions if dtype == ir.DataType.INT8 and finest(node) < least]


def quantize_nodes(
    model: ir.Model, placement: Placement, calibrations: Mapping[str, Calibration], dtype: ir.DataType
) -> None:
    """A matmul's pairs are in float32, and each other pair in the float type that its operand has by now.

    The weights' scales are computed by nodes, so that they follow from the weights when those are replaced.
    """
    opset, names = model.opset_imports[""], fresh_names(model)
    for node in placement.layers:
        if node.op_type in _MATMULS and node.outputs[0].dtype != FLOAT:
            _widen(model, node, Ops(opset, names, node.doc_string))
    order = {node: index for index, node in enumerate(model.graph)}
    copies: dict[ir.Value, ir.Value] = {}
    for operand in sorted(placement.operands, key=lambda each: order[each.node]):
        node, data = operand.node, operand.node.inputs[operand.index]
        assert data is not None and data.dtype is not None
        ops, least = Ops(opset, names, node.doc_string), _LEAST_SCALES[data.dtype]
        if data not in copies:
            seen = calibrations[operand.name]
            copies[data] = _pair(ops, data, ops.constant(max(seen.scale, least), data.dtype), ops.constant(0, dtype))
            ops.nodes[-2].metadata_props[SEEN_MAXIMUM] = str(seen.maximum)
        node.replace_input_with(operand.index, copies[data])
        if (axis := placement.layers.get(node)) is not None:
            weight = node.inputs[1]
            assert weight is not None
            shape = static_shape(weight) or ()
            maxima = ops.ReduceMax(ops.Abs(weight), axes=[a for a in range(len(shape)) if a != axis], keepdims=0)
            scale = ops.Max(ops.Div(maxima, LARGEST[dtype]), least)
            node.replace_input_with(1, _pair(ops, weight, scale, ops.constant([0] * shape[axis], dtype), axis=axis))
        model.graph.insert_before(node, ops.nodes)


def _widen(model: ir.Model, node: ir.Node, ops: Ops) -> None:
    """Puts one node into float32, between casts.

    TensorRT-RTX stores a quantized matmul's sums in the node's type before it scales them, and they overflow float16.
    """
    for index, value in enumerate(node.inputs):
        if value is not None:
            source = cast.inputs[0] if (cast := producer(value, "Cast")) else None
            node.replace_input_with(index, source if source and source.dtype == FLOAT else ops.cast(value, FLOAT))
    model.graph.insert_before(node, ops.nodes)
    result, after = node.outputs[0], ops.nested()
    readers, dtype, result.type = list(result.uses()), result.dtype, ir.TensorType(FLOAT)
    narrow = after.cast(result, dtype)
    for reader, index in readers:
        reader.replace_input_with(index, narrow)
    model.graph.insert_after(node, after.nodes)


def _pair(ops: Ops, value: ir.Value, scale: ir.Value, zero: ir.Value, **axis: int) -> ir.Value:
    coded = ops.QuantizeLinear(value, scale, zero, results=[zero.dtype], **axis)
    decoded: ir.Value = ops.DequantizeLinear(coded, scale, zero, results=[value.dtype], **axis)
    return decoded
