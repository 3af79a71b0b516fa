"""Operators whose result's size depends on the data. TensorRT can cut a buffer to a count that it has computed."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .._graph.analysis import producer
from .._graph.ops import BOOL, FLOAT, INT32, INT64, Ops
from .form import NotHereError, Replacement, Site, rewrite

_MOST_COLUMNS = 16


def placed(ops: Ops, values: ir.Value, positions: ir.Value, chosen: ir.Value) -> ir.Value:
    """A vector with each chosen value at its position. The positions of the chosen ones are 0, 1, ... in some order."""
    length = ops.Shape(values)
    targets = ops.Where(chosen, ops.cast(positions, INT32), ops.cast(length, INT32))  # The others land on a spare slot.
    buffer = ops.ScatterElements(ops.full(ops.Add(length, 1), 0, values.dtype), targets, values)
    return ops.cut(buffer, 0, 0, ops.cast(ops.ReduceSum(ops.cast(chosen, INT32)), INT64))


@rewrite("NonZero")
def repeated_nonzero(node: ir.Node, site: Site) -> Replacement:
    """Each NonZero makes the GPU wait for the host, and exporters write one for every use of a mask."""
    mask = site.operand(0)
    if (expand := producer(mask, "Expand")) and (source := expand.inputs[0]) is not None:
        seen = site.seen_shapes(source)
        if seen and seen == site.seen_shapes(mask):
            changed = site.any(site.Not(site.Equal(site.Shape(source), site.Shape(mask))))
            site.check(site.Not(changed), "branch", "was converted for a mask that is not broadcast")
            return site.NonZero(source)
    twins = {user for user in mask.consumers() if user.op_type == "NonZero" and user.graph is node.graph}
    first = next(each for each in node.graph or () if each in twins) if len(twins) > 1 else node
    return None if first is node else first.outputs[0]


@rewrite("NonZero", lacking="NonZero")
def nonzero(node: ir.Node, site: Site) -> Replacement:
    """A running count gives each hit its place."""
    data = site.operand(0)
    rank = site.rank(data)
    if rank == 0:
        return None
    mask = site.cast(data if rank == 1 else site.reshape(data, site.Reshape(site.Size(data), [1])), BOOL)
    places = site.CumSum(site.cast(mask, INT32), 0, exclusive=1)
    flat = site.cast(placed(site, site.cast(site.count(site.Shape(mask)), INT32), places, mask), INT64)
    rows = []
    for axis in range(rank - 1, 0, -1):
        size = site.Max(site.size(data, axis), 1)
        rows.append(site.Mod(flat, size))
        flat = site.Div(flat, size)
    return site.Concat(*(site.Unsqueeze(row, axes=[0]) for row in (flat, *reversed(rows))), axis=0)


@rewrite("Compress")
def compress(node: ir.Node, site: Site) -> Replacement:
    """A Gather at the condition's NonZero."""
    data, axis = site.operand(0), site.attribute("axis")
    source = site.Reshape(data, [-1]) if axis is None else data
    return site.Gather(source, site.Gather(site.NonZero(site.operand(1)), 0), axis=axis or 0)


@rewrite("Unique")
def unique(node: ir.Node, site: Site) -> Replacement:
    """Every item is compared with every other, so their number is bounded by `max_items`."""
    data, axis = site.operand(0), site.attribute("axis")
    if axis is None:
        items = site.Reshape(data, [-1])
        bounded = site.bounded(items, max((int(np.prod(shape)) for shape in site.largest_shapes(data)), default=0))
        columns = [bounded]
    else:
        if site.rank(data) != 2 or (width := site.fixed_size(data, 1 - axis % 2)) > _MOST_COLUMNS:
            raise NotHereError
        items = data if axis % 2 == 0 else site.Transpose(data, perm=[1, 0])
        bounded = site.bounded(items, max((shape[axis] for shape in site.largest_shapes(data)), default=0))
        columns = [site.Gather(bounded, column, axis=1) for column in range(width)]
    # In these matrices, row j and column i tell how item j stands to item i.
    same, less = site.constant(True), site.constant(False)
    for column in (site.cast(column, INT32) if column.dtype == BOOL else column for column in columns):
        down = site.Unsqueeze(column, axes=[1])
        less = site.Or(less, site.And(same, site.Less(down, column)))
        same = site.And(same, site.Equal(down, column))
    index = site.cast(site.count(site.size(bounded, 0)), INT32)
    rows = site.Unsqueeze(index, axes=[1])
    first = site.ReduceMin(site.Where(same, rows, 2**30), axes=[0], keepdims=0)
    is_first = site.Equal(first, index)
    before = less if site.attribute("sorted", 1) else site.Less(rows, first)

    def tally(matrix: ir.Value) -> ir.Value:
        return site.ReduceSum(site.cast(matrix, INT32), axes=[0], keepdims=0)

    inverse = tally(site.And(before, site.Unsqueeze(is_first, axes=[1])))
    chosen = placed(site, index, inverse, is_first)
    values = site.Gather(items, chosen) if axis is None else site.Gather(data, chosen, axis=axis)
    return [values, *(site.cast(part, INT64) for part in (chosen, inverse, site.Gather(tally(same), chosen)))]


def _overlaps(site: Site, boxes: ir.Value, threshold: ir.Value) -> ir.Value:
    a, b, c, d = (site.Gather(boxes, column, axis=1) for column in range(4))
    if site.attribute("center_point_box"):
        c, d = site.Mul(c, 0.5), site.Mul(d, 0.5)
        a, b, c, d = site.Sub(a, c), site.Sub(b, d), site.Add(a, c), site.Add(b, d)
    spans = [(site.Min(a, c), site.Max(a, c)), (site.Min(b, d), site.Max(b, d))]
    area = site.Mul(*(site.Sub(high, low) for low, high in spans))
    common = [
        site.Relu(
            site.Sub(site.Min(site.Unsqueeze(high, axes=[1]), high), site.Max(site.Unsqueeze(low, axes=[1]), low))
        )
        for low, high in spans
    ]
    shared = site.Mul(*common)
    return site.Greater(site.Div(shared, site.Sub(site.Add(site.Unsqueeze(area, axes=[1]), area), shared)), threshold)


@rewrite("NonMaxSuppression", lacking="NonMaxSuppression")
def non_max_suppression(node: ir.Node, site: Site) -> Replacement:
    """A box stays if no better box that stays overlaps it. Repeating that until nothing changes gives greedy NMS.

    Every candidate is compared with every other, so their number is bounded by `max_items`.
    """
    boxes, scores, most, overlap, least = map(site.operand, range(5))
    classes, length = site.size(scores, 1), site.size(scores, 2)
    flat_scores = site.cast(site.reshape(scores, site.Reshape(site.Size(scores), [1])), FLOAT)
    if least is None:
        expected = max((int(np.prod(shape)) for shape in site.largest_shapes(scores)), default=0)
        candidates = site.bounded(site.count(site.Shape(flat_scores)), expected)
    else:
        candidates = site.bounded(site.Gather(site.NonZero(site.Greater(flat_scores, site.scalar(least))), 0), 0)
    group, box = site.Div(candidates, site.Max(length, 1)), site.Mod(candidates, site.Max(length, 1))
    image = site.Div(group, classes)
    score = site.Gather(flat_scores, candidates)
    table = site.cast(site.reshape(boxes, site.Mul(site.size(boxes, 0), length), 4), FLOAT)
    corners = site.Gather(table, site.Add(site.Mul(image, length), box))

    # In these matrices, row j and column i tell how candidate j stands to candidate i.
    def pairs(operator: str, vector: ir.Value) -> ir.Value:
        return site.add(operator, site.Unsqueeze(vector, axes=[1]), vector)

    def tally(ops: Ops, chosen: ir.Value, matrix: ir.Value) -> ir.Value:
        return ops.ReduceSum(ops.cast(ops.And(ops.Unsqueeze(chosen, axes=[1]), matrix), INT32), axes=[0], keepdims=0)

    index, group32 = site.cast(site.count(site.Shape(candidates)), INT32), site.cast(group, INT32)
    ahead = site.Or(pairs("Greater", score), site.And(pairs("Equal", score), pairs("Less", index)))
    one_group = site.static_size(scores, 0) == site.static_size(scores, 1) == 1
    better = ahead if one_group else site.And(pairs("Equal", group32), ahead)
    beats = site.And(better, _overlaps(site, corners, site.constant(0.0) if overlap is None else site.scalar(overlap)))

    def step(ops: Ops, kept: ir.Value) -> list[ir.Value]:
        once = ops.Equal(tally(ops, ops.Greater(kept, 0), beats), 0)
        twice = ops.Equal(tally(ops, once, beats), 0)  # Two rounds a turn, as each turn waits for the host.
        return [ops.any(ops.Xor(once, twice)), ops.cast(twice, INT32)]

    (final,) = site.repeat([site.full(site.Shape(candidates), 1, INT32)], step)
    kept = site.Greater(final, 0)
    place = tally(site, kept, better)
    kept = site.And(kept, site.Less(site.cast(place, INT64), 0 if most is None else site.Min(site.scalar(most), 2**30)))
    if not one_group:
        place = site.Add(place, tally(site, kept, pairs("Less", group32)))
    order = placed(site, index, place, kept)
    columns = (image, site.Mod(group, classes), box)
    return site.Concat(*(site.Unsqueeze(site.Gather(column, order), axes=[1]) for column in columns), axis=1)
