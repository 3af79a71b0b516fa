"""A padded buffer with its row count, and the slice to the real size that represents both in the graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ...rewrites.form import NotHereError, RewriteContext
from .counts import Count, Size

_KEY = "t2e.rows"
_MOST_PADDING = 1 << 24  # Elements. Working on more takes longer than waiting for the count.

Sizes = Sequence[int | None]


@dataclass(frozen=True)
class Rows:
    """Along `axis`, the buffer has `length` real rows, and then padding of any value.

    `shape` has None there, and for each other size that is not fixed.
    """

    buffer: ir.Value
    axis: int
    count: Count
    length: ir.Value
    shape: Sizes

    def are_real(self, ctx: RewriteContext) -> ir.Value:
        return ctx.along(ctx.Less(numbers(ctx, self.count.capacity(ctx)), self.length), self.axis, len(self.shape))

    def filled(self, ctx: RewriteContext, padding: float) -> ir.Value:
        """The buffer, with this value as its padding."""
        if self.buffer.dtype == ir.DataType.BOOL and not padding:
            return ctx.And(self.are_real(ctx), self.buffer)
        return ctx.Where(self.are_real(ctx), self.buffer, padding)

    def size(self, ctx: RewriteContext, axis: int) -> Size:
        """The size of the buffer itself, padding included."""
        known = self.count.capacity(ctx) if axis == self.axis else self.shape[axis]
        return ctx.size(self.buffer, axis) if known is None else known


def numbers(ctx: RewriteContext, length: Size) -> ir.Value:
    return ctx.Range(0, ctx.constant(length), 1) if isinstance(length, int) else ctx.count(length)


def rows_of(value: ir.Value | None) -> Rows | None:
    return None if value is None else value.meta.get(_KEY)


def buffer_of(value: ir.Value | None) -> ir.Value | None:
    return rows.buffer if (rows := rows_of(value)) else value


def shape_of(ctx: RewriteContext, value: ir.Value) -> Sizes:
    return rows.shape if (rows := rows_of(value)) else [ctx.static_size(value, n) for n in range(ctx.rank(value))]


def cut_to_size(ctx: RewriteContext, replaced: ir.Value, rows: Rows) -> ir.Value:
    """Slices the buffer to its real rows, to replace a value. The slice is dropped if all readers use the buffer."""
    seen = ctx.seen_shapes(replaced)
    if not seen or not rows.count.is_never_negative:
        raise NotHereError
    fullest = max(seen, key=lambda shape: shape[rows.axis])
    row = math.prod(size for axis, size in enumerate(fullest) if axis != rows.axis)
    if (rows.count.usual - fullest[rows.axis]) * row > _MOST_PADDING:
        raise NotHereError
    if replaced.is_graph_output() and any(rows.shape):  # Through a Slice, ONNX would lose the sizes that are fixed.
        cut = ctx.Gather(
            rows.buffer, ctx.cut(numbers(ctx, rows.count.capacity(ctx)), 0, 0, rows.length), axis=rows.axis
        )
    else:
        cut = ctx.cut(rows.buffer, rows.axis, 0, rows.length)
    cut.meta[_KEY] = rows
    return cut
