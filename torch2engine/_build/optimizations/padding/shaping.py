"""Operators that are given a shape with a count in it. They get the buffer's capacity instead."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...._core.graph.analysis import Source
from ...._core.graph.ops import INT64
from ...rewrites.form import NotHereError, Replacement, RewriteContext
from .buffers import Rows, cut_to_size, numbers, rows_of, shape_of
from .counts import Count, Found
from .sizes import Entry, entries_of

_ZERO = ir.tensor(np.zeros(1, np.float32))


def _only_count(entries: Sequence[Entry]) -> tuple[int, Count]:
    found = [(axis, entry) for axis, entry in enumerate(entries) if isinstance(entry, Count)]
    if len(found) != 1:
        raise NotHereError
    return found[0]


def _with_capacity(ctx: RewriteContext, entries: Sequence[Entry]) -> list[Any]:
    return [entry.capacity(ctx) if isinstance(entry, Count) else entry for entry in entries]


def _fixed(entries: Sequence[Entry]) -> list[int | None]:
    return [entry if isinstance(entry, int) and entry >= 0 else None for entry in entries]


def _asked(ctx: RewriteContext, value: ir.Value) -> list[Entry]:
    if ctx.source(value) != Source.DATA_DEPENDENT_SHAPES:
        raise NotHereError
    return entries_of(ctx, value)


def reshape(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Where rows are the outermost axis, the real ones come first in memory, before and after."""
    rows = rows_of(ctx.operand(0))
    if rows is None or any(size != 1 for size in rows.shape[: rows.axis]):
        return None
    entries = entries_of(ctx, ctx.operand(1))
    axis = next((axis for axis, entry in enumerate(entries) if entry != 1), len(entries))
    if 0 in entries or axis == len(entries) or any(isinstance(entry, Count) for entry in entries[axis + 1 :]):
        return None
    shape, before = _fixed(entries), rows.shape[rows.axis + 1 :]
    old, new = (math.prod(size for size in sizes if size is not None) for sizes in (before, shape[axis + 1 :]))
    buffer = ctx.Reshape(rows.buffer, ctx.vector(*_with_capacity(ctx, entries)))
    if entries[axis] == rows.count:
        count = rows.count
        if -1 in entries and None not in before and shape.count(None) == 2:
            shape[entries.index(-1)] = old // new
    elif None in shape[axis + 1 :] or old == 0 or old % new:
        return None
    elif None not in before and entries[axis] in (-1, rows.count * (old // new)):
        count = rows.count * (old // new)
    elif entries[axis] == -1:
        capacity, seen = ctx.size(buffer, axis), max(ctx.seen_shapes(ctx.operand(0)), key=math.prod, default=())
        factor = ctx.Div(capacity, ctx.Max(ctx.size(rows.buffer, rows.axis), 1))
        usual = rows.count.usual * math.prod(seen[rows.axis + 1 :]) // new
        count = Count.of(Found(ctx.Mul(rows.length, factor), capacity, usual))
    else:
        return None
    length = rows.length if count == rows.count else count.value(ctx)
    return cut_to_size(ctx, node.outputs[0], Rows(buffer, axis, count, length, shape))


def fill(node: ir.Node, ctx: RewriteContext) -> Replacement:
    entries = _asked(ctx, ctx.operand(0))
    axis, count = _only_count(entries)
    buffer = ctx.add("ConstantOfShape", ctx.vector(*_with_capacity(ctx, entries)), value=ctx.attribute("value", _ZERO))
    return cut_to_size(ctx, node.outputs[0], Rows(buffer, axis, count, count.value(ctx), _fixed(entries)))


def expand(node: ir.Node, ctx: RewriteContext) -> Replacement:
    data, rows = ctx.operand(0), rows_of(ctx.operand(0))
    asked = entries_of(ctx, ctx.operand(1)) if rows else _asked(ctx, ctx.operand(1))
    own: list[Any] = [rows.count if rows and n == rows.axis else size for n, size in enumerate(shape_of(ctx, data))]
    rank = max(len(own), len(asked))
    sizes: list[Any] = []
    for mine, wanted in zip([1] * (rank - len(own)) + own, [1] * (rank - len(asked)) + asked, strict=True):
        if 1 not in (mine, wanted) and mine != wanted and Count in (type(mine), type(wanted)):
            return None
        sizes.append(mine if wanted == 1 else wanted if mine in (1, wanted) else None)
    axis, count = _only_count(sizes)
    buffer = ctx.Expand(rows.buffer if rows else data, ctx.vector(*_with_capacity(ctx, asked)))
    length = rows.length if rows else count.value(ctx)
    return cut_to_size(ctx, node.outputs[0], Rows(buffer, axis, count, length, _fixed(sizes)))


def count_up(node: ir.Node, ctx: RewriteContext) -> Replacement:
    _, count = _only_count(_asked(ctx, ctx.operand(1)))
    if node.outputs[0].dtype != INT64 or [ctx.known(ctx.operand(n)).item() for n in (0, 2)] != [0, 1]:
        return None
    return cut_to_size(
        ctx, node.outputs[0], Rows(numbers(ctx, count.capacity(ctx)), 0, count, count.value(ctx), [None])
    )
