"""Expanding a graph's nodes, in one pass from its inputs to its outputs."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

from ...warn import warn
from ..analysis import constant, typed
from ..graph import Graph, all_nodes, bodies, discard
from ..normalize import at_opset, normalize
from ..ops import OpsetTooOldError, fresh_names
from .form import Expanding, Expansion, UnsupportedFormError

Table = Mapping[tuple[str, str], Expansion]  # By domain and operator.
_WORKING_OPSET = 20
_LARGEST_SIZES = 64


def expanded(graph: Graph, table: Table) -> Graph:
    """A node in a form that its expansion lacks stays, with a warning, as a plugin or a rewrite may still take it."""

    def find(node: ir.Node | onnx.NodeProto) -> Expansion | None:
        is_standard = not node.domain and onnx.defs.has(node.op_type, graph.opset)
        return None if is_standard else table.get((node.domain, node.op_type))

    if not any(map(find, all_nodes(graph.skeleton.graph))):
        return graph
    model = typed(graph)
    names, counts = fresh_names(model), Counter[str]()
    for node in list(model.graph.all_nodes()):
        if (expansion := find(node)) is None:
            _infer(node, graph.opset)
            continue
        try:
            _replace(node, expansion, graph.opset, names)
            counts[f"expanded_{node.op_type}"] += 1
        except UnsupportedFormError as lack:
            message = (
                f"{node.op_type} with {lack} cannot be written with standard operators, and is left as it is. "
                "TensorRT will need a plugin for it."
            )
            warn(message)
        except OpsetTooOldError:
            if graph.opset >= _WORKING_OPSET:
                raise
            return expanded(at_opset(graph, _WORKING_OPSET), table)
    normalize(model, ())
    return graph.edited(model, rewrites=dict(Counter(graph.rewrites) + counts))


def _replace(node: ir.Node, expansion: Expansion, opset: int, names: Iterator[str]) -> None:
    ops = Expanding(node, opset, names)
    for value in filter(None, node.inputs):
        ops.require(value.dtype, f"{value.name!r} of unknown type")
    result = expansion(ops)
    results = [*([result] if isinstance(result, ir.Value) else result), *[None] * len(node.outputs)]
    pairs = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.uses() or old.is_graph_output()]
    for old, new in pairs:
        ops.require(new is not None, f"the output {old.name!r}")
    heirs = {old: ops.Identity(new) for old, new in pairs}
    for each in ops.nodes:
        _infer(each, opset)
    for old, heir in heirs.items():
        heir.name, old.name = old.name, next(names)
        heir.shape = heir.shape if old.shape is None else old.shape
        old.replace_all_uses_with(heir, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.insert_before(node, ops.nodes)
    discard(node)


def _infer(node: ir.Node, opset: int) -> None:
    """Gives the node's results their types and shapes. ONNX's inference of a whole graph stops at a foreign node."""
    given = [value for value in node.inputs if value is not None]
    if node.domain or bodies(node) or any(value.type is None for value in given):
        return
    arrays = {str(value.name): constant(value) for value in given if value.dtype == ir.DataType.INT64}
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, opset),
            ir.to_proto(node),
            {str(value.name): ir.to_proto(value).type for value in given},
            {
                n: onnx.numpy_helper.from_array(a)
                for n, a in arrays.items()
                if a is not None and a.size <= _LARGEST_SIZES
            },
        )
        for value in (value for value in node.outputs if value.name in found):
            value.type = value.type or ir.serde.deserialize_type_proto_for_type(found[str(value.name)])
            if value.shape is None:
                value.shape = ir.serde.deserialize_type_proto_for_shape(found[str(value.name)])
