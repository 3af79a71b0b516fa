"""The operators that find rows."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...._core.graph.analysis import static_shape
from ...rewrites.form import NotHereError, Replacement, RewriteContext
from ...rewrites.selection import hits
from ...rewrites.suppression import all_candidates, kept_boxes
from .buffers import Rows, cut_to_size, numbers, rows_of
from .counts import Count, Found, Size

_LONGEST_MASK = 1 << 20
_MOST_PAIRED = 8192  # With a larger capacity, it is quicker to wait for the number of candidates.
_ALIGNMENT = 64


def _capacity(ctx: RewriteContext, value: ir.Value, buffer: ir.Value) -> tuple[Size, int]:
    """The number of a buffer's elements, and what it comes to at the largest inputs."""
    if (rows := rows_of(value)) is not None:
        others = [size for axis, size in enumerate(rows.shape) if axis != rows.axis]
        if None in others:
            raise NotHereError
        count = rows.count * math.prod(size or 0 for size in others)
        return count.capacity(ctx), count.usual
    if (shape := static_shape(value)) is not None:
        return math.prod(shape), math.prod(shape)
    return ctx.Reshape(ctx.Size(buffer), [1]), max(map(math.prod, ctx.largest_shapes(value)), default=0)


def _of_fixed_shape(ctx: RewriteContext, buffer: ir.Value, *sizes: Size) -> ir.Value:
    """Tells later passes the shape, where it is fixed."""
    return ctx.reshape(buffer, *sizes) if all(isinstance(size, int) for size in sizes) else buffer


def nonzero(node: ir.Node, ctx: RewriteContext) -> Replacement:
    data, rows = ctx.operand(0), rows_of(ctx.operand(0))
    buffer, rank = rows.filled(ctx, 0) if rows else data, ctx.rank(data)
    capacity, usual = _capacity(ctx, data, buffer)
    if rank == 0 or not 0 < usual <= _LONGEST_MASK:
        return None
    columns, length = hits(ctx, buffer, rank, usual)
    found = Rows(
        _of_fixed_shape(ctx, columns, rank, capacity), 1, Count.of(Found(length, capacity, usual)), length, (rank, None)
    )
    return cut_to_size(ctx, node.outputs[0], found)


def suppression(node: ir.Node, ctx: RewriteContext) -> Replacement:
    boxes, scores = rows_of(ctx.operand(0)), rows_of(ctx.operand(1))
    usual = max(map(math.prod, ctx.largest_shapes(ctx.operand(1))), default=0) if scores is None else scores.count.usual
    capacity: Size
    if boxes and scores and _are_few(ctx, boxes, scores):
        capacity = scores.count.capacity(ctx)
        last = capacity - 1 if isinstance(capacity, int) else ctx.Sub(capacity, 1)
        capacity = (
            capacity + -capacity % _ALIGNMENT if isinstance(capacity, int) else capacity
        )  # Aligned rows are read faster.
        places = numbers(ctx, capacity)
        real = ctx.Less(places, scores.length)
        kept, length = kept_boxes(ctx, boxes.buffer, scores.buffer, ctx.Min(places, last), real)
    else:
        candidates = all_candidates(ctx)
        kept, length = kept_boxes(ctx, ctx.operand(0), ctx.operand(1), candidates)
        capacity = ctx.Shape(candidates)
    count = Count.of(Found(length, capacity, capacity if isinstance(capacity, int) else usual))
    found = Rows(_of_fixed_shape(ctx, kept, capacity, 3), 0, count, length, (None, 3))
    return cut_to_size(ctx, node.outputs[0], found)


def _are_few(ctx: RewriteContext, boxes: Rows, scores: Rows) -> bool:
    one_list = (boxes.axis, scores.axis, *scores.shape[:2]) == (1, 2, 1, 1) and ctx.operand(4) is None
    return (
        one_list
        and boxes.count == scores.count
        and scores.count.usual <= min(_MOST_PAIRED, ctx.limits.max_items or math.inf)
    )
