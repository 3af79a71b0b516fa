"""Giving chosen nodes a 16-bit float type, with casts where they meet the others."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from ..._core.graph.analysis import constant
from ..._core.graph.ops import FLOAT, Ops, fresh_names
from .choice import main_operands


def cast_down(model: ir.Model, nodes: Collection[ir.Node], dtype: ir.DataType) -> None:
    """The inputs and outputs of the graph, and of each subgraph, keep their types."""
    opset, names = model.opset_imports[""], fresh_names(model)
    ordered = list(model.graph.all_nodes())
    wanted = {(node, index) for node in nodes for index in main_operands(node, opset)}
    retyped = [value for node in ordered if node in nodes for value in node.outputs if value.dtype == FLOAT]
    for value in retyped:
        value.type = ir.TensorType(dtype)
    reduced, copies = set(retyped), {}

    def copy_of(value: ir.Value, to: ir.DataType) -> ir.Value:
        """Made where the value is, so that a weight's cast stays outside of any loop."""
        if value not in copies:
            source, array = value.producer(), constant(value)
            ops = Ops(opset, names, source.doc_string if source else None)
            copies[value] = ops.Cast(value, to=int(to)) if array is None else ops.constant(array, to)
            copies[value].shape = value.shape
            owner = value.graph
            assert isinstance(owner, ir.Graph)
            owner.insert_after(source, ops.nodes) if source else owner.insert_before(owner[0], ops.nodes)
        return copies[value]

    for node in ordered:
        for index, read in enumerate(node.inputs):
            if read is not None and ((node, index) in wanted) != (read in reduced) and node.op_type != "Shape":
                node.replace_input_with(index, copy_of(read, FLOAT if read in reduced else dtype))
    for graph in model.graphs():
        for index, value in enumerate(graph.outputs):
            if value in reduced:
                graph.outputs[index] = restored = copy_of(value, FLOAT)
                restored.name, value.name = value.name, restored.name
