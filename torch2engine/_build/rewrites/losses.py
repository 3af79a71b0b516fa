"""The two losses that ONNX has and TensorRT lacks."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.ops import END, FLOAT
from .exponentials import log_probabilities_of
from .form import Replacement, RewriteContext, rewrite


def _loss(ctx: RewriteContext, log_probabilities: ir.Value) -> ir.Value:
    """Picks each target's entry, weighs it, and reduces in float32. Ignored targets count for nothing."""
    targets, weights, ignore = ctx.operand(1), ctx.operand(2), ctx.attribute("ignore_index")
    ignored = None if ignore is None else ctx.Equal(targets, ignore)
    if ignored is not None:
        targets = ctx.Where(ignored, 0, targets)
    if ctx.is_from_pytorch:  # It refuses a negative class. Gather would count from the end.
        targets = ctx.Where(ctx.Less(targets, 0), END, targets)
    picked = ctx.GatherElements(log_probabilities, ctx.Unsqueeze(targets, axes=[1]), axis=1)
    losses = ctx.Neg(ctx.cast(ctx.Squeeze(picked, axes=[1]), FLOAT))
    if weights is None:
        shares = ctx.full(ctx.Shape(targets), 1, FLOAT)
    else:
        shares = ctx.Gather(ctx.cast(weights, FLOAT), targets)
        losses = ctx.Mul(losses, shares)
    if ignored is not None:
        losses, shares = ctx.Where(ignored, 0, losses), ctx.Where(ignored, 0, shares)
    reduction = ctx.attribute("reduction", "mean")
    if reduction != "none":
        losses = ctx.ReduceSum(losses, keepdims=0)
    if reduction == "mean":
        losses = ctx.Div(losses, ctx.ReduceSum(shares, keepdims=0))
    return ctx.cast(losses, ctx.operand(0).dtype)


@rewrite("NegativeLogLikelihoodLoss", name="negative_log_likelihood")
def negative_log_likelihood(node: ir.Node, ctx: RewriteContext) -> Replacement:
    return _loss(ctx, ctx.operand(0))


@rewrite("SoftmaxCrossEntropyLoss", name="cross_entropy")
def cross_entropy(node: ir.Node, ctx: RewriteContext) -> Replacement:
    log_probabilities = log_probabilities_of(ctx, ctx.operand(0), [1])
    return [_loss(ctx, log_probabilities), log_probabilities]
