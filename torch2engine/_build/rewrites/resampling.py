"""Pooling, and folding patches back into an image."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._core.graph.ops import END, FLOAT, INT32, INT64
from .form import NotHereError, Replacement, RewriteContext, rewrite

_MOST_TAPS = 64


@rewrite("MaxPool", "AveragePool", name="ceil_mode_pool")
def ceil_mode_pool(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes `ceil_mode` as more padding at the end, where TensorRT's own would differ.

    TensorRT keeps a last window that starts in the padding, and may count what lies beyond the padding in an average.
    """
    if not ctx.attribute("ceil_mode") or ctx.attribute("auto_pad", "NOTSET") != "NOTSET":
        return None
    data, window = ctx.operand(0), np.array(ctx.attribute("kernel_shape"))
    strides, dilations = (np.array(ctx.attribute(name, [1] * len(window))) for name in ("strides", "dilations"))
    before, after = np.array(ctx.attribute("pads", [0] * 2 * len(window))).reshape(2, -1)
    end = np.minimum(after + strides - 1, dilations * (window - 1))
    counts_padding = ctx.attribute("count_include_pad")
    if (end == after + strides - 1).all() and (dilations == 1).all():
        if not counts_padding:
            return None
        if not (before.any() or after.any()):
            return ctx.AveragePool(data, **{**node.attributes, "count_include_pad": 0})
    options = {**node.attributes, "ceil_mode": 0}
    if node.op_type == "MaxPool":
        options["pads"] = [*before.tolist(), *end.tolist()]
        return ctx.MaxPool(data, results=[data.dtype, INT64][: len(node.outputs)], **options)

    def mean(values: ir.Value, first: Any, last: Any) -> Any:
        padded = ctx.Pad(values, [0, 0, *first, 0, 0, *last])
        return ctx.AveragePool(padded, **{**options, "pads": [0] * 2 * len(window)})

    extra = before + after if counts_padding else 0 * before
    counted = ctx.full(ctx.vector(1, 1, ctx.Add(ctx.cut(ctx.Shape(data), 0, 2), extra)), 1, data.dtype)
    share = mean(counted, 0 * before, end - after) if counts_padding else mean(counted, before, end)
    return ctx.Div(mean(data, before, end), share)


@rewrite("MaxPool", name="max_pool_indices")
def max_pool_indices(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT gives only the maxima. This goes through each window's taps, and keeps the first largest, or a NaN."""
    data, window = ctx.operand(0), list(ctx.attribute("kernel_shape"))
    if len(node.outputs) < 2 or ctx.attribute("storage_order"):
        return None
    values = ctx.MaxPool(data, **node.attributes)
    if not (node.outputs[1].uses() or node.outputs[1].is_graph_output()):
        return values
    if math.prod(window) > _MOST_TAPS or ctx.attribute("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise NotHereError
    rank = len(window)
    strides, dilations = (np.array(ctx.attribute(name, [1] * rank)) for name in ("strides", "dilations"))
    before, after = np.array(ctx.attribute("pads", [0] * 2 * rank)).reshape(2, rank)
    padding = [0, 0, *before, 0, 0, *(after + strides)]
    numbers = ctx.reshape(ctx.cast(ctx.count(ctx.Size(data)), INT32), ctx.Shape(data))
    padded, numbered = ctx.Pad(data, padding), ctx.Pad(numbers, padding, ctx.constant(-1, INT32))
    span = ctx.Mul(ctx.cut(ctx.Shape(values), 0, 2), strides)
    axes, starts = list(range(2, rank + 2)), np.array(list(itertools.product(*map(range, window)))) * dilations
    taps = ([ctx.Slice(each, at, ctx.Add(span, at), axes, strides) for each in (padded, numbered)] for at in starts)
    best, found = next(taps)  # TensorRT-RTX 1.6 cannot build a constant start.
    for value, number in taps:
        is_better = ctx.Or(ctx.Less(found, 0), ctx.Or(ctx.Greater(value, best), ctx.IsNaN(ctx.cast(value, FLOAT))))
        is_better = ctx.And(is_better, ctx.Greater(number, -1))
        found, best = ctx.Where(is_better, number, found), ctx.Where(is_better, value, best)
    return [best, ctx.cast(found, INT64)]


def _is_plain_and_dilated(node: ir.Node, ctx: RewriteContext) -> bool:
    plain = not ctx.attribute("ceil_mode") and ctx.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    is_dilated = set(ctx.attribute("dilations", [1])) != {1}
    return plain and is_dilated and len(node.outputs) == 1 and ctx.operand(0).dtype.is_floating_point()


def _over_taps(ctx: RewriteContext, data: ir.Value, combine: str, padding: float) -> ir.Value:
    """Along each axis in turn, combines one slice for each tap of the window."""
    window = list(ctx.attribute("kernel_shape"))
    strides, dilations = (ctx.attribute(name, [1] * len(window)) for name in ("strides", "dilations"))
    before, after = np.array(ctx.attribute("pads", [0] * 2 * len(window))).reshape(2, -1)
    result: ir.Value = ctx.Pad(data, [0, 0, *before, 0, 0, *after], ctx.constant(padding, data.dtype))
    for axis, (taps, stride, gap) in enumerate(zip(window, strides, dilations, strict=True), 2):
        bounds = ((tap * gap, (tap + 1 - taps) * gap or END) for tap in range(taps))
        result = ctx.add(combine, *(ctx.Slice(result, [start], [end], [axis], [stride]) for start, end in bounds))
    return result


@rewrite("MaxPool", name="dilated_max_pool")
def dilated_max_pool(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT's windows have no gaps."""
    return _over_taps(ctx, ctx.operand(0), "Max", -math.inf) if _is_plain_and_dilated(node, ctx) else None


@rewrite("AveragePool", name="dilated_average_pool")
def dilated_average_pool(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Divides each window's sum by its sum over an image of ones."""
    if not _is_plain_and_dilated(node, ctx):
        return None
    data = ctx.operand(0)
    ones = ctx.full(ctx.vector(1, 1, ctx.cut(ctx.Shape(data), 0, 2)), 1, FLOAT)
    counts = _over_taps(ctx, ones, "Sum", ctx.attribute("count_include_pad", 0))
    return ctx.cast(ctx.Div(_over_taps(ctx, ctx.cast(data, FLOAT), "Sum", 0), counts), data.dtype)


@rewrite("LpPool", name="power_pool")
def power_pool(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Averages the powers. TensorRT takes only powers of 1 and 2, in windows without gaps."""
    data, power, window = ctx.operand(0), ctx.attribute("p", 2), ctx.attribute("kernel_shape")
    if (power <= 2 and set(ctx.attribute("dilations", [1])) == {1}) or ctx.attribute("ceil_mode"):
        return None
    options = {name: value for name, value in node.attributes.items() if name != "p"}
    mean = ctx.AveragePool(ctx.Pow(ctx.Abs(ctx.cast(data, FLOAT)), power), count_include_pad=1, **options)
    return ctx.cast(ctx.Pow(ctx.Mul(mean, math.prod(window)), 1 / power), data.dtype)


@rewrite("Col2Im", name="fold")
def fold(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A transposed convolution whose kernel puts each entry of a patch in its place."""
    patches, image, block = ctx.operand(0), ctx.operand(1), ctx.known(ctx.operand(2)).tolist()
    rank, entries = len(block), math.prod(block)
    strides, dilations = (list(ctx.attribute(name, [1] * rank)) for name in ("strides", "dilations"))
    pads = np.array(ctx.attribute("pads", [0] * 2 * rank)).reshape(2, rank)
    reach = np.array(dilations) * (np.array(block) - 1) + 1
    counts = ctx.Add(ctx.Div(ctx.Add(image, pads.sum(0) - reach), strides), 1)
    batch, channels = ctx.size(patches, 0), ctx.Div(ctx.size(patches, 1), entries)
    kernel = np.zeros((entries, 1, *reach))  # Dilated here, as TensorRT takes no stride and dilation together.
    taps: Any = (..., *(slice(None, None, step) for step in dilations))
    kernel[taps] = np.eye(entries).reshape(entries, 1, *block)
    planes = ctx.reshape(patches, ctx.Mul(batch, channels), entries, counts)
    summed = ctx.ConvTranspose(planes, ctx.constant(kernel, patches.dtype), strides=strides)
    whole = ctx.Pad(summed, [0] * (rank + 4) + strides)  # The last patch may end short of the image's edge.
    cropped = ctx.Slice(whole, pads[0], ctx.Add(image, pads[0]), list(range(2, rank + 2)))
    return ctx.reshape(cropped, batch, channels, image)
