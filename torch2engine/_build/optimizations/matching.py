"""What the speed-ups share."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.arrays import Shape
from ..._core.graph.analysis import Source, producer, static_shape
from ..rewrites.form import NotHereError, Site


def weight_shape(site: Site, value: ir.Value | None) -> Shape:
    """The shape of a float value that is known before the build, so that rearranging it costs nothing."""
    shape = None if value is None else static_shape(value)
    if value is None or shape is None or site.source(value) > Source.WEIGHTS:
        raise NotHereError
    if value.dtype is None or not value.dtype.is_floating_point():
        raise NotHereError
    return shape


def usual_shape(site: Site, value: ir.Value) -> Shape:
    """The value's shape on the example."""
    shapes = [shape] if (shape := static_shape(value)) is not None else site.seen_shapes(value)
    if not shapes:
        raise NotHereError
    return shapes[0]


def private_producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that makes a value, if it is one of these and has only one reader, not counting Shape nodes."""
    node = producer(value, *operators)
    if node is None or value is None or value.is_graph_output():
        return None
    return node if sum(user.op_type != "Shape" for user, _ in value.uses()) == 1 else None


def length(site: Site, value: ir.Value, axis: int) -> ir.Value | int:
    return site.static_size(value, axis) or site.size(value, axis)


def divided(site: Site, size: ir.Value | int, by: int) -> ir.Value | int:
    return size // by if isinstance(size, int) else site.Div(size, by)


def padded_to_multiple(site: Site, value: ir.Value, rank: int, axes: list[int], step: int) -> ir.Value:
    sizes = [length(site, value, axis) for axis in axes]
    if all(isinstance(size, int) and size % step == 0 for size in sizes):
        return value
    ends: list[ir.Value | int] = [0] * rank
    for axis, size in zip(axes, sizes, strict=True):
        ends[axis] = -size % step if isinstance(size, int) else site.Mod(site.Sub(step, site.Mod(size, step)), step)
    padded: ir.Value = site.Pad(value, site.vector(*[0] * rank, *ends))
    return padded
