"""Calls that torch.export, or its ONNX exporter, gets wrong."""

from __future__ import annotations

from typing import Any

import torch
from onnxscript import opset18 as op
from torch import Tensor

from ..decompositions import fourier
from ..decompositions.form import both, per_axis, replaces
from .operators import as_value, define


@replaces(*both("squeeze"))
def squeeze(input: Tensor, dim: Any = None) -> Any:
    """Tests each size, which guards it. torch.export takes a dynamic one to be above 1, and ONNX takes it to be 1."""
    if not isinstance(input, Tensor) or input.dim() == 0 or input.is_complex():
        return NotImplemented
    axes = range(input.dim()) if dim is None else {axis % input.dim() for axis in per_axis(dim, 1)}
    for axis in sorted(axes, reverse=True):
        if input.shape[axis] == 1:
            input = input.squeeze(axis) if isinstance(input.shape[axis], int) else input.select(axis, 0)
    return input


def _dft_shape(parts: Tensor, length: Any, axis: int, inverse: bool, onesided: bool) -> Tensor:
    return parts.new_empty((*parts.shape[:axis], length // 2 + 1 if onesided else length, *parts.shape[axis + 1 : -1], 2))


def _dft_in_onnx(parts: Any, length: Any, axis: int, inverse: bool, onesided: bool) -> Any:
    return op.DFT(parts, as_value(length), axis=axis, inverse=int(inverse), onesided=int(onesided))


_dft = define(
    "dft(Tensor parts, SymInt length, int axis, bool inverse, bool onesided) -> Tensor",
    lambda *args, plain=fourier.dft: plain(*args).contiguous(),
    _dft_shape,
    _dft_in_onnx,
)


@replaces(fourier.dft)
def dft(*args: Any) -> Tensor:
    return _dft(*args)


def _nms_in_onnx(boxes: Any, scores: Any, iou_threshold: float) -> Any:
    limits = op.Constant(value_ints=[2**63 - 1]), op.Constant(value_floats=[iou_threshold])
    kept = op.NonMaxSuppression(op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0, 1]), *limits)
    return op.Squeeze(op.Gather(kept, op.Constant(value_ints=[2]), axis=1), [1])


_nms = define(
    "nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor",
    lambda *args: torch.ops.torchvision.nms(*args).clone(),
    lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64),
    _nms_in_onnx,
)


@replaces("torchvision::nms")
def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """torchvision tells torch.export that at least two boxes are kept."""
    return _nms(dets.float(), scores.float(), iou_threshold)
