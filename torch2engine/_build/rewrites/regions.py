"""Pooling the features inside boxes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._core.graph.ops import EXACT_EXTENTS, FLOAT, INT32, INT64
from .form import Replacement, RewriteContext, rewrite

MOST_SAMPLES_PER_BIN = 32
_MOST_TAPS_IN_ONE_SUM = 16  # Written out, a sum runs three times as fast as a reduction.

Pick = Callable[[Sequence[ir.Value]], ir.Value]


def _sample_numbers(ctx: RewriteContext, samples: ir.Value, remedy: str) -> ir.Value:
    """0, 1, ... up to the most samples that any bin has."""
    most = ctx.ReduceMax(ctx.Concat(ctx.Reshape(samples, [-1]), [1.0], axis=0))
    limit = ctx.limits.max_items or MOST_SAMPLES_PER_BIN
    ctx.check(ctx.Less(most, limit + 1.0), "bound", f"needs more than {limit} samples across one bin. {remedy}")
    return ctx.cast(ctx.count(ctx.cast(ctx.Min(most, float(limit)), INT64)), FLOAT)


def _grid(ctx: RewriteContext, operator: str, down: ir.Value, across: ir.Value) -> ir.Value:
    """Combines two of [box, bin, tap] into [box, bin down, bin across, tap]."""
    both = ctx.add(operator, ctx.Unsqueeze(down, axes=[2, 4]), ctx.Unsqueeze(across, axes=[1, 3]))
    return ctx.reshape(both, ctx.cut(ctx.Shape(both), 0, 0, 3), ctx.Mul(ctx.size(down, 2), ctx.size(across, 2)))


def _table(ctx: RewriteContext, features: ir.Value) -> ir.Value:
    """A row of channels for each pixel."""
    channels = ctx.static_size(features, 1) or ctx.size(features, 1)
    return ctx.reshape(ctx.Transpose(features, perm=[0, 2, 3, 1]), -1, channels)


def _places(ctx: RewriteContext, first: ir.Value, width: ir.Value, rows: ir.Value, columns: ir.Value) -> ir.Value:
    """Where the pixels of each bin are in the table, from where each box's image starts."""
    first, width = (ctx.Unsqueeze(ctx.cast(value, INT32), axes=[1, 2]) for value in (first, width))
    return ctx.apart(_grid(ctx, "Add", ctx.Add(first, ctx.Mul(rows, width)), columns))


def _image_starts(ctx: RewriteContext, features: ir.Value, images: ir.Value) -> ir.Value:
    return ctx.Mul(ctx.cast(images, INT64), ctx.Mul(ctx.size(features, 2), ctx.size(features, 3)))


def _taps(
    ctx: RewriteContext, start: ir.Value, extent: ir.Value, size: ir.Value, bins: int, ratio: int
) -> tuple[ir.Value, ir.Value]:
    """Along one axis, the pixels that each bin of each box reads, and their weights: [box, bin, tap]."""
    start, step, length = (
        ctx.Unsqueeze(value, axes=[1, 2]) for value in (start, ctx.Div(extent, float(bins)), ctx.cast(size, FLOAT))
    )
    if ratio:
        samples, numbers = ctx.constant(float(ratio)), ctx.constant(np.arange(ratio, dtype=np.float32))
    else:
        # TensorRT multiplies by the reciprocal, which can lift a whole quotient just past itself.
        fewer = ctx.Sub(ctx.Ceil(step), 1.0)
        too_few = ctx.Less(ctx.Mul(fewer, float(bins)), ctx.Unsqueeze(extent, axes=[1, 2]))
        samples = ctx.Add(fewer, ctx.cast(too_few, FLOAT))
        numbers = _sample_numbers(ctx, samples, "Set sampling_ratio, or a larger max_items")
    share = ctx.Div(1.0, ctx.Max(samples, 1.0))
    offsets = ctx.Add(np.arange(bins, dtype=np.float32)[:, None], ctx.Mul(ctx.Add(numbers, 0.5), share))
    position = ctx.Add(start, ctx.Mul(offsets, step))
    outside = ctx.Or(ctx.Less(position, -1.0), ctx.Greater(position, length))
    weight = ctx.Mul(ctx.cast(ctx.And(ctx.Not(outside), ctx.Less(numbers, samples)), FLOAT), share)
    last = ctx.Sub(length, 1.0)
    position = ctx.Min(ctx.Max(position, 0.0), last)
    low = ctx.Floor(position)
    fraction = ctx.Sub(position, low)
    pixels = ctx.Concat(low, ctx.Min(ctx.Add(low, 1.0), last), axis=2)
    return ctx.cast(pixels, INT32), ctx.Concat(
        ctx.Mul(ctx.Sub(1.0, fraction), weight), ctx.Mul(fraction, weight), axis=2
    )


def align_settings(node: ir.Node, opset: int) -> tuple[int, int, int, bool] | None:
    """The bins down and across, the sampling ratio, and whether it is aligned. None unless it averages."""
    get = node.attributes
    if get.get_string("mode", "avg") != "avg":
        return None
    mode = get.get_string("coordinate_transformation_mode", "half_pixel" if opset >= 16 else "output_half_pixel")
    ratio = max(get.get_int("sampling_ratio", 0), 0)
    return get.get_int("output_height", 1), get.get_int("output_width", 1), ratio, mode == "half_pixel"


def aligned_regions(ctx: RewriteContext, nodes: Sequence[Any], pick: Pick) -> ir.Value | None:
    """Each bin is a weighted sum of gathered pixels.

    The RoiAlign `nodes` have the same settings. Of a vector from each of them, `pick` takes one number for each box.
    """
    if (settings := align_settings(nodes[0], ctx.opset)) is None:
        return None
    *bins, ratio, aligned = settings
    tables, described, start = [], [], ctx.constant([0])
    for node in nodes:
        features, boxes, images = node.inputs
        scale = node.attributes.get_float("spatial_scale", 1.0)
        scaled = ctx.Sub(ctx.Mul(ctx.cast(boxes, FLOAT), scale), 0.5 * aligned)
        corners = (ctx.Gather(scaled, column, axis=1) for column in range(4))
        first = ctx.Add(start, _image_starts(ctx, features, images))
        described.append([first, ctx.size(features, 2), ctx.size(features, 3), *corners])
        tables.append(_table(ctx, features))
        start = ctx.Add(start, ctx.size(tables[-1], 0))
    first, height, width, left, top, right, bottom = map(pick, zip(*described, strict=True))
    taps = []
    for low, high, size, count in zip((top, left), (bottom, right), (height, width), bins, strict=True):
        extent = ctx.Sub(high, low) if aligned else ctx.Max(ctx.Sub(high, low), 1.0)
        taps.append(_taps(ctx, low, extent, size, count, ratio))
    (rows, row_weights), (columns, column_weights) = taps
    table = ctx.apart(ctx.Concat(*tables, axis=0)) if len(tables) > 1 else tables[0]
    places = _places(ctx, first, width, rows, columns)
    weights = ctx.cast(ctx.apart(_grid(ctx, "Mul", row_weights, column_weights)), table.dtype)
    # Fused with the transposition, neighbouring threads would read far-apart pixels, which is four times slower.
    return ctx.Transpose(ctx.apart(_weighted_sum(ctx, table, places, weights, 4 * ratio**2)), perm=[0, 3, 1, 2])


def _weighted_sum(ctx: RewriteContext, table: ir.Value, places: ir.Value, weights: ir.Value, taps: int) -> ir.Value:
    if not 0 < taps <= _MOST_TAPS_IN_ONE_SUM:
        terms = ctx.Mul(ctx.Gather(table, places), ctx.Unsqueeze(weights, axes=[4]))
        return ctx.ReduceSum(terms, axes=[3], keepdims=0)
    pixels = (ctx.Gather(table, ctx.Gather(places, tap, axis=3)) for tap in range(taps))
    return functools.reduce(ctx.Add, map(ctx.Mul, pixels, (ctx.Gather(weights, [tap], axis=3) for tap in range(taps))))


@rewrite("RoiAlign", lacking="plugins", name="roi_align")
def roi_align(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes RoiAlign, which TensorRT has only as a plugin, with gathers."""
    return aligned_regions(ctx, [node], lambda values: values[0])


def _bin_size(ctx: RewriteContext, pixels: ir.Value, bins: int) -> ir.Value:
    """Looks bin sizes up in a table. TensorRT divides by the reciprocal, whose rounding can move an edge by a pixel."""
    table = np.arange(EXACT_EXTENTS, dtype=np.float32) / np.float32(bins)
    exact = ctx.Gather(table, ctx.cast(ctx.Min(pixels, EXACT_EXTENTS - 1.0), INT32))
    return ctx.Where(ctx.Less(pixels, float(EXACT_EXTENTS)), exact, ctx.Div(pixels, float(bins)))


@rewrite("MaxRoiPool", name="roi_pool")
def roi_pool(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Each bin gathers as many pixels as the largest one has. A smaller one reads its last pixel over again."""
    features, rois = ctx.operand(0), ctx.cast(ctx.operand(1), FLOAT)
    scaled = ctx.Mul(ctx.cut(rois, 1, 1), ctx.attribute("spatial_scale", 1.0))
    corners = ctx.Mul(ctx.Sign(scaled), ctx.Floor(ctx.Add(ctx.Abs(scaled), 0.5)))
    left, top, right, bottom = (ctx.Unsqueeze(ctx.cut(corners, 1, k, k + 1), axes=[2]) for k in range(4))
    taps, filled = [], []
    for axis, (start, end) in enumerate(((top, bottom), (left, right))):
        bins, size = ctx.attribute("pooled_shape")[axis], ctx.cast(ctx.size(features, 2 + axis), FLOAT)
        step = _bin_size(ctx, ctx.Max(ctx.Add(ctx.Sub(end, start), 1.0), 1.0), bins)
        numbers = np.arange(bins, dtype=np.float32)[:, None]
        low, high = (
            ctx.Min(ctx.Relu(ctx.Add(edge, start)), size)
            for edge in (ctx.Floor(ctx.Mul(step, numbers)), ctx.Ceil(ctx.Mul(step, numbers + 1)))
        )
        wanted = ctx.Add(low, _sample_numbers(ctx, ctx.Sub(high, low), "Pass a larger max_items"))
        taps.append(ctx.cast(ctx.Relu(ctx.Min(wanted, ctx.Sub(high, 1.0))), INT32))
        filled.append(ctx.Greater(high, low))
    first = _image_starts(ctx, features, ctx.Gather(rois, 0, axis=1))
    pixels = ctx.Gather(_table(ctx, features), _places(ctx, first, ctx.size(features, 3), *taps))
    pooled = ctx.ReduceMax(pixels, axes=[3], keepdims=0)
    return ctx.Transpose(ctx.apart(ctx.Where(_grid(ctx, "And", *filled), pooled, 0)), perm=[0, 3, 1, 2])
