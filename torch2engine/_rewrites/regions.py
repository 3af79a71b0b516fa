"""Sampling features at computed positions."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .._graph.ops import FLOAT, INT32, INT64
from .form import Replacement, Site, rewrite

MOST_SAMPLES_PER_BIN = 32


def _taps(site: Site, start: ir.Value, extent: ir.Value, bins: int, size: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Along one axis, the pixels that each bin of each box reads, and their weights: [box, bin, tap]."""
    start, step = (site.Unsqueeze(value, axes=[1, 2]) for value in (start, site.Div(extent, float(bins))))
    if ratio := site.attribute("sampling_ratio", 0):
        samples, numbers = site.constant(float(ratio)), site.constant(np.arange(ratio, dtype=np.float32))
    else:
        samples = site.Ceil(step)
        most = site.ReduceMax(site.Concat(site.Reshape(samples, [-1]), [1.0], axis=0))
        limit = site.limits.max_items or MOST_SAMPLES_PER_BIN
        message = f"needs more than {limit} samples across one bin. Set sampling_ratio, or a larger max_items"
        site.check(site.Less(most, limit + 1.0), "bound", message)
        numbers = site.cast(site.count(site.cast(site.Min(most, float(limit)), INT64)), FLOAT)
    share = site.Div(1.0, site.Max(samples, 1.0))
    offsets = site.Add(np.arange(bins, dtype=np.float32)[:, None], site.Mul(site.Add(numbers, 0.5), share))
    position, length = site.Add(start, site.Mul(offsets, step)), site.cast(size, FLOAT)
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


@rewrite("RoiAlign", lacking="plugins")
def roi_align(node: ir.Node, site: Site) -> Replacement:
    """Only a plugin has this. Each bin is a weighted sum of gathered pixels."""
    features, boxes, images = map(site.operand, range(3))
    if site.attribute("mode", "avg") != "avg":
        return None
    default_mode = "half_pixel" if site.opset >= 16 else "output_half_pixel"
    aligned = site.attribute("coordinate_transformation_mode", default_mode) == "half_pixel"
    scaled = site.Sub(site.Mul(site.cast(boxes, FLOAT), site.attribute("spatial_scale", 1.0)), 0.5 * aligned)
    left, top, right, bottom = (site.Gather(scaled, column, axis=1) for column in range(4))
    channels, height, width = (site.size(features, axis) for axis in (1, 2, 3))
    taps = []
    for start, end, name, size in ((top, bottom, "output_height", height), (left, right, "output_width", width)):
        extent = site.Sub(end, start) if aligned else site.Max(site.Sub(end, start), 1.0)
        taps.append(_taps(site, start, extent, site.attribute(name, 1), size))
    (rows, row_weights), (columns, column_weights) = taps
    rows = site.Add(rows, site.Unsqueeze(site.Mul(site.cast(images, INT32), site.cast(height, INT32)), axes=[1, 2]))

    def grid(operator: str, down: ir.Value, across: ir.Value) -> ir.Value:
        both = site.add(operator, site.Unsqueeze(down, axes=[2, 4]), site.Unsqueeze(across, axes=[1, 3]))
        return site.reshape(
            both, site.cut(site.Shape(both), 0, 0, 3), site.Mul(site.size(down, 2), site.size(across, 2))
        )

    table = site.reshape(site.Transpose(features, perm=[0, 2, 3, 1]), -1, channels)
    pixels = site.Gather(table, grid("Add", site.Mul(rows, site.cast(width, INT32)), columns))
    weights = site.Unsqueeze(site.cast(grid("Mul", row_weights, column_weights), features.dtype), axes=[4])
    return site.Transpose(site.ReduceSum(site.Mul(pixels, weights), axes=[3], keepdims=0), perm=[0, 3, 1, 2])


@rewrite("DeformConv", lacking="plugins")
def deformable_convolution(node: ir.Node, site: Site) -> Replacement:
    """Only a plugin has this. GridSample reads each tap, and a 1x1 convolution combines them."""
    image, kernel, offsets, bias, mask = map(site.operand, range(5))
    if site.rank(kernel) != 4:
        return None
    filters, depth, *window = (site.fixed_size(kernel, axis) for axis in range(4))
    groups, offset_groups = site.attribute("group", 1), site.attribute("offset_group", 1)
    taps, channels = window[0] * window[1], depth * groups
    batch, out = site.size(image, 0), [site.size(offsets, 2), site.size(offsets, 3)]
    stacked = site.Mul(batch, offset_groups)
    shifts = site.reshape(site.cast(offsets, FLOAT), stacked, taps, 2, *out)
    # A border of zeros reads the same as the outside, and keeps each size above 1, where GridSample is ill-defined.
    padded = site.Pad(site.cast(image, FLOAT), [0, 0, 1, 1, 0, 0, 1, 1])
    coordinates = []
    for axis in (0, 1):
        stride, dilation = (site.attribute(name, (1, 1))[axis] for name in ("strides", "dilations"))
        within = np.indices(window)[axis].reshape(-1, 1, 1) * dilation - site.attribute("pads", (0, 0))[axis] + 1
        origin = site.along(site.Mul(site.cast(site.count(out[axis]), FLOAT), float(stride)), axis, 2)
        position = site.Add(site.Add(origin, within), site.Gather(shifts, axis, axis=2))
        span = site.cast(site.Sub(site.size(padded, 2 + axis), 1), FLOAT)
        coordinates.append(site.Unsqueeze(site.Sub(site.Div(site.Mul(position, 2.0), span), 1.0), axes=[4]))
    grid = site.reshape(site.Concat(*reversed(coordinates), axis=4), stacked, site.Mul(out[0], taps), out[1], 2)
    planes = site.reshape(padded, stacked, channels // offset_groups, site.size(padded, 2), site.size(padded, 3))
    sampled = site.cast(site.GridSample(planes, grid, align_corners=1), image.dtype)
    if mask is not None:
        sampled = site.Mul(sampled, site.reshape(mask, stacked, 1, site.Mul(out[0], taps), out[1]))
    pointwise = site.Reshape(kernel, [filters, depth * taps, 1, 1])
    return site.Conv(
        site.reshape(sampled, batch, channels * taps, *out), pointwise, *filter(None, [bias]), group=groups
    )


@rewrite("AffineGrid")
def affine_grid(node: ir.Node, site: Site) -> Replacement:
    """The matrices, applied to evenly spaced coordinates."""
    theta, shape = site.cast(site.operand(0), FLOAT), site.operand(1)
    dimensions = site.fixed_size(site.operand(0), 1)
    columns = site.Unsqueeze(theta, axes=list(range(1, dimensions + 1)))
    grid = site.Gather(columns, dimensions, axis=-1)
    for axis in range(dimensions):
        size = site.Gather(shape, [2 + axis])
        length = site.cast(size, FLOAT)
        centred = site.Sub(site.Mul(site.cast(site.count(size), FLOAT), 2.0), site.Sub(length, 1.0))
        steps = site.Div(centred, site.Max(site.Sub(length, float(site.attribute("align_corners", 0))), 1.0))
        term = site.Mul(
            site.along(steps, axis + 1, dimensions + 2), site.Gather(columns, dimensions - 1 - axis, axis=-1)
        )
        grid = site.Add(grid, term)
    return site.cast(grid, site.operand(0).dtype)
