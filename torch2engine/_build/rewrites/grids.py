"""Sampling features on a computed grid."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..._core.graph.ops import FLOAT
from .form import Replacement, Site, rewrite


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
