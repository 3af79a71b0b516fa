"""Resize, one axis at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from ..._core.graph.analysis import constant, static_shape
from ..._core.graph.ops import FLOAT, INT64
from .control_flow import is_behind_control_flow
from .form import NotHereError, Replacement, RewriteContext, rewrite
from .scaled_lengths import as_written, rounds_differently, scaled_length

_CENTRED = ("half_pixel", "pytorch_half_pixel")
_USUAL = (*_CENTRED, "asymmetric", "align_corners")
_CROPPING, _SYMMETRIC = "tf_crop_and_resize", "half_pixel_symmetric"
_USUAL_LENGTHS = 1 << 16
_TAPS = {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}


class _Axis(NamedTuple):
    """`size` is its length before, and `length` after. `step` holds the results' spacing, in input pixels."""

    number: int
    size: ir.Value
    length: ir.Value
    step: ir.Value
    position: int  # Among the axes that the node lists.


def quotient(ctx: RewriteContext, size: ir.Value, length: ir.Value) -> ir.Value:
    """TensorRT may multiply by the reciprocal, and that last bit can decide which pixel is nearest.

    There, the 24 bits of the quotient are found with integers. A division by a power of two is exact either way.
    """
    places = ctx.count(length)
    if ctx.attribute("mode", "nearest") == "nearest":
        size, length = ctx.Max(size, 1), ctx.Max(length, 1)
        powers = ctx.constant([2**bit for bit in range(48)])
        too_small = ctx.Less(powers, ctx.Div(ctx.Add(ctx.Mul(length, 2**23), ctx.Sub(size, 1)), size))
        scale = ctx.Add(ctx.ReduceSum(ctx.Mul(powers, ctx.cast(too_small, INT64)), axes=[0]), 1)
        size, length = ctx.Div(ctx.Add(ctx.Mul(size, scale), ctx.Div(length, 2)), length), scale
    # Computed for each position: after control flow, two equal quotients of sizes alone fail to build.
    return ctx.Div(ctx.cast(ctx.Max(size, ctx.Neg(places)), FLOAT), ctx.cast(length, FLOAT))


def _resized_axes(node: ir.Node, ctx: RewriteContext) -> Iterator[_Axis]:
    data, scales, sizes = ctx.operand(0), ctx.operand(2), ctx.operand(3)
    rank, fixed = ctx.rank(data), constant(scales) if sizes is None else None
    shapes = list(zip(ctx.seen_shapes(data), ctx.seen_shapes(node.outputs[0]), strict=False))
    if not shapes:
        raise NotHereError
    axes = [axis % rank for axis in ctx.attribute("axes", range(rank))]
    if sizes is not None and _policy(ctx) != "stretch":
        ratios = ctx.Div(ctx.cast(sizes, FLOAT), ctx.cast(ctx.Gather(ctx.Shape(data), axes), FLOAT))
        scale = ctx.add("ReduceMin" if _policy(ctx) == "not_larger" else "ReduceMax", ratios, axes=[0])
        for position, axis in enumerate(axes):
            size = ctx.size(data, axis)
            length = ctx.cast(ctx.Floor(ctx.Add(ctx.Mul(ctx.cast(size, FLOAT), scale), 0.5)), INT64)
            yield _Axis(axis, size, length, ctx.Div(1.0, scale), position)
        return
    for position, axis in enumerate(axes):
        seems_kept = axis < 2 and all(before[axis] == after[axis] for before, after in shapes)
        if (seems_kept if fixed is None else fixed[position] == 1) and _alignment(ctx) != _CROPPING:
            continue
        size = ctx.size(data, axis)
        if sizes is not None:
            length = ctx.Gather(sizes, [position])
            yield _Axis(axis, size, length, quotient(ctx, size, length), position)
            continue
        scale = ctx.Gather(scales, [position])
        if fixed is not None and ctx.is_from_pytorch:
            length = scaled_length(ctx, size, as_written(float(fixed[position])))
        else:
            length = ctx.cast(ctx.Floor(ctx.Mul(ctx.cast(size, FLOAT), scale)), INT64)
        step = ctx.Div(1.0, scale) if fixed is None else ctx.constant([1 / float(fixed[position])])
        yield _Axis(axis, size, length, step, position)


def _policy(ctx: RewriteContext) -> str:
    return str(ctx.attribute("keep_aspect_ratio_policy", "stretch"))


def _filter(ctx: RewriteContext, distance: ir.Value) -> ir.Value:
    if ctx.attribute("mode") == "linear":
        return ctx.Relu(ctx.Sub(1.0, distance))
    a = ctx.attribute("cubic_coeff_a", -0.75)
    near = ctx.Add(ctx.Mul(ctx.Sub(ctx.Mul(distance, a + 2), a + 3), ctx.Mul(distance, distance)), 1.0)
    far = ctx.Mul(ctx.Sub(ctx.Mul(ctx.Add(ctx.Mul(ctx.Sub(distance, 5.0), distance), 8.0), distance), 4.0), a)
    return ctx.Where(ctx.Less(distance, 1.0), near, ctx.Where(ctx.Less(distance, 2.0), far, 0.0))


def _alignment(ctx: RewriteContext) -> str:
    return str(ctx.attribute("coordinate_transformation_mode", "half_pixel"))


def _centres(ctx: RewriteContext, axis: _Axis) -> ir.Value:
    """Where each result lies among the input's pixels."""
    places = ctx.cast(ctx.count(axis.length), FLOAT)
    if _alignment(ctx) in _CENTRED:
        return ctx.Sub(ctx.Mul(ctx.Add(places, 0.5), axis.step), 0.5)
    if _alignment(ctx) == "asymmetric":
        return ctx.Mul(places, axis.step)
    spans = [ctx.cast(span, FLOAT) for span in (ctx.Sub(axis.size, 1), ctx.Max(ctx.Sub(axis.length, 1), 1))]
    if _alignment(ctx) == "align_corners":
        return ctx.Mul(places, ctx.Div(*spans))
    if _alignment(ctx) == _SYMMETRIC:
        from_middle = ctx.Sub(places, ctx.Mul(ctx.cast(ctx.Sub(axis.length, 1), FLOAT), 0.5))
        return ctx.Add(ctx.Mul(from_middle, axis.step), ctx.Mul(spans[0], 0.5))
    bounds = ctx.Gather(ctx.Reshape(ctx.cast(ctx.operand(1), FLOAT), [2, -1]), axis.position, axis=1)
    start, end = (ctx.Gather(bounds, [row]) for row in range(2))
    share = ctx.Where(ctx.Greater(axis.length, 1), ctx.Div(places, spans[1]), 0.5)
    return ctx.Mul(ctx.Add(start, ctx.Mul(share, ctx.Sub(end, start))), spans[0])


def _pixels(ctx: RewriteContext, data: ir.Value, places: ir.Value, axis: _Axis) -> ir.Value:
    """The edge pixels stand in for those beyond them."""
    index = ctx.Min(ctx.Max(ctx.cast(places, INT64), 0), ctx.Sub(axis.size, 1))
    return ctx.Gather(data, index, axis=axis.number)


@rewrite("Resize", name="antialiased_resize")
def antialiased_resize(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """One matmul for each resized axis, with weights computed from the sizes."""
    if not ctx.attribute("antialias") or ctx.attribute("mode") not in _TAPS or _alignment(ctx) not in _CENTRED:
        return None
    data = ctx.operand(0)
    result = ctx.cast(data, FLOAT)
    for axis in _resized_axes(node, ctx):
        sources = ctx.count(axis.size)
        if not ctx.attribute("exclude_outside"):
            margin = ctx.Add(ctx.Div(ctx.Mul(axis.size, 2), axis.length), 3)
            sources = ctx.Sub(ctx.count(ctx.Add(axis.size, ctx.Mul(margin, 2))), margin)
            result = _pixels(ctx, result, sources, axis)
        apart = ctx.Sub(ctx.Unsqueeze(ctx.cast(sources, FLOAT), axes=[1]), _centres(ctx, axis))
        weights = _filter(ctx, ctx.Div(ctx.Abs(apart), ctx.Max(axis.step, 1.0)))
        order = list(range(ctx.rank(data)))
        order[axis.number], order[-1] = order[-1], order[axis.number]
        resized = ctx.MatMul(ctx.Transpose(result, perm=order), ctx.Div(weights, ctx.ReduceSum(weights, axes=[0])))
        result = ctx.Transpose(resized, perm=order)
    return ctx.cast(result, data.dtype)


def _nearest(ctx: RewriteContext, centres: ir.Value) -> ir.Value:
    rounding = ctx.attribute("nearest_mode", "round_prefer_floor")
    if rounding in ("floor", "round_prefer_ceil"):
        return ctx.Floor(centres if rounding == "floor" else ctx.Add(centres, 0.5))
    return ctx.Ceil(centres if rounding == "ceil" else ctx.Sub(centres, 0.5))


@rewrite("Resize", lacking="Resize behind control flow", name="resize_by_gathers")
def resize_by_gathers(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes Resize with gathers. After a recurrent layer, a loop or a branch, a dynamic Resize fails to build.

    A Resize of images does build there, unless it is cubic.
    """
    data = ctx.operand(0)
    if (
        (static_shape(data) and static_shape(node.outputs[0]))
        or (ctx.rank(data) == 4 and ctx.attribute("mode") != "cubic")
        or _alignment(ctx) not in _USUAL
        or not is_behind_control_flow(data)
    ):
        return None
    return by_gathers(node, ctx)


@rewrite("Resize", name="unusual_resize")
def unusual_resize(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """TensorRT cannot crop, centre symmetrically, or keep the aspect ratio."""
    if _alignment(ctx) in (_CROPPING, _SYMMETRIC) or (_alignment(ctx) in _USUAL and _policy(ctx) != "stretch"):
        return None if _alignment(ctx) == _CROPPING and ctx.operand(3) is None else by_gathers(node, ctx)
    return None


@rewrite("Resize", name="resize_to_exact_length")
def resize_to_exact_length(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """PyTorch resizes 90 pixels by 0.7 to 62, and Resize to 63. Resize stays if they agree at every size."""
    data, scales = ctx.operand(0), constant(ctx.operand(2)) if ctx.operand(3) is None else None
    if scales is None or not ctx.is_from_pytorch or ctx.attribute("mode") not in _TAPS or (scales % 1 == 0).all():
        return None
    for axis, scale in enumerate(scales):
        largest = max((shape[axis] for shape in ctx.largest_shapes(data)), default=_USUAL_LENGTHS)
        fixed = ctx.static_size(data, axis)
        if rounds_differently(float(scale), range(fixed or 1, (fixed or largest) + 1)):
            return by_gathers(node, ctx)
    return None


def by_gathers(node: ir.Node, ctx: RewriteContext) -> Replacement:
    data, mode = ctx.operand(0), ctx.attribute("mode", "nearest")
    is_plain = not ctx.attribute("antialias") and not ctx.attribute("exclude_outside")
    if not is_plain or not (mode == "nearest" or data.dtype.is_floating_point()):
        return None
    result, rank, outside = data, ctx.rank(data), []
    for axis in _resized_axes(node, ctx):
        centres = _centres(ctx, axis)
        if _alignment(ctx) == "pytorch_half_pixel":
            centres = ctx.Where(ctx.Greater(axis.length, 1), centres, 0.0)
        if _alignment(ctx) == _CROPPING:  # The margin is for the rounding of a centre that is on the last pixel.
            last = ctx.Mul(ctx.cast(ctx.Sub(axis.size, 1), FLOAT), 1 + 2**-21)
            outside.append(ctx.along(ctx.Or(ctx.Less(centres, 0), ctx.Greater(centres, last)), axis.number, rank))
        if mode == "nearest":
            result = _pixels(ctx, result, _nearest(ctx, centres), axis)
            continue
        terms, centres = [], ctx.Max(centres, 0) if mode == "linear" else centres
        for tap in _TAPS[mode]:
            places = ctx.Add(ctx.Floor(centres), tap)
            weights = ctx.cast(_filter(ctx, ctx.Abs(ctx.Sub(places, centres))), data.dtype)
            terms.append(ctx.Mul(_pixels(ctx, result, places, axis), ctx.along(weights, axis.number, rank)))
        result = functools.reduce(ctx.Add, terms)
    if outside:
        result = ctx.Where(functools.reduce(ctx.Or, outside), ctx.attribute("extrapolation_value", 0.0), result)
    return result
