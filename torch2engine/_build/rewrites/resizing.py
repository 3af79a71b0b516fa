"""Resize, one axis at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from ..._core.graph.analysis import ancestors, constant, static_shape
from ..._core.graph.ops import FLOAT, INT64
from .form import NotHereError, Replacement, Site, rewrite

_CENTRED = ("half_pixel", "pytorch_half_pixel")
_CONTROL_FLOW = {"LSTM", "GRU", "RNN", "Loop", "Scan", "If"}
_TAPS = {"linear": (0, 1), "cubic": (-1, 0, 1, 2)}


class _Axis(NamedTuple):
    """`size` is its length before, and `length` after. `step` holds the results' spacing, in input pixels."""

    number: int
    size: ir.Value
    length: ir.Value
    step: ir.Value


def _quotient(site: Site, size: ir.Value, length: ir.Value) -> ir.Value:
    """TensorRT may multiply by the reciprocal, and that last bit can decide which pixel is nearest.

    There, the 24 bits of the quotient are found with integers. A division by a power of two is exact either way.
    """
    places = site.count(length)
    if site.attribute("mode", "nearest") == "nearest":
        size, length = site.Max(size, 1), site.Max(length, 1)
        powers = site.constant([2**bit for bit in range(48)])
        too_small = site.Less(powers, site.Div(site.Add(site.Mul(length, 2**23), site.Sub(size, 1)), size))
        scale = site.Add(site.ReduceSum(site.Mul(powers, site.cast(too_small, INT64)), axes=[0]), 1)
        size, length = site.Div(site.Add(site.Mul(size, scale), site.Div(length, 2)), length), scale
    # One for each place: behind control flow, two equal quotients of sizes alone do not build.
    return site.Div(site.cast(site.Max(size, site.Neg(places)), FLOAT), site.cast(length, FLOAT))


def _resized_axes(node: ir.Node, site: Site) -> Iterator[_Axis]:
    data, scales, sizes = site.operand(0), site.operand(2), site.operand(3)
    rank, fixed = site.rank(data), constant(scales) if sizes is None else None
    shapes = list(zip(site.seen_shapes(data), site.seen_shapes(node.outputs[0]), strict=False))
    if not shapes or site.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotHereError
    for position, axis in enumerate(axis % rank for axis in site.attribute("axes", range(rank))):
        seems_kept = axis < 2 and all(before[axis] == after[axis] for before, after in shapes)
        if seems_kept if fixed is None else fixed[position] == 1:
            continue
        size = site.size(data, axis)
        if sizes is not None:
            length = site.Gather(sizes, [position])
            yield _Axis(axis, size, length, _quotient(site, size, length))
            continue
        scale = site.Gather(scales, [position])
        length = site.cast(site.Floor(site.Mul(site.cast(size, FLOAT), scale)), INT64)
        step = site.Div(1.0, scale) if fixed is None else site.constant([1 / float(fixed[position])])
        yield _Axis(axis, size, length, step)


def _filter(site: Site, distance: ir.Value) -> ir.Value:
    if site.attribute("mode") == "linear":
        return site.Relu(site.Sub(1.0, distance))
    a = site.attribute("cubic_coeff_a", -0.75)
    near = site.Add(site.Mul(site.Sub(site.Mul(distance, a + 2), a + 3), site.Mul(distance, distance)), 1.0)
    far = site.Mul(site.Sub(site.Mul(site.Add(site.Mul(site.Sub(distance, 5.0), distance), 8.0), distance), 4.0), a)
    return site.Where(site.Less(distance, 1.0), near, site.Where(site.Less(distance, 2.0), far, 0.0))


def _alignment(site: Site) -> str:
    return str(site.attribute("coordinate_transformation_mode", "half_pixel"))


def _centres(site: Site, axis: _Axis) -> ir.Value:
    """Where each result lies among the input's pixels."""
    places = site.cast(site.count(axis.length), FLOAT)
    if _alignment(site) in _CENTRED:
        return site.Sub(site.Mul(site.Add(places, 0.5), axis.step), 0.5)
    if _alignment(site) == "asymmetric":
        return site.Mul(places, axis.step)
    spans = site.Sub(axis.size, 1), site.Max(site.Sub(axis.length, 1), 1)
    return site.Mul(places, site.Div(*(site.cast(span, FLOAT) for span in spans)))


def _pixels(site: Site, data: ir.Value, places: ir.Value, axis: _Axis) -> ir.Value:
    """The edge pixels stand in for those beyond them."""
    index = site.Min(site.Max(site.cast(places, INT64), 0), site.Sub(axis.size, 1))
    return site.Gather(data, index, axis=axis.number)


@rewrite("Resize")
def antialiased_resize(node: ir.Node, site: Site) -> Replacement:
    """One matrix product for each resized axis, with weights computed from the sizes."""
    if not site.attribute("antialias") or site.attribute("mode") not in _TAPS or _alignment(site) not in _CENTRED:
        return None
    data = site.operand(0)
    result = site.cast(data, FLOAT)
    for axis in _resized_axes(node, site):
        sources = site.count(axis.size)
        if not site.attribute("exclude_outside"):
            margin = site.Add(site.Div(site.Mul(axis.size, 2), axis.length), 3)
            sources = site.Sub(site.count(site.Add(axis.size, site.Mul(margin, 2))), margin)
            result = _pixels(site, result, sources, axis)
        apart = site.Sub(site.Unsqueeze(site.cast(sources, FLOAT), axes=[1]), _centres(site, axis))
        weights = _filter(site, site.Div(site.Abs(apart), site.Max(axis.step, 1.0)))
        order = list(range(site.rank(data)))
        order[axis.number], order[-1] = order[-1], order[axis.number]
        product = site.MatMul(site.Transpose(result, perm=order), site.Div(weights, site.ReduceSum(weights, axes=[0])))
        result = site.Transpose(product, perm=order)
    return site.cast(result, data.dtype)


def _nearest(site: Site, centres: ir.Value) -> ir.Value:
    rounding = site.attribute("nearest_mode", "round_prefer_floor")
    if rounding in ("floor", "round_prefer_ceil"):
        return site.Floor(centres if rounding == "floor" else site.Add(centres, 0.5))
    return site.Ceil(centres if rounding == "ceil" else site.Sub(centres, 0.5))


@rewrite("Resize", lacking="Resize behind control flow")
def resize_by_gathers(node: ir.Node, site: Site) -> Replacement:
    """Behind a recurrent layer, a loop or a branch, a Resize of sizes that vary does not build.

    Those of images do, unless they are cubic.
    """
    data, mode = site.operand(0), site.attribute("mode", "nearest")
    if (
        site.attribute("antialias")
        or site.attribute("exclude_outside")
        or _alignment(site) not in (*_CENTRED, "asymmetric", "align_corners")
        or not (mode == "nearest" or data.dtype.is_floating_point())
        or (static_shape(data) and static_shape(node.outputs[0]))
        or (site.rank(data) == 4 and mode != "cubic")
        or not any(earlier.op_type in _CONTROL_FLOW for earlier in ancestors([data]))
    ):
        return None
    result = data
    for axis in _resized_axes(node, site):
        centres = _centres(site, axis)
        if _alignment(site) == "pytorch_half_pixel":
            centres = site.Where(site.Greater(axis.length, 1), centres, 0.0)
        if mode == "nearest":
            result = _pixels(site, result, _nearest(site, centres), axis)
            continue
        terms = []
        for tap in _TAPS[mode]:
            places = site.Add(site.Floor(centres), tap)
            weights = site.cast(_filter(site, site.Abs(site.Sub(places, centres))), data.dtype)
            terms.append(
                site.Mul(_pixels(site, result, places, axis), site.along(weights, axis.number, site.rank(data)))
            )
        result = functools.reduce(site.Add, terms)
    return result
