"""Non-maximum suppression."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from ..._core.graph.ops import FLOAT, INT32, INT64, Ops
from .form import Replacement, Site, rewrite
from .selection import placed

_ROUNDS_IN_A_TURN = 4  # Each turn of a loop waits for the host.

# In every matrix here, row i and column j tell how candidate j stands to candidate i. Sums along rows are the faster.


def _pairs(ops: Ops, operator: str, vector: ir.Value) -> ir.Value:
    return ops.add(operator, vector, ops.Unsqueeze(vector, axes=[1]))


def _tally(ops: Ops, chosen: ir.Value, matrix: ir.Value) -> ir.Value:
    return ops.ReduceSum(ops.cast(ops.And(chosen, matrix), INT32), axes=[1], keepdims=0)


def _overlaps(site: Site, boxes: ir.Value) -> ir.Value:
    a, b, c, d = (site.Gather(boxes, column, axis=1) for column in range(4))
    if site.attribute("center_point_box"):
        c, d = site.Mul(c, 0.5), site.Mul(d, 0.5)
        a, b, c, d = site.Sub(a, c), site.Sub(b, d), site.Add(a, c), site.Add(b, d)
    edges = (site.Min(a, c), site.Max(a, c), site.Min(b, d), site.Max(b, d))
    stored = site.apart(site.Concat(*(site.Unsqueeze(edge, axes=[0]) for edge in edges), axis=0))
    spans = [(site.Gather(stored, row), site.Gather(stored, row + 1)) for row in (0, 2)]
    area = site.Mul(*(site.Sub(high, low) for low, high in spans))
    shared = site.Mul(
        *(site.Relu(site.Sub(_pairs(site, "Min", high), _pairs(site, "Max", low))) for low, high in spans)
    )
    threshold = 0.0 if site.operand(3) is None else site.scalar(site.operand(3))
    return site.Greater(site.Div(shared, site.Sub(_pairs(site, "Add", area), shared)), threshold)


def _survivors(site: Site, beats: ir.Value, real: ir.Value) -> ir.Value:
    """A box stays if no better box that stays overlaps it. Repeating that until nothing changes gives greedy NMS."""

    def step(ops: Ops, state: ir.Value) -> list[ir.Value]:
        rounds = [ops.Greater(state, 0)]
        for _ in range(_ROUNDS_IN_A_TURN):
            rounds.append(ops.And(real, ops.Equal(_tally(ops, rounds[-1], beats), 0)))
        return [ops.any(ops.Xor(*rounds[-2:])), ops.cast(rounds[-1], INT32)]

    (final,) = site.repeat([site.cast(real, INT32)], step)
    return site.Greater(site.reshape(final, site.Shape(real)), 0)  # ONNX infers no shapes through a loop.


def all_candidates(site: Site) -> ir.Value:
    """The places, among all the scores, of those that take part. They are compared pairwise, so there is a bound."""
    scores, least = site.operand(1), site.operand(4)
    length = site.Reshape(site.Size(scores), [1])
    if least is None:
        return site.bounded(site.count(length), max(map(math.prod, site.largest_shapes(scores)), default=0))
    above = site.Greater(site.cast(site.reshape(scores, length), FLOAT), site.scalar(least))
    return site.bounded(site.Gather(site.NonZero(above), 0), 0)


def kept_boxes(
    site: Site, boxes: Any, scores: Any, candidates: ir.Value, real: ir.Value | None = None
) -> tuple[ir.Value, ir.Value]:
    """The node's result with filler behind it, a row for each candidate, and the count. Only `real` ones take part."""
    one_group = site.static_size(site.operand(1), 0) == site.static_size(site.operand(1), 1) == 1
    classes, length, most = site.size(scores, 1), site.size(scores, 2), site.operand(2)
    if one_group:
        image = group = site.full(site.Shape(candidates), 0, INT64)
        box = row = candidates
    else:
        group, box = site.Div(candidates, site.Max(length, 1)), site.Mod(candidates, site.Max(length, 1))
        image = site.Div(group, classes)
        row = site.Add(site.Mul(image, length), box)
    flat_scores = site.reshape(scores, site.Reshape(site.Size(scores), [1]))
    score = site.apart(site.cast(site.Gather(flat_scores, candidates), FLOAT))
    corners = site.cast(site.Gather(site.reshape(boxes, site.Mul(site.size(boxes, 0), length), 4), row), FLOAT)
    index, group32 = site.cast(site.count(site.Shape(candidates)), INT32), site.cast(group, INT32)
    earlier = site.And(_pairs(site, "Equal", score), _pairs(site, "Less", index))
    better = site.Or(_pairs(site, "Greater", score), earlier)
    better = better if one_group else site.And(_pairs(site, "Equal", group32), better)
    kept = _survivors(site, site.And(better, _overlaps(site, corners)), real or site.Greater(index, -1))
    place = _tally(site, kept, better)
    kept = site.And(kept, site.Less(site.cast(place, INT64), 0 if most is None else site.Min(site.scalar(most), 2**30)))
    if not one_group:
        place = site.Add(place, _tally(site, kept, _pairs(site, "Less", group32)))
    order, count = placed(site, index, place, kept)
    columns = (image, group if one_group else site.Mod(group, classes), box)
    return site.Concat(*(site.Unsqueeze(site.Gather(column, order), axes=[1]) for column in columns), axis=1), count


@rewrite("NonMaxSuppression", lacking="NonMaxSuppression")
def non_max_suppression(node: ir.Node, site: Site) -> Replacement:
    """Every candidate is compared with every other, so their number is bounded by `max_items`."""
    rows, count = kept_boxes(site, site.operand(0), site.operand(1), all_candidates(site))
    return site.cut(rows, 0, 0, count)
