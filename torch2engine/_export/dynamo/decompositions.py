"""Calls that torch.export, or its ONNX exporter, gets wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..decompositions import fourier
from ..decompositions.form import both, per_axis, replaces, size_tensor
from .operators import as_value, define, op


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
    return parts.new_empty(
        (*parts.shape[:axis], length // 2 + 1 if onesided else length, *parts.shape[axis + 1 : -1], 2)
    )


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


@replaces(*both("remainder", "__mod__"))
def remainder_by_a_size(input: Any, other: Any) -> Any:
    """The exporter takes only a tensor or a constant."""
    return (
        input % size_tensor(other) if isinstance(input, Tensor) and isinstance(other, torch.SymInt) else NotImplemented
    )


def _roi_pool_in_onnx(x: Any, rois: Any, scale: float, height: int, width: int) -> Any:
    return op.MaxRoiPool(x, rois, pooled_shape=[height, width], spatial_scale=scale)


_roi_pool = define(
    "roi_pool(Tensor x, Tensor rois, float scale, int height, int width) -> Tensor",
    lambda *args: torch.ops.torchvision.roi_pool(*args)[0],
    lambda x, rois, scale, *bins: x.new_empty((rois.shape[0], x.shape[1], *bins)),
    _roi_pool_in_onnx,
)


@replaces("torchvision::roi_pool")
def roi_pool(*args: Any) -> tuple[Tensor, None]:
    """The exporter's own form takes other arguments than the operator has."""
    return _roi_pool(*args), None


def _antialiased_in_onnx(x: Any, scales: Sequence[float], mode: str) -> Any:
    options = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5, "mode": mode.removeprefix("bi")}
    return op.Resize(x, None, op.Constant(value_floats=[1.0, 1.0, *scales]), **options)


def _antialiased(x: Tensor, scales: Sequence[float], mode: str) -> Tensor:
    return F.interpolate(x, scale_factor=scales, mode=mode, antialias=True).contiguous()


_resize = define(
    "antialiased_resize(Tensor x, float[] scales, str mode) -> Tensor", _antialiased, _antialiased, _antialiased_in_onnx
)


@replaces(F.interpolate)
def antialiased_by_a_factor(input: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Any:
    """The exporter takes the ratio of the sizes for the factor, which moves the samples where it was rounded."""
    if (
        size is not None
        or not options.get("antialias")
        or options.get("align_corners")
        or options.get("recompute_scale_factor")
    ):
        return NotImplemented
    return _resize(input, [float(each) for each in per_axis(scale_factor, 2)], options["mode"])


@replaces(*both("div", "divide"))
def integer_division(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    """The exporter divides integers as float32, which holds only 24 bits."""
    if rounding_mode is None or not isinstance(input, Tensor) or isinstance(other, (float, torch.SymFloat)):
        return NotImplemented
    if input.is_floating_point() or (isinstance(other, Tensor) and other.is_floating_point()):
        return NotImplemented
    if rounding_mode == "floor":
        return input // other
    quotient = input // other
    return quotient + ((quotient < 0) & (quotient * other != input)).to(quotient.dtype)


@replaces(F.affine_grid)
def affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Any:
    """torch.export fixes the grid's sizes."""
    if not any(isinstance(each, torch.SymInt) for each in size[2:]):
        return NotImplemented
    axes = []
    for length in size[2:]:
        span = (size_tensor(length) - int(bool(align_corners))).clamp(min=1)
        axes.append(((2 * torch.arange(length, device=theta.device) - (length - 1)) / span).to(theta.dtype))
    places = torch.meshgrid(*axes, indexing="ij")
    points = torch.stack([*reversed(places), torch.ones_like(places[0])], -1)
    return (points.flatten(0, -2) @ theta.transpose(1, 2)).unflatten(1, size[2:])


@replaces(torch.max_pool1d, F.max_pool1d)
def max_pool_of_rows(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Pools an image of one row. torch.export fixes the length in `max_pool1d`."""
    if return_indices or not any(isinstance(size, torch.SymInt) for size in input.shape):
        return NotImplemented
    given = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    window, strides, pads, gaps = ([across, *per_axis(along, 1)] for across, along in given)
    return F.max_pool2d(input.unsqueeze(-2), window, strides, pads, gaps, ceil_mode).select(-2, 0)
