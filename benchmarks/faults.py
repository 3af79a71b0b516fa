"""The faults that `benchmarks.mutations` plants in a graph.

Each function takes a node and yields the ways to spoil it, as functions that change the node in a copy of the graph.
"""

import numpy as np
import onnx_ir as ir

from torch2engine._core.graph.analysis import Source, constant, dependences, typed
from torch2engine._core.graph.ops import Ops, fresh_names
from torch2engine._runtime.observation import observe_values

FAULTS = {}
INT64, LAST = int(ir.DataType.INT64), 2**62
_MOST_ITERATIONS = 100  # A fault can keep the loop of NMS from ever ending.


def fault(function):
    FAULTS[function.__name__.replace("_", " ")] = function
    return function


class Planter:
    """Knows each value of a right graph on its example, and what the value depends on."""

    def __init__(self, graph, example):
        self.graph, self.model = graph, typed(graph)
        self.sources = {value: each.value for value, each in dependences(self.model.graph, graph.weights).items()}
        self._seen = observe_values(graph, example)
        self._seen.update(zip((spec.name for spec in graph.engine_spec.inputs), example, strict=True))
        self._seen.update({name: weight.read() for name, weight in graph.weights.items()})

    def held(self, value):
        found = self._seen.get(value.name, constant(value))
        return np.zeros(0) if found is None else found

    def is_data(self, value):
        return self.sources[value] == Source.DATA and self.held(value).size > 1

    def is_float_data(self, value):
        return self.is_data(value) and self.held(value).dtype.kind == "f"

    def faulty_graphs(self, kind, random):
        """Yields each place and the graph with that fault there. The outputs come first, then each operator in turn."""
        sites = [
            (index, node, spoil) for index, node in enumerate(self.model.graph) for spoil in FAULTS[kind](self, node)
        ]
        groups = {}
        for place in random.permutation(len(sites)):
            node = sites[place][1]
            is_last = any(value.is_graph_output() for value in node.outputs)
            groups.setdefault("an output" if is_last else node.op_type, []).append(sites[place])
        names = list(groups)
        names = sorted((names[place] for place in random.permutation(len(names))), key=lambda name: name != "an output")
        for turn in range(max(map(len, groups.values()), default=0)):
            for index, node, spoil in (groups[name][turn] for name in names if turn < len(groups[name])):
                model = self.graph.edit()
                spoil(_Site(self.graph, model, model.graph[index]), random)
                for loop in [each for each in model.graph if each.op_type == "Loop" and each.inputs[0] is None]:
                    _Site(self.graph, model, loop).operand(0, lambda ops, _: ops.constant(_MOST_ITERATIONS))
                yield f"{node.op_type} {node.outputs[0].name!r}", self.graph.edited(model)


class _Site:
    """A node in a copy of the graph. `change` gets an `Ops` and a value, and gives what takes the value's place."""

    def __init__(self, graph, model, node):
        self.node, self._graph, self._fresh = node, model.graph, fresh_names(model)
        self._ops = Ops(graph.opset, self._fresh)

    def operand(self, index, change):
        self.node.replace_input_with(index, change(self._ops, self.node.inputs[index]))
        self._graph.insert_before(self.node, self._ops.nodes)

    def result(self, change):
        old = self.node.outputs[-1]
        users, name = list(old.uses()), old.name
        new = self._ops.Identity(change(self._ops, old))
        self._graph.insert_after(self.node, self._ops.nodes)
        for user, index in users:
            user.replace_input_with(index, new)
        if old.is_graph_output():
            self._graph.outputs[list(self._graph.outputs).index(old)] = new
            old.name, new.name, new.type = name + ".right", name, old.type


def ints(*numbers):
    return np.array(numbers, np.int64)


def setting(name, value):
    def spoil(site, random):
        site.node.attributes[name] = (
            ir.AttrInt64s(name, value) if isinstance(value, list) else ir.AttrInt64(name, value)
        )

    return spoil


def of_operand(index, change):
    return lambda site, random: site.operand(index, change)


def of_result(change):
    return lambda site, random: site.result(change)


def reversed_along(axis):
    return lambda ops, x: ops.Slice(x, ints(-1), ints(-LAST), ints(axis), ints(-1))


@fault
def swapped_operands(planter, node):
    def swap(site, random):
        *_, first, second = inputs = site.node.inputs
        site.node.replace_input_with(len(inputs) - 2, second)
        site.node.replace_input_with(len(inputs) - 1, first)

    ordered = ("Sub", "Div", "Pow", "Where", "Concat", "MatMul", "Greater", "Less", "GreaterOrEqual", "LessOrEqual")
    is_ordered = node.op_type in ordered or (node.op_type.endswith("Normalization") and len(node.inputs) > 2)
    if is_ordered and len(set(node.inputs[-2:])) == 2 and planter.is_data(node.outputs[0]):
        yield swap


@fault
def swapped_axes(planter, node):
    if not planter.is_data(result := node.outputs[-1]):
        return
    shape = planter.held(result).shape
    if node.op_type in ("Softmax", "LogSoftmax") and len(shape) > 1:
        yield setting("axis", (node.attributes.get_int("axis", -1) - 1) % len(shape))
    elif node.op_type in ("Transpose", "Reshape", "Conv", "MatMul", "Gemm") and min(shape[-2:]) > 1 and len(shape) > 1:
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        yield of_result(lambda ops, x: ops.Reshape(ops.Transpose(x, perm=order), ops.Shape(x)))


@fault
def index_off_by_one(planter, node):
    def previous(ops, index):
        return ops.Abs(ops.Sub(index, ops.CastLike(ints(1)[0], index)))

    def shifted(ops, x):
        return ops.Concat(
            ops.Slice(x, ints(1), ints(LAST), ints(-1)), ops.Slice(x, ints(-1), ints(LAST), ints(-1)), axis=-1
        )

    if node.op_type in ("Gather", "GatherElements") and planter.held(node.outputs[0]).dtype.kind == "f":
        yield of_operand(1, previous)
    elif node.op_type in ("TopK", "ArgMax"):
        yield of_result(previous)
    elif node.op_type == "Range":
        yield of_result(lambda ops, x: ops.Add(x, ops.CastLike(ints(1)[0], x)))
    elif node.op_type in ("Slice", "Pad", "Conv", "ConvTranspose") and planter.is_float_data(node.inputs[0]):
        yield of_operand(0, shifted)


def _is_mask(array):
    values = np.unique(array.astype(np.float64))
    return len(values) <= 2 and all(value in (0, 1) or value <= -1e4 for value in values)


@fault
def dropped_mask(planter, node):
    def keeping(index):
        return lambda site, random: site.result(lambda ops, x: ops.Expand(site.node.inputs[index], ops.Shape(x)))

    if node.op_type == "Where" and planter.held(node.inputs[0]).size > 1:
        yield keeping(1 if planter.held(node.inputs[0]).mean() > 0.5 else 2)
    elif node.op_type in ("Add", "Mul", "And"):
        for index, mask in enumerate(node.inputs):
            varies = planter.sources[mask] >= Source.INPUT_SHAPES and planter.held(mask).size > 1
            if varies and _is_mask(planter.held(mask)):
                yield keeping(1 - index)


@fault
def transposed_weight(planter, node):
    if node.op_type in ("MatMul", "Gemm", "Conv", "ConvTranspose", "LSTM") and not planter.is_data(node.inputs[1]):
        shape = planter.held(node.inputs[1]).shape
        if len(axes := [axis for axis, size in enumerate(shape) if size > 1]) > 1:
            order = list(range(len(shape)))
            order[axes[-2]], order[axes[-1]] = axes[-1], axes[-2]
            yield of_operand(1, lambda ops, w: ops.Reshape(ops.Transpose(w, perm=order), ints(*shape)))


@fault
def frozen_size(planter, node):
    result = node.outputs[0]
    is_size = planter.sources[result] in (Source.INPUT_SHAPES, Source.DATA_DEPENDENT_SHAPES)
    if is_size and 0 < planter.held(result).size <= 4 and planter.held(result).dtype.kind in "if":
        yield of_result(lambda ops, x: ops.CastLike(planter.held(result), x))


@fault
def one_wrong_element(planter, node):
    """It is off by the size of the largest element."""

    def spoil(site, random):
        values = planter.held(node.outputs[-1])
        peak, share = np.abs(values[np.abs(values) < 1e4]).max(initial=0), random.random()

        def change(ops, x):
            size = ops.Size(x)
            place = ops.Cast(ops.Mul(ops.Cast(size, to=1), np.array(share, np.float32)), to=INT64)
            chosen = ops.Reshape(ops.Equal(ops.Range(ints(0)[0], size, ints(1)[0]), place), ops.Shape(x))
            return ops.Add(x, ops.CastLike(ops.Mul(ops.Cast(chosen, to=1), np.array(peak, np.float32)), x))

        site.result(change)

    result = node.outputs[-1]
    if planter.is_float_data(result) or (result.is_graph_output() and planter.held(result).dtype.kind == "i"):
        yield spoil


@fault
def rows_out_of_order(planter, node):
    """Along one of the first two axes: all of them reversed, or only the first two."""

    def first_two(axis):
        def change(ops, x):
            head, tail = (ops.Slice(x, ints(start), ints(end), ints(axis)) for start, end in ((0, 2), (2, LAST)))
            return ops.Concat(reversed_along(axis)(ops, head), tail, axis=axis)

        return change

    if planter.is_data(result := node.outputs[-1]):
        for axis, size in enumerate(planter.held(result).shape[:2]):
            if size > 1:
                yield of_result(reversed_along(axis))
                yield of_result(first_two(axis))
