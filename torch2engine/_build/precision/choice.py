"""Which nodes can compute in a 16-bit float type, and why the others cannot."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import ml_dtypes
import onnx
import onnx_ir as ir

from ..._core.graph.analysis import constant, producer, static_shape, static_values
from ..._core.graph.graph import Graph, bodies, operands
from ..._core.graph.operators import COMPUTE_OPS, RECURRENT
from ..._core.graph.ops import BOOL, FLOAT
from ..._core.graph.ranges import Magnitude
from .flops import layer_name
from .operators import (
    COMPARISONS,
    EXACT_OPERANDS,
    FOLLOWERS,
    MOVES,
    NORMS,
    REDUCTIONS,
    ROUNDINGS,
    SATURATING,
    SELECTIONS,
    STEEP,
)

_NO_FORM = "no 16-bit form"
MARGIN = 4  # Values may grow this many times beyond the samples' before they overflow.
_HEADROOM_BELOW = 8  # A value's absolute maximum must be this far above the smallest normal number.


@dataclass
class Choice:
    reduced: set[ir.Node] = field(default_factory=set)
    reasons: dict[ir.Node, str] = field(default_factory=dict)


def main_operands(node: ir.Node, opset: int) -> list[int]:
    """The positions of the float32 inputs that have to be of the result's type."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    formal = [schema.inputs[min(index, len(schema.inputs) - 1)].type_str for index in range(len(node.inputs))]
    shared = [index for index, kind in enumerate(formal) if kind == schema.outputs[0].type_str]
    positions = range(len(formal)) if node.op_type == "Attention" else shared
    return [index for index in positions if (value := node.inputs[index]) is not None and value.dtype == FLOAT]


def _exact_operands(node: ir.Node) -> list[ir.Value]:
    if node.op_type == "Cast":
        to = ir.DataType(node.attributes["to"].as_int())
        positions: Collection[int] = () if to.is_floating_point() or to == BOOL else (0,)
    elif node.op_type in COMPARISONS and any((a := constant(v)) is not None and not a.any() for v in node.inputs):
        positions = ()  # Rounding keeps the sign.
    else:
        positions = EXACT_OPERANDS.get(node.op_type, ())
    return [value for index, value in enumerate(node.inputs) if index in positions and value and value.dtype == FLOAT]


def _upstream(values: list[ir.Value], stop_at: Collection[str]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    while values:
        node = values.pop().producer()
        if node is not None and node not in found and node.op_type not in (*stop_at, "Shape", "Size"):
            found.add(node)
            values += [*operands(node), *(value for body in bodies(node) for value in body.outputs)]
    return found


def layers_before_roundings(model: ir.Model) -> set[str]:
    """The matmuls and convolutions whose error can turn a whole number, such as a predicted duration, into the next."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type in (*ROUNDINGS, "Cast")]
    before = _upstream([value for node in nodes for value in _exact_operands(node)], ())
    return {layer_name(node) for node in before if node.op_type in COMPUTE_OPS}


def layers_before_selections(model: ir.Model, that_steer: bool) -> set[str]:
    """The matmuls and convolutions whose rounding can change a ranking, a comparison or a whole number.

    With `that_steer`, only where floats are then computed from the outcome, as from a router's choice of experts.
    """
    everything = list(model.graph.all_nodes())
    nodes = [node for node in everything if node.op_type in (*SELECTIONS, *COMPARISONS, *ROUNDINGS, "Cast")]
    if that_steer:
        floats = [value for value in model.graph.outputs if value.dtype is None or value.dtype.is_floating_point()]
        steering = _upstream(floats, ())
        nodes = [node for node in nodes if node in steering]
    before = _upstream([value for node in nodes for value in _exact_operands(node)], ())
    return {layer_name(node) for node in before if node.op_type in COMPUTE_OPS}


class Chooser:
    def __init__(self, model: ir.Model, graph: Graph, ranges: Mapping[str, Magnitude], dtype: ir.DataType) -> None:
        self._opset, self._ranges, self._dtype = graph.opset, ranges, dtype
        self._static = static_values(model, graph.weights)
        self._nodes = [
            node
            for node in model.graph.all_nodes()
            if any(value.type == ir.TensorType(FLOAT) and value not in self._static for value in node.outputs)
        ]
        limits = ml_dtypes.finfo(dtype.numpy())
        self._largest, self._least = float(limits.max) / MARGIN, float(limits.smallest_normal) * _HEADROOM_BELOW
        everything = list(model.graph.all_nodes())
        self._exact = _upstream([value for node in everything for value in _exact_operands(node)], COMPUTE_OPS)
        layers = [node for node in everything if node.op_type in COMPUTE_OPS]
        self._before_a_compute_op = _upstream([value for node in layers for value in operands(node)], ())
        self._masks = {value for node in everything if self._hides_a_huge_constant(node) for value in node.outputs}
        self._steep: set[ir.Value] = set()

    def choose(self, kept: Mapping[str, str], compute_ops_only: bool) -> Choice:
        """`kept` has the layers that must stay in float32, each with the reason."""
        choice = Choice()
        for node in self._nodes:
            computes = node.op_type in COMPUTE_OPS
            reason = (computes and kept.get(layer_name(node))) or self._objection(node)
            follows = any(value is not None and value.producer() in choice.reduced for value in node.inputs)
            if reason:
                notable = computes or node.op_type in NORMS or (follows and reason != _NO_FORM)
                choice.reasons.update({node: reason} if notable else {})
            elif computes or (follows and node in self._before_a_compute_op and not compute_ops_only):
                choice.reduced.add(node)
            self._spread(node)
        for node in reversed(self._nodes):  # Moving half the bytes changes nothing where all readers are in 16 bits.
            users = [user for value in node.outputs for user in value.consumers() if user.op_type != "Shape"]
            inner = users and not any(value.is_graph_output() for value in node.outputs)
            if node.op_type in MOVES and inner and choice.reduced.issuperset(users) and not self._objection(node):
                choice.reduced.add(node)
        return choice

    def _hides_a_huge_constant(self, node: ir.Node) -> bool:
        """Whether it can give a mask's constant, though perhaps it did on no sample."""
        largest = max((self._highest(value) for value in node.inputs if value and value in self._static), default=0)
        unused = node.op_type == "Mul" and not self._highest(node.outputs[0])
        return largest > self._largest and (unused or node.op_type in ("Where", "Pad", "Concat"))

    def _highest(self, value: ir.Value) -> float:
        return self._ranges[name].high if (name := str(value.name)) in self._ranges else 0.0

    def _is_steep(self, node: ir.Node) -> bool:
        squares = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
        return node.op_type in STEEP or squares or (node.op_type == "Div" and node.inputs[1] not in self._static)

    def _spread(self, node: ir.Node) -> None:
        """What the samples did not show of a mask or a steep function is also true of what is made from it."""
        if node.op_type not in COMPUTE_OPS | SATURATING | NORMS and self._masks.intersection(node.inputs):
            self._masks.update(node.outputs)
        varying = [value for value in node.inputs if value and value.dtype == FLOAT and value not in self._static]
        inherited = varying and self._steep.issuperset(varying) and node.op_type not in COMPUTE_OPS | SATURATING | NORMS
        if (self._is_steep(node) and node.op_type != "Div") or inherited:
            self._steep.update(node.outputs)

    def _objection(self, node: ir.Node) -> str:
        kind = node.op_type
        if kind in NORMS | REDUCTIONS:
            return "a norm" if kind in NORMS else "a reduction"
        if node in self._exact:
            return "box or index arithmetic"
        if self._is_steep(node) or (kind not in COMPUTE_OPS and self._steep.intersection(node.inputs)):
            return "a power or a quotient"
        if node.domain or kind not in COMPUTE_OPS | FOLLOWERS or not self._is_allowed(node):
            return _NO_FORM
        if kind in RECURRENT and any(node.inputs[4:5]):  # TensorRT's parser masks the padding with float32 zeros.
            return _NO_FORM
        if any(producer(value, "DequantizeLinear") for value in node.inputs):
            return "quantized"
        if self._masks.intersection(node.inputs):
            return "a mask constant"
        inputs = [value for index in main_operands(node, self._opset) if (value := node.inputs[index]) is not None]
        for value in (*inputs, *(value for value in node.outputs if value.name and value.dtype == FLOAT)):
            magnitude = self._ranges.get(str(value.name))
            if magnitude is None:
                return "no sample reaches it"
            if magnitude.high > self._largest:
                return f"values reach {magnitude.high:.3g}"
            if 0 < magnitude.low < self._least and not self._is_addend(value, node):
                return f"values stay below {self._least:.2g}"
        return ""

    def _is_addend(self, value: ir.Value, node: ir.Node) -> bool:
        """Whether the value is only added to larger ones. A lone small constant is there to keep something from 0."""
        adds = value in node.inputs[2:] if node.op_type in COMPUTE_OPS else node.op_type in ("Add", "Sub", "Concat")
        lone = value in self._static and static_shape(value) in ((), (1,)) and node.op_type not in COMPUTE_OPS
        return adds and value in node.inputs and not lone

    def _is_allowed(self, node: ir.Node) -> bool:
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        kinds = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        return f"tensor({self._dtype.name.lower()})" in kinds.get(schema.outputs[0].type_str, ())
