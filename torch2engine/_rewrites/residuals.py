"""Keeping a residual out of a float32 convolution's kernel."""

from __future__ import annotations

import onnx_ir as ir

from .._graph.analysis import Source, producer
from .._graph.ops import FLOAT
from .form import Replacement, Site, rewrite


def _ends_a_convolution(site: Site, value: ir.Value) -> bool:
    """TensorRT folds a scale and a shift into the convolution before them, as a frozen batch norm has."""
    while node := producer(value, "Mul", "Div", "Add", "Sub", "BatchNormalization"):
        varying = [part for part in node.inputs if part is not None and site.source(part) > Source.WEIGHTS]
        if len(varying) != 1:
            return False
        (value,) = varying
    return producer(value, "Conv") is not None


def _are_of_one_shape(site: Site, left: ir.Value, right: ir.Value) -> bool:
    seen = site.seen_shapes(left)
    if not seen or seen != site.seen_shapes(right):
        return False
    ones = [axis for axis, sizes in enumerate(zip(*seen, strict=True)) if set(sizes) == {1}]
    may_broadcast = any(site.static_size(side, axis) is None for side in (left, right) for axis in ones)
    return not may_broadcast or site.largest_shapes(left) == site.largest_shapes(right) != []


@rewrite("Add")
def unfused_residual(node: ir.Node, site: Site) -> Replacement:
    """At some shapes, RTX's float32 kernel for a convolution plus a tensor gives other results from run to run."""
    left, right = site.operand(0), site.operand(1)
    if left.dtype != FLOAT or not (_ends_a_convolution(site, left) or _ends_a_convolution(site, right)):
        return None
    if min(site.source(left), site.source(right)) <= Source.WEIGHTS or not _are_of_one_shape(site, left, right):
        return None
    pair = site.Concat(site.Unsqueeze(left, axes=[0]), site.Unsqueeze(right, axes=[0]), axis=0)
    return site.ReduceSum(pair, axes=[0], keepdims=0)
