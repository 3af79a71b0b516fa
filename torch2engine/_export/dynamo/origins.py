"""Carrying each node's origin from the trace to the ONNX graph, and through the passes that replace nodes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import torch

from ..._core.graph.origin import Origin

# torch hands a node's stack trace on to its decompositions and its ONNX nodes, so the origin takes its place.
_TRACED, _EXPORTED = "stack_trace", "pkg.torch.onnx.stack_trace"


def origin_of(node: torch.fx.Node) -> Origin:
    return Origin.parse(node.meta.get(_TRACED))


def set_origin(node: torch.fx.Node, origin: Origin) -> None:
    node.meta[_TRACED] = origin.doc


def write_origins(model: ir.Model) -> None:
    """Puts each origin into its ONNX node's doc string, and drops the exporter's other notes."""
    for owner in (model.graph, *(function.graph for function in model.functions.values())):
        for node in owner.all_nodes():
            node.doc_string = Origin.parse(node.metadata_props.get(_EXPORTED)).doc
            node.metadata_props.clear()


@contextmanager
def keeping_origins(model: ir.Model) -> Iterator[None]:
    """A node without an origin takes that of the node whose result it now gives, or else of the first that reads it."""
    before = {value.name: node.doc_string for node in model.graph.all_nodes() for value in node.outputs}
    yield
    for node in reversed(list(model.graph.all_nodes())):
        readers = (use.node.doc_string for value in node.outputs for use in value.uses())
        choices = (node.doc_string, *(before.get(value.name) for value in node.outputs), *readers)
        node.doc_string = next((doc for doc in choices if Origin.parse(doc) != Origin()), None)
