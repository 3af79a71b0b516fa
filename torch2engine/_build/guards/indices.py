"""Guards on indices that come from the inputs' data. TensorRT reads zeros for one that is out of range."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import Source, producer, static_shape
from ..._core.graph.graph import operands
from ..._core.graph.ops import BOOL, FLOAT, GIVES_POSITIONS, INT64, WRAPS_INDEX, Ops
from .writer import GuardWriter, is_float, maximum, place_of

_ALONG_ONE_AXIS = ("Gather", "GatherElements", "ScatterElements", "Scatter")
_ALONG_SEVERAL = ("GatherND", "ScatterND")
# Their results are sizes, or positions in their own operand.
_IN_RANGE = ("Shape", "Size", "TopK", "NonZero", "NonMaxSuppression", "Unique")
_FLOATS_TO_INDICES = ("Cast", "ArgMax", "ArgMin")


def guard_indices(writer: GuardWriter) -> None:
    """An index that is out of range is also replaced by 0, so that the run ends and reports it."""
    for node in list(_indexing_by_data(writer)):
        index, wraps = _index_of(node), node.metadata_props.get(WRAPS_INDEX)
        assert index is not None
        with writer.writing(before=node) as ops:
            if (sizes := _sizes(ops, node)) is None:
                continue
            wide = ops.cast(index, INT64)
            lowest = 0 if wraps == "no" else ops.Sub(0, sizes)
            outside = ops.Or(ops.Less(wide, lowest), ops.Greater(wide, ops.Sub(sizes, 1)))
            for place in (1, 2) if wraps else (1,):
                node.replace_input_with(place, writer.choose(ops, ops.Not(outside), operands(node)[place], 0))
            holds = ops.Less(maximum(ops, ops.cast(outside, FLOAT), index), 1)
        shape = static_shape(node.inputs[0]) if node.inputs[0] and node.op_type in _ALONG_ONE_AXIS else None
        axis = f" for an axis of size {shape[node.attributes.get_int('axis', 0)]}" if shape else ""
        subject = place_of(node, "A scatter" if wraps else None)
        writer.add(holds, "bound", f"{subject} has an index that is out of range{axis}.")


def _index_of(node: ir.Node) -> ir.Value | None:
    if WRAPS_INDEX in node.metadata_props:
        return node.inputs[2]
    return node.inputs[1] if node.op_type in (*_ALONG_ONE_AXIS, *_ALONG_SEVERAL) else None


def _indexing_by_data(writer: GuardWriter) -> Iterator[ir.Node]:
    """The nodes whose indices come from an integer or bool input, or from floats that the model makes integers.

    The second kind is left out where data decides their number, as a reduction of such a size can be very slow.
    """
    sources = writer.sources
    names = {spec.name for spec in writer.graph.engine_spec.inputs}
    given = {value for value in writer.model.graph.inputs if value.name in names and not is_float(value)}
    computed: set[ir.Value] = set()
    for node in writer.nodes:
        if node.op_type in _IN_RANGE or node.domain or GIVES_POSITIONS in node.metadata_props:
            continue
        index = _index_of(node)
        if index in given or (index in computed and sources[index].shape <= Source.INPUT_SHAPES):
            yield node
        results = [value for value in node.outputs if not is_float(value)]
        if given.intersection(node.inputs):
            given.update(results)
        first = node.inputs[0] if node.op_type in _FLOATS_TO_INDICES else None
        is_the_models = not str(node.name).startswith("t2e.")  # A rewrite keeps its own indices in range.
        from_floats = first is not None and is_float(first) and sources[first].value == Source.DATA and is_the_models
        if from_floats or computed.intersection(node.inputs):
            computed.update(value for value in results if value.dtype != BOOL)


def _sizes(ops: Ops, node: ir.Node) -> ir.Value | None:
    """The size of each axis that is indexed, or None if the number of those axes is not known."""
    if WRAPS_INDEX in node.metadata_props:
        wrapped = producer(node.inputs[1], "Add")
        return wrapped.inputs[1] if wrapped else None
    data, index = node.inputs[:2]
    assert data is not None and index is not None
    if index.dtype is None:
        return None
    if node.op_type in _ALONG_ONE_AXIS:
        axes: int | list[int] = node.attributes.get_int("axis", 0)
    elif index.shape is not None and isinstance(depth := index.shape[-1], int):
        first = node.attributes.get_int("batch_dims", 0)
        axes = list(range(first, first + depth))
    else:
        return None
    if (shape := static_shape(data)) is not None:
        if not all(-len(shape) <= axis < len(shape) for axis in np.ravel(axes)):  # The build reports that.
            return None
        return ops.constant(np.take(shape, axes), INT64)
    sizes: ir.Value = ops.Gather(ops.Shape(data), axes)
    return sizes
