"""Operators that pick, join, rank or reduce rows, and so have to tell them from padding."""

from __future__ import annotations

import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ...._core.graph.ops import INT64
from ...rewrites.form import NotHereError, Replacement, RewriteContext
from ...rewrites.selection import hits
from ...rewrites.top_k import LARGEST_K
from .buffers import Rows, buffer_of, cut_to_size, numbers, rows_of, shape_of
from .counts import Count
from .sizes import at_most, entries_of

_LONGEST = 1 << 15


def _lengthened(ctx: RewriteContext, value: ir.Value, axis: int, rank: int, rows: int, padding: float = 0) -> ir.Value:
    pads = [0] * rank + [rows * (each == axis) for each in range(rank)]
    return ctx.Pad(value, pads, ctx.constant(padding, value.dtype))


def _gathered(ctx: RewriteContext, data: ir.Value, indices: Rows, axis: int) -> Rows:
    """Gathers with padded indices. Padding reads row 0, so a row is added where the data may be empty."""
    source, shape = rows_of(data), shape_of(ctx, data)
    table, places = source.buffer if source else data, indices.filled(ctx, 0)
    capacity = source.size(ctx, axis) if source else shape[axis]
    may_be_empty = not isinstance(capacity, int) or capacity == 0
    if source or may_be_empty:
        length = ctx.cast(ctx.scalar(source.length if source else ctx.size(data, axis)), places.dtype)
        places = ctx.Where(ctx.Less(places, 0), ctx.Add(places, length), places)
    result = ctx.Gather(_lengthened(ctx, table, axis, len(shape), 1) if may_be_empty else table, places, axis=axis)
    sizes = [*shape[:axis], *indices.shape, *shape[axis + 1 :]]
    return replace(indices, buffer=result, axis=axis + indices.axis, shape=sizes)


def gather(node: ir.Node, ctx: RewriteContext) -> Replacement:
    data, indices, source = ctx.operand(0), rows_of(ctx.operand(1)), rows_of(ctx.operand(0))
    axis = ctx.attribute("axis", 0) % len(shape_of(ctx, data))
    if indices is None or (source and source.axis != axis):
        return None
    return cut_to_size(ctx, node.outputs[0], _gathered(ctx, data, indices, axis))


def gather_nd(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """How exporters write `data[mask]`."""
    data, indices, source = ctx.operand(0), rows_of(ctx.operand(1)), rows_of(ctx.operand(0))
    if indices is None or ctx.attribute("batch_dims") or (depth := indices.shape[-1]) is None:
        return None
    shape = shape_of(ctx, data)
    if depth == 1 and not (source and source.axis):
        flat = replace(indices, buffer=ctx.Squeeze(indices.buffer, axes=[-1]), shape=indices.shape[:-1])
        return cut_to_size(ctx, node.outputs[0], _gathered(ctx, data, flat, 0))
    if source or not all(shape[:depth]):
        return None
    result = ctx.GatherND(data, indices.filled(ctx, 0))
    return cut_to_size(
        ctx, node.outputs[0], replace(indices, buffer=result, shape=[*indices.shape[:-1], *shape[depth:]])
    )


def cut(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A Slice of the leading rows, or of one of the parts that were concatenated."""
    if (rows := rows_of(ctx.operand(0))) is None:
        return None
    given = [entries_of(ctx, ctx.operand(n)) if ctx.operand(n) else [usual] for n, usual in enumerate((0, 0, 0, 1), 1)]
    (start, *more), (end, *_), (axis, *_), (step, *_) = given
    if more or step != 1 or axis not in (rows.axis, rows.axis - len(rows.shape)):
        return None
    if isinstance(start, ir.Value) or isinstance(end, ir.Value):
        return None
    if start == 0 and isinstance(end, int) and (end <= _LONGEST or rows.count.has_fixed_capacity):
        count = at_most(rows.count, end)
    elif all(each.is_never_negative for each in (Count.of(start), Count.of(end) - start, rows.count - end)):
        count = Count.of(end) - start
    else:
        return None
    if not (count.terms and count.has_fixed_capacity) and count != rows.count:
        return None
    buffer = rows.buffer
    if count != rows.count:
        if not rows.count.has_fixed_capacity:
            buffer = _lengthened(ctx, buffer, rows.axis, len(rows.shape), count.usual)
        places = numbers(ctx, count.usual)
        buffer = ctx.Gather(buffer, ctx.Add(places, Count.of(start).value(ctx)) if start else places, axis=rows.axis)
    length = rows.length if count == rows.count else count.value(ctx)
    return cut_to_size(ctx, node.outputs[0], replace(rows, buffer=buffer, count=count, length=length))


def join(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A Concat of buffers. Padding between the parts moves to the end."""
    parts = [rows_of(value) for value in node.inputs]
    if (first := next(filter(None, parts), None)) is None:
        return None
    axis = ctx.attribute("axis") % len(first.shape)
    count, masks = Count.of(0), []
    for value, rows in zip(filter(None, node.inputs), parts, strict=True):
        size = shape_of(ctx, value)[axis]
        if rows.axis != axis if rows else size is None:
            return None
        count += rows.count if rows else size or 0
        masks.append(
            ctx.Less(numbers(ctx, rows.count.capacity(ctx)), rows.length) if rows else np.ones(size or 0, bool)
        )
    buffer = ctx.Concat(*map(buffer_of, node.inputs), axis=axis)
    if any(parts[:-1]):
        places = ctx.Gather(hits(ctx, ctx.Concat(*masks, axis=0), 1, count.usual)[0], 0)
        buffer = ctx.Gather(buffer, ctx.reshape(places, count.capacity(ctx)), axis=axis)
    return cut_to_size(ctx, node.outputs[0], Rows(buffer, axis, count, count.value(ctx), first.shape))


def _extreme(dtype: ir.DataType | None, largest: bool) -> float:
    if dtype is None or dtype == ir.DataType.BOOL:
        raise NotHereError
    if dtype.is_floating_point():
        return math.inf if largest else -math.inf
    return np.iinfo(dtype.numpy()).max if largest else np.iinfo(dtype.numpy()).min


def reduce(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A reduction over the rows. Padding is set to the reduction's identity value."""
    if (rows := rows_of(ctx.operand(0))) is None or ctx.attribute("noop_with_empty_axes"):
        return None
    axes = ctx.attribute("axes", ()) if ctx.operand(1) is None else ctx.known(ctx.operand(1)).tolist()
    if axes and rows.axis not in [axis % len(rows.shape) for axis in axes]:
        return None
    padding = 0 if node.op_type == "ReduceSum" else _extreme(rows.buffer.dtype, node.op_type == "ReduceMin")
    whole = ctx.apart(rows.filled(ctx, padding))
    return ctx.apart(ctx.add(node.op_type, whole, *node.inputs[1:], results=[whole.dtype], **node.attributes))


def top_k(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Padding ranks last, behind even an infinite score."""
    rows, dtype = rows_of(ctx.operand(0)), ctx.operand(0).dtype
    if rows is None or ctx.attribute("axis", -1) % len(rows.shape) != rows.axis or not dtype.is_floating_point():
        return None
    (count,) = entries_of(ctx, ctx.operand(1))
    if (
        not isinstance(count, Count)
        or not count.has_fixed_capacity
        or count.usual > LARGEST_K
        or rows.count.usual > _LONGEST
    ):
        return None
    largest, values = ctx.attribute("largest", 1), rows.buffer
    worst, limit = _extreme(dtype, not largest), float(ml_dtypes.finfo(dtype.numpy()).max)
    keys = replace(rows, buffer=ctx.Max(values, -limit) if largest else ctx.Min(values, limit)).filled(ctx, worst)
    if not rows.count.has_fixed_capacity or rows.count.usual < count.usual:
        keys, values = (
            _lengthened(ctx, each, rows.axis, len(rows.shape), count.usual, worst) for each in (keys, values)
        )
    places = ctx.TopK(keys, [count.usual], axis=rows.axis, largest=largest, results=[dtype, INT64])[1]
    best = replace(rows, count=count, length=count.value(ctx))
    results = (ctx.GatherElements(values, places, axis=rows.axis), places)
    return [cut_to_size(ctx, old, replace(best, buffer=new)) for old, new in zip(node.outputs, results, strict=True)]
