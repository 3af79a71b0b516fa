"""Pooling and resizing at sizes that vary."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import onnx_operator, replaces, sizes_tensor


def _adaptive(rank: int, largest: bool) -> Any:
    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        """Both exporters freeze the example's windows. Here a mask says which inputs are in each."""
        sizes = list(output_size) if isinstance(output_size, (tuple, list)) else [output_size] * rank
        if return_indices or (not largest and all(isinstance(size, int) and size == 1 for size in sizes)):
            return NotImplemented
        for axis, count in zip(range(-rank, 0), sizes, strict=True):
            if count is not None:
                length = input.shape[axis]
                bins, places = (
                    torch.arange(count, device=input.device),
                    torch.arange(length, device=input.device)[:, None],
                )
                inside = ((places + 1) * count > bins * length) & (places * count < (bins + 1) * length)
                moved = input.transpose(axis, -1)
                if largest:
                    pooled = moved.unsqueeze(-1).masked_fill(~inside, -torch.inf).amax(-2)
                else:
                    pooled = moved @ (inside.float() / inside.float().sum(0)).to(input.dtype)
                input = pooled.transpose(axis, -1)
        return input

    return replaces(getattr(F, f"adaptive_{'max' if largest else 'avg'}_pool{rank}d"))(pool)


ADAPTIVE_POOLS = [_adaptive(rank, largest) for rank in (1, 2, 3) for largest in (False, True)]


@replaces(F.interpolate, only_torchscript=True)
def antialiased_interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Any:
    if not options.get("antialias") or options.get("align_corners") or options.get("recompute_scale_factor"):
        return NotImplemented
    given = size if size is not None else scale_factor
    pair = list(given) if isinstance(given, (tuple, list)) else [given] * 2
    operands = (None, sizes_tensor(*input.shape[:2], *pair)) if size is not None else (torch.tensor([1.0, 1.0, *pair]),)
    return onnx_operator(
        "Resize",
        lambda: F.interpolate(input, size, scale_factor, **options),
        *(input, None, *operands),
        antialias_i=1,
        exclude_outside_i=1,
        cubic_coeff_a_f=-0.5,
        mode_s=options["mode"].removeprefix("bi"),
    )


@replaces(F.fold, only_torchscript=True)
def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    """The exporter's own form takes no size that varies."""
    if input.dim() != 3:
        return NotImplemented
    given = (output_size, kernel_size, dilation, padding, stride)
    size, kernel, dilations, pads, strides = (list(v) if isinstance(v, (tuple, list)) else [v, v] for v in given)
    return onnx_operator(
        "Col2Im",
        lambda: F.fold(input, *given),
        *(input, sizes_tensor(*size), torch.tensor([int(side) for side in kernel])),
        dilations_i=dilations,
        pads_i=pads * 2,
        strides_i=strides,
    )


@replaces("torchvision::deform_conv2d", only_torchscript=True)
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
