"""Pooling boxes from a pyramid of features."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from ..rewrites.form import Replacement, RewriteContext, rewrite
from ..rewrites.regions import align_settings, aligned_regions
from .matching import private_producer


def _levels(ctx: RewriteContext, node: Any) -> list[Any]:
    """The RoiAligns among which Wheres choose for each box, if the node is just that."""
    if node is None or node.op_type == "RoiAlign":
        return [node] if node else []
    shape = node.inputs[0].shape
    if node.op_type != "Where" or shape is None or list(shape[1:]) != [1, 1, 1]:
        return []
    first, second = (_levels(ctx, private_producer(value, "RoiAlign", "Where")) for value in node.inputs[1:])
    if not first or not second:
        return []
    kinds = {(align_settings(each, ctx.opset), ctx.static_size(each.inputs[0], 1)) for each in (*first, *second)}
    return first + second if len(kinds) == 1 else []


@rewrite("Where", name="levels_in_one_gather")
def levels_in_one_gather(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Chooses each box's pyramid level before pooling, so that the pixels of the other levels are not read."""
    levels = _levels(ctx, node)
    if not levels or any(user.op_type == "Where" and _levels(ctx, user) for user in node.outputs[0].consumers()):
        return None

    def choose(choice: Any, values: Iterator[ir.Value]) -> ir.Value:
        if choice.op_type == "RoiAlign":
            return next(values)
        branches = [choose(value.producer(), values) for value in choice.inputs[1:]]
        return ctx.Where(ctx.Squeeze(choice.inputs[0], axes=[1, 2, 3]), *branches)

    def pick(values: Sequence[ir.Value]) -> ir.Value:
        return choose(node, iter(values))

    return aligned_regions(ctx, levels, pick)
