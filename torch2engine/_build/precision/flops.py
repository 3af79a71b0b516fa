"""The arithmetic in a graph's matmuls and convolutions."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.arrays import Shape
from ..._core.graph.analysis import static_shape
from ..._core.graph.flops import flops_of
from ..._core.graph.graph import Graph
from ..._core.graph.operators import COMPUTE_OPS
from ..._runtime.observation import Shapes


def compute_layers(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.op_type in COMPUTE_OPS and len(node.inputs) > 1]


def count_flops(model: ir.Model, graph: Graph, shapes: Shapes) -> dict[str, int]:
    """The FLOPs of each matmul and convolution on the example, by the name of its result, in the graph's order."""
    shapes.follow(graph)

    def shape_of(value: ir.Value) -> Shape | None:
        return static_shape(value) or next(iter(shapes.of(value.name)), None)

    return {layer_name(node): flops_of(node, shape_of) for node in compute_layers(model)}


def layer_name(node: ir.Node) -> str:
    return next(str(value.name) for value in node.outputs if value.name)
