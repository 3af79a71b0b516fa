"""A float32 graph that rounds and overflows as one in reduced precision would."""

from __future__ import annotations

import onnx_ir as ir

from .analysis import typed
from .element_types import retyped, type_code
from .graph import Graph, bodies
from .ops import FLOAT, Ops, fresh_names


def with_roundings(graph: Graph, dtype: str) -> Graph:
    """The graph in float32, with each `dtype` value rounded. ONNX Runtime's CPU provider lacks most 16-bit kernels."""
    model, reduced = typed(graph), ir.DataType(type_code(dtype))
    names = {value.name for node in model.graph.all_nodes() for value in node.outputs if value.dtype == reduced}
    graph = retyped(graph, dtype, "float32")
    model = graph.edit()
    fresh = fresh_names(model)
    for node in list(model.graph.all_nodes()):
        for value in node.outputs:
            if value.name and value.name in names and node.op_type != "Constant" and not bodies(node):
                ops, users = Ops(graph.opset, fresh, node.doc_string), list(value.uses())
                rounded = ops.Cast(ops.Cast(value, to=int(reduced)), to=int(FLOAT))
                for user, index in users:
                    user.replace_input_with(index, rounded)
                assert node.graph is not None
                node.graph.insert_after(node, ops.nodes)
    return graph.edited(model)
