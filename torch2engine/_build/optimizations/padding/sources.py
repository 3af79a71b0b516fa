"""The operators that find rows."""

from __future__ import annotations

import math

import onnx_ir as ir

from ...._core.graph.analysis import static_shape
from ...rewrites.form import NotHereError, Replacement, Site
from ...rewrites.selection import hits
from ...rewrites.suppression import all_candidates, kept_boxes
from .buffers import Rows, cut_to_size, numbers, rows_of
from .counts import Count, Found, Size

_LONGEST_MASK = 1 << 20
_MOST_PAIRED = 8192  # With room for more candidates, it is quicker to wait for their count.
_ALIGNMENT = 64


def _room(site: Site, value: ir.Value, buffer: ir.Value) -> tuple[Size, int]:
    """The number of a buffer's elements, and what it comes to at the largest inputs."""
    if (rows := rows_of(value)) is not None:
        others = [size for axis, size in enumerate(rows.shape) if axis != rows.axis]
        if None in others:
            raise NotHereError
        count = rows.count * math.prod(size or 0 for size in others)
        return count.room(site), count.usual
    if (shape := static_shape(value)) is not None:
        return math.prod(shape), math.prod(shape)
    return site.Reshape(site.Size(buffer), [1]), max(map(math.prod, site.largest_shapes(value)), default=0)


def _of_fixed_shape(site: Site, buffer: ir.Value, *sizes: Size) -> ir.Value:
    """Tells later passes the shape, where it is fixed."""
    return site.reshape(buffer, *sizes) if all(isinstance(size, int) for size in sizes) else buffer


def nonzero(node: ir.Node, site: Site) -> Replacement:
    data, rows = site.operand(0), rows_of(site.operand(0))
    buffer, rank = rows.filled(site, 0) if rows else data, site.rank(data)
    room, usual = _room(site, data, buffer)
    if rank == 0 or not 0 < usual <= _LONGEST_MASK:
        return None
    columns, length = hits(site, buffer, rank, usual)
    found = Rows(
        _of_fixed_shape(site, columns, rank, room), 1, Count.of(Found(length, room, usual)), length, (rank, None)
    )
    return cut_to_size(site, node.outputs[0], found)


def suppression(node: ir.Node, site: Site) -> Replacement:
    boxes, scores = rows_of(site.operand(0)), rows_of(site.operand(1))
    usual = (
        max(map(math.prod, site.largest_shapes(site.operand(1))), default=0) if scores is None else scores.count.usual
    )
    room: Size
    if boxes and scores and _are_few(site, boxes, scores):
        room = scores.count.room(site)
        last = room - 1 if isinstance(room, int) else site.Sub(room, 1)
        room = room + -room % _ALIGNMENT if isinstance(room, int) else room  # Aligned rows are read faster.
        places = numbers(site, room)
        real = site.Less(places, scores.length)
        kept, length = kept_boxes(site, boxes.buffer, scores.buffer, site.Min(places, last), real)
    else:
        candidates = all_candidates(site)
        kept, length = kept_boxes(site, site.operand(0), site.operand(1), candidates)
        room = site.Shape(candidates)
    count = Count.of(Found(length, room, room if isinstance(room, int) else usual))
    found = Rows(_of_fixed_shape(site, kept, room, 3), 0, count, length, (None, 3))
    return cut_to_size(site, node.outputs[0], found)


def _are_few(site: Site, boxes: Rows, scores: Rows) -> bool:
    one_list = (boxes.axis, scores.axis, *scores.shape[:2]) == (1, 2, 1, 1) and site.operand(4) is None
    return (
        one_list
        and boxes.count == scores.count
        and scores.count.usual <= min(_MOST_PAIRED, site.limits.max_items or math.inf)
    )
