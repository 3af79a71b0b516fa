"""The arithmetic in a graph's matmuls and convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from ..._core.arrays import Shape
from ..._core.graph.analysis import static_shape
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

    return {layer_name(node): _flops(node, shape_of) for node in compute_layers(model)}


def layer_name(node: ir.Node) -> str:
    return next(str(value.name) for value in node.outputs if value.name)


def _flops(node: ir.Node, shape_of: Callable[[ir.Value], Shape | None]) -> int:
    """Where the shapes are unknown, as in a loop's body, each weight counts once."""
    left, right, result = (shape_of(value) if value else None for value in (*node.inputs[:2], node.outputs[0]))
    weights = math.prod(right or (1,))
    if not (left and right and result):
        return 2 * weights
    if node.op_type == "Conv":
        return 2 * math.prod(result) * math.prod(right[1:])
    if node.op_type == "ConvTranspose":
        return 2 * math.prod(left) * math.prod(right[1:])
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return 2 * math.prod(left[:2]) * math.prod(right[:2]) * (right[2] + result[-1])
    if node.op_type == "Attention":
        return 4 * math.prod(left) * right[-2]
    if node.op_type == "Einsum":  # Exact where every index is in two of the three tensors.
        return 2 * math.isqrt(math.prod(left) * weights * math.prod(result))
    return 2 * math.prod(result) * left[0 if node.attributes.get_int("transA") else -1]
