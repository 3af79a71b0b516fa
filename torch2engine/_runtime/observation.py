"""Looking inside a graph, by running it on ONNX Runtime with more outputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from .._core.arrays import Array, Shape
from .._core.graph.analysis import typed
from .._core.graph.graph import Graph
from .._core.graph.ops import Ops, fresh_names
from ..errors import Error
from .on_onnxruntime import CpuSession


def _tensors(model: ir.Model) -> list[ir.Value]:
    return [v for node in model.graph for v in node.outputs if v.name and isinstance(v.type, ir.TensorType)]


def observe_values(graph: Graph, arrays: Sequence[Array], names: Collection[str] | None = None) -> dict[str, Array]:
    """The named values, or all, in the order in which they are computed. Empty if the graph does not run."""
    model = typed(graph)
    wanted = [value for value in _tensors(model) if names is None or value.name in names]
    if not wanted:
        return {}
    model.graph.outputs[:] = wanted
    try:
        return CpuSession(graph.edited(model)).run(arrays)
    except Error:
        return {}


def observe_shapes(graph: Graph, calls: Sequence[Sequence[Array]]) -> list[dict[str, Shape]]:
    """For each call on which the graph runs, the shape of every value."""
    model = typed(graph)
    ops = Ops(graph.opset, fresh_names(model))
    values = (*_tensors(model), *model.graph.inputs, *model.graph.initializers.values())
    measured = {str(value.name): ops.Shape(value) for value in values}
    for shape in measured.values():
        shape.shape = ir.Shape([None])
    model.graph.extend(ops.nodes)
    model.graph.outputs.extend(measured.values())
    found = []
    try:
        session = CpuSession(replace(graph, skeleton=ir.to_proto(model)))
        for arrays in calls:
            results = session.run(arrays)
            found.append({name: tuple(results[shape.name].tolist()) for name, shape in measured.items()})
    except Error:
        pass
    return found
