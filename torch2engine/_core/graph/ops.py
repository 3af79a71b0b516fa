"""Writing ONNX nodes as Python calls, the same way at every opset from 11."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

BOOL, INT32, INT64, FLOAT = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT
END = 2**31 - 1
EXACT_EXTENTS = 4096  # RoiPool looks up its bin sizes in a table for boxes of fewer pixels, so that they are exact.
SETTLED = "t2e.settled"  # Marks a node that a rewrite wrote, and must not match again.
ACCUMULATES = "t2e.accumulates"  # Marks a float16 layer that is in float32 only to accumulate in it.
UNFUSED = "t2e.unfused"  # Marks a matmul whose kernel must take in no operator after it.
GIVES_POSITIONS = "t2e.gives_positions"  # Marks a scatter that lists places in a mask, all of which are in range.
# Marks the Where that counts an index from the start of its axis. Its value says whether the index may be negative.
WRAPS_INDEX = "t2e.wraps_index"

_ROW = 1024
_COMPARISONS = {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"}
_ONE_TYPE = {*_COMPARISONS, "Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Clip", "Range", "Concat", "MatMul", "Pow"}
_OF_FLOATS_BEFORE_12 = ("Min", "Max", "Clip")
_RESULT_TYPES = {
    **dict.fromkeys((*_COMPARISONS, "IsNaN", "IsInf"), BOOL),
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin", "NonZero"), INT64),
}


class OpsetTooOldError(Exception):
    def __init__(self, operator: str) -> None:
        super().__init__(operator)
        self.operator = operator


def fresh_names(model: ir.Model) -> Iterator[str]:
    taken = {value.name for node in model.graph.all_nodes() for value in node.outputs}
    taken |= {node.name for node in model.graph.all_nodes()}
    taken |= {value.name for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())}
    return (name for number in itertools.count() if (name := f"t2e.{number}") not in taken)


class Ops:
    """`ops.Add(x, 1)` appends an Add node to `nodes` and gives its output.

    Python numbers and lists become constants, of the other operand's type where the operator wants one type.
    Keywords are attributes. `axes=` becomes an input at the opsets that want it so.
    """

    def __init__(self, opset: int, names: Iterator[str], doc: str | None = None) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self._names = names
        self._doc = doc

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.add(operator, *inputs, **attributes)

    def add(self, operator: str, /, *inputs: Any, results: Sequence[ir.DataType | None] = (), **attributes: Any) -> Any:
        """`results` gives the output types of an operator that has several outputs, or an unusual type."""
        try:
            schema = onnx.defs.get_schema(operator, self.opset)
        except onnx.defs.SchemaError:
            raise OpsetTooOldError(operator) from None
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        if "axes" in attributes and "axes" not in schema.attributes:
            inputs = (*inputs, list(attributes.pop("axes")))
        if not set(attributes) <= set(schema.attributes) or len(inputs) > schema.max_input:
            raise OpsetTooOldError(operator)
        peers = inputs[1:] if operator == "Where" else inputs if operator in _ONE_TYPE else ()
        common = next((value.dtype for value in peers if isinstance(value, ir.Value)), None)
        if operator in _OF_FLOATS_BEFORE_12 and self.opset < 12 and common is not None and common.is_integer():
            raise OpsetTooOldError(operator)
        kinds = [BOOL if operator == "Where" else common] + [common] * len(inputs)
        values = [
            v if v is None or isinstance(v, ir.Value) else self.constant(v, kind)
            for v, kind in zip(inputs, kinds, strict=False)
        ]
        outputs = [self.value(kind) for kind in results or [_result_type(operator, values, attributes)]]
        named = ir.convenience.convert_attributes(attributes)
        node = ir.Node("", operator, values, named, outputs=outputs, name=outputs[0].name, doc_string=self._doc)
        self.nodes.append(node)
        return outputs[0] if len(outputs) == 1 else outputs

    def value(self, dtype: ir.DataType | None, shape: Sequence[int | None] | None = None) -> ir.Value:
        return ir.Value(
            name=next(self._names),
            type=None if dtype is None else ir.TensorType(dtype),
            shape=None if shape is None else ir.Shape(shape),
        )

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        array = np.asarray(data)
        default = {"f": np.float32, "i": np.int64}.get(array.dtype.kind, array.dtype)
        return self.Constant(value=ir.tensor(array.astype(default if dtype is None else dtype.numpy())))

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        return value if value.dtype == dtype else self.Cast(value, to=int(dtype))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The length of one axis, as a vector of one element."""
        return self.Gather(self.Shape(value), [axis])

    def vector(self, *parts: ir.Value | int) -> ir.Value:
        """Numbers and int64 vectors, joined."""
        if all(isinstance(part, int) for part in parts):  # A constant lets ONNX infer the shapes that follow.
            return self.constant(parts, INT64)
        return self.Concat(*([part] if isinstance(part, int) else part for part in parts), axis=0)

    def reshape(self, value: ir.Value, *sizes: ir.Value | int) -> ir.Value:
        """A size of 0 means 0 here, where the opset allows, and not "as before"."""
        exact = {"allowzero": 1} if self.opset >= 14 and not any(size == -1 for size in sizes) else {}
        return self.Reshape(value, self.vector(*sizes), **exact)

    def scalar(self, value: ir.Value) -> ir.Value:
        return self.Reshape(value, np.zeros(0, np.int64))

    def count(self, length: ir.Value) -> ir.Value:
        """0, 1, ... up to a length."""
        return self.Range(0, self.scalar(length), 1)

    def along(self, vector: ir.Value, axis: int, rank: int) -> ir.Value:
        """A vector, laid along one axis of a tensor of this rank."""
        others = [other for other in range(rank) if other != axis]
        return self.Unsqueeze(vector, axes=others) if others else vector

    def cut(self, value: ir.Value, axis: int, start: ir.Value | int, end: ir.Value | int = END) -> ir.Value:
        bounds = ([bound] if isinstance(bound, int) else bound for bound in (start, end))
        return self.Slice(value, *bounds, [axis])

    def full(self, shape: ir.Value, fill: float, dtype: ir.DataType | None) -> ir.Value:
        return self.Expand(self.constant(fill, dtype), shape)

    def any(self, mask: ir.Value) -> ir.Value:
        return self.Greater(self.ReduceSum(self.cast(mask, INT32), keepdims=0), 0)

    def in_rows(self, values: ir.Value) -> ir.Value:
        """All the elements, and then zeros, as a matrix. Each row of a reduction gets one core of the GPU."""
        count = self.Reshape(self.Size(values), [1])
        padded = self.Pad(self.reshape(values, count), self.vector(0, self.Sub(_ROW, self.Mod(count, _ROW))))
        return self.Reshape(padded, [-1, _ROW])

    def tally(self, rows: ir.Value) -> ir.Value:
        """The sum of a matrix of zeros and ones, as an int32 vector. The Relu keeps the two sums from being merged."""
        sums = self.ReduceSum(self.cast(rows, FLOAT), axes=[1], keepdims=0)
        return self.ReduceSum(self.cast(self.Relu(sums), INT32))

    def apart(self, value: ir.Value) -> ir.Value:
        """Forces the value to be computed once and stored. TensorRT would recompute it for each element it feeds."""
        count = self.Reshape(self.Size(value), [1])
        flat = self.Concat(self.reshape(value, count), [0], axis=0)  # A scatter cannot be empty.
        stored = self.ScatterElements(flat, self.cast(self.count(self.Shape(flat)), INT32), flat)
        return self.reshape(self.cut(stored, 0, 0, count), self.Shape(value))

    def nested(self) -> Ops:
        """A writer for nodes that go into a subgraph."""
        return Ops(self.opset, self._names, self._doc)

    def body(self, inputs: Sequence[ir.Value], write: Callable[..., Sequence[ir.Value]]) -> ir.Graph:
        """A subgraph, from `write(ops, *inputs)`."""
        inner = self.nested()
        outputs = [inner.Identity(value) for value in write(inner, *inputs)]
        return ir.Graph(inputs, outputs, nodes=inner.nodes, name=next(self._names))

    def repeat(self, state: Sequence[ir.Value], step: Callable[..., Sequence[ir.Value]]) -> list[ir.Value]:
        """A do-while loop that must end by itself.

        `step(ops, *state)` gives whether to go on, then the next state, of the same shapes.
        """
        inputs = [self.value(INT64, ()), self.value(BOOL, ()), *(self.value(value.dtype) for value in state)]
        body = self.body(inputs, lambda ops, _step, _again, *values: step(ops, *values))
        final = self.Loop(None, True, *state, body=body, results=[value.dtype for value in state])
        self.nodes[-1].metadata_props[SETTLED] = "yes"
        return final if isinstance(final, list) else [final]


class NodeOps(Ops):
    """Writes the nodes that replace one node."""

    def __init__(self, node: ir.Node, opset: int, names: Iterator[str]) -> None:
        super().__init__(opset, names, node.doc_string)
        self._node = node

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self._node.attributes.get(name)
        return default if attribute is None else attribute.value

    def operand(self, index: int) -> Any:
        """An input of the node, or None where it is left out."""
        return self._node.inputs[index] if index < len(self._node.inputs) else None


def _result_type(operator: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]) -> ir.DataType | None:
    if operator in ("Constant", "ConstantOfShape"):
        return ir.DataType(attributes["value"].dtype)
    if code := attributes.get("to", attributes.get("dtype")):
        return ir.DataType(code)
    source = inputs[1 if operator == "Where" else 0]
    return _RESULT_TYPES.get(operator, None if source is None else source.dtype)
