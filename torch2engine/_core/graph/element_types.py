"""Changing one element type to another throughout a graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx

from ..arrays import Array, StoredArray, numpy_dtype
from ..storage.spool import Spool
from .graph import Graph, all_graphs, all_nodes

REDUCED_TO = "reduced_to_"  # With a type's name, the entry in a graph's rewrites for what `precision=` changed.
_COARSEST_FIRST = ("bfloat16", "float16", "float32", "float64")
_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type", "output_datatype")


def type_code(dtype: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype))


def type_name(code: int) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(code).name


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from (tensor for part in all_graphs(graph) for tensor in part.initializer)
    yield from (attribute.t for node in all_nodes(graph) for attribute in node.attribute if attribute.HasField("t"))


def _declarations(graph: onnx.GraphProto) -> Iterator[onnx.TypeProto.Tensor]:
    values = (value for part in all_graphs(graph) for value in (*part.input, *part.output, *part.value_info))
    return (value.type.tensor_type for value in values if value.type.HasField("tensor_type"))


def _attributes(graph: onnx.GraphProto) -> Iterator[onnx.AttributeProto]:
    return (
        attribute for node in all_nodes(graph) for attribute in node.attribute if attribute.name in _TYPE_ATTRIBUTES
    )


def mentions(graph: Graph, dtype: str) -> bool:
    code, body = type_code(dtype), graph.skeleton.graph
    return (
        any(declared.elem_type == code for declared in _declarations(body))
        or any(tensor.data_type == code for tensor in _tensors(body))
        or any(attribute.i == code for attribute in _attributes(body))
    )


def reduced_types(graph: Graph) -> list[str]:
    """Those that `precision=` has brought in, the narrowest first."""
    found = (name.removeprefix(REDUCED_TO) for name in graph.rewrites if name.startswith(REDUCED_TO))
    return sorted(found, key=lambda dtype: dtype in _COARSEST_FIRST)


def reduced_type(graph: Graph) -> str | None:
    """As in "float16" or "int8+float16"."""
    return "+".join(reduced_types(graph)) or None


def precision_of(graph: Graph) -> str:
    """The coarsest type that compute ops run in. The casts to bfloat16 that `split_products` adds do not count."""
    if reduced := reduced_type(graph):
        return reduced
    candidates = [dtype for dtype in _COARSEST_FIRST if dtype != "bfloat16" or "split_products" not in graph.rewrites]
    return next((dtype for dtype in candidates if mentions(graph, dtype)), "integer")


def _cast_down(array: Array, dtype: str) -> Array:
    """Casts an array down, clamping finite numbers so that they stay finite: the largest float64 is a common mask."""
    if array.dtype == np.float64:
        limit = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
        array = np.where(np.isfinite(array), np.clip(array, -limit, limit), array)
    return array.astype(numpy_dtype(dtype))


def retyped(graph: Graph, old: str, new: str) -> Graph:
    """The graph with one element type changed to another. The spec stays: executors convert inputs and outputs."""
    before, after = type_code(old), type_code(new)
    model = onnx.ModelProto()
    model.CopyFrom(graph.skeleton)
    for declared in _declarations(model.graph):
        if declared.elem_type == before:
            declared.elem_type = after
    for attribute in _attributes(model.graph):
        if attribute.i == before:
            attribute.i = after
    for tensor in _tensors(model.graph):
        if tensor.data_type == before:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(_cast_down(onnx.numpy_helper.to_array(tensor), new), tensor.name)
            )
    spool = Spool()
    weights = {
        name: StoredArray.of(_cast_down(weight.read(), new), spool) if weight.dtype == old else weight
        for name, weight in graph.weights.items()
    }
    return replace(graph, skeleton=model, weights=weights)
