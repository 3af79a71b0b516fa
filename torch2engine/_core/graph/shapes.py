"""Shape inference for one call: the exact shape of each value, without running the model.

ONNX infers one node's shapes from those of its inputs. Where it also needs an input's contents, as for a Reshape,
NumPy computes just that input. Shapes that depend on a matmul or a convolution stay unknown.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from ..arrays import Array, Shape
from ..calls.spec import SEED, SEED_SHAPE
from .analysis import SIZING_OPERANDS, inferred
from .graph import RANDOM_OPERATORS, Graph, all_graphs
from .operators import COMPUTE_OPS
from .ops import SETTLED

_NEVER_COMPUTED = COMPUTE_OPS | RANDOM_OPERATORS | {"If", "Loop", "Scan", "NonMaxSuppression"}
# ONNX's reference implementations of these loop in Python, so they are computed only for small inputs.
_SLOW = ("Resize", "Pool", "GridSample", "RoiAlign", "Scatter", "GatherND", "Col2Im", "DFT", "STFT", "TopK")
_SMALL = 1 << 16
_SIZED_BY_CONTENTS = ("NonZero", "Unique", "Compress")
_WITHOUT_INFERENCE = ("GroupNormalization", "MeanVarianceNormalization")  # They keep their input's shape.
_MORE_SIZING_OPERANDS = {"Squeeze": (1,), "Unsqueeze": (1,), "Pad": (1, 3), "DFT": (1, 2)}


class InferredShapes:
    """`shapes` has each known shape by the value's name. `conflict` says why a node cannot take its inputs, if so.

    One object can follow a graph through its rewrites, because a value that keeps its name keeps its meaning.
    """

    def __init__(self, arrays: Sequence[Array], shape_only: Collection[str] = ()) -> None:
        """The contents of the inputs in `shape_only` count as unknown."""
        self.arrays, self._shape_only = arrays, shape_only
        self.shapes: dict[str, Shape] = {}
        self.conflict = ""
        self._contents: dict[str, Array | None] = {}

    def keep_only(self, names: Collection[str]) -> None:
        """Forgets the values that a rewrite has removed, since later rewrites may reuse their names."""
        self.shapes = {name: shape for name, shape in self.shapes.items() if name in names}
        self._contents = {name: array for name, array in self._contents.items() if name in names}

    def infer(self, graph: Graph) -> InferredShapes:
        """Adds the shapes that are not known yet."""
        model = inferred(graph)
        self._graph, self._opset = graph, graph.opset
        parts = list(all_graphs(model.graph))
        self._producers = {name: node for part in parts for node in part.node for name in node.output}
        self._initializers = {tensor.name: tensor for part in parts for tensor in part.initializer}
        self._types = {name: tensor.data_type for name, tensor in self._initializers.items()}
        self.shapes.update({name: tuple(tensor.dims) for name, tensor in self._initializers.items()})
        for value in (value for part in parts for value in (*part.input, *part.value_info, *part.output)):
            self._types[value.name] = value.type.tensor_type.elem_type
        for value in (*model.graph.input, *model.graph.value_info):
            if value.name not in self.shapes and (shape := _static(value.type)) is not None:
                self.shapes[value.name] = shape
        for spec, array in zip(graph.engine_spec.inputs, self.arrays, strict=True):
            self.shapes[spec.name] = array.shape
            self._contents[spec.name] = None if spec.name in self._shape_only else array
        self.shapes[SEED] = SEED_SHAPE
        self._infer_all(model.graph.node)
        return self

    def _infer_all(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in nodes:
            missing = any(name and name not in self.shapes for name in node.output)
            if missing and not node.domain and all(name in self.shapes for name in node.input if name):
                try:
                    self.shapes.update(self._infer(node))
                except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
                    self.conflict = self.conflict or f"{node.op_type} node {node.name!r}: {error}"

    def _infer(self, node: onnx.NodeProto) -> Mapping[str, Shape]:
        kind = node.op_type
        if kind == "If":
            return self._infer_branch(node)
        if kind in ("Loop", "Scan"):  # A loop from `Ops.repeat` keeps the shapes of its state.
            repeats = not node.input[0] and any(entry.key == SETTLED for entry in node.metadata_props)
            return {new: self.shapes[old] for new, old in zip(node.output, node.input[2:], strict=False) if repeats}
        if kind in _SIZED_BY_CONTENTS:
            return {name: array.shape for name in node.output if name and (array := self.contents(name)) is not None}
        if kind in _WITHOUT_INFERENCE:
            return {node.output[0]: self.shapes[node.input[0]]}
        sizing = (1,) if kind.startswith("Reduce") else _MORE_SIZING_OPERANDS.get(kind) or SIZING_OPERANDS.get(kind, ())
        data = {name: self.contents(name) for index, name in enumerate(node.input) if name and index in sizing}
        if any(array is None for array in data.values()) or not all(self._types.get(n) for n in node.input if n):
            return {}
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(kind, self._opset),
            node,
            {n: onnx.helper.make_tensor_type_proto(self._types[n], self.shapes[n]) for n in node.input if n},
            {name: onnx.numpy_helper.from_array(array) for name, array in data.items() if array is not None},
        )
        found = {name: shape for name, each in types.items() if (shape := _static(each)) is not None}
        if kind == "Reshape" and any(math.prod(s) != math.prod(self.shapes[node.input[0]]) for s in found.values()):
            raise onnx.shape_inference.InferenceError("the number of elements changes")
        return found

    def _infer_branch(self, node: onnx.NodeProto) -> Mapping[str, Shape]:
        if (condition := self.contents(node.input[0])) is None:
            return {}
        branch = onnx.helper.get_node_attr_value(node, "then_branch" if condition.item() else "else_branch")
        self._infer_all(branch.node)
        pairs = list(zip(node.output, (value.name for value in branch.output), strict=True))
        self._producers.update({outer: onnx.helper.make_node("Identity", [inner], [outer]) for outer, inner in pairs})
        return {outer: self.shapes[inner] for outer, inner in pairs if inner in self.shapes}

    def contents(self, name: str) -> Array | None:
        """A value of the graph that `infer` saw last, if it follows from shapes, inputs and weights by light work."""
        pending, computed = [name], []
        while pending:
            current = pending[-1]
            node = self._producers.get(current)
            if current in self._contents:
                pending.pop()
            elif node is None:
                self._contents[current] = self._stored(current)
                computed.append(current)
            elif node.op_type in ("Shape", "Size"):
                if (shape := self.shapes.get(node.input[0])) is None:
                    return None  # Not remembered, as a run on ONNX Runtime may still supply it.
                bounds = {attribute.name: attribute.i for attribute in node.attribute}
                sizes = math.prod(shape) if node.op_type == "Size" else shape[bounds.get("start") : bounds.get("end")]
                self._contents[current] = np.array(sizes, np.int64)
            elif not self._is_light(node) or any(self._contents.get(each, 0) is None for each in node.input):
                self._contents[current] = None
            elif needed := next((each for each in node.input if each and each not in self._contents), None):
                pending.append(needed)
            else:
                self._contents.update(self._compute(node))
                computed.append(current)
        found = self._contents[name]
        for each in computed:  # Only small values are worth their memory.
            if getattr(self._contents[each], "size", 0) > _SMALL:
                del self._contents[each]
        return found

    def _stored(self, name: str) -> Array | None:
        if name in self._initializers:
            return onnx.numpy_helper.to_array(self._initializers[name])
        return self._graph.weights[name].read() if name in self._graph.weights else None

    def _is_light(self, node: onnx.NodeProto) -> bool:
        if node.domain or node.op_type in _NEVER_COMPUTED:
            return False
        is_slow = any(word in node.op_type for word in _SLOW)
        return not is_slow or all(
            math.prod(self.shapes.get(name, (_SMALL, 2))) <= _SMALL for name in node.input if name
        )

    def _compute(self, node: onnx.NodeProto) -> Mapping[str, Array | None]:
        feeds = {name: self._contents[name] for name in node.input if name}
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # The value then counts as unknown.
            inputs, outputs = ([onnx.ValueInfoProto(name=n) for n in side] for side in (feeds, node.output))
            alone = onnx.helper.make_graph([node], "alone", inputs, outputs)
            results = ReferenceEvaluator(alone, opsets={"": self._opset}).run(None, feeds)
            return dict(zip(node.output, (r if isinstance(r, list) else np.asarray(r) for r in results), strict=True))
        return dict.fromkeys(node.output)


def _static(kind: onnx.TypeProto) -> Shape | None:
    tensor = kind.tensor_type
    if not tensor.HasField("shape") or not all(size.HasField("dim_value") for size in tensor.shape.dim):
        return None
    return tuple(size.dim_value for size in tensor.shape.dim)
