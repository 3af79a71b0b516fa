"""Scatter with a reduction, or with repeated targets."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import producer
from ..._core.graph.ops import INT32, INT64, Ops
from .form import Replacement, Site, rewrite

_VIEWS = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_COMBINE = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def _scatter_flat(site: Site, data: ir.Value, targets: ir.Value, updates: ir.Value) -> ir.Value:
    """Each round applies one of the updates that wait for each target, so memory stays linear."""
    combine = _COMBINE[site.attribute("reduction")]
    size, count = (site.Reshape(site.Size(value), [1]) for value in (data, updates))
    spare = site.cast(size, INT32)
    values, tickets = site.reshape(updates, count), site.cast(site.count(count), INT32)
    room = site.Add(count, 1)  # A spare slot, and enough more that no scatter has more updates than targets.
    blank = site.full(site.Add(size, room), -1, INT32)

    def step(ops: Ops, result: ir.Value, waiting: ir.Value) -> list[ir.Value]:
        served = ops.Equal(ops.Gather(ops.ScatterElements(blank, waiting, tickets), waiting), tickets)
        merged = ops.add(combine, ops.Gather(result, waiting), values)
        left = ops.Where(served, spare, waiting)
        return [
            ops.any(ops.Less(left, spare)),
            ops.ScatterElements(result, ops.Where(served, waiting, spare), merged),
            left,
        ]

    start = site.Concat(site.reshape(data, size), site.full(room, 0, data.dtype), axis=0)
    result, _ = site.repeat([start, site.cast(site.reshape(targets, count), INT32)], step)
    return site.reshape(site.cut(result, 0, 0, size), site.Shape(data))


def _counted_from_start(site: Site, index: ir.Value, size: ir.Value) -> ir.Value:
    index = site.cast(index, INT64)
    return site.Where(site.Less(index, 0), site.Add(index, size), index)


@rewrite("ScatterElements", lacking="plugins")
def scatter_elements_reduction(node: ir.Node, site: Site) -> Replacement:
    """Only a plugin has this."""
    data, indices, updates = map(site.operand, range(3))
    if site.attribute("reduction") not in _COMBINE:
        return None
    rank = site.rank(data)
    targets = site.constant(0)
    for axis in range(rank):
        if axis == site.attribute("axis", 0) % rank:
            position = _counted_from_start(site, indices, site.size(data, axis))
        else:
            position = site.along(site.count(site.size(indices, axis)), axis, rank)
        targets = site.Add(site.Mul(targets, site.size(data, axis)), position)
    return _scatter_flat(site, data, targets, updates)


@rewrite("ScatterElements")
def scatter_of_many(node: ir.Node, site: Site) -> Replacement:
    """TensorRT refuses more updates than targets along the axis, so the targets are padded for the while."""
    data, indices, updates = map(site.operand, range(3))
    axis = site.attribute("axis", 0)
    if site.attribute("reduction", "none") != "none" or str(node.name).startswith("t2e."):
        return None
    shapes = ((*site.seen_shapes(value), *site.largest_shapes(value)) for value in (data, indices))
    if all(many[axis] <= few[axis] for few, many in zip(*shapes, strict=False)):
        return None
    length, rank = site.size(data, axis), site.rank(data)
    shape = site.Where([other == axis % rank for other in range(rank)], site.Shape(indices), site.Shape(data))
    padded = site.Concat(data, site.full(shape, 0, data.dtype), axis=axis)
    return site.cut(
        site.ScatterElements(padded, _counted_from_start(site, indices, length), updates, axis=axis), axis, 0, length
    )


@rewrite("ScatterND")
def scatter_nd_reduction(node: ir.Node, site: Site) -> Replacement:
    """No flavour has this."""
    data, indices, updates = map(site.operand, range(3))
    if site.attribute("reduction") not in _COMBINE:
        return None
    return _scatter_flat(site, data, _flat_targets(site, data, indices), updates)


@rewrite("Shape")
def shape_of_scatter(node: ir.Node, site: Site) -> Replacement:
    """A scatter keeps its shape. Asking before it frees the answer from any data-dependent size in the updates."""
    scatter = producer(site.operand(0), "ScatterND", "ScatterElements")
    return None if scatter is None else site.Shape(scatter.inputs[0], **node.attributes)


@rewrite("ScatterND")
def masked_assignment(node: ir.Node, site: Site) -> Replacement:
    """TensorRT fails on a ScatterND whose number of updates depends on the data, but not on a flat ScatterElements."""
    data, indices, updates = map(site.operand, range(3))
    if site.attribute("reduction", "none") != "none" or not site.is_sized_by_data(indices):
        return None
    targets = _flat_targets(site, data, indices)
    count, size = (site.Reshape(site.Size(value), [1]) for value in (targets, data))
    padded = site.Concat(site.reshape(data, size), site.full(count, 0, data.dtype), axis=0)
    result = site.ScatterElements(padded, site.reshape(targets, count), site.reshape(updates, count))
    return site.reshape(site.cut(result, 0, 0, size), site.Shape(data))


@rewrite(*_VIEWS)
def copy_of_scatter(node: ir.Node, site: Site) -> Replacement:
    """Where a scatter's result is several of the outputs, TensorRT can leave one of them unwritten."""
    if not node.outputs[0].is_graph_output():
        return None
    source = site.operand(0)
    while view := producer(source, *_VIEWS):
        source = view.inputs[0]
    if not producer(source, "ScatterElements", "ScatterND") or _outputs_that_view(source) < 2:
        return None
    value = site.add(node.op_type, *node.inputs, results=[source.dtype], **node.attributes)
    size = site.Reshape(site.Size(value), [1])
    return site.reshape(site.Gather(site.reshape(value, size), site.count(size)), site.Shape(value))


def _outputs_that_view(value: ir.Value) -> int:
    views = (user.outputs[0] for user, index in value.uses() if user.op_type in _VIEWS and index == 0)
    return value.is_graph_output() + sum(map(_outputs_that_view, views))


def _flat_targets(site: Site, data: ir.Value, indices: ir.Value) -> ir.Value:
    depth = site.fixed_size(indices, -1)
    rows = site.constant(0)
    for axis in range(depth):
        position = _counted_from_start(site, site.Gather(indices, [axis], axis=-1), site.size(data, axis))
        rows = site.Add(site.Mul(rows, site.size(data, axis)), position)
    width = site.constant([1])
    for axis in range(depth, site.rank(data)):
        width = site.Mul(width, site.size(data, axis))
    return site.Add(site.Mul(rows, width), site.count(width))
