"""Operators whose result's size depends on the data. TensorRT can cut a buffer to a count that it has computed."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import Source, producer
from ..._core.graph.ops import BOOL, GIVES_POSITIONS, INT32, INT64, Ops
from .form import NotHereError, Replacement, RewriteContext, rewrite

_MOST_COLUMNS = 16
LONG = 8192  # Elements of a mask that are too many to count on one core of the GPU.
_STORED = "t2e.stored"


def placed(
    ops: Ops, values: ir.Value, positions: ir.Value, chosen: ir.Value, is_long: bool = False
) -> tuple[ir.Value, ir.Value]:
    """A vector with each chosen value at its position and zeros behind them, and their count.

    The positions of the chosen ones are 0, 1, ... in some order.
    """
    length = ops.Shape(values)
    targets = ops.Where(chosen, ops.cast(positions, INT32), ops.cast(length, INT32))  # The others land on a spare slot.
    buffer = ops.ScatterElements(ops.full(ops.Add(length, 1), 0, values.dtype), targets, values)
    ops.nodes[-1].metadata_props[GIVES_POSITIONS] = "yes"
    count = ops.tally(ops.in_rows(ops.cast(chosen, INT32))) if is_long else ops.ReduceSum(ops.cast(chosen, INT32))
    return ops.cut(buffer, 0, 0, length), ops.cast(count, INT64)


def _hits_before(ops: Ops, mask: ir.Value, is_long: bool) -> ir.Value:
    """A running count of a mask."""
    ones, length = ops.cast(mask, INT32), ops.Shape(mask)
    if not is_long:
        return ops.CumSum(ones, 0, exclusive=1)
    rows = ops.in_rows(ones)
    earlier = ops.CumSum(ops.ReduceSum(rows, axes=[1]), 0, exclusive=1)
    return ops.cut(ops.Reshape(ops.Add(ops.CumSum(rows, 1, exclusive=1), earlier), [-1]), 0, 0, length)


def hits(ops: Ops, data: ir.Value, rank: int, usual_size: int) -> tuple[ir.Value, ir.Value]:
    """NonZero's result with zeros behind it, a column for each of the data's elements, and the count."""
    mask = ops.cast(data if rank == 1 else ops.reshape(data, ops.Reshape(ops.Size(data), [1])), BOOL)
    places, is_long = ops.cast(ops.count(ops.Shape(mask)), INT32), usual_size > LONG
    flat, count = placed(ops, places, _hits_before(ops, mask, is_long), mask, is_long)
    flat, rows = ops.cast(flat, INT64), []
    for axis in range(rank - 1, 0, -1):
        size = ops.Max(ops.size(data, axis), 1)
        rows.append(ops.Mod(flat, size))
        flat = ops.Div(flat, size)
    return ops.Concat(*(ops.Unsqueeze(row, axes=[0]) for row in (flat, *reversed(rows))), axis=0), count


@rewrite("NonZero", name="repeated_nonzero")
def repeated_nonzero(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Shares one NonZero among the uses of a mask. Exporters write one for each, and each makes the GPU wait."""
    mask = ctx.operand(0)
    if (expand := producer(mask, "Expand")) and (source := expand.inputs[0]) is not None:
        seen = ctx.seen_shapes(source)
        if seen and seen == ctx.seen_shapes(mask):
            changed = ctx.any(ctx.Not(ctx.Equal(ctx.Shape(source), ctx.Shape(mask))))
            ctx.check(ctx.Not(changed), "branch", "was converted for a mask that is not broadcast")
            return ctx.NonZero(source)
    twins = {user for user in mask.consumers() if user.op_type == "NonZero" and user.graph is node.graph}
    first = next(each for each in node.graph or () if each in twins) if len(twins) > 1 else node
    return None if first is node else first.outputs[0]


@rewrite("NonZero", lacking="NonZero", name="nonzero")
def nonzero(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A running count gives each hit its place."""
    data = ctx.operand(0)
    if (rank := ctx.rank(data)) == 0:
        return None
    columns, count = hits(ctx, data, rank, max(map(math.prod, ctx.seen_shapes(data)), default=0))
    return ctx.cut(columns, 1, 0, count)


@rewrite("Compress", name="compress")
def compress(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A Gather at the condition's NonZero."""
    data, axis = ctx.operand(0), ctx.attribute("axis")
    source = ctx.Reshape(data, [-1]) if axis is None else data
    return ctx.Gather(source, ctx.Gather(ctx.NonZero(ctx.operand(1)), 0), axis=axis or 0)


@rewrite("Unique", name="unique")
def unique(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Every item is compared with every other, so their number is bounded by `max_items`."""
    data, axis = ctx.operand(0), ctx.attribute("axis")
    if axis is None:
        items = ctx.Reshape(data, [-1])
        bounded = ctx.bounded(items, max((math.prod(shape) for shape in ctx.largest_shapes(data)), default=0))
        columns = [bounded]
    else:
        if ctx.rank(data) != 2 or (width := ctx.fixed_size(data, 1 - axis % 2)) > _MOST_COLUMNS:
            raise NotHereError
        items = data if axis % 2 == 0 else ctx.Transpose(data, perm=[1, 0])
        bounded = ctx.bounded(items, max((shape[axis] for shape in ctx.largest_shapes(data)), default=0))
        columns = [ctx.Gather(bounded, column, axis=1) for column in range(width)]
    index = ctx.cast(ctx.count(ctx.size(bounded, 0)), INT32)
    rows = ctx.Unsqueeze(index, axes=[1])
    # In these matrices, row j and column i tell how item j stands to item i.
    same, less = ctx.constant(True), ctx.constant(False)
    for column in (ctx.cast(column, INT32) if column.dtype == BOOL else column for column in columns):
        down = ctx.Unsqueeze(column, axes=[1])
        is_less, is_same = ctx.Less(down, column), ctx.Equal(down, column)
        if column.dtype and column.dtype.is_floating_point():  # Each NaN is a value of its own, after all numbers.
            is_earlier = ctx.Or(ctx.Not(ctx.IsNaN(down)), ctx.Less(rows, index))
            is_less = ctx.Or(is_less, ctx.And(ctx.IsNaN(column), is_earlier))
            is_same = ctx.Or(is_same, ctx.Equal(rows, index))
        less, same = ctx.Or(less, ctx.And(same, is_less)), ctx.And(same, is_same)
    first = ctx.ReduceMin(ctx.Where(same, rows, 2**30), axes=[0], keepdims=0)
    is_first = ctx.Equal(first, index)
    before = less if ctx.attribute("sorted", 1) else ctx.Less(rows, first)

    def tally(matrix: ir.Value) -> ir.Value:
        return ctx.ReduceSum(ctx.cast(matrix, INT32), axes=[0], keepdims=0)

    inverse = tally(ctx.And(before, ctx.Unsqueeze(is_first, axes=[1])))
    chosen, count = placed(ctx, index, inverse, is_first)
    chosen = ctx.cut(chosen, 0, 0, count)
    values = ctx.Gather(items, chosen) if axis is None else ctx.Gather(data, chosen, axis=axis)
    return [values, *(ctx.cast(part, INT64) for part in (chosen, inverse, ctx.Gather(tally(same), chosen)))]


@rewrite("ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean", lacking="NonZero", name="stored_reduction")
def stored_reduction(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Keeps a reduction over a data-dependent size from fusing with the gathers before it, which can take 0.2 s."""
    data, result = ctx.operand(0), node.outputs[0]
    if _STORED in node.metadata_props or data.dtype is None or not data.dtype.is_floating_point():
        return None
    if not ctx.is_sized_by_data(data) or {math.prod(shape) for shape in ctx.seen_shapes(result)} != {1}:
        return None
    reduced = ctx.add(node.op_type, ctx.apart(data), *node.inputs[1:], results=[data.dtype], **node.attributes)
    ctx.nodes[-1].metadata_props[_STORED] = "yes"
    return ctx.apart(reduced)


@rewrite("Gather", name="rotation_as_slices")
def rotation_as_slices(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A roll along an axis of fixed length is two slices, which need no table of indices."""
    data, indices, axis = ctx.operand(0), ctx.known(ctx.operand(1)), ctx.attribute("axis", 0)
    length = ctx.static_size(data, axis)
    if ctx.source(data) != Source.DATA or length is None or indices.shape != (length,) or length < 2 or indices[0] < 1:
        return None
    if (indices != (np.arange(length) + (start := int(indices[0]))) % length).any():
        return None
    return ctx.Concat(ctx.cut(data, axis, start), ctx.cut(data, axis, 0, start), axis=axis)
