"""Scatter with a reduction, or with repeated targets."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import producer, static_shape
from ..._core.graph.ops import INT32, INT64, WRAPS_INDEX, Ops
from .form import Replacement, RewriteContext, rewrite

_VIEWS = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
COMBINE = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def _scatter_flat(ctx: RewriteContext, data: ir.Value, targets: ir.Value, updates: ir.Value) -> ir.Value:
    """Each round applies one of the updates that wait for each target, so memory stays linear."""
    combine = COMBINE[ctx.attribute("reduction")]
    size, count = (ctx.Reshape(ctx.Size(value), [1]) for value in (data, updates))
    spare = ctx.cast(size, INT32)
    values, tickets = ctx.reshape(updates, count), ctx.cast(ctx.count(count), INT32)
    capacity = ctx.Add(count, 1)  # A spare slot, and enough more that no scatter has more updates than targets.
    blank = ctx.full(ctx.Add(size, capacity), -1, INT32)

    def step(ops: Ops, result: ir.Value, waiting: ir.Value) -> list[ir.Value]:
        served = ops.Equal(ops.Gather(ops.ScatterElements(blank, waiting, tickets), waiting), tickets)
        merged = ops.add(combine, ops.Gather(result, waiting), values)
        left = ops.Where(served, spare, waiting)
        return [
            ops.any(ops.Less(left, spare)),
            ops.ScatterElements(result, ops.Where(served, waiting, spare), merged),
            left,
        ]

    start = ctx.Concat(ctx.reshape(data, size), ctx.full(capacity, 0, data.dtype), axis=0)
    result, _ = ctx.repeat([start, ctx.cast(ctx.reshape(targets, count), INT32)], step)
    return ctx.reshape(ctx.cut(result, 0, 0, size), ctx.Shape(data))


def counted_from_start(ctx: RewriteContext, index: ir.Value, size: ir.Value) -> ir.Value:
    """The range guards test this index, as the scatter that gets it may be inside a loop, or have a flat index."""
    index = ctx.cast(index, INT64)
    wrapped: ir.Value = ctx.Where(ctx.Less(index, 0), ctx.Add(index, size), index)
    reduces_along_axis = ctx.attribute("reduction") in COMBINE and ctx.attribute("axis") is not None
    ctx.nodes[-1].metadata_props[WRAPS_INDEX] = "no" if ctx.is_from_pytorch and reduces_along_axis else "yes"
    return wrapped


@rewrite("ScatterElements", lacking="plugins", name="scatter_elements_reduction")
def scatter_elements_reduction(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes ScatterElements with a reduction, which TensorRT has only as a plugin, with plain scatters."""
    data, indices, updates = map(ctx.operand, range(3))
    if ctx.attribute("reduction") not in COMBINE:
        return None
    rank = ctx.rank(data)
    targets = ctx.constant(0)
    for axis in range(rank):
        if axis == ctx.attribute("axis", 0) % rank:
            position = counted_from_start(ctx, indices, ctx.size(data, axis))
        else:
            position = ctx.along(ctx.count(ctx.size(indices, axis)), axis, rank)
        targets = ctx.Add(ctx.Mul(targets, ctx.size(data, axis)), position)
    return _scatter_flat(ctx, data, targets, updates)


@rewrite("TensorScatter", name="tensor_scatter")
def tensor_scatter(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Gives a new cache. TensorRT's own layer overwrites the old one, takes few forms, and drops a stray write."""
    cache, update, starts = map(ctx.operand, range(3))
    rank = ctx.rank(cache)
    axis = ctx.attribute("axis", -2) % rank
    length, count = ctx.size(cache, axis), ctx.size(update, axis)
    starts = ctx.constant([0]) if starts is None else starts
    offsets = ctx.Sub(ctx.along(ctx.count(length), axis, rank), ctx.along(starts, 0, rank))
    is_circular = ctx.attribute("mode") == "circular"
    if is_circular:
        offsets = ctx.Mod(offsets, length)
    ends = count if is_circular else ctx.Add(starts, count)
    is_outside = ctx.Or(ctx.Less(starts, 0), ctx.Greater(ends, length))
    ctx.check(ctx.Not(ctx.any(is_outside)), "bound", "writes outside its cache")
    is_new = ctx.And(ctx.Greater(offsets, -1), ctx.Less(offsets, count))
    sources = ctx.Expand(ctx.Where(is_new, offsets, 0), ctx.Shape(cache))
    return ctx.Where(is_new, ctx.GatherElements(update, sources, axis=axis), cache)


@rewrite("ScatterElements", name="scatter_of_many")
def scatter_of_many(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Pads the targets for the scatter, as TensorRT refuses more updates than targets along the axis."""
    data, indices, updates = map(ctx.operand, range(3))
    axis = ctx.attribute("axis", 0)
    if ctx.attribute("reduction", "none") != "none" or str(node.name).startswith("t2e."):
        return None
    shapes = ((*ctx.seen_shapes(value), *ctx.largest_shapes(value)) for value in (data, indices))
    if all(many[axis] <= few[axis] for few, many in zip(*shapes, strict=False)):
        return None
    length, rank = ctx.size(data, axis), ctx.rank(data)
    shape = ctx.Where([other == axis % rank for other in range(rank)], ctx.Shape(indices), ctx.Shape(data))
    padded = ctx.Concat(data, ctx.full(shape, 0, data.dtype), axis=axis)
    return ctx.cut(
        ctx.ScatterElements(padded, counted_from_start(ctx, indices, length), updates, axis=axis), axis, 0, length
    )


@rewrite("ScatterND", name="scatter_nd_reduction")
def scatter_nd_reduction(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes ScatterND with a reduction, which no TensorRT variant has, with plain scatters."""
    data, indices, updates = map(ctx.operand, range(3))
    if ctx.attribute("reduction") not in COMBINE:
        return None
    return _scatter_flat(ctx, data, _flat_targets(ctx, data, indices), updates)


@rewrite("Shape", name="shape_of_scatter")
def shape_of_scatter(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Takes the shape from the scatter's input, so that it does not depend on a data-dependent number of updates."""
    scatter = producer(ctx.operand(0), "ScatterND", "ScatterElements")
    return None if scatter is None else ctx.Shape(scatter.inputs[0], **node.attributes)


@rewrite("ScatterND", name="empty_assignment")
def empty_assignment(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT fails on a scatter without updates, as in `x[:0] = 1`."""
    is_empty = any(0 in (static_shape(ctx.operand(index)) or ()) for index in (1, 2))
    return ctx.Identity(ctx.operand(0)) if is_empty else None


@rewrite("ScatterND", name="masked_assignment")
def masked_assignment(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT fails on a ScatterND whose number of updates depends on the data, but not on a flat ScatterElements."""
    data, indices, updates = map(ctx.operand, range(3))
    if ctx.attribute("reduction", "none") != "none" or not ctx.is_sized_by_data(indices):
        return None
    targets = _flat_targets(ctx, data, indices)
    count, size = (ctx.Reshape(ctx.Size(value), [1]) for value in (targets, data))
    padded = ctx.Concat(ctx.reshape(data, size), ctx.full(count, 0, data.dtype), axis=0)
    result = ctx.ScatterElements(padded, ctx.reshape(targets, count), ctx.reshape(updates, count))
    return ctx.reshape(ctx.cut(result, 0, 0, size), ctx.Shape(data))


@rewrite(*_VIEWS, name="copy_of_scatter")
def copy_of_scatter(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Where a scatter's result is several of the outputs, TensorRT can leave one of them unwritten."""
    if not node.outputs[0].is_graph_output():
        return None
    source = ctx.operand(0)
    while view := producer(source, *_VIEWS):
        source = view.inputs[0]
    if not producer(source, "ScatterElements", "ScatterND") or _outputs_that_view(source) < 2:
        return None
    value = ctx.add(node.op_type, *node.inputs, results=[source.dtype], **node.attributes)
    size = ctx.Reshape(ctx.Size(value), [1])
    return ctx.reshape(ctx.Gather(ctx.reshape(value, size), ctx.count(size)), ctx.Shape(value))


def _outputs_that_view(value: ir.Value) -> int:
    views = (user.outputs[0] for user, index in value.uses() if user.op_type in _VIEWS and index == 0)
    return value.is_graph_output() + sum(map(_outputs_that_view, views))


def _flat_targets(ctx: RewriteContext, data: ir.Value, indices: ir.Value) -> ir.Value:
    depth = ctx.fixed_size(indices, -1)
    rows = ctx.constant(0)
    for axis in range(depth):
        position = counted_from_start(ctx, ctx.Gather(indices, [axis], axis=-1), ctx.size(data, axis))
        rows = ctx.Add(ctx.Mul(rows, ctx.size(data, axis)), position)
    width = ctx.constant([1])
    for axis in range(depth, ctx.rank(data)):
        width = ctx.Mul(width, ctx.size(data, axis))
    return ctx.Add(ctx.Mul(rows, width), ctx.count(width))
