"""Sampling features on a computed grid."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..._core.graph.ops import FLOAT
from .form import Replacement, RewriteContext, rewrite


@rewrite("DeformConv", lacking="plugins", name="deformable_convolution")
def deformable_convolution(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Replaces the plugin-only DeformConv: GridSample reads each tap, and a 1x1 convolution combines them."""
    image, kernel, offsets, bias, mask = map(ctx.operand, range(5))
    if ctx.rank(kernel) != 4:
        return None
    filters, depth, *window = (ctx.fixed_size(kernel, axis) for axis in range(4))
    groups, offset_groups = ctx.attribute("group", 1), ctx.attribute("offset_group", 1)
    taps, channels = window[0] * window[1], depth * groups
    batch, out = ctx.size(image, 0), [ctx.size(offsets, 2), ctx.size(offsets, 3)]
    stacked = ctx.Mul(batch, offset_groups)
    shifts = ctx.reshape(ctx.cast(offsets, FLOAT), stacked, taps, 2, *out)
    # A border of zeros reads the same as the outside, and keeps each size above 1, where GridSample is ill-defined.
    padded = ctx.Pad(ctx.cast(image, FLOAT), [0, 0, 1, 1, 0, 0, 1, 1])
    coordinates = []
    for axis in (0, 1):
        stride, dilation = (ctx.attribute(name, (1, 1))[axis] for name in ("strides", "dilations"))
        within = np.indices(window)[axis].reshape(-1, 1, 1) * dilation - ctx.attribute("pads", (0, 0))[axis] + 1
        origin = ctx.along(ctx.Mul(ctx.cast(ctx.count(out[axis]), FLOAT), float(stride)), axis, 2)
        position = ctx.Add(ctx.Add(origin, within), ctx.Gather(shifts, axis, axis=2))
        span = ctx.cast(ctx.Sub(ctx.size(padded, 2 + axis), 1), FLOAT)
        coordinates.append(ctx.Unsqueeze(ctx.Sub(ctx.Div(ctx.Mul(position, 2.0), span), 1.0), axes=[4]))
    grid = ctx.reshape(ctx.Concat(*reversed(coordinates), axis=4), stacked, ctx.Mul(out[0], taps), out[1], 2)
    planes = ctx.reshape(padded, stacked, channels // offset_groups, ctx.size(padded, 2), ctx.size(padded, 3))
    sampled = ctx.cast(ctx.GridSample(planes, grid, align_corners=1), image.dtype)
    if mask is not None:
        sampled = ctx.Mul(sampled, ctx.reshape(mask, stacked, 1, ctx.Mul(out[0], taps), out[1]))
    pointwise = ctx.Reshape(kernel, [filters, depth * taps, 1, 1])
    return ctx.Conv(ctx.reshape(sampled, batch, channels * taps, *out), pointwise, *filter(None, [bias]), group=groups)


@rewrite("AffineGrid", name="affine_grid")
def affine_grid(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """The matrices, applied to evenly spaced coordinates."""
    theta, shape = ctx.cast(ctx.operand(0), FLOAT), ctx.operand(1)
    dimensions = ctx.fixed_size(ctx.operand(0), 1)
    columns = ctx.Unsqueeze(theta, axes=list(range(1, dimensions + 1)))
    grid = ctx.Gather(columns, dimensions, axis=-1)
    for axis in range(dimensions):
        size = ctx.Gather(shape, [2 + axis])
        length = ctx.cast(size, FLOAT)
        centred = ctx.Sub(ctx.Mul(ctx.cast(ctx.count(size), FLOAT), 2.0), ctx.Sub(length, 1.0))
        steps = ctx.Div(centred, ctx.Max(ctx.Sub(length, float(ctx.attribute("align_corners", 0))), 1.0))
        term = ctx.Mul(ctx.along(steps, axis + 1, dimensions + 2), ctx.Gather(columns, dimensions - 1 - axis, axis=-1))
        grid = ctx.Add(grid, term)
    return ctx.cast(grid, ctx.operand(0).dtype)
