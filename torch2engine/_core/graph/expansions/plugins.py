"""The nodes that detectors are given for TensorRT's EfficientNMS plugin and for MMCV's plugins."""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from ..ops import FLOAT, INT32, INT64
from .form import Expanding, Expansion, Results


def _corners(ops: Expanding, boxes: ir.Value, anchors: ir.Value | None) -> ir.Value:
    """Of boxes laid out as image, box, class, coordinate."""
    if not ops.attribute("box_coding"):
        ops.require(anchors is None, "anchors as corners")
        return boxes
    centre, size = ops.cut(boxes, 3, 0, 2), ops.cut(boxes, 3, 2)
    if anchors is not None:
        anchors = ops.Reshape(ops.cast(anchors, FLOAT), [0, 0, 1, 4])
        extent = ops.cut(anchors, 3, 2)
        centre, size = ops.Add(ops.Mul(centre, extent), ops.cut(anchors, 3, 0, 2)), ops.Mul(ops.Exp(size), extent)
    return ops.Concat(ops.Sub(centre, ops.Mul(size, 0.5)), ops.Add(centre, ops.Mul(size, 0.5)), axis=3)


def _survivors(ops: Expanding, boxes: ir.Value, scores: ir.Value, are_shared: bool) -> ir.Value:
    """The places, among all the scores, of the boxes that stay. Both come as image, class, box."""
    batch, classes, count = (ops.length(scores, axis) for axis in range(3))
    if ops.attribute("class_agnostic"):
        boxes, scores = ops.Reshape(boxes, [0, -1, 4]), ops.Reshape(scores, [0, 1, -1])
    elif are_shared:
        boxes = ops.Gather(boxes, 0, axis=1)
    else:
        groups = ops.Mul(batch, classes)
        boxes, scores = ops.reshape(boxes, groups, count, 4), ops.reshape(scores, groups, 1, count)
    # The plugin keeps a score that equals the threshold, and ONNX does not.
    least = np.nextafter(np.float32(ops.attribute("score_threshold")), np.float32(-np.inf))
    limits = [ops.attribute("max_output_boxes")], [ops.attribute("iou_threshold")], [least]
    kept = ops.NonMaxSuppression(boxes, scores, *limits, results=[INT64])
    image, label, box = (ops.Gather(kept, column, axis=1) for column in range(3))
    return ops.Add(ops.Mul(ops.Add(ops.Mul(image, ops.size(scores, 1)), label), ops.size(scores, 2)), box)


def efficient_nms(ops: Expanding) -> Results:
    """Gives each image's count, then its best boxes, scores and classes, filled up with zeros."""
    given, logits, anchors = ops.operands(3)
    for name in ("score_threshold", "iou_threshold", "max_output_boxes"):
        ops.require(ops.attribute(name) is not None, f"no {name}")
    limit, are_shared = ops.attribute("max_output_boxes"), ops.rank(given) == 3 or given.shape[2] == 1
    batch, count, classes = (ops.length(logits, axis) for axis in range(3))
    scores = ops.Transpose(ops.reshape(ops.cast(logits, FLOAT), batch, count, classes), perm=[0, 2, 1])
    scores = ops.Sigmoid(scores) if ops.attribute("score_activation") else scores
    if (background := ops.attribute("background_class", -1)) >= 0:
        scores = ops.Where(ops.along(ops.Equal(ops.count(classes), background), 1, 3), -math.inf, scores)
    boxes = _corners(ops, ops.Reshape(ops.cast(given, FLOAT), [0, 0, -1, 4]), anchors)
    boxes = ops.Transpose(boxes, perm=[0, 2, 1, 3])
    for_each_class = ops.Expand(boxes, ops.vector(batch, classes, count, 4))
    places = _survivors(ops, for_each_class if ops.attribute("class_agnostic") else boxes, scores, are_shared)

    total = ops.Mul(batch, ops.Mul(classes, count))
    places = ops.Concat(places, total, axis=0)  # A scatter cannot be empty, so it also writes a spare last place.
    marks = ops.ScatterElements(ops.full(ops.Add(total, 1), 0, INT32), places, ops.full(ops.Shape(places), 1, INT32))
    stays = ops.Greater(ops.reshape(ops.cut(marks, 0, 0, total), ops.Shape(scores)), 0)
    table = ops.Reshape(ops.Where(stays, scores, -math.inf), [0, -1])
    table = ops.Concat(table, ops.full(ops.vector(batch, limit), -math.inf, FLOAT), axis=1)
    best, order = ops.TopK(table, [limit], axis=1, results=[FLOAT, INT64])
    is_real = ops.Greater(best, -math.inf)
    order = ops.Where(is_real, order, 0)
    rows = ops.Unsqueeze(ops.Mod(order, count) if are_shared else order, axes=[2])
    chosen = ops.GatherElements(ops.Reshape(boxes, [0, -1, 4]), ops.Expand(rows, [1, 1, 4]), axis=1)
    return [
        ops.ReduceSum(ops.cast(is_real, INT32), axes=[1]),
        ops.cast(ops.Where(ops.Unsqueeze(is_real, axes=[2]), chosen, 0), given.dtype),
        ops.cast(ops.Where(is_real, best, 0), logits.dtype),
        ops.cast(ops.Div(order, count), INT32),
    ]


def _deformable_convolution(ops: Expanding, is_modulated: bool) -> Results:
    x, offsets, *rest = ops.operands(5 if is_modulated else 4)
    mask, kernel, bias = rest if is_modulated else [None, *rest]
    return ops.DeformConv(
        *(x, kernel, offsets, bias, mask),
        strides=ops.attribute("stride", (1, 1)),
        pads=[*ops.attribute("padding", (0, 0))] * 2,
        dilations=ops.attribute("dilation", (1, 1)),
        group=ops.attribute("groups", ops.attribute("group", 1)),
        offset_group=ops.attribute("deform_groups", ops.attribute("deformable_groups", 1)),
    )


def _roi_align(ops: Expanding) -> Results:
    x, regions = ops.operands(2)
    ops.require(ops.attribute("mode", "avg") == "avg", "max pooling")  # ONNX takes another maximum than MMCV.
    return ops.RoiAlign(
        *(x, ops.cut(regions, 1, 1), ops.cast(ops.Gather(regions, 0, axis=1), INT64)),
        coordinate_transformation_mode="half_pixel" if ops.attribute("aligned", 1) else "output_half_pixel",
        sampling_ratio=ops.attribute("sampling_ratio", 0),
        **ops.attributes("output_height", "output_width", "spatial_scale"),
    )


def _grid_sampler(ops: Expanding) -> Results:
    modes = ("linear", "nearest", "cubic") if ops.opset >= 20 else ("bilinear", "nearest", "bicubic")
    return ops.GridSample(
        *ops.operands(2),
        mode=modes[ops.attribute("interpolation_mode", 0)],
        padding_mode=("zeros", "border", "reflection")[ops.attribute("padding_mode", 0)],
        align_corners=ops.attribute("align_corners", 0),
    )


MMCV: dict[str, Expansion] = {
    "MMCVDeformConv2d": functools.partial(_deformable_convolution, is_modulated=False),
    "MMCVModulatedDeformConv2d": functools.partial(_deformable_convolution, is_modulated=True),
    "MMCVRoiAlign": _roi_align,
    "grid_sampler": _grid_sampler,
}
