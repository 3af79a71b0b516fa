"""The range of each float32 value of a graph, from what a PyTorch run of the model recorded."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from ..._core.arrays import Array, Calls
from ..._core.graph.analysis import Source, constant, dependences, static_values, typed
from ..._core.graph.graph import Graph, bodies
from ..._core.graph.ops import BOOL, FLOAT
from ..._core.graph.origin import Origin
from ..._core.graph.ranges import Magnitude, RecordedRanges
from ..rewrites.form import Rewriting
from .measuring import absolute_maximum
from .operators import MOVES

_MASK = 1e30  # Values beyond this are masks, which pass through sums but through no matmul.
_SUMS = ("Add", "Sub", "Min", "Max", "Clip")

Ranges = dict[str, Magnitude]


def match_ranges(
    exported: Graph, rewritten: Graph, rewriting: Rewriting, recorded: RecordedRanges, calls: Calls
) -> Ranges:
    """By the names of the rewritten graph's values. One that no sample can have reached is left out.

    A value of the exported graph gets the range that PyTorch saw at its node's origin. A value that a rewrite wrote
    gets that of the values that it stands in for. Weights, and what follows from them and from shapes, are computed.
    """
    given = {spec.name: Magnitude(0.0, 0.0) for spec in exported.engine_spec.inputs}
    for call in calls:
        for name, array in zip(list(given), call, strict=True):
            given[name] = Magnitude.largest([given[name], _of_array(array)])
    model = typed(exported)
    branched = _in_branches(model)
    static = {value.name for value in static_values(model, exported.weights)}
    given.update({name: _of_array(weight.read()) for name, weight in exported.weights.items()})
    before = _propagate(model, given, lambda node, value: _at_origin(node, recorded, branched))

    model = typed(rewritten)
    branched, computed = _in_branches(model), _worth_computing(model, rewritten)
    rewriting.shapes.follow(rewritten)

    def estimate(node: ir.Node, value: ir.Value) -> Magnitude | None:
        name = str(value.name)
        if value in computed:
            tables = rewriting.shapes.tables[: 1 if computed[value] <= Source.WEIGHTS else None]
            found = [None if (array := table.contents(name)) is None else _of_array(array) for table in tables]
            if None not in found:
                return Magnitude.largest(filter(None, found))
        lineage = rewriting.lineage.get(name, {name})
        if name in lineage:
            return before.get(name) or _at_origin(node, recorded, branched)
        parts = [before[each] for each in lineage if each in before and each not in static]
        return Magnitude.spanning(part for part in parts if part.high < _MASK) if parts else None

    return _propagate(model, given, estimate)


def _of_array(array: Array) -> Magnitude:
    maximum = absolute_maximum(array.astype(np.float32, copy=False))
    return Magnitude(maximum, maximum)


def _at_origin(node: ir.Node, recorded: RecordedRanges, branched: set[ir.Node]) -> Magnitude | None:
    """A node in a branch counts as not reached, unless PyTorch ran its line."""
    origin = Origin.parse(node.doc_string)
    if not node.doc_string:  # onnxsim made it, from the nodes that its users read.
        users = (user for value in node.outputs for user in value.consumers() if user.doc_string)
        origin = Origin.parse(next((user.doc_string for user in users), None))
    return recorded.at_line(origin, node.op_type) or (None if node in branched else recorded.around(origin))


def _in_branches(model: ir.Model) -> set[ir.Node]:
    ifs = (node for node in model.graph.all_nodes() if node.op_type == "If")
    return {inner for node in ifs for body in bodies(node) for inner in body.all_nodes()}


def _propagate(
    model: ir.Model, given: Mapping[str, Magnitude], estimate: Callable[[ir.Node, ir.Value], Magnitude | None]
) -> Ranges:
    """Asks `estimate` for each value whose range does not follow from its node's operands."""
    ranges = dict(given)
    for node in model.graph.all_nodes():
        floats = [value for value in node.inputs if value is not None and _is_float(value)]
        for value in floats:
            if value.name not in ranges and (array := constant(value)) is not None:
                ranges[str(value.name)] = _of_array(array)
            elif value.name not in ranges and value.producer() is None and (found := estimate(node, value)):
                ranges[str(value.name)] = found  # The state of a loop.
        if node.op_type == "Constant":
            continue
        moved = floats[:1] if node.op_type == "Cast" else floats
        operands = [ranges[str(value.name)] for value in moved if value.name in ranges]
        for value in filter(_is_float, node.outputs):
            if node.op_type in (*MOVES, "Cast") and operands and len(operands) == len(moved):
                found = Magnitude.largest(operands)
            elif node.op_type == "ConstantOfShape" and "value" in node.attributes:
                found = _of_array(node.attributes["value"].as_tensor().numpy())
            elif node.op_type == "Cast" and node.inputs[0] is not None and node.inputs[0].dtype == BOOL:
                found = Magnitude(1.0, 1.0)
            elif (found := estimate(node, value)) and node.op_type in _SUMS:
                found = found._replace(high=max([found.high, *(each.high for each in operands if each.high >= _MASK)]))
            ranges.update({str(value.name): found} if found else {})
    return ranges


def _is_float(value: ir.Value) -> bool:
    return bool(value.name) and isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def _worth_computing(model: ir.Model, graph: Graph) -> dict[ir.Value, Source]:
    """The values that need no data, and that reach a node with data either as they are or only moved."""
    sources = dependences(model.graph, graph.weights)
    found: dict[ir.Value, Source] = {}
    for node in reversed(list(model.graph.all_nodes())):
        has_data = any(value not in sources or sources[value].value > Source.INPUT_SHAPES for value in node.outputs)
        if has_data or (node.op_type in (*MOVES, "Cast") and any(value in found for value in node.outputs)):
            known = (value for value in node.inputs if value in sources and value is not None and value.dtype == FLOAT)
            found.update({v: sources[v].value for v in known if sources[v].value <= Source.INPUT_SHAPES})
    return found
