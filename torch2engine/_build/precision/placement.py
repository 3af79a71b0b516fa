"""Where Q/DQ pairs go."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ..._core.graph.analysis import producer, static_shape, static_values
from ..._core.graph.graph import Graph
from ..._core.graph.ops import FLOAT
from .flops import layer_name

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_FUSED_AFTER_A_CONVOLUTION = ("Add", "Relu", "Clip")
_VIEWS = ("Flatten", "Reshape", "Squeeze")


@dataclass(frozen=True)
class Operand:
    """An activation to quantize: this input of this node. `name` is the value's, in the float32 graph."""

    node: ir.Node
    index: int
    name: str

    @classmethod
    def of(cls, node: ir.Node, index: int) -> Operand:
        value = node.inputs[index]
        assert value is not None
        return cls(node, index, str(value.name))


@dataclass(frozen=True)
class Placement:
    """`layers` has each quantized layer, with the axis of its weights that its output channels lie on."""

    layers: dict[ir.Node, int]
    operands: list[Operand]


def place_pairs(
    model: ir.Model, graph: Graph, dtype: ir.DataType, between_layers: bool, kept: Collection[str] = ()
) -> Placement:
    """Before each layer that is not `kept`. Keeping a layer only ever takes pairs away.

    `between_layers` adds transposed convolutions, and the places that let TensorRT stay in 8 bits from one convolution
    to the next: a residual Add's skip input, and an average pooling's input.
    """
    static = static_values(model, graph.weights)
    possible = dict(_channel_axes(model, static, dtype, between_layers))
    layers = {node: axis for node, axis in possible.items() if layer_name(node) not in kept}
    operands = [Operand.of(node, 0) for node in layers]
    for node in model.graph if between_layers else ():
        if node.op_type == "Add" and not static.intersection(node.inputs):
            main = _main_branch(node, possible)
            if main is not None and producer(node.inputs[main], *_CONVOLUTIONS) in layers:
                operands.append(Operand.of(node, 1 - main))
        elif node.op_type in ("AveragePool", "GlobalAveragePool") and _ends_a_convolution(node.inputs[0], layers):
            operands += [Operand.of(node, 0)] * _feeds_a_layer(node.outputs[0], layers)
    return Placement(layers, operands)


def _channel_axes(
    model: ir.Model, static: Collection[ir.Value], dtype: ir.DataType, transposed_too: bool
) -> Iterator[tuple[ir.Node, int]]:
    for node in model.graph:
        data, weight = (*node.inputs, None, None)[:2]
        if data is None or weight is None or data.dtype != FLOAT or data in static or weight not in static:
            continue
        shape = static_shape(weight) or ()
        if node.op_type == "Conv" or (node.op_type == "ConvTranspose" and transposed_too):
            plain = 2 < len(shape) <= 4 and node.attributes.get_int("group", 1) == 1
            # TensorRT's float8 convolutions take channels in sixteens.
            if plain and (dtype == ir.DataType.INT8 or not (shape[0] % 16 or shape[1] % 16)):
                yield node, int(node.op_type == "ConvTranspose")
        elif node.op_type in ("Gemm", "MatMul") and len(shape) == 2:
            yield node, 0 if node.attributes.get_int("transB") else 1


def _main_branch(addition: ir.Node, layers: Collection[ir.Node]) -> int | None:
    """The input whose convolution the Add is fused into. Of two, the other is a shortcut: its input is shared."""
    readers = {}
    for index, value in enumerate(addition.inputs):
        convolution = producer(value, *_CONVOLUTIONS)
        if value and convolution in layers and convolution and len(value.uses()) == 1 and convolution.inputs[0]:
            readers[index] = len(convolution.inputs[0].uses())
    return min(readers, key=readers.__getitem__, default=None)


def _ends_a_convolution(value: ir.Value | None, layers: Collection[ir.Node], most_steps: int = 3) -> bool:
    if node := producer(value, *_FUSED_AFTER_A_CONVOLUTION):
        return most_steps > 0 and any(_ends_a_convolution(each, layers, most_steps - 1) for each in node.inputs)
    return producer(value, *_CONVOLUTIONS) in layers


def _feeds_a_layer(value: ir.Value, layers: Collection[ir.Node]) -> bool:
    users = value.consumers()
    return any(user in layers or (user.op_type in _VIEWS and _feeds_a_layer(user.outputs[0], layers)) for user in users)
