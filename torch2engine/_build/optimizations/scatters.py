"""Scatters that reduce whole rows, as a graph network's do along its edges."""

from __future__ import annotations

import math

import onnx_ir as ir

from ..._core.graph.analysis import producer
from ..._core.graph.ops import INT32, Ops
from ..rewrites.form import Replacement, RewriteContext, rewrite
from ..rewrites.scatter import COMBINE, counted_from_start

_REDUCE = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_NEUTRAL = {"add": 0.0, "mul": 1.0, "max": -math.inf, "min": math.inf}
_MOST_SLOTS = 1024


def _slots(ctx: RewriteContext) -> int:
    """For each target, about twice as many as it gets updates on average. So memory stays linear in the updates."""
    pairs = zip(*(ctx.largest_shapes(ctx.operand(index)) for index in (0, 2)), strict=False)
    ratio = max((math.prod(updates) / max(math.prod(data), 1) for data, updates in pairs), default=0)
    return min(round(2 * ratio), _MOST_SLOTS) if ratio > 1 else 1


def _scattered(ctx: RewriteContext, data: ir.Value, targets: ir.Value, updates: ir.Value, axis: int) -> ir.Value:
    """Reduces each row of `updates` into the row of `data` that the vector `targets` names.

    Each target has several slots, which are reduced at the end. In each round of a loop, a slot takes one of the
    updates that wait for it.
    """
    reduction, slots = ctx.attribute("reduction"), _slots(ctx)
    neutral = ctx.constant(_NEUTRAL[reduction], data.dtype)
    size, count, shape = ctx.size(data, axis), ctx.Shape(targets), ctx.Shape(data)
    total, capacity = ctx.Mul(size, slots), ctx.Add(count, 1)  # A scatter cannot be empty, so one update is added.
    spare, tickets = ctx.cast(total, INT32), ctx.cast(ctx.count(capacity), INT32)
    targets = counted_from_start(ctx, targets, size)
    inside = ctx.And(ctx.Greater(targets, -1), ctx.Less(targets, size))
    places = ctx.cast(ctx.Add(ctx.Mul(ctx.Mod(ctx.count(count), slots), size), targets), INT32)
    places = ctx.Where(inside, places, spare)
    # No scatter may have more updates than targets. A slot that gets no update reads the added row, which is neutral.
    blank = ctx.Expand(ctx.cast(count, INT32), ctx.Add(total, capacity))
    is_axis = ctx.Equal(ctx.count(ctx.Shape(shape)), axis)
    pads = ctx.Where(is_axis, ctx.constant(1), ctx.Sub(shape, ctx.Shape(updates)))
    values = ctx.Pad(updates, ctx.Concat(ctx.Mul(pads, 0), pads, axis=0), neutral)

    def step(ops: Ops, result: ir.Value, waiting: ir.Value) -> list[ir.Value]:
        served = ops.ScatterElements(blank, waiting, tickets)
        left = ops.Where(ops.Equal(ops.Gather(served, waiting), tickets), spare, waiting)
        taken = ops.Gather(values, ops.cut(served, 0, 0, total), axis=axis)
        return [ops.any(ops.Less(left, spare)), ops.add(COMBINE[reduction], result, taken), left]

    start = ctx.Expand(neutral, ctx.Where(is_axis, total, shape))
    result, _ = ctx.repeat([start, ctx.Concat(places, spare, axis=0)], step)
    if slots > 1:
        split = ctx.reshape(result, ctx.cut(shape, 0, 0, axis), slots, ctx.cut(shape, 0, axis))
        result = ctx.add(_REDUCE[reduction], split, axes=[axis], keepdims=0)
    return ctx.reshape(ctx.add(COMBINE[reduction], data, result), shape)


def _row_targets(ctx: RewriteContext, indices: ir.Value, rank: int, axis: int) -> ir.Value | None:
    """One index for each row along the axis, where `indices` only repeats those, as in index_add and graph networks."""
    if rank == 1:
        return indices
    source = expand.inputs[0] if (expand := producer(indices, "Expand")) else None
    if source is None or source.shape is None or len(source.shape) != rank:
        return None
    if any(source.shape[other] != 1 for other in range(rank) if other != axis):
        return None
    targets: ir.Value = ctx.Expand(ctx.reshape(source, ctx.size(source, axis)), ctx.size(indices, axis))
    return targets


@rewrite("ScatterElements", name="scatter_of_rows")
def scatter_of_rows(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Settles which update goes first once for each row, and not for each element, and in fewer rounds."""
    data, indices, updates = map(ctx.operand, range(3))
    if ctx.attribute("reduction") not in COMBINE or data.dtype is None or not data.dtype.is_floating_point():
        return None
    axis = ctx.attribute("axis", 0) % ctx.rank(data)
    targets = _row_targets(ctx, indices, ctx.rank(data), axis)
    return None if targets is None else _scattered(ctx, data, targets, updates, axis)
