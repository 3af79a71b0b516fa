"""A graph's guards. Each is an extra output that must be true, until it is dropped, moved to the spec or merged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from ..calls.conditions import Condition, Expression, axes_in, evaluate
from ..calls.spec import DATA_CHECK, SHAPE_CHECK, Guard
from .analysis import Source, constant, dependences, producer, typed
from .graph import Graph
from .ops import INT32, INT64, Ops, fresh_names

_SYMBOLS = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "Mod": "%", "Div": "/", "Min": "min", "Max": "max", "Abs": "abs"},
    **{"Equal": "==", "Less": "<", "Greater": ">", "LessOrEqual": "<=", "GreaterOrEqual": ">="},
    **{"Not": "not", "And": "and", "Or": "or"},
}
_CARRIERS = ("Identity", "Squeeze", "Unsqueeze", "Reshape", "Cast")


def resolve_guards(graph: Graph) -> Graph:
    """Drops the guards that cannot fail, and turns those on axis sizes alone into conditions of the spec."""
    engine_spec = graph.engine_spec
    if not engine_spec.checks:
        return graph
    model = typed(graph)
    sources = dependences(model.graph, graph.weights)
    outputs = {value.name: value for value in model.graph.outputs}
    axes = set(engine_spec.profiles[0])
    conditions = {repr(condition.expression): condition for condition in engine_spec.conditions}
    kept = []
    for guard in engine_spec.checks:
        value = outputs[guard.name]
        source = sources[value].value
        expression = _expression(value, axes)
        # Each guard held when it was made, so one that depends on nothing always holds.
        if source == Source.CONSTANT or (
            expression is not None and not axes_in(expression) and evaluate(expression, {})
        ):
            model.graph.outputs.remove(value)
        elif expression is not None:
            conditions.setdefault(repr(expression), Condition(expression, guard.message.rstrip(".")))
            model.graph.outputs.remove(value)
        else:
            kept.append(replace(guard, on_data=source > Source.INPUT_SHAPES))
    return graph.edited(model).with_spec(checks=tuple(kept), conditions=tuple(conditions.values()))


def frozen_values(graph: Graph) -> list[Guard]:
    """The guards that would refuse almost every call.

    They fix a number read from the inputs' data, or a condition that was seen both true and false, as in a `while`.
    """
    if not _suspects(graph.engine_spec.checks):
        return []
    model = graph.edit()
    sources = dependences(model.graph, graph.weights)
    on_data = {value.name for value in model.graph.outputs if sources[value].value == Source.DATA}
    return _suspects([guard for guard in graph.engine_spec.checks if guard.name in on_data])


def _suspects(guards: Sequence[Guard]) -> list[Guard]:
    said = {guard.message for guard in guards}
    return [
        guard
        for guard in guards
        if guard.kind == "value"
        or ("was True" in guard.message and guard.message.replace("was True", "was False") in said)
    ]


def _expression(value: ir.Value | None, axes: set[str]) -> Expression | None:
    """A single integer or bool in terms of axis sizes, if it can be written so."""
    if value is None or value.dtype is None or value.dtype.is_floating_point():
        return None
    if (array := constant(value)) is not None:
        return array.item() if array.size == 1 else None
    node = value.producer()
    if node is None:
        return None
    if node.op_type == "Gather" and (shape := producer(node.inputs[0], "Shape")) and not shape.attributes:
        index, measured = constant(node.inputs[1]), shape.inputs[0]
        if index is None or index.size != 1 or measured is None or measured.shape is None:
            return None
        size = measured.shape[index.item()]
        return size if isinstance(size, int) else size.value if size.value in axes else None
    if node.op_type == "Equal" and node.inputs[0] is node.inputs[1]:
        return True
    if node.op_type not in (*_CARRIERS, *_SYMBOLS) or node.attributes.get_int("fmod"):
        return None
    parts = [_expression(part, axes) for part in (node.inputs[:1] if node.op_type in _CARRIERS else node.inputs)]
    if any(part is None for part in parts):
        return None
    if node.op_type in _CARRIERS:
        to_truth = (
            value.dtype == ir.DataType.BOOL and node.inputs[0] is not None and node.inputs[0].dtype != value.dtype
        )
        return ["!=", parts[0], 0] if to_truth else parts[0]
    expression = [_SYMBOLS[node.op_type], *parts]
    return ["trunc", expression] if node.op_type == "Div" else expression


def merge_guard_outputs(graph: Graph) -> Graph:
    """Replaces the guards' outputs by the two that an engine reports through."""
    guards = graph.engine_spec.checks
    if graph.is_prepared or not guards:
        return replace(graph, is_prepared=True)
    model = graph.edit()
    ops = Ops(graph.opset, fresh_names(model))
    outputs = {value.name: value for value in model.graph.outputs}
    inputs = {value.name: value for value in model.graph.inputs}
    places = {
        size: (spec.name, axis)
        for spec in graph.engine_spec.inputs
        if spec.name in inputs
        for axis, size in enumerate(spec.shape)
    }

    def holds(guard: Guard) -> ir.Value:
        flag = outputs[guard.name]
        for name, axis in (places[axis] for axis in guard.unless_one if axis in places):
            flag = ops.Or(flag, ops.Equal(ops.size(inputs[name], axis), 1))
        return flag

    for on_data, name in ((True, DATA_CHECK), (False, SHAPE_CHECK)):
        numbered = [(number, holds(guard)) for number, guard in enumerate(guards, 1) if guard.on_data == on_data]
        if numbered:
            first = first_failure(ops, numbered)
            report = ops.Identity(first) if on_data else ops.full(ops.cast(first, INT64), 0, INT32)
            report.name, report.shape = name, ir.Shape([1 if on_data else None])
            model.graph.outputs.append(report)
    for guard in guards:
        model.graph.outputs.remove(outputs[guard.name])
    model.graph.extend(ops.nodes)
    return graph.edited(model, is_prepared=True)


def first_failure(ops: Ops, numbered: Sequence[tuple[int, ir.Value]]) -> ir.Value:
    """The number of the first guard that does not hold, or 0."""
    first = ops.constant([0], INT32)
    for number, holds in reversed(numbered):
        first = ops.Where(ops.Reshape(holds, [1]), first, [number])
    return first
