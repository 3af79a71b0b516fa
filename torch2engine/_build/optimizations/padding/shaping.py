"""Operators that are given a shape with a count in it. They get the buffer's room instead."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...._core.graph.analysis import Source
from ...._core.graph.ops import INT64
from ...rewrites.form import NotHereError, Replacement, Site
from .buffers import Rows, cut_to_size, numbers, rows_of, shape_of
from .counts import Count, Found
from .sizes import Entry, entries_of

_ZERO = ir.tensor(np.zeros(1, np.float32))


def _only_count(entries: Sequence[Entry]) -> tuple[int, Count]:
    found = [(axis, entry) for axis, entry in enumerate(entries) if isinstance(entry, Count)]
    if len(found) != 1:
        raise NotHereError
    return found[0]


def _with_room(site: Site, entries: Sequence[Entry]) -> list[Any]:
    return [entry.room(site) if isinstance(entry, Count) else entry for entry in entries]


def _fixed(entries: Sequence[Entry]) -> list[int | None]:
    return [entry if isinstance(entry, int) and entry >= 0 else None for entry in entries]


def _asked(site: Site, value: ir.Value) -> list[Entry]:
    if site.source(value) != Source.DATA_DEPENDENT_SHAPES:
        raise NotHereError
    return entries_of(site, value)


def reshape(node: ir.Node, site: Site) -> Replacement:
    """Where rows are the outermost axis, the real ones come first in memory, before and after."""
    rows = rows_of(site.operand(0))
    if rows is None or any(size != 1 for size in rows.shape[: rows.axis]):
        return None
    entries = entries_of(site, site.operand(1))
    axis = next((axis for axis, entry in enumerate(entries) if entry != 1), len(entries))
    if 0 in entries or axis == len(entries) or any(isinstance(entry, Count) for entry in entries[axis + 1 :]):
        return None
    shape, before = _fixed(entries), rows.shape[rows.axis + 1 :]
    old, new = (math.prod(size for size in sizes if size is not None) for sizes in (before, shape[axis + 1 :]))
    buffer = site.Reshape(rows.buffer, site.vector(*_with_room(site, entries)))
    if entries[axis] == rows.count:
        count = rows.count
        if -1 in entries and None not in before and shape.count(None) == 2:
            shape[entries.index(-1)] = old // new
    elif None in shape[axis + 1 :] or old == 0 or old % new:
        return None
    elif None not in before and entries[axis] in (-1, rows.count * (old // new)):
        count = rows.count * (old // new)
    elif entries[axis] == -1:
        room, seen = site.size(buffer, axis), max(site.seen_shapes(site.operand(0)), key=math.prod, default=())
        factor = site.Div(room, site.Max(site.size(rows.buffer, rows.axis), 1))
        usual = rows.count.usual * math.prod(seen[rows.axis + 1 :]) // new
        count = Count.of(Found(site.Mul(rows.length, factor), room, usual))
    else:
        return None
    length = rows.length if count == rows.count else count.value(site)
    return cut_to_size(site, node.outputs[0], Rows(buffer, axis, count, length, shape))


def fill(node: ir.Node, site: Site) -> Replacement:
    entries = _asked(site, site.operand(0))
    axis, count = _only_count(entries)
    buffer = site.add("ConstantOfShape", site.vector(*_with_room(site, entries)), value=site.attribute("value", _ZERO))
    return cut_to_size(site, node.outputs[0], Rows(buffer, axis, count, count.value(site), _fixed(entries)))


def expand(node: ir.Node, site: Site) -> Replacement:
    data, rows = site.operand(0), rows_of(site.operand(0))
    asked = entries_of(site, site.operand(1)) if rows else _asked(site, site.operand(1))
    own: list[Any] = [rows.count if rows and n == rows.axis else size for n, size in enumerate(shape_of(site, data))]
    rank = max(len(own), len(asked))
    sizes: list[Any] = []
    for mine, wanted in zip([1] * (rank - len(own)) + own, [1] * (rank - len(asked)) + asked, strict=True):
        if 1 not in (mine, wanted) and mine != wanted and Count in (type(mine), type(wanted)):
            return None
        sizes.append(mine if wanted == 1 else wanted if mine in (1, wanted) else None)
    axis, count = _only_count(sizes)
    buffer = site.Expand(rows.buffer if rows else data, site.vector(*_with_room(site, asked)))
    length = rows.length if rows else count.value(site)
    return cut_to_size(site, node.outputs[0], Rows(buffer, axis, count, length, _fixed(sizes)))


def count_up(node: ir.Node, site: Site) -> Replacement:
    _, count = _only_count(_asked(site, site.operand(1)))
    if node.outputs[0].dtype != INT64 or [site.known(site.operand(n)).item() for n in (0, 2)] != [0, 1]:
        return None
    return cut_to_size(
        site, node.outputs[0], Rows(numbers(site, count.room(site)), 0, count, count.value(site), [None])
    )
