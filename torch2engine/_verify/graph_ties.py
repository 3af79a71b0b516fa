"""Finding the ties in a run of an ONNX graph, following them to its outputs, and running again with one turned."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .._core.arrays import Array, is_float
from .._core.graph.analysis import constant, typed
from .._core.graph.graph import Graph, operands
from .._runtime.observation import observe_values
from .._runtime.on_onnxruntime import CpuSession
from ..errors import Error
from .ties import Key, Step, Ties

_COMPARISONS = ("Greater", "Less", "GreaterOrEqual", "LessOrEqual")
_ROUNDINGS: dict[str, Step] = {"Round": np.round, "Floor": np.floor, "Ceil": np.ceil}
_SELECTIONS = ("TopK", "ArgMax", "ArgMin", "NonMaxSuppression")


def bits_behind(
    model: ir.Model, bits_of: Callable[[ir.Node], int], unaffected: Container[ir.Value] = ()
) -> dict[str | None, int]:
    """For each output by name, the union of the bits of the nodes that it derives from, other than by `unaffected`."""
    found: dict[ir.Value, int] = {}
    for node in model.graph:
        bits = functools.reduce(int.__or__, (found.get(value, 0) for value in operands(node)), bits_of(node))
        found.update({value: bits for value in node.outputs if value not in unaffected})
    return {value.name: found.get(value, 0) for value in model.graph.outputs}


def _chooses(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        types = [value.dtype if value else None for value in (node.inputs[0], node.outputs[0])]
        return [dtype and dtype.is_floating_point() for dtype in types] == [True, False]
    return node.op_type in (*_COMPARISONS, *_ROUNDINGS, *_SELECTIONS)


def graph_ties(graph: Graph, arrays: Sequence[Array], tolerance: float) -> Ties:
    model = typed(graph)
    nodes = dict.fromkeys(filter(_chooses, model.graph))
    seen = observe_values(graph, arrays, {str(v.name) for node in nodes for v in (*node.inputs, *node.outputs) if v})
    seen.update(zip((spec.name for spec in graph.engine_spec.inputs), arrays, strict=True))
    types = {node.outputs[-1].name: node.outputs[-1].dtype for node in nodes}

    def held(value: ir.Value | None) -> Any:
        if value is not None and value.name in graph.weights:
            return graph.weights[str(value.name)].read()
        return None if value is None else seen.get(str(value.name), constant(value))

    def replay(key: Key, result: Array) -> Sequence[Array]:
        dtype = types[str(key)]
        result = result.reshape(seen[str(key)].shape).astype(dtype.numpy() if dtype else result.dtype)
        try:
            results = CpuSession(_with_constant(graph, str(key), result)).run(arrays)
        except Error:
            return ()
        return [results[spec.name] for spec in graph.engine_spec.outputs]

    ties = Ties(tolerance, replay=replay)
    behind = bits_behind(model, lambda node: _add(ties, node, held) if node in nodes else 0)
    ties.behind = [behind.get(spec.name, 0) for spec in graph.engine_spec.outputs]
    return ties


def _add(ties: Ties, node: ir.Node, held: Callable[[ir.Value | None], Any]) -> int:
    first, second, _, threshold = map(held, (*node.inputs, None, None, None)[:4])
    key, result, attributes = str(node.outputs[-1].name), held(node.outputs[-1]), node.attributes
    if first is None or result is None or (second is None and node.op_type in (*_COMPARISONS, "NonMaxSuppression")):
        return 0
    if node.op_type == "TopK":
        return ties.add_ranking(key, first, result, attributes.get_int("axis", -1), attributes.get_int("largest") != 0)
    if node.op_type in ("ArgMax", "ArgMin"):
        return ties.add_ranking(key, first, result, attributes.get_int("axis", 0), node.op_type == "ArgMax")
    if node.op_type == "NonMaxSuppression":
        overlap, bits = 0.0 if threshold is None else threshold.item(), 0
        for item, (boxes, scores) in enumerate(zip(first, second, strict=True)):
            _, classes, kept = result[result[:, 0] == item].T
            bits |= ties.add_suppression(key, boxes, scores.max(0), scores[classes, kept], overlap)
        return bits
    if node.op_type in _COMPARISONS or result.dtype == bool:
        return ties.add_comparison(key, first, np.zeros(()) if second is None else second, result)
    return ties.add_rounding(key, first, _ROUNDINGS.get(node.op_type, np.trunc), result) if is_float(first) else 0


def _with_constant(graph: Graph, name: str, array: Array) -> Graph:
    """The graph with a constant in place of one value."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.skeleton)
    place, node = next((place, node) for place, node in enumerate(model.graph.node) if name in node.output)
    node.output[-1] = name + ".replaced"
    model.graph.node.insert(
        place, onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array))
    )
    return replace(graph, skeleton=model)
