"""Batch normalization."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import producer
from ..._core.graph.ops import FLOAT
from .form import Replacement, Site, rewrite


@rewrite("BatchNormalization")
def batch_norm_into_conv(node: ir.Node, site: Site) -> Replacement:
    """onnxsim would merge the two from the weights' values. Written as nodes, the merge stays in the derivation."""
    data = site.operand(0)
    conv = producer(data, "Conv")
    if conv is None or len(data.uses()) > 1 or data.is_graph_output() or site.attribute("training_mode"):
        return None
    source, kernel, bias = (*conv.inputs, None)[:3]
    parts = [value for value in (kernel, bias, *node.inputs[1:]) if value is not None]
    if kernel is None or not all(map(site.is_weight, parts)):
        return None
    gain, shift, mean, variance = (site.cast(value, FLOAT) for value in parts[-4:])
    scale = site.Div(gain, site.Sqrt(site.Add(variance, site.attribute("epsilon", 1e-5))))
    centre = site.Neg(mean) if bias is None else site.Sub(site.cast(bias, FLOAT), mean)
    scaled = site.Mul(site.cast(kernel, FLOAT), site.Reshape(scale, [-1] + [1] * (site.rank(kernel) - 1)))
    merged = (site.cast(value, kernel.dtype) for value in (scaled, site.Add(site.Mul(centre, scale), shift)))
    result: ir.Value = site.Conv(source, *merged, **conv.attributes)
    site.nodes[-1].doc_string = conv.doc_string
    return result


@rewrite("BatchNormalization")
def batch_norm_as_scale(node: ir.Node, site: Site) -> Replacement:
    """TensorRT's parser would merge the four weights into two of its own, which a refit could not name."""
    data = site.operand(0)
    if site.attribute("training_mode"):
        return None
    gain, shift, mean, variance = (site.cast(site.operand(index), FLOAT) for index in range(1, 5))
    scale = site.Div(gain, site.Sqrt(site.Add(variance, site.attribute("epsilon", 1e-5))))
    shape = [-1] + [1] * (site.rank(data) - 2)
    scaled = site.Mul(site.cast(data, FLOAT), site.Reshape(scale, shape))
    return site.cast(site.Add(scaled, site.Reshape(site.Sub(shift, site.Mul(mean, scale)), shape)), data.dtype)
