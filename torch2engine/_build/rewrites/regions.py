"""Pooling the features inside boxes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._core.graph.ops import EXACT_EXTENTS, FLOAT, INT32, INT64
from .form import Replacement, Site, rewrite

MOST_SAMPLES_PER_BIN = 32
_MOST_TAPS_IN_ONE_SUM = 16  # Written out, a sum runs three times as fast as a reduction.

Pick = Callable[[Sequence[ir.Value]], ir.Value]


def _sample_numbers(site: Site, samples: ir.Value, remedy: str) -> ir.Value:
    """0, 1, ... up to the most samples that any bin has."""
    most = site.ReduceMax(site.Concat(site.Reshape(samples, [-1]), [1.0], axis=0))
    limit = site.limits.max_items or MOST_SAMPLES_PER_BIN
    site.check(site.Less(most, limit + 1.0), "bound", f"needs more than {limit} samples across one bin. {remedy}")
    return site.cast(site.count(site.cast(site.Min(most, float(limit)), INT64)), FLOAT)


def _grid(site: Site, operator: str, down: ir.Value, across: ir.Value) -> ir.Value:
    """Combines two of [box, bin, tap] into [box, bin down, bin across, tap]."""
    both = site.add(operator, site.Unsqueeze(down, axes=[2, 4]), site.Unsqueeze(across, axes=[1, 3]))
    return site.reshape(both, site.cut(site.Shape(both), 0, 0, 3), site.Mul(site.size(down, 2), site.size(across, 2)))


def _table(site: Site, features: ir.Value) -> ir.Value:
    """A row of channels for each pixel."""
    channels = site.static_size(features, 1) or site.size(features, 1)
    return site.reshape(site.Transpose(features, perm=[0, 2, 3, 1]), -1, channels)


def _places(site: Site, first: ir.Value, width: ir.Value, rows: ir.Value, columns: ir.Value) -> ir.Value:
    """Where the pixels of each bin are in the table, from where each box's image starts."""
    first, width = (site.Unsqueeze(site.cast(value, INT32), axes=[1, 2]) for value in (first, width))
    return site.apart(_grid(site, "Add", site.Add(first, site.Mul(rows, width)), columns))


def _image_starts(site: Site, features: ir.Value, images: ir.Value) -> ir.Value:
    return site.Mul(site.cast(images, INT64), site.Mul(site.size(features, 2), site.size(features, 3)))


def _taps(
    site: Site, start: ir.Value, extent: ir.Value, size: ir.Value, bins: int, ratio: int
) -> tuple[ir.Value, ir.Value]:
    """Along one axis, the pixels that each bin of each box reads, and their weights: [box, bin, tap]."""
    start, step, length = (
        site.Unsqueeze(value, axes=[1, 2]) for value in (start, site.Div(extent, float(bins)), site.cast(size, FLOAT))
    )
    if ratio:
        samples, numbers = site.constant(float(ratio)), site.constant(np.arange(ratio, dtype=np.float32))
    else:
        # TensorRT multiplies by the reciprocal, which can lift a whole quotient just past itself.
        fewer = site.Sub(site.Ceil(step), 1.0)
        too_few = site.Less(site.Mul(fewer, float(bins)), site.Unsqueeze(extent, axes=[1, 2]))
        samples = site.Add(fewer, site.cast(too_few, FLOAT))
        numbers = _sample_numbers(site, samples, "Set sampling_ratio, or a larger max_items")
    share = site.Div(1.0, site.Max(samples, 1.0))
    offsets = site.Add(np.arange(bins, dtype=np.float32)[:, None], site.Mul(site.Add(numbers, 0.5), share))
    position = site.Add(start, site.Mul(offsets, step))
    outside = site.Or(site.Less(position, -1.0), site.Greater(position, length))
    weight = site.Mul(site.cast(site.And(site.Not(outside), site.Less(numbers, samples)), FLOAT), share)
    last = site.Sub(length, 1.0)
    position = site.Min(site.Max(position, 0.0), last)
    low = site.Floor(position)
    fraction = site.Sub(position, low)
    pixels = site.Concat(low, site.Min(site.Add(low, 1.0), last), axis=2)
    return site.cast(pixels, INT32), site.Concat(
        site.Mul(site.Sub(1.0, fraction), weight), site.Mul(fraction, weight), axis=2
    )


def align_settings(node: ir.Node, opset: int) -> tuple[int, int, int, bool] | None:
    """The bins down and across, the sampling ratio, and whether it is aligned. None unless it averages."""
    get = node.attributes
    if get.get_string("mode", "avg") != "avg":
        return None
    mode = get.get_string("coordinate_transformation_mode", "half_pixel" if opset >= 16 else "output_half_pixel")
    ratio = max(get.get_int("sampling_ratio", 0), 0)
    return get.get_int("output_height", 1), get.get_int("output_width", 1), ratio, mode == "half_pixel"


def aligned_regions(site: Site, nodes: Sequence[Any], pick: Pick) -> ir.Value | None:
    """Each bin is a weighted sum of gathered pixels.

    The RoiAlign `nodes` have the same settings. Of a vector from each of them, `pick` takes one number for each box.
    """
    if (settings := align_settings(nodes[0], site.opset)) is None:
        return None
    *bins, ratio, aligned = settings
    tables, described, start = [], [], site.constant([0])
    for node in nodes:
        features, boxes, images = node.inputs
        scale = node.attributes.get_float("spatial_scale", 1.0)
        scaled = site.Sub(site.Mul(site.cast(boxes, FLOAT), scale), 0.5 * aligned)
        corners = (site.Gather(scaled, column, axis=1) for column in range(4))
        first = site.Add(start, _image_starts(site, features, images))
        described.append([first, site.size(features, 2), site.size(features, 3), *corners])
        tables.append(_table(site, features))
        start = site.Add(start, site.size(tables[-1], 0))
    first, height, width, left, top, right, bottom = map(pick, zip(*described, strict=True))
    taps = []
    for low, high, size, count in zip((top, left), (bottom, right), (height, width), bins, strict=True):
        extent = site.Sub(high, low) if aligned else site.Max(site.Sub(high, low), 1.0)
        taps.append(_taps(site, low, extent, size, count, ratio))
    (rows, row_weights), (columns, column_weights) = taps
    table = site.apart(site.Concat(*tables, axis=0)) if len(tables) > 1 else tables[0]
    places = _places(site, first, width, rows, columns)
    weights = site.cast(site.apart(_grid(site, "Mul", row_weights, column_weights)), table.dtype)
    # Fused with the transposition, neighbouring threads would read far-apart pixels, which is four times slower.
    return site.Transpose(site.apart(_weighted_sum(site, table, places, weights, 4 * ratio**2)), perm=[0, 3, 1, 2])


def _weighted_sum(site: Site, table: ir.Value, places: ir.Value, weights: ir.Value, taps: int) -> ir.Value:
    if not 0 < taps <= _MOST_TAPS_IN_ONE_SUM:
        terms = site.Mul(site.Gather(table, places), site.Unsqueeze(weights, axes=[4]))
        return site.ReduceSum(terms, axes=[3], keepdims=0)
    pixels = (site.Gather(table, site.Gather(places, tap, axis=3)) for tap in range(taps))
    return functools.reduce(
        site.Add, map(site.Mul, pixels, (site.Gather(weights, [tap], axis=3) for tap in range(taps)))
    )


@rewrite("RoiAlign", lacking="plugins")
def roi_align(node: ir.Node, site: Site) -> Replacement:
    """Only a plugin has this."""
    return aligned_regions(site, [node], lambda values: values[0])


def _bin_size(site: Site, pixels: ir.Value, bins: int) -> ir.Value:
    """TensorRT multiplies by the reciprocal, and that last bit would move an edge by a pixel. A table is exact."""
    table = np.arange(EXACT_EXTENTS, dtype=np.float32) / np.float32(bins)
    exact = site.Gather(table, site.cast(site.Min(pixels, EXACT_EXTENTS - 1.0), INT32))
    return site.Where(site.Less(pixels, float(EXACT_EXTENTS)), exact, site.Div(pixels, float(bins)))


@rewrite("MaxRoiPool")
def roi_pool(node: ir.Node, site: Site) -> Replacement:
    """Each bin gathers as many pixels as the largest one has. A smaller one reads its last pixel over again."""
    features, rois = site.operand(0), site.cast(site.operand(1), FLOAT)
    scaled = site.Mul(site.cut(rois, 1, 1), site.attribute("spatial_scale", 1.0))
    corners = site.Mul(site.Sign(scaled), site.Floor(site.Add(site.Abs(scaled), 0.5)))
    left, top, right, bottom = (site.Unsqueeze(site.cut(corners, 1, k, k + 1), axes=[2]) for k in range(4))
    taps, filled = [], []
    for axis, (start, end) in enumerate(((top, bottom), (left, right))):
        bins, size = site.attribute("pooled_shape")[axis], site.cast(site.size(features, 2 + axis), FLOAT)
        step = _bin_size(site, site.Max(site.Add(site.Sub(end, start), 1.0), 1.0), bins)
        numbers = np.arange(bins, dtype=np.float32)[:, None]
        low, high = (
            site.Min(site.Relu(site.Add(edge, start)), size)
            for edge in (site.Floor(site.Mul(step, numbers)), site.Ceil(site.Mul(step, numbers + 1)))
        )
        wanted = site.Add(low, _sample_numbers(site, site.Sub(high, low), "Pass a larger max_items"))
        taps.append(site.cast(site.Relu(site.Min(wanted, site.Sub(high, 1.0))), INT32))
        filled.append(site.Greater(high, low))
    first = _image_starts(site, features, site.Gather(rois, 0, axis=1))
    pixels = site.Gather(_table(site, features), _places(site, first, site.size(features, 3), *taps))
    pooled = site.ReduceMax(pixels, axes=[3], keepdims=0)
    return site.Transpose(site.apart(site.Where(_grid(site, "And", *filled), pooled, 0)), perm=[0, 3, 1, 2])
