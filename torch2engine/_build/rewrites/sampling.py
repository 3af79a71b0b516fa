"""Random draws, from the uniform ones that TensorRT has."""

from __future__ import annotations

import math
import zlib

import onnx_ir as ir

from ..._core.calls.spec import SEED_PRIME
from ..._core.graph.ops import FLOAT, INT32, INT64
from .form import Replacement, Site, rewrite


def _uniform(site: Site, like: ir.Value) -> ir.Value:
    """Strictly between 0 and 1: the call's seed in a linear form modulo a prime, with coefficients for each element."""
    total = site.Gather(site.seed(), 2)
    for index in range(2):
        draw = site.RandomUniformLike(
            like, high=float(SEED_PRIME), seed=float(zlib.crc32(str(total.name).encode()) >> 8)
        )
        total = site.Add(total, site.Mul(site.cast(draw, INT64), site.Gather(site.seed(), index)))
    return site.Div(site.cast(site.Add(site.Mod(total, SEED_PRIME), 1), FLOAT), SEED_PRIME + 2.0)


@rewrite("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def fresh_noise(node: ir.Node, site: Site) -> Replacement:
    """TensorRT draws the same numbers at every call, so they are mixed with a seed that comes in as an input."""
    if site.attribute("seed") is not None:
        return None
    shape = site.Shape(site.operand(0)) if node.inputs else site.constant(site.attribute("shape"), INT64)
    like = site.full(shape, 0, FLOAT)
    if "Uniform" in node.op_type:
        low, high = site.attribute("low", 0.0), site.attribute("high", 1.0)
        noise = site.Add(site.Mul(_uniform(site, like), high - low), low)
    else:  # Box and Muller's transform.
        radius = site.Sqrt(site.Mul(site.Log(_uniform(site, like)), -2.0))
        normal = site.Mul(radius, site.Cos(site.Mul(_uniform(site, like), 2 * math.pi)))
        noise = site.Add(site.Mul(normal, site.attribute("scale", 1.0)), site.attribute("mean", 0.0))
    return site.cast(noise, node.outputs[0].dtype)


@rewrite("Bernoulli")
def bernoulli(node: ir.Node, site: Site) -> Replacement:
    """A uniform draw below the probability."""
    chance = site.cast(site.operand(0), FLOAT)
    return site.cast(site.Less(site.RandomUniformLike(chance), chance), node.outputs[0].dtype)


@rewrite("Dropout")
def active_dropout(node: ir.Node, site: Site) -> Replacement:
    """Some speech decoders keep dropout on at inference, which TensorRT refuses."""
    data, given, training = map(site.operand, range(3))
    if training is None or not site.known(training).item():
        return None
    ratio = site.constant(0.5) if given is None else site.cast(given, FLOAT)
    kept = site.Greater(site.RandomUniformLike(site.cast(data, FLOAT)), ratio)
    gain = site.Where(kept, site.Div(1.0, site.Sub(1.0, ratio)), 0.0)
    return [site.Mul(data, site.cast(gain, data.dtype)), kept]


@rewrite("Multinomial")
def multinomial(node: ir.Node, site: Site) -> Replacement:
    """The number of cumulative probabilities that a uniform draw has passed."""
    logits = site.cast(site.operand(0), FLOAT)
    totals = site.Unsqueeze(site.CumSum(site.Softmax(logits, axis=1), 1), axes=[1])
    shape = site.vector(site.size(logits, 0), site.attribute("sample_size", 1), 1)
    draws = site.Mul(site.RandomUniformLike(site.full(shape, 0, FLOAT)), site.cut(totals, 2, -1))
    passed = site.ReduceSum(site.cast(site.Less(totals, draws), INT32), axes=[2], keepdims=0)
    return site.cast(passed, node.outputs[0].dtype)
