"""Non-maximum suppression."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from ..._core.graph.ops import FLOAT, INT32, INT64, Ops
from .form import Replacement, RewriteContext, rewrite
from .selection import placed

_ROUNDS_PER_ITERATION = 4  # Each iteration of a Loop waits for the host.

# In every matrix here, row i and column j compare candidate j with candidate i. Sums along rows are faster.


def _pairs(ops: Ops, operator: str, vector: ir.Value) -> ir.Value:
    return ops.add(operator, vector, ops.Unsqueeze(vector, axes=[1]))


def _tally(ops: Ops, chosen: ir.Value, matrix: ir.Value) -> ir.Value:
    return ops.ReduceSum(ops.cast(ops.And(chosen, matrix), INT32), axes=[1], keepdims=0)


def _overlaps(ctx: RewriteContext, boxes: ir.Value) -> ir.Value:
    a, b, c, d = (ctx.Gather(boxes, column, axis=1) for column in range(4))
    if ctx.attribute("center_point_box"):
        c, d = ctx.Mul(c, 0.5), ctx.Mul(d, 0.5)
        a, b, c, d = ctx.Sub(a, c), ctx.Sub(b, d), ctx.Add(a, c), ctx.Add(b, d)
    edges = (ctx.Min(a, c), ctx.Max(a, c), ctx.Min(b, d), ctx.Max(b, d))
    stored = ctx.apart(ctx.Concat(*(ctx.Unsqueeze(edge, axes=[0]) for edge in edges), axis=0))
    spans = [(ctx.Gather(stored, row), ctx.Gather(stored, row + 1)) for row in (0, 2)]
    area = ctx.Mul(*(ctx.Sub(high, low) for low, high in spans))
    shared = ctx.Mul(*(ctx.Relu(ctx.Sub(_pairs(ctx, "Min", high), _pairs(ctx, "Max", low))) for low, high in spans))
    threshold = 0.0 if ctx.operand(3) is None else ctx.scalar(ctx.operand(3))
    return ctx.Greater(ctx.Div(shared, ctx.Sub(_pairs(ctx, "Add", area), shared)), threshold)


def _survivors(ctx: RewriteContext, beats: ir.Value, real: ir.Value) -> ir.Value:
    """A box stays if no better box that stays overlaps it. Repeating that until nothing changes gives greedy NMS."""

    def step(ops: Ops, state: ir.Value) -> list[ir.Value]:
        rounds = [ops.Greater(state, 0)]
        for _ in range(_ROUNDS_PER_ITERATION):
            rounds.append(ops.And(real, ops.Equal(_tally(ops, rounds[-1], beats), 0)))
        return [ops.any(ops.Xor(*rounds[-2:])), ops.cast(rounds[-1], INT32)]

    (final,) = ctx.repeat([ctx.cast(real, INT32)], step)
    return ctx.Greater(ctx.reshape(final, ctx.Shape(real)), 0)  # ONNX infers no shapes through a loop.


def all_candidates(ctx: RewriteContext) -> ir.Value:
    """The places, among all the scores, of those that take part. They are compared pairwise, so there is a bound."""
    scores, least = ctx.operand(1), ctx.operand(4)
    length = ctx.Reshape(ctx.Size(scores), [1])
    if least is None:
        return ctx.bounded(ctx.count(length), max(map(math.prod, ctx.largest_shapes(scores)), default=0))
    above = ctx.Greater(ctx.cast(ctx.reshape(scores, length), FLOAT), ctx.scalar(least))
    return ctx.bounded(ctx.Gather(ctx.NonZero(above), 0), 0)


def kept_boxes(
    ctx: RewriteContext, boxes: Any, scores: Any, candidates: ir.Value, real: ir.Value | None = None
) -> tuple[ir.Value, ir.Value]:
    """The node's result, padded to a row for each candidate, and the count. Only `real` candidates take part."""
    one_group = ctx.static_size(ctx.operand(1), 0) == ctx.static_size(ctx.operand(1), 1) == 1
    classes, length, most = ctx.size(scores, 1), ctx.size(scores, 2), ctx.operand(2)
    if one_group:
        image = group = ctx.full(ctx.Shape(candidates), 0, INT64)
        box = row = candidates
    else:
        group, box = ctx.Div(candidates, ctx.Max(length, 1)), ctx.Mod(candidates, ctx.Max(length, 1))
        image = ctx.Div(group, classes)
        row = ctx.Add(ctx.Mul(image, length), box)
    flat_scores = ctx.reshape(scores, ctx.Reshape(ctx.Size(scores), [1]))
    score = ctx.apart(ctx.cast(ctx.Gather(flat_scores, candidates), FLOAT))
    corners = ctx.cast(ctx.Gather(ctx.reshape(boxes, ctx.Mul(ctx.size(boxes, 0), length), 4), row), FLOAT)
    index, group32 = ctx.cast(ctx.count(ctx.Shape(candidates)), INT32), ctx.cast(group, INT32)
    earlier = ctx.And(_pairs(ctx, "Equal", score), _pairs(ctx, "Less", index))
    better = ctx.Or(_pairs(ctx, "Greater", score), earlier)
    better = better if one_group else ctx.And(_pairs(ctx, "Equal", group32), better)
    kept = _survivors(ctx, ctx.And(better, _overlaps(ctx, corners)), real or ctx.Greater(index, -1))
    place = _tally(ctx, kept, better)
    kept = ctx.And(kept, ctx.Less(ctx.cast(place, INT64), 0 if most is None else ctx.Min(ctx.scalar(most), 2**30)))
    if not one_group:
        place = ctx.Add(place, _tally(ctx, kept, _pairs(ctx, "Less", group32)))
    order, count = placed(ctx, index, place, kept)
    columns = (image, group if one_group else ctx.Mod(group, classes), box)
    return ctx.Concat(*(ctx.Unsqueeze(ctx.Gather(column, order), axes=[1]) for column in columns), axis=1), count


@rewrite("NonMaxSuppression", lacking="NonMaxSuppression", name="non_max_suppression")
def non_max_suppression(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Every candidate is compared with every other, so their number is bounded by `max_items`."""
    rows, count = kept_boxes(ctx, ctx.operand(0), ctx.operand(1), all_candidates(ctx))
    return ctx.cut(rows, 0, 0, count)
