"""Resizing, folding and deformable convolution, as the TorchScript exporter lacks them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...decompositions.form import per_axis, replaces, sizes_tensor
from ...decompositions.images import scaled
from .operators import onnx_operator


@replaces(F.interpolate)
def interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Any:
    rank = input.dim() - 2
    given = per_axis(size if size is not None else scale_factor, rank)
    if options.get("mode") == "nearest-exact":
        attributes: dict[str, Any] = {"nearest_mode_s": "round_prefer_ceil", "mode_s": "nearest"}
        if size is None and options.get("recompute_scale_factor"):
            return interpolate(input, list(map(scaled, input.shape[2:], given)), mode="nearest-exact")
    elif options.get("antialias") and not (options.get("align_corners") or options.get("recompute_scale_factor")):
        mode = options["mode"].removeprefix("bi")
        attributes = {"antialias_i": 1, "exclude_outside_i": 1, "cubic_coeff_a_f": -0.5, "mode_s": mode}
    else:
        return NotImplemented
    operands = (
        (None, sizes_tensor(*input.shape[:2], *given)) if size is not None else (torch.tensor([1.0, 1.0, *given]),)
    )
    return onnx_operator(
        "Resize", lambda: F.interpolate(input, size, scale_factor, **options), input, None, *operands, **attributes
    )


@replaces(F.fold)
def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    """The exporter's own form takes no size that varies."""
    if input.dim() != 3:
        return NotImplemented
    given = (output_size, kernel_size, dilation, padding, stride)
    size, kernel, dilations, pads, strides = (per_axis(each, 2) for each in given)
    return onnx_operator(
        "Col2Im",
        lambda: F.fold(input, *given),
        *(input, sizes_tensor(*size), torch.tensor([int(side) for side in kernel])),
        dilations_i=dilations,
        pads_i=pads * 2,
        strides_i=strides,
    )


@replaces("torchvision::deform_conv2d")
def deformable_convolution(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *numbers: Any
) -> Tensor:
    *geometry, groups, offset_groups, use_mask = (int(number) for number in numbers)
    return onnx_operator(
        "DeformConv",
        lambda: torch.ops.torchvision.deform_conv2d(
            input, weight, offset, mask, bias, *geometry, groups, offset_groups, bool(use_mask)
        ),
        *(input, weight, offset, bias, *[mask] * use_mask),
        strides_i=geometry[:2],
        pads_i=geometry[2:4] * 2,
        dilations_i=geometry[4:],
        group_i=groups,
        offset_group_i=offset_groups,
    )
