"""Logarithms of exponentials, in forms that neither overflow nor underflow."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ..._core.graph.analysis import producer
from ..._core.graph.ops import FLOAT
from .form import Replacement, RewriteContext, rewrite

_SOFTMAX_OF_ONE_AXIS = 13  # Before this opset, a softmax took every axis from `axis` on.
_FUSED = ("Add", "Sub", "Mul", "Div", "Neg", "Where", "Cast")
_MOST_STEPS = 6


def log_probabilities_of(ctx: RewriteContext, logits: ir.Value, axes: Sequence[int]) -> ir.Value:
    wide = ctx.cast(logits, FLOAT)
    shifted = ctx.Sub(wide, ctx.ReduceMax(wide, axes=axes))
    return ctx.cast(ctx.Sub(shifted, ctx.Log(ctx.ReduceSum(ctx.Exp(shifted), axes=axes))), logits.dtype)


@rewrite("LogSoftmax", name="stable_log_softmax")
def stable_log_softmax(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT takes the logarithm of a softmax, which is 0 for a logit that is 104 below the largest."""
    data = ctx.operand(0)
    if data.dtype is None:
        return None
    if ctx.opset >= _SOFTMAX_OF_ONE_AXIS:
        return log_probabilities_of(ctx, data, [ctx.attribute("axis", -1)])
    return log_probabilities_of(ctx, data, list(range(ctx.rank(data)))[ctx.attribute("axis", 1) :])


@rewrite("ReduceLogSumExp", name="stable_log_sum_exp")
def stable_log_sum_exp(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Subtracts the maximum first, unless that is infinite. ONNX Runtime's own form fails on a row that holds -inf."""
    data = ctx.operand(0)
    if data.dtype is None or not data.dtype.is_floating_point() or not (axes := ctx.reduced_axes()):
        return None
    wide = ctx.cast(data, FLOAT)
    top = ctx.ReduceMax(wide, axes=axes)
    top = ctx.Where(ctx.IsInf(top), 0, top)
    result = ctx.cast(ctx.Add(ctx.Log(ctx.ReduceSum(ctx.Exp(ctx.Sub(wide, top)), axes=axes)), top), data.dtype)
    return result if ctx.attribute("keepdims", 1) else ctx.Squeeze(result, axes=axes)


@rewrite("Softplus", name="stable_softplus")
def stable_softplus(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes it as relu(x) + softplus(-|x|). TensorRT defines it as log(exp(x) + 1), which overflows from 89."""
    data = ctx.operand(0)
    if (negation := producer(data, "Neg")) and producer(negation.inputs[0], "Abs"):
        return None
    return ctx.Add(ctx.Relu(data), ctx.Softplus(ctx.Neg(ctx.Abs(data))))


def _is_behind_row_sums(value: ir.Value | None, steps: int = _MOST_STEPS) -> bool:
    """Whether it comes from the logarithm of a sum, by a few steps that TensorRT would fuse."""
    if (node := producer(value, "Log")) and producer(node.inputs[0], "ReduceSum"):
        return True
    node = producer(value, *_FUSED)
    return bool(node and steps) and any(_is_behind_row_sums(each, steps - 1) for each in node.inputs)  # type: ignore[union-attr]


@rewrite("ReduceSum", "ReduceMean", name="stored_losses")
def stored_losses(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Stores the terms of a loss before they are added up. Fused with a log-softmax, their total can be wrong."""
    data = ctx.operand(0)
    if not _is_behind_row_sums(data) or len(ctx.reduced_axes()) < max(ctx.rank(data), 2):
        return None
    return ctx.again(ctx.apart(data), *node.inputs[1:])
