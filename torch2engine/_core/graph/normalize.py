"""Bringing a graph from any source into the one form that the later steps rely on."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...errors import ExportError, brief
from ..calls.spec import EngineSpec, TensorSpec
from .graph import Graph
from .ops import Ops, fresh_names

_OLDEST_IR_WITH_PLAIN_INITIALIZERS = 4


def forget_shapes(model: ir.Model) -> None:
    """Drops the stored shapes of inner values, and all but the rank of outputs. Exporters get them wrong."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
            elif value.shape is not None:
                value.shape = ir.Shape([None] * len(value.shape))


def normalize(model: ir.Model, inputs: Sequence[TensorSpec]) -> None:
    """Gives the inputs their axis names, each output a node of its own, and each node a unique name."""
    if model.functions:
        passes.InlinePass()(model)
    graph = model.graph
    graph.sort()
    model.ir_version = max(model.ir_version, _OLDEST_IR_WITH_PLAIN_INITIALIZERS)
    by_name = {value.name: value for value in graph.inputs}
    for spec in inputs:
        if spec.name in by_name:
            by_name[spec.name].shape = ir.Shape(spec.shape)
    forget_shapes(model)
    for node in graph.all_nodes():
        while node.inputs and node.inputs[-1] is None:  # TensorRT fails on a last input that is named "".
            node.resize_inputs(len(node.inputs) - 1)
    ops = Ops(model.opset_imports[""], fresh_names(model))
    for index, value in enumerate(graph.outputs):
        if value.producer() is None or value in list(graph.outputs)[:index]:
            graph.outputs[index] = copy = ops.Identity(value)
            copy.shape = value.shape
    graph.extend(ops.nodes)
    passes.NameFixPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)


def with_inputs(graph: Graph, engine_spec: EngineSpec) -> Graph:
    model = graph.edit()
    normalize(model, engine_spec.inputs)
    return graph.edited(model, engine_spec=engine_spec)


def at_opset(graph: Graph, opset: int) -> Graph:
    if graph.opset == opset:
        return graph
    try:
        model = ir.from_proto(onnx.version_converter.convert_version(graph.skeleton, opset))
    except Exception as error:
        reason = brief(str(error)).rpartition("failed: ")[2]
        raise ExportError(
            f"The graph cannot be written at opset {opset}; it is at {graph.opset}. {reason} Leave opset out."
        ) from error
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed)
    normalize(model, ())
    return graph.edited(model)
