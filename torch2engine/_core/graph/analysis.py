"""What can be known of a graph's values without running it: types, constants, and what each depends on."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Container
from typing import NamedTuple

import onnx
import onnx_ir as ir

from ..arrays import Array, Shape
from .graph import RANDOM_OPERATORS, Graph, bodies, operands
from .ops import SETTLED

# The operands whose values, and not only shapes, decide the shape of an operator's result.
SIZING_OPERANDS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Split", "OneHot", "Col2Im", "AffineGrid"), (1,)),
    **dict.fromkeys(("Pad", "DFT", "Upsample", "SplitToSequence", "SequenceAt", "CenterCropPad"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "NonZero", "Unique", "HannWindow", "HammingWindow", "BlackmanWindow"), (0,)),
    "Slice": (1, 2, 3, 4),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "MaxUnpool": (2,),
    "Compress": (1,),
    "NonMaxSuppression": (0, 1),
}


class Source(enum.IntEnum):
    """What it takes to know something, from the least to the most."""

    CONSTANT = 0
    WEIGHTS = 1
    INPUT_SHAPES = 2
    DATA_DEPENDENT_SHAPES = 3
    DATA = 4


class Dependence(NamedTuple):
    value: Source
    shape: Source


def dependences(graph: ir.Graph, weights: Container[str | None]) -> dict[ir.Value, Dependence]:
    found = dict.fromkeys(graph.initializers.values(), Dependence(Source.CONSTANT, Source.CONSTANT))
    for value in graph.inputs:
        shape = Source.CONSTANT if value.shape is not None and value.shape.is_static() else Source.INPUT_SHAPES
        found[value] = Dependence(Source.WEIGHTS if value.name in weights else Source.DATA, shape)
    for node in graph:
        known = [found[value] for value in operands(node)]
        sizing = [v for i, v in enumerate(node.inputs) if v is not None and i in SIZING_OPERANDS.get(node.op_type, ())]
        may_resize = bodies(node) and not (SETTLED in node.metadata_props and node.inputs[0] is None)  # See Ops.repeat.
        sources = [found[v].value for v in (operands(node) if may_resize else sizing)] + [k.shape for k in known]
        shape = min(max(sources, default=Source.CONSTANT), Source.DATA_DEPENDENT_SHAPES)
        if node.op_type in ("Shape", "Size"):
            result = Dependence(shape, Source.CONSTANT)
        elif node.op_type in RANDOM_OPERATORS:
            result = Dependence(Source.DATA, shape)
        else:
            result = Dependence(max([shape, *(k.value for k in known)]), shape)
        found.update(dict.fromkeys(node.outputs, result))
    return found


_inferred: weakref.WeakKeyDictionary[Graph, onnx.ModelProto] = weakref.WeakKeyDictionary()


def inferred(graph: Graph) -> onnx.ModelProto:
    """The skeleton with every type and shape that ONNX can infer. It is shared, and must not be changed."""
    if graph not in _inferred:
        _inferred[graph] = onnx.shape_inference.infer_shapes(graph.skeleton, data_prop=True)
    return _inferred[graph]


def typed(graph: Graph) -> ir.Model:
    """Like `graph.edit()`, with every type and shape that ONNX can infer."""
    return ir.from_proto(inferred(graph))


def constant(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that makes a value, if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in operators else None


def ancestors(values: list[ir.Value]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            pending += operands(node)
    return found


def static_shape(value: ir.Value) -> Shape | None:
    return value.shape.numpy() if value.shape is not None and value.shape.is_static() else None


def static_values(model: ir.Model, weights: Container[str | None]) -> set[ir.Value]:
    """The values that depend on weights and constants alone, those in subgraphs included."""
    found = {value for value in model.graph.inputs if value.name in weights}
    found |= {value for graph in model.graphs() for value in graph.initializers.values()}
    for node in model.graph.all_nodes():
        plain = not bodies(node) and node.op_type not in RANDOM_OPERATORS
        if plain and all(value in found for value in node.inputs if value is not None):
            found.update(node.outputs)
    return found
