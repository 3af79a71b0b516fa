"""Pooling, and folding patches back into an image."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._core.graph.ops import END, INT32, INT64
from .form import NotHereError, Replacement, Site, rewrite

_MOST_TAPS = 64


@rewrite("MaxPool")
def max_pool_indices(node: ir.Node, site: Site) -> Replacement:
    """TensorRT gives only the maxima. The first tap of each window that equals its maximum gives the index."""
    data, window = site.operand(0), list(site.attribute("kernel_shape"))
    if len(node.outputs) < 2 or site.attribute("storage_order"):
        return None
    values = site.MaxPool(data, **node.attributes)
    if not (node.outputs[1].uses() or node.outputs[1].is_graph_output()):
        return values
    if math.prod(window) > _MOST_TAPS or site.attribute("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise NotHereError
    rank = len(window)
    strides, dilations = (np.array(site.attribute(name, [1] * rank)) for name in ("strides", "dilations"))
    before, after = np.array(site.attribute("pads", [0] * 2 * rank)).reshape(2, rank)
    padding = [0, 0, *before, 0, 0, *(after + strides)]
    numbers = site.reshape(site.cast(site.count(site.Size(data)), INT32), site.Shape(data))
    padded, numbered = site.Pad(data, padding), site.Pad(numbers, padding, site.constant(-1, INT32))
    span = site.Mul(site.cut(site.Shape(values), 0, 2), strides)
    found = site.constant(0, INT32)
    for tap in reversed(list(itertools.product(*map(range, window)))):
        start = np.array(tap) * dilations
        value, number = (
            site.Slice(each, start, site.Add(span, start), list(range(2, rank + 2)), strides)
            for each in (padded, numbered)
        )
        found = site.Where(site.And(site.Equal(value, values), site.Greater(number, -1)), number, found)
    return [values, site.cast(found, INT64)]


@rewrite("MaxPool")
def dilated_max_pool(node: ir.Node, site: Site) -> Replacement:
    """TensorRT's windows have no gaps. Along each axis in turn, this takes the maximum of one slice for each tap."""
    data, window = site.operand(0), list(site.attribute("kernel_shape"))
    strides, dilations = (site.attribute(name, [1] * len(window)) for name in ("strides", "dilations"))
    plain = not site.attribute("ceil_mode") and site.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if set(dilations) == {1} or len(node.outputs) > 1 or not plain or not data.dtype.is_floating_point():
        return None
    before, after = np.array(site.attribute("pads", [0] * 2 * len(window))).reshape(2, -1)
    result = site.Pad(data, [0, 0, *before, 0, 0, *after], site.constant(-math.inf, data.dtype))
    for axis, (taps, stride, gap) in enumerate(zip(window, strides, dilations, strict=True), 2):
        bounds = ((tap * gap, (tap + 1 - taps) * gap or END) for tap in range(taps))
        result = site.Max(*(site.Slice(result, [start], [end], [axis], [stride]) for start, end in bounds))
    return result


@rewrite("Col2Im")
def fold(node: ir.Node, site: Site) -> Replacement:
    """A transposed convolution whose kernel puts each entry of a patch in its place."""
    patches, image, block = site.operand(0), site.operand(1), site.known(site.operand(2)).tolist()
    rank, entries = len(block), math.prod(block)
    strides, dilations = (list(site.attribute(name, [1] * rank)) for name in ("strides", "dilations"))
    pads = np.array(site.attribute("pads", [0] * 2 * rank)).reshape(2, rank)
    reach = np.array(dilations) * (np.array(block) - 1) + 1
    counts = site.Add(site.Div(site.Add(image, pads.sum(0) - reach), strides), 1)
    batch, channels = site.size(patches, 0), site.Div(site.size(patches, 1), entries)
    kernel = np.zeros((entries, 1, *reach))  # Dilated here, as TensorRT takes no stride and dilation together.
    taps: Any = (..., *(slice(None, None, step) for step in dilations))
    kernel[taps] = np.eye(entries).reshape(entries, 1, *block)
    planes = site.reshape(patches, site.Mul(batch, channels), entries, counts)
    summed = site.ConvTranspose(planes, site.constant(kernel, patches.dtype), strides=strides)
    whole = site.Pad(summed, [0] * (rank + 4) + strides)  # The last patch may end short of the image's edge.
    cropped = site.Slice(whole, pads[0], site.Add(image, pads[0]), list(range(2, rank + 2)))
    return site.reshape(cropped, batch, channels, image)
