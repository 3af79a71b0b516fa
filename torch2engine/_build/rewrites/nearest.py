"""Nearest-neighbour resizing that picks the same pixels as PyTorch at every size.

PyTorch takes pixel floor(place * step), with both the step and the product rounded to float32. ONNX Runtime and
TensorRT round in other ways, and so pick the neighbour where the exact product is a whole number.
"""

from __future__ import annotations

from fractions import Fraction

import numpy as np
import onnx_ir as ir

from ..._core.arrays import Array
from ..._core.graph.analysis import constant
from ..._core.graph.ops import FLOAT, INT32, INT64
from .form import Replacement, RewriteContext, rewrite
from .resizing import quotient
from .scaled_lengths import as_written, scaled_length

# Where in its pixel a result is sampled, for PyTorch's "nearest" and "nearest-exact".
_OFFSETS = {("asymmetric", "floor"): 0.0, ("half_pixel", "round_prefer_ceil"): 0.5}
_PLACES_COMPARED = 1 << 16


def _sources(count: int, factor: Fraction, offset: float) -> Array | None:
    """PyTorch's pixel for each result, or None if every way of rounding picks the same ones."""
    places = np.arange(count, dtype=np.float32) + np.float32(offset)
    picked = np.floor(places * np.float32(1 / float(factor))).astype(np.int64)
    divided = np.floor(places / np.float32(float(factor)))
    exact = np.floor(places.astype(np.float64) * factor.denominator / factor.numerator)
    return None if (picked == divided).all() and (picked == exact).all() else picked


def _indices(node: ir.Node, ctx: RewriteContext, axis: int, offset: float) -> tuple[ir.Value, bool]:
    """The pixels to take along an axis, and whether Resize might take others."""
    data, sizes = ctx.operand(0), ctx.operand(3)
    factor = as_written(float(ctx.known(ctx.operand(2))[axis])) if sizes is None else None
    before = ctx.static_size(data, axis)
    after = int(before * float(factor)) if before and factor else ctx.static_size(node.outputs[0], axis)
    if before and after:
        ratio = factor or Fraction(after, before)
        picked = _sources(after, ratio, offset)
        differs = picked is not None or after != ctx.static_size(node.outputs[0], axis)
        if picked is None:
            picked = ((np.arange(after) + offset) * ratio.denominator / ratio.numerator).astype(np.int64)
        return ctx.constant(picked.clip(max=before - 1), INT32), differs
    size = ctx.size(data, axis)
    if factor is None:
        length = ctx.Gather(sizes, [axis])
        step, differs = quotient(ctx, size, length), True
    else:
        length, step = scaled_length(ctx, size, factor), ctx.constant(1 / float(factor))
        differs = 32 % factor.denominator > 0 or _sources(_PLACES_COMPARED, factor, offset) is not None
    places = ctx.Mul(ctx.Add(ctx.cast(ctx.count(length), FLOAT), offset), step)
    return ctx.apart(ctx.cast(ctx.Min(ctx.cast(ctx.Floor(places), INT64), ctx.Sub(size, 1)), INT32)), differs


@rewrite("Resize", name="nearest_by_gathers")
def nearest_by_gathers(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """One gather for each axis. Resize stays wherever it is exact, as it is for a factor of 2."""
    rule = ctx.attribute("coordinate_transformation_mode", "half_pixel"), ctx.attribute("nearest_mode")
    if not ctx.is_from_pytorch or ctx.attribute("mode", "nearest") != "nearest" or rule not in _OFFSETS:
        return None
    result = ctx.operand(0)
    scales = constant(ctx.operand(2)) if ctx.operand(3) is None else None
    axes = [axis for axis in range(2, ctx.rank(result)) if scales is None or scales[axis] != 1]
    found = {axis: _indices(node, ctx, axis, _OFFSETS[rule]) for axis in axes}
    if not any(differs for _, differs in found.values()):
        return None
    for axis, (indices, _) in found.items():
        result = ctx.Gather(result, indices, axis=axis)
    return result
