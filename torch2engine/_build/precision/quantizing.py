"""Q/DQ pairs before each matmul and convolution: a calibrated scale for its input, and one for each weight channel."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..._core.arrays import Array, Calls
from ..._core.graph.analysis import static_shape, static_values, typed
from ..._core.graph.graph import Graph
from ..._core.graph.ops import FLOAT, Ops, fresh_names
from ..._runtime.on_onnxruntime import CpuSession
from .flops import layer_name
from .operators import SEEN_MAXIMUM

LARGEST = {ir.DataType.INT8: 127.0, ir.DataType.FLOAT8E4M3FN: 448.0}
_BIN_BITS = 19  # A histogram's bins are the floats' own leading bits: 16 for each power of two, at any scale.
_BINS = 1 << (31 - _BIN_BITS)
_LEAST_SCALE = 1e-20


class Calibration(NamedTuple):
    scale: float
    maximum: float  # The samples' largest value, which int8 may clip.


def channel_axes(model: ir.Model, graph: Graph, dtype: ir.DataType) -> dict[ir.Node, int]:
    """The layers that can be quantized, each with the axis of its weights that its output channels lie on."""
    static, found = static_values(model, graph.weights), {}
    for node in model.graph:
        data, weight = (*node.inputs, None, None)[:2]
        if node.op_type not in ("Conv", "Gemm", "MatMul") or data is None or weight is None:
            continue
        shape = static_shape(weight) or ()
        if data.dtype != FLOAT or data in static or weight not in static or len(shape) < 2:
            continue
        if node.op_type == "Conv":
            plain = len(shape) <= 4 and node.attributes.get_int("group", 1) == 1
            # TensorRT's float8 convolutions take channels in sixteens.
            if plain and (dtype == ir.DataType.INT8 or not (shape[0] % 16 or shape[1] % 16)):
                found[node] = 0
        elif len(shape) == 2:
            found[node] = 0 if node.attributes.get_int("transB") else 1
    return found


def calibrate(graph: Graph, calls: Calls, dtype: ir.DataType) -> dict[str, Calibration]:
    """That of each quantized layer's input, by the input's name. One call's values are in memory at a time."""
    model = typed(graph)
    inputs = list(dict.fromkeys(node.inputs[0] for node in channel_axes(model, graph, dtype)))
    if not inputs:
        return {}
    ops = Ops(graph.opset, fresh_names(model))
    sizes = {str(value.name): ops.Abs(value) for value in inputs if value is not None}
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
    return Calibration(max(float(threshold) / LARGEST[dtype], _LEAST_SCALE), float(values[-1]))


def quantize_nodes(
    model: ir.Model, graph: Graph, calibrations: Mapping[str, Calibration], dtype: ir.DataType, kept: Collection[str]
) -> set[ir.Node]:
    """The weights' scales are computed by nodes, so that they follow from the weights when those are replaced."""
    names = fresh_names(model)
    chosen = {node: axis for node, axis in channel_axes(model, graph, dtype).items() if layer_name(node) not in kept}
    copies: dict[ir.Value, ir.Value] = {}
    for node, axis in chosen.items():
        ops = Ops(graph.opset, names, node.doc_string)
        data, weight = node.inputs[:2]
        assert data is not None and weight is not None
        shape = static_shape(weight) or ()
        if data not in copies:
            seen = calibrations[str(data.name)]
            copies[data] = _pair(ops, data, ops.constant(seen.scale), ops.constant(0, dtype))
            ops.nodes[-2].metadata_props[SEEN_MAXIMUM] = str(seen.maximum)
        maxima = ops.ReduceMax(ops.Abs(weight), axes=[a for a in range(len(shape)) if a != axis], keepdims=0)
        scale = ops.Max(ops.Div(maxima, LARGEST[dtype]), _LEAST_SCALE)
        node.replace_input_with(0, copies[data])
        node.replace_input_with(1, _pair(ops, weight, scale, ops.constant([0] * shape[axis], dtype), axis=axis))
        model.graph.insert_before(node, ops.nodes)
    return set(chosen)


def _pair(ops: Ops, value: ir.Value, scale: ir.Value, zero: ir.Value, **axis: int) -> ir.Value:
    coded = ops.QuantizeLinear(value, scale, zero, results=[zero.dtype], **axis)
    decoded: ir.Value = ops.DequantizeLinear(coded, scale, zero, results=[FLOAT], **axis)
    return decoded
