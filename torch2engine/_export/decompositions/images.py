"""Pooling and resizing at sizes that vary."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import onnx_operator, per_axis, replaces, sizes_tensor


def _adaptive(rank: int, largest: bool) -> Any:
    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        """Both exporters freeze the example's windows. Here a mask says which inputs are in each."""
        sizes = per_axis(output_size, rank)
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


def _summing(rank: int) -> Any:
    function = getattr(F, f"avg_pool{rank}d")

    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        """Both exporters ignore `divisor_override`."""
        if divisor_override is None:
            return NotImplemented
        if ceil_mode:
            raise NotImplementedError("average pooling with both ceil_mode and divisor_override")
        window = math.prod(per_axis(kernel_size, rank))
        return function(input, kernel_size, stride or kernel_size, padding) * (window / divisor_override)

    return replaces(function)(pool)


SUMMING_POOLS = [_summing(rank) for rank in (2, 3)]


@replaces(F.interpolate, only_torchscript=True)
def interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Any:
    rank = input.dim() - 2
    given = per_axis(size if size is not None else scale_factor, rank)
    if options.get("mode") in ("area", "nearest-exact"):
        lengths = input.shape[2:]
        sizes = given if size is not None else [_scaled(*pair) for pair in zip(lengths, given, strict=True)]
        if options["mode"] == "area":
            return getattr(F, f"adaptive_avg_pool{rank}d")(input, sizes)
        for axis, (length, count) in enumerate(zip(lengths, sizes, strict=True)):
            step = length / count if size is not None or options.get("recompute_scale_factor") else 1 / given[axis]
            sources = ((torch.arange(count, device=input.device) + 0.5) * step).long()
            input = input.index_select(2 + axis, sources.clamp(max=length - 1))
        return input
    if not options.get("antialias") or options.get("align_corners") or options.get("recompute_scale_factor"):
        return NotImplemented
    operands = (
        (None, sizes_tensor(*input.shape[:2], *given)) if size is not None else (torch.tensor([1.0, 1.0, *given]),)
    )
    return onnx_operator(
        "Resize",
        lambda: F.interpolate(input, size, scale_factor, **options),
        *(input, None, *operands),
        antialias_i=1,
        exclude_outside_i=1,
        cubic_coeff_a_f=-0.5,
        mode_s=options["mode"].removeprefix("bi"),
    )


def _scaled(length: Any, factor: float) -> Any:
    """A product rounded down. Only a short binary fraction gives the same in integers as in Python's doubles."""
    above, below = float(factor).as_integer_ratio()
    return length * above // below if below <= 2**16 else int(int(length) * factor)


@replaces(F.fold, only_torchscript=True)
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
