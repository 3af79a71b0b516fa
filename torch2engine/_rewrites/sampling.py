"""Random draws, from the uniform ones that TensorRT has."""

from __future__ import annotations

import onnx_ir as ir

from .._graph.ops import FLOAT, INT32
from .form import Replacement, Site, rewrite


@rewrite("Bernoulli")
def bernoulli(node: ir.Node, site: Site) -> Replacement:
    """A uniform draw below the probability."""
    chance = site.cast(site.operand(0), FLOAT)
    return site.cast(site.Less(site.RandomUniformLike(chance), chance), node.outputs[0].dtype)


@rewrite("Multinomial")
def multinomial(node: ir.Node, site: Site) -> Replacement:
    """The number of cumulative probabilities that a uniform draw has passed."""
    logits = site.cast(site.operand(0), FLOAT)
    totals = site.Unsqueeze(site.CumSum(site.Softmax(logits, axis=1), 1), axes=[1])
    shape = site.vector(site.size(logits, 0), site.attribute("sample_size", 1), 1)
    draws = site.Mul(site.RandomUniformLike(site.full(shape, 0, FLOAT)), site.cut(totals, 2, -1))
    passed = site.ReduceSum(site.cast(site.Less(totals, draws), INT32), axes=[2], keepdims=0)
    return site.cast(passed, node.outputs[0].dtype)
