"""Random draws, from the uniform ones that TensorRT has."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..._core.calls.spec import SEED_PRIME
from ..._core.graph.analysis import static_shape
from ..._core.graph.ops import FLOAT, INT32, INT64
from .form import Replacement, RewriteContext, rewrite

_MOST_STORED = 1 << 14


def _uniform(ctx: RewriteContext, like: ir.Value, shape: Sequence[int] | None) -> ir.Value:
    """Strictly between 0 and 1: the call's seed in a linear form modulo a prime, with coefficients for each element.

    A few coefficients of known `shape` are stored, as TensorRT takes 0.15 ms at each call to set up its generator.
    """
    total = ctx.Gather(ctx.seed(), 2)
    for index in range(2):
        seed = zlib.crc32(str(total.name).encode()) >> 8
        if shape is not None and 0 < math.prod(shape) <= _MOST_STORED:
            draw = ctx.constant(np.random.default_rng(seed).integers(SEED_PRIME, size=shape), INT64)
        else:
            draw = ctx.cast(ctx.RandomUniformLike(like, high=float(SEED_PRIME), seed=float(seed)), INT64)
        total = ctx.Add(total, ctx.Mul(draw, ctx.Gather(ctx.seed(), index)))
    return ctx.Div(ctx.cast(ctx.Add(ctx.Mod(total, SEED_PRIME), 1), FLOAT), SEED_PRIME + 2.0)


@rewrite("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", name="fresh_noise")
def fresh_noise(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT draws the same numbers at every call, so they are mixed with a seed that comes in as an input."""
    if ctx.attribute("seed") is not None:
        return None
    shape = ctx.Shape(ctx.operand(0)) if node.inputs else ctx.constant(ctx.attribute("shape"), INT64)
    known = static_shape(ctx.operand(0)) if node.inputs else tuple(ctx.attribute("shape"))
    uniform = functools.partial(_uniform, ctx, ctx.full(shape, 0, FLOAT), known)
    if "Uniform" in node.op_type:
        low, high = ctx.attribute("low", 0.0), ctx.attribute("high", 1.0)
        noise = ctx.Add(ctx.Mul(uniform(), high - low), low)
    else:  # Box and Muller's transform.
        radius = ctx.Sqrt(ctx.Mul(ctx.Log(uniform()), -2.0))
        normal = ctx.Mul(radius, ctx.Cos(ctx.Mul(uniform(), 2 * math.pi)))
        noise = ctx.Add(ctx.Mul(normal, ctx.attribute("scale", 1.0)), ctx.attribute("mean", 0.0))
    return ctx.cast(noise, node.outputs[0].dtype)


@rewrite("Bernoulli", name="bernoulli")
def bernoulli(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A uniform draw below the probability."""
    chance = ctx.cast(ctx.operand(0), FLOAT)
    return ctx.cast(ctx.Less(ctx.RandomUniformLike(chance), chance), node.outputs[0].dtype)


@rewrite("Dropout", name="active_dropout")
def active_dropout(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Some speech decoders keep dropout on at inference, which TensorRT refuses."""
    data, given, training = map(ctx.operand, range(3))
    if training is None or not ctx.known(training).item():
        return None
    ratio = ctx.constant(0.5) if given is None else ctx.cast(given, FLOAT)
    kept = ctx.Greater(ctx.RandomUniformLike(ctx.cast(data, FLOAT)), ratio)
    gain = ctx.Where(kept, ctx.Div(1.0, ctx.Sub(1.0, ratio)), 0.0)
    return [ctx.Mul(data, ctx.cast(gain, data.dtype)), kept]


@rewrite("Multinomial", name="multinomial")
def multinomial(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """The number of cumulative probabilities that a uniform draw has passed."""
    logits = ctx.cast(ctx.operand(0), FLOAT)
    totals = ctx.Unsqueeze(ctx.CumSum(ctx.Softmax(logits, axis=1), 1), axes=[1])
    shape = ctx.vector(ctx.size(logits, 0), ctx.attribute("sample_size", 1), 1)
    draws = ctx.Mul(ctx.RandomUniformLike(ctx.full(shape, 0, FLOAT)), ctx.cut(totals, 2, -1))
    passed = ctx.ReduceSum(ctx.cast(ctx.Less(totals, draws), INT32), axes=[2], keepdims=0)
    return ctx.cast(passed, node.outputs[0].dtype)
