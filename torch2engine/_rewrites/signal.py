"""Fourier transforms, and folding patches back into an image."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from .._graph.analysis import constant
from .._graph.ops import FLOAT, INT32, INT64
from .form import NotHereError, Replacement, Site, rewrite

LONGEST_TRANSFORM = 4096


def _transform(
    site: Site, signal: ir.Value, length: ir.Value, is_complex: bool, inverse: bool, onesided: bool
) -> ir.Value:
    """The DFT along the last axis but one, of a signal that is no longer than `length`."""
    kept = site.Add(site.Div(length, 2), 1) if onesided else length
    times = site.Unsqueeze(site.cast(site.count(site.size(signal, -2)), INT32), axes=[1])
    turns = site.Mod(site.Mul(times, site.cast(site.count(kept), INT32)), site.cast(length, INT32))
    count = site.cast(length, FLOAT)
    angles = site.Mul(site.cast(turns, FLOAT), site.Div((2 if inverse else -2) * math.pi, count))
    cos, sin = site.Cos(angles), site.Sin(angles)
    wide = site.cast(signal, FLOAT)
    real = site.Gather(wide, 0, axis=-1)
    parts = [site.MatMul(real, cos), site.MatMul(real, sin)]
    if is_complex:
        imaginary = site.Gather(wide, 1, axis=-1)
        parts = [site.Sub(parts[0], site.MatMul(imaginary, sin)), site.Add(parts[1], site.MatMul(imaginary, cos))]
    result = site.Concat(*(site.Unsqueeze(part, axes=[-1]) for part in parts), axis=-1)
    return site.cast(site.Div(result, count) if inverse else result, signal.dtype)


def _limited(site: Site, length: ir.Value) -> ir.Value:
    fixed = constant(length)
    if fixed is not None and fixed.item() > LONGEST_TRANSFORM:
        raise NotHereError
    if fixed is None:
        site.check(
            site.Less(length, LONGEST_TRANSFORM + 1), "bound", f"is longer than the limit of {LONGEST_TRANSFORM}"
        )
    return site.Min(site.Reshape(site.cast(length, INT64), [1]), LONGEST_TRANSFORM)


@rewrite("DFT")
def fourier_transform(node: ir.Node, site: Site) -> Replacement:
    """A product with sines and cosines. They take the square of the length in memory, which is therefore limited."""
    signal, given, rank = site.operand(0), site.operand(1), site.rank(site.operand(0))
    axis = (
        site.attribute("axis", 1)
        if site.opset < 20
        else -2
        if site.operand(2) is None
        else site.known(site.operand(2)).item()
    )
    inverse, onesided = bool(site.attribute("inverse", 0)), bool(site.attribute("onesided", 0))
    order = list(range(rank))
    order[axis], order[-2] = order[-2], order[axis]
    moved = site.Transpose(signal, perm=order)
    static = site.static_size(signal, axis)
    size = site.size(signal, axis) if static is None else site.constant([static])
    if inverse and onesided:  # Half a spectrum to a real signal: every bin with a mirror image counts twice.
        length = _limited(site, given or site.Mul(site.Sub(size, 1), 2))
        moved = site.cut(moved, -2, 0, site.Add(site.Div(length, 2), 1))
        bins = site.Unsqueeze(site.count(site.size(moved, -2)), axes=[1])
        mirrored = site.And(site.Greater(bins, 0), site.Less(site.Mul(bins, 2), length))
        moved = site.Mul(moved, site.Add(site.cast(mirrored, signal.dtype), 1))
        return site.Transpose(site.cut(_transform(site, moved, length, True, True, False), -1, 0, 1), perm=order)
    length = _limited(site, given or size)
    result = _transform(
        site, site.cut(moved, -2, 0, length), length, site.fixed_size(signal, -1) == 2, inverse, onesided
    )
    return site.Transpose(result, perm=order)


@rewrite("STFT")
def short_time_fourier_transform(node: ir.Node, site: Site) -> Replacement:
    """The frames are gathered, windowed and transformed."""
    signal, hop, window, given = map(site.operand, range(4))
    length = _limited(site, given or site.constant([site.fixed_size(window, 0)]))
    if site.rank(signal) == 2:  # Exporters leave out the axis of the one real component.
        signal, is_complex = site.Unsqueeze(signal, axes=[2]), False
    else:
        is_complex = site.fixed_size(signal, -1) == 2
    hop = site.cast(hop, INT64)
    starts = site.Mul(site.count(site.Add(site.Div(site.Sub(site.size(signal, 1), length), hop), 1)), hop)
    frames = site.Gather(signal, site.Add(site.Unsqueeze(starts, axes=[1]), site.count(length)), axis=1)
    if window is not None:
        frames = site.Mul(frames, site.Unsqueeze(window, axes=[1]))
    return _transform(site, frames, length, is_complex, False, bool(site.attribute("onesided", 1)))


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
