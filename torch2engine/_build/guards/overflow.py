"""Guards on overflow in a graph that was reduced to float16.

An overflow gives an infinity, which most operators pass on, as it is or as NaN. So it is enough to test the outputs,
and the operands of those operators that can hide it, such as tanh, a clamp or argmax.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ..._core.arrays import Calls
from ..._core.graph.analysis import Source, ancestors, constant
from ..._core.graph.graph import bodies, operands
from ..._core.graph.operators import COMPUTE_OPS, RECURRENT
from ..precision.measuring import absolute_maximum
from ..precision.operators import MOVES, NORMS, SATURATING, SEEN_MAXIMUM, STEEP
from .magnitudes import FINITE, MOST_INNER_GUARDS, MagnitudeGuards
from .writer import GuardWriter, is_float, place_of

_LARGEST = float(np.finfo(np.float16).max)
_MATMULS = COMPUTE_OPS - RECURRENT
_COPIES = (MOVES - {"MaxPool"}) | {"Cast"}
# An operand that is not finite gives a result that is not. Not Relu or MaxPool, which skip NaN on a GPU.
_PASSING = {
    *(*_MATMULS, *_COPIES, *NORMS, "Add", "Sub", "Mul", "Div", "Sum", "Neg", "Abs", "ScatterND", "Resize", "Gelu"),
    *("LeakyRelu", "PRelu", "HardSwish", "AveragePool", "GlobalAveragePool", "ReduceSum", "ReduceMean", "CumSum"),
}
# These are right for an operand that has only just overflowed, as its sign is right.
_MONOTONIC = {"Tanh", "Sigmoid", "HardSigmoid", "Erf", "Clip", "Relu"}
# The size of their results does not depend on that of their operands.
_BOUNDED = {*NORMS, *RECURRENT, *(SATURATING - {"Exp", "Attention"}), "HardSigmoid", "Erf", "Sin", "Cos"}
_WITH_POLES = {*STEEP, "LogSoftmax", "Atanh", "Asin", "Acos", "Acosh"}  # Not finite for some finite operands.
_REMEDY = "Convert with samples like this input, or with precision='bf16'."


def guard_overflow(writer: GuardWriter, calls: Calls) -> None:
    """Tests what follows the last float16 layers and, if they are few, the places between those layers.

    With more such places, as in a deep network of ReLUs, the inputs get a limit instead.
    """
    guards = MagnitudeGuards(writer)
    flow = _Flow(writer, guards.inputs)
    few = len(flow.inner) <= MOST_INNER_GUARDS
    for value, where in {**(flow.inner if few else {}), **flow.last}.items():
        # A fused kernel may show the guard a value before it is rounded, and so before it is infinite.
        limit = _LARGEST if value.dtype == ir.DataType.FLOAT16 else FINITE
        guards.add(value, limit, f"A value overflows float16 before {where}. {_REMEDY}")
    for number, spec in enumerate(() if few else writer.graph.engine_spec.inputs):
        given = next((value for value in guards.inputs if value.name == spec.name), None)
        if given is not None and (largest := flow.largest_made_from(given)):
            seen = max(1.0, *(absolute_maximum(call[number].astype(np.float32, copy=False)) for call in calls))
            limit = seen * _LARGEST / largest
            message = f"{spec.name!r} has a value beyond {limit:.3g}, so later layers may overflow float16. {_REMEDY}"
            guards.add(given, limit, message)


class _Flow:
    """Follows a possible overflow through the graph. It finds the values to test, each with the place that it guards.

    `last` has those after the last float16 layers. `inner` has those between the layers, but only if they grow with
    an input: behind a norm or a saturating function, a value stays near the range that the samples gave it.
    """

    def __init__(self, writer: GuardWriter, inputs: Iterable[ir.Value]) -> None:
        self._writer = writer
        self.last: dict[ir.Value, str] = {}
        self.inner: dict[ir.Value, str] = {}
        self._suspect: set[ir.Value] = set()  # These may hold an overflow that no guard has seen yet.
        self._grows_with = {value: {value} for value in inputs}
        # These may hold infinities in the original too, as masks do.
        self._masks = set(filter(self._is_data, writer.model.graph.inputs)) - set(self._grows_with)
        layers = [node for node in writer.nodes if _is_half(node) and (node.op_type in COMPUTE_OPS or bodies(node))]
        before_layers = ancestors([value for node in layers for value in node.outputs])
        for node in writer.nodes:
            if any(map(self._is_data, node.outputs)):
                self._follow(node, node in before_layers)
            if not _is_bounded(node) and node.op_type not in COMPUTE_OPS and self._may_give_infinity(node):
                self._masks.update(filter(is_float, node.outputs))
        for value in writer.model.graph.outputs:
            self._test(self.last, [value], f"the output {value.name!r}")
        self.inner = {value: where for value, where in self.inner.items() if value in self._grows_with}

    def largest_made_from(self, given: ir.Value) -> float:
        """The samples' largest float16 value that grows with this input."""
        nodes = (value.producer() for value, inputs in self._grows_with.items() if given in inputs)
        return max((float(node.metadata_props.get(SEEN_MAXIMUM, 0)) for node in nodes if node), default=0.0)

    def _is_data(self, value: ir.Value) -> bool:
        return self._writer.sources[value].value == Source.DATA

    def _follow(self, node: ir.Node, is_inner: bool) -> None:
        kind, given = node.op_type, [value for value in operands(node) if is_float(value)]
        results = [value for value in node.outputs if is_float(value)]
        # Attention stays one kernel only if nothing reads its scores. An overflow there comes out as NaN.
        passes = (kind in _PASSING or (kind == "Softmax" and is_inner)) and not self._divides_by_data(node)
        hidden = [] if passes and results else given
        if is_inner:
            causes = [cause for value in hidden for cause in (self._causes(value) if kind in _MONOTONIC else [value])]
            self._test(self.inner, causes, place_of(node))
        else:
            self._suspect -= self._test(self.last, hidden, place_of(node))
        if _is_half(node) or (self._suspect.intersection(given) and (is_inner or not hidden)):
            self._suspect.update(results)
        if not _is_bounded(node) and (inputs := {each for value in given for each in self._grows_with.get(value, ())}):
            self._grows_with.update(dict.fromkeys(results, inputs))

    def _test(self, found: dict[ir.Value, str], values: Iterable[ir.Value], where: str) -> set[ir.Value]:
        """Adds the suspect ones to `found`. In place of one that may be infinite by right go its operands."""
        pending, seen = list(values), set()
        while pending:
            value = pending.pop()
            if value in self._suspect and value not in seen:
                seen.add(value)
                if value not in self._masks:
                    found.setdefault(value, where)
                elif (node := value.producer()) is not None:
                    pending += operands(node)
        return seen

    def _causes(self, value: ir.Value) -> list[ir.Value]:
        """The operands of the matmul or convolution that makes the value, or else the value itself.

        Those are in memory anyway, so a guard on them does not keep an activation from being fused into its layer.
        """
        node = value.producer()
        while node is not None and node.op_type in (*_COPIES, "Add"):
            varying = [each for each in operands(node) if is_float(each) and self._is_data(each)]
            node = varying[0].producer() if len(varying) == 1 else None
        return operands(node) if node is not None and node.op_type in _MATMULS else [value]

    def _divides_by_data(self, node: ir.Node) -> bool:
        return node.op_type == "Div" and self._is_data(operands(node)[1])

    def _may_give_infinity(self, node: ir.Node) -> bool:
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            return not np.isfinite(node.attributes["value"].as_tensor().numpy()).all()
        has_poles = node.op_type in _WITH_POLES or self._divides_by_data(node) or bool(bodies(node))
        return has_poles or any(map(self._is_mask, filter(is_float, operands(node))))

    def _is_mask(self, value: ir.Value) -> bool:
        weights = self._writer.graph.weights
        array = weights[str(value.name)].mapped() if value.name in weights else constant(value)
        return value in self._masks or (array is not None and not np.isfinite(array).all())


def _is_bounded(node: ir.Node) -> bool:
    return node.op_type in _BOUNDED or (node.op_type == "Clip" and len(operands(node)) == 3)


def _is_half(node: ir.Node) -> bool:
    inner = (child for body in bodies(node) for child in body.all_nodes())
    return any(value.type == ir.TensorType(ir.DataType.FLOAT16) for each in (node, *inner) for value in each.outputs)
