"""Scatters that reduce whole rows, as a graph network's do along its edges."""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from ..._core.graph.analysis import constant, producer, static_shape
from ..._core.graph.graph import operands
from ..._core.graph.ops import INT32, INT64, Ops
from ..rewrites.form import Replacement, RewriteContext, rewrite
from ..rewrites.scatter import COMBINE, counted_from_start
from ..rewrites.selection import LONG

_REDUCE = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_NEUTRAL = {"add": 0.0, "mul": 1.0, "max": -math.inf, "min": math.inf}
_FEW_SLOTS, _MOST_SLOTS = 24, 1024


def _slots(ctx: RewriteContext) -> int:
    """For each target, about twice as many as it gets updates on average. So memory stays linear in the updates."""
    pairs = zip(*(ctx.largest_shapes(ctx.operand(index)) for index in (0, 2)), strict=False)
    ratio = max((math.prod(updates) / max(math.prod(data), 1) for data, updates in pairs), default=0)
    return min(round(2 * ratio), _MOST_SLOTS) if ratio > 1 else 1


def _scattered(
    ctx: RewriteContext, data: ir.Value, targets: ir.Value, updates: ir.Value, axis: int, used: ir.Value | None
) -> ir.Value:
    """Reduces each row of `updates` into the row of `data` that the vector `targets` names, or only `used` rows.

    Each target has several slots, which are reduced at the end. In each round of a loop, a slot takes one of the
    updates that wait for it.
    """
    reduction, slots = ctx.attribute("reduction"), _slots(ctx)
    neutral = ctx.constant(_NEUTRAL[reduction], data.dtype)
    size, count, shape = ctx.size(data, axis), ctx.Shape(targets), ctx.Shape(data)
    total, capacity = ctx.Mul(size, slots), ctx.Add(count, 1)  # A scatter cannot be empty, so one update is added.
    spare, tickets = ctx.cast(total, INT32), ctx.cast(ctx.Add(ctx.count(capacity), 1), INT32)
    is_used = ctx.Less(ctx.count(count), count if used is None else used)
    targets = counted_from_start(ctx, ctx.Where(is_used, targets, 0), size)
    inside = ctx.And(is_used, ctx.And(ctx.Greater(targets, -1), ctx.Less(targets, size)))
    places = ctx.cast(ctx.Add(ctx.Mul(ctx.Mod(ctx.count(count), slots), size), targets), INT32)
    places = ctx.Where(inside, places, spare)
    # No scatter may have more updates than targets. A slot that gets no update reads row 0, which is neutral.
    blank = ctx.full(ctx.Add(total, capacity), 0, INT32)
    is_axis = ctx.Equal(ctx.count(ctx.Shape(shape)), axis)
    spare_columns = ctx.Sub(shape, ctx.Shape(updates))
    values = ctx.Pad(
        updates,
        ctx.Concat(ctx.cast(is_axis, INT64), ctx.Where(is_axis, ctx.constant(0), spare_columns), axis=0),
        neutral,
    )

    # These spread the search for a waiting update over the GPU. TensorRT cannot build their pad inside the loop.
    is_long = any(shape[axis] > LONG for shape in ctx.largest_shapes(ctx.operand(2)))
    rows = ctx.in_rows(ctx.cast(ctx.count(capacity), INT32)) if is_long else None

    def step(ops: Ops, result: ir.Value, waiting: ir.Value) -> list[ir.Value]:
        served = ops.ScatterElements(blank, waiting, tickets)
        left = ops.Where(ops.Equal(ops.Gather(served, waiting), tickets), spare, waiting)
        taken = ops.Gather(values, ops.cut(served, 0, 0, total), axis=axis)
        more = ops.any(ops.tally(ops.Less(ops.Gather(left, rows), spare)) if is_long else ops.Less(left, spare))
        return [more, ops.add(COMBINE[reduction], result, taken), left]

    start = ctx.Expand(neutral, ctx.Where(is_axis, total, shape))
    result, _ = ctx.repeat([start, ctx.Concat(places, spare, axis=0)], step)
    if 1 < slots <= _FEW_SLOTS:  # TensorRT's kernel for a reduction over an outer axis is slower.
        parts = (ctx.cut(result, axis, ctx.Mul(size, slot), ctx.Mul(size, slot + 1)) for slot in range(slots))
        result = functools.reduce(functools.partial(ctx.add, COMBINE[reduction]), parts)
    elif slots > 1:
        split = ctx.reshape(result, ctx.cut(shape, 0, 0, axis), slots, ctx.cut(shape, 0, axis))
        result = ctx.add(_REDUCE[reduction], split, axes=[axis], keepdims=0)
    return ctx.reshape(ctx.add(COMBINE[reduction], data, result), shape)


def _before_cut(value: ir.Value, axis: int) -> tuple[ir.Value, ir.Value | None]:
    """The buffer and the number of its real rows, where `padded_rows` has cut a value to size. Else the value.

    The buffer's shape must be fixed. With a varying one, TensorRT-RTX 1.6 is wrong at some sizes.
    """
    given = operands(cut) if (cut := producer(value, "Slice")) else []
    known = [None if (array := constant(each)) is None else array.tolist() for each in given[1:]]
    is_cut = known == [[0], None, [axis]] and str(given[2].name).startswith("t2e.")
    return (given[0], given[2]) if is_cut and static_shape(given[0]) is not None else (value, None)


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
    indices, used = _before_cut(indices, axis)
    targets = _row_targets(ctx, indices, ctx.rank(data), axis)
    return None if targets is None else _scattered(ctx, data, targets, _before_cut(updates, axis)[0], axis, used)
