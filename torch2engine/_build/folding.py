"""Computing ahead whatever depends on weights alone, and keeping the recipe."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from .._core.arrays import DTYPES, Array, StoredArray
from .._core.graph.analysis import Source, ancestors, dependences, typed
from .._core.graph.element_types import type_code
from .._core.graph.graph import Graph, bodies, operands
from .._core.storage.spool import Spool

# Quantization must reach TensorRT as it is, and the others can make something large out of something small.
_KEPT = frozenset({"QuantizeLinear", "DequantizeLinear", "Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum"})
_FREE_GROWTH = 1 << 16


def fold_weights(graph: Graph) -> Graph:
    """Each folded value becomes a weight, and an output of the graph's `derivation`."""
    model = typed(graph)
    sources = dependences(model.graph, graph.weights)
    folded: set[ir.Node] = set()
    for node in model.graph:
        ready = all(value.producer() is None or value.producer() in folded for value in operands(node))
        if ready and sources[node.outputs[0]].value <= Source.WEIGHTS and _worth_folding(node):
            folded.add(node)
    checks = {guard.name for guard in graph.engine_spec.checks}
    settled = [v for v in model.graph.outputs if v.name in checks and sources[v].value <= Source.WEIGHTS]
    for value in settled:
        model.graph.outputs.remove(value)
    edge = [
        value
        for node in model.graph
        for value in node.outputs
        if node in folded and sources[value].value == Source.WEIGHTS and not value.is_graph_output()
        if any(user not in folded for user in value.consumers())
    ]
    if not edge and not settled:
        return graph

    order = {node: index for index, node in enumerate(model.graph)}
    # A check on weights stays in the derivation: new weights must pass it again.
    derivation = _extract(model, edge + settled, order)
    spool, weights = Spool(), dict(graph.weights)
    arrays = (StoredArray.of(_evaluate(_extract(model, [value], order), graph), spool) for value in edge)
    for value, array in list(zip(edge, arrays, strict=True)):
        name = str(value.name)
        weights[name] = array
        stand_in = ir.val(name, ir.DataType(type_code(array.dtype)), array.shape)
        value.name = name + ".unfolded"
        value.replace_all_uses_with(stand_in)
        model.graph.inputs.append(stand_in)
    left = tuple(guard for guard in graph.engine_spec.checks if guard.name not in {value.name for value in settled})
    return graph.edited(
        model, weights=weights, derivation=derivation, engine_spec=replace(graph.engine_spec, checks=left)
    )


def _worth_folding(node: ir.Node) -> bool:
    def size(value: ir.Value) -> float:
        return math.prod(value.shape.numpy()) if value.shape is not None and value.shape.is_static() else math.inf

    if node.op_type == "Constant":
        return True
    plain = all(value.dtype is not None and value.dtype.numpy().name in DTYPES for value in node.outputs)
    grows = sum(map(size, node.outputs)) > 2 * sum(map(size, operands(node))) + _FREE_GROWTH
    return plain and not (grows or node.domain or bodies(node) or node.op_type in _KEPT)


def _extract(model: ir.Model, outputs: list[ir.Value], order: dict[ir.Node, int]) -> onnx.ModelProto:
    nodes = sorted(ancestors(outputs), key=order.__getitem__)
    leaves = dict.fromkeys(value for node in nodes for value in operands(node) if value.producer() is None)
    body = onnx.helper.make_graph(
        [ir.to_proto(node) for node in nodes],
        "derivation",
        [ir.to_proto(value) for value in leaves if not value.is_initializer()],
        [ir.to_proto(value) for value in outputs],
        [_named_tensor(value) for value in leaves if value.is_initializer()],
    )
    opsets = [onnx.helper.make_opsetid("", model.opset_imports[""])]
    return onnx.helper.make_model(body, opset_imports=opsets, ir_version=model.ir_version)


def _named_tensor(value: ir.Value) -> onnx.TensorProto:
    assert value.const_value is not None
    return onnx.numpy_helper.from_array(value.const_value.numpy(), value.name)


def _evaluate(recipe: onnx.ModelProto, graph: Graph) -> Array:
    feeds = {value.name: graph.weights[value.name].read() for value in recipe.graph.input}
    with np.errstate(all="ignore"):
        (result,) = ReferenceEvaluator(recipe).run(None, feeds)
    declared = recipe.graph.output[0].type.tensor_type.elem_type
    return np.asarray(result).astype(onnx.helper.tensor_dtype_to_np_dtype(declared), copy=False)
