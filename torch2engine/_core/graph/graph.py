"""An ONNX graph with its weights kept beside it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from ...errors import InputError
from ..arrays import StoredArray, numpy_dtype
from ..calls.spec import DATA_CHECK, RANGE_GUARD, SEED, EngineSpec
from ..storage.files import PathLike, as_path, replacing

RANDOM_OPERATORS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)
_PROTOBUF_LIMIT = 2**31 - (64 << 20)
_ALIGNMENT = 64 << 10  # The coarsest granularity at which any system maps files.


class RewriteSite(NamedTuple):
    """Where a rewrite replaced a node: at its origin, as in `origin.py`, or else at the value that it gave."""

    rewrite: str
    operator: str
    origin: str
    value: str


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An ONNX graph: `model` is the `onnx.ModelProto`, and `save` writes it as a standard file.

    In `skeleton` the weights are inputs without data. So the passes work on a small object, and none can merge two
    weights because their values are equal. A weight is named by its `state_dict` key, or else is an output of
    `derivation`, the graph that computes it from weights that are.
    """

    skeleton: onnx.ModelProto
    weights: Mapping[str, StoredArray]
    engine_spec: EngineSpec
    derivation: onnx.ModelProto | None = None
    rewrites: Mapping[str, int] = field(default_factory=dict)
    is_prepared: bool = False  # Rewritten, folded and with its guard outputs merged, as TensorRT gets it.
    sites: tuple[RewriteSite, ...] = ()

    @property
    def model(self) -> onnx.ModelProto:
        """The graph as a standard `onnx.ModelProto`. It has no range guards, as other runtimes would not read them."""
        return self.without_range_guards().with_weights()

    def with_weights(self) -> onnx.ModelProto:
        model = self._without_weight_inputs()
        for tensor in model.graph.initializer:
            if tensor.name in self.weights:
                tensor.raw_data = self.weights[tensor.name].data.read()
        return model

    def require_graph(self) -> None:
        if self.lacks_graph:
            raise InputError(
                "There is no graph: this engine is a raw plan, or was saved with graph=False. Load a .t2e file "
                "that was saved with its graph."
            )

    @property
    def lacks_graph(self) -> bool:
        """Whether only the spec is known, as for a raw plan."""
        return not self.skeleton.graph.output

    # The names that earlier releases had for these.
    contract = property(lambda self: self.engine_spec)
    is_hollow = lacks_graph

    @property
    def is_random(self) -> bool:
        """Rewriting replaces the random operators with arithmetic on a seed input."""
        return bool(self.operators & RANDOM_OPERATORS) or any(each.name == SEED for each in self.skeleton.graph.input)

    @property
    def opset(self) -> int:
        """The version of the ONNX operators that it uses."""
        return next(entry.version for entry in self.skeleton.opset_import if entry.domain in ("", "ai.onnx"))

    @property
    def weight_bytes(self) -> int:
        """The size of all its weights."""
        return sum(weight.data.size for weight in self.weights.values())

    @property
    def operators(self) -> set[str]:
        """The names of the ONNX operators in it."""
        return {node.op_type for node in all_nodes(self.skeleton.graph)}

    def save(self, path: PathLike) -> None:
        """Writes an ONNX file. Weights that come to 2 GB go into a second one, named like it plus ".data"."""
        is_large = self.weight_bytes + self.skeleton.ByteSize() > _PROTOBUF_LIMIT
        self.without_range_guards().write(as_path(path), external=is_large, durable=True)

    def write(self, path: Path, external: bool, durable: bool = False) -> None:
        """Writes an ONNX file, with `external` weights in a second one. Temporary files need not be `durable`."""
        with replacing(path, durable) as file:
            model = (
                self._write_weights(path.with_name(path.name + ".data"), durable) if external else self.with_weights()
            )
            file.write(model.SerializeToString())

    def _write_weights(self, path: Path, durable: bool) -> onnx.ModelProto:
        """Streams each weight in blocks. `onnx_ir.save` would read it whole, and writes the model file in place."""
        model = self._without_weight_inputs()
        with replacing(path, durable) as file:
            for tensor in model.graph.initializer:
                weight = self.weights.get(tensor.name)
                if weight is not None and weight.data.size < 1024:
                    tensor.raw_data = weight.data.read()
                elif weight is not None:
                    file.write(bytes(-file.tell() % (_ALIGNMENT if weight.data.size > 1 << 20 else 64)))
                    tensor.data_location = onnx.TensorProto.EXTERNAL
                    for key, value in {
                        "location": path.name,
                        "offset": file.tell(),
                        "length": weight.data.size,
                    }.items():
                        tensor.external_data.add(key=key, value=str(value))
                    file.writelines(weight.data)
        return model

    def _without_weight_inputs(self) -> onnx.ModelProto:
        self.require_graph()
        model = onnx.ModelProto()
        model.CopyFrom(self.skeleton)
        del model.graph.input[:]
        model.graph.input.extend(value for value in self.skeleton.graph.input if value.name not in self.weights)
        for name, weight in self.weights.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(weight.dtype))
            model.graph.initializer.add(name=name, data_type=kind, dims=weight.shape)
        return model

    def edit(self) -> ir.Model:
        """A copy of the skeleton to change, and then to hand to `edited`."""
        return ir.from_proto(self.skeleton)

    def edited(self, model: ir.Model, **changes: Any) -> Graph:
        """The graph with a new skeleton, less the nodes and weights that nothing uses any more."""
        weights = changes.pop("weights", self.weights)
        remove_unused(model.graph)
        for value in list(model.graph.inputs):
            if value.name in weights and not value.uses() and not value.is_graph_output():
                model.graph.inputs.remove(value)
        names = {value.name for value in model.graph.inputs}
        used = {name: weight for name, weight in weights.items() if name in names}
        return replace(self, skeleton=ir.to_proto(model), weights=used, **changes)

    def without_range_guards(self) -> Graph:
        """The graph as it was before them. Each of their nodes that changes a value is a Where, and passes it on."""
        checks = tuple(guard for guard in self.engine_spec.checks if not guard.is_on_range)
        if checks == self.engine_spec.checks or self.lacks_graph:
            return self
        model = self.edit()
        for node in model.graph:
            if str(node.name).startswith(RANGE_GUARD):
                node.op_type = "Identity"
                node.replace_input_with(0, node.inputs[1])
                node.resize_inputs(1)
        if not any(guard.on_data for guard in checks):
            model.graph.outputs[:] = [value for value in model.graph.outputs if value.name != DATA_CHECK]
        return self.edited(model).with_spec(checks=checks, fills_nan=False)

    def with_spec(self, **changes: Any) -> Graph:
        return replace(self, engine_spec=replace(self.engine_spec, **changes))

    def __repr__(self) -> str:
        inputs = "; ".join(map(str, self.engine_spec.inputs))
        if self.lacks_graph:
            return f"Graph({inputs}; not stored)"
        return f"Graph({inputs}; opset {self.opset}, {len(self.skeleton.graph.node)} nodes)"

    def __deepcopy__(self, memo: object) -> Graph:
        return self


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for part in all_graphs(graph) for node in part.node)


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def operands(node: ir.Node) -> list[ir.Value]:
    """The values that a node reads, those that its subgraphs take from outside included."""
    values = [value for value in node.inputs if value is not None]
    for body in bodies(node):
        inner = [value for child in body for value in operands(child)] + list(body.outputs)
        values += [value for value in inner if value.graph is not body]
    return values


def remove_unused(graph: ir.Graph) -> None:
    """Removes dead nodes and initializers.

    onnx_ir's `RemoveUnusedNodesPass` would keep what only a dead node's subgraphs read, and drop optional outputs.
    """
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for body in bodies(node):
                remove_unused(body)
        else:
            discard(node)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
            del graph.initializers[name]


def discard(node: ir.Node) -> None:
    """Removes a node, and lets go of everything that it and its subgraphs read."""
    for part in [node, *(child for body in bodies(node) for child in body.all_nodes())]:
        for index in range(len(part.inputs)):
            part.replace_input_with(index, None)
    assert node.graph is not None
    node.graph.remove(node)
