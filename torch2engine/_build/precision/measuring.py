"""Measures the absolute maximum of each float32 value on ONNX Runtime, for a model that comes as ONNX.

The graph reduces its values itself, so memory is bounded.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ..._core.arrays import Array, Calls
from ..._core.graph.analysis import constant, static_shape, typed
from ..._core.graph.graph import Graph, bodies
from ..._core.graph.operators import COMPUTE_OPS
from ..._core.graph.ops import FLOAT, Ops, fresh_names
from ..._core.graph.ranges import Magnitude
from ..._runtime.on_onnxruntime import CpuSession
from .operators import MOVES, SATURATING

_UNSEEN = -1.0


def measure_ranges(graph: Graph, calls: Calls) -> dict[str, Magnitude]:
    """By name. A value that no sample reaches is left out. The infinities that masks write do not count."""
    model = typed(graph)
    maxima = {
        name: absolute_maximum(weight.read()) for name, weight in graph.weights.items() if weight.dtype == "float32"
    }
    infinite: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        for value in node.inputs:
            if value is not None and value.dtype == FLOAT and (array := constant(value)) is not None:
                maxima[str(value.name)] = absolute_maximum(array)
                infinite.update([value] if np.isinf(array).any() else [])
        if node.op_type not in COMPUTE_OPS | SATURATING and infinite.intersection(node.inputs):
            infinite.update(node.outputs)
    names, vector = _Meters(graph.opset, fresh_names(model), set(maxima), infinite).install(model.graph)
    model.graph.outputs[:] = [vector]
    session = CpuSession(replace(graph, skeleton=ir.to_proto(model)))
    largest = np.full(len(names), _UNSEEN)
    for call in calls:
        largest = np.maximum(largest, np.nan_to_num(session.run(call)[str(vector.name)], nan=math.inf, posinf=math.inf))
    for name, maximum in zip(names, largest.tolist(), strict=True):
        maxima.update({name: max(maximum, maxima.get(name, 0.0))} if maximum != _UNSEEN else {})
    for node in model.graph.all_nodes():
        sources = [maxima.get(str(value.name)) for value in node.inputs if value is not None and value.dtype == FLOAT]
        if node.op_type in MOVES and sources and None not in sources:
            maxima.update({str(value.name): max(filter(None, sources), default=0.0) for value in node.outputs})
    return {name: Magnitude(maximum, maximum) for name, maximum in maxima.items()}


def absolute_maximum(array: Array) -> float:
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


class _Meters:
    def __init__(self, opset: int, names: Iterator[str], known: set[str], infinite: set[ir.Value]) -> None:
        self._opset, self._names, self._known, self._infinite = opset, names, known, infinite

    def install(self, graph: ir.Graph) -> tuple[list[str], ir.Value]:
        """Adds nodes that give one vector of maxima, and names its elements."""
        names, parts = [""], []
        for node in [None, *graph]:
            ops = Ops(self._opset, self._names)
            if node is not None and node.op_type in ("If", "Loop") and not node.domain:
                inner, vector = self._if(node) if node.op_type == "If" else self._loop(node)
                names += inner
                parts.append(vector)
            for value in graph.inputs if node is None else () if node.op_type in MOVES else node.outputs:
                if value.name and value.name not in self._known and value.type == ir.TensorType(FLOAT):
                    names.append(value.name)
                    parts.append(self._meter(ops, value))
            # Right behind its value, so that the value can be freed early.
            if node is not None:
                graph.insert_after(node, ops.nodes)
            elif len(graph):
                graph.insert_before(graph[0], ops.nodes)
            else:
                graph.extend(ops.nodes)
        ops = Ops(self._opset, self._names)
        vector = ops.Concat(ops.constant([_UNSEEN]), *parts, axis=0)
        vector.shape = ir.Shape([len(names)])
        graph.extend(ops.nodes)
        return names, vector

    def _meter(self, ops: Ops, value: ir.Value) -> ir.Value:
        sizes = ops.Reshape(ops.Abs(value), [-1])
        if value in self._infinite:
            sizes = ops.Where(ops.Less(sizes, math.inf), sizes, 0.0)
        if not math.prod(static_shape(value) or (0,)):  # It may be empty.
            sizes = ops.Concat(sizes, [_UNSEEN], axis=0)
        maximum: ir.Value = ops.ReduceMax(sizes)
        return maximum

    def _new_output(self, node: ir.Node, position: int) -> ir.Value:
        """Outputs cannot be inserted, so those from `position` on hand their names and users one place along."""
        node.resize_outputs(len(node.outputs) + 1)
        for old, new in reversed(list(zip(node.outputs[position:-1], node.outputs[position + 1 :], strict=True))):
            name, old.name = old.name, next(self._names)
            new.name, new.type, new.shape = name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        added = node.outputs[position]
        added.name, added.type, added.shape = next(self._names), ir.TensorType(FLOAT), None
        self._known.add(added.name)
        return added

    def _if(self, node: ir.Node) -> tuple[list[str], ir.Value]:
        branches = bodies(node)
        found = [self.install(branch) for branch in branches]
        for branch, (_, own) in zip(branches, found, strict=True):
            ops = Ops(self._opset, self._names)
            joined = ops.Concat(*(own if own is vector else [_UNSEEN] * len(names) for names, vector in found), axis=0)
            branch.extend(ops.nodes)
            branch.outputs.append(joined)
        return [name for names, _ in found for name in names], self._new_output(node, len(node.outputs))

    def _loop(self, node: ir.Node) -> tuple[list[str], ir.Value]:
        (body,) = bodies(node)
        names, vector = self.install(body)
        outer, inner = Ops(self._opset, self._names), Ops(self._opset, self._names)
        carried = inner.value(FLOAT, [len(names)])
        body.inputs.insert(2, carried)
        body.outputs.insert(1, inner.Max(carried, vector))
        body.extend(inner.nodes)
        inputs = [*(*node.inputs, None, None)[:2], outer.constant([_UNSEEN] * len(names)), *node.inputs[2:]]
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        assert node.graph is not None
        node.graph.insert_before(node, outer.nodes)
        return names, self._new_output(node, 0)
