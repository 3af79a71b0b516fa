"""Pooling in `ceil_mode`, and with a divisor of one's own."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import Decomposition, per_axis, replaces


def _options(rank: int, *given: Any) -> list[list[int]]:
    """Each with one number for each axis."""
    return [[int(n) for n in (each * rank if len(each) == 1 else each)] for each in (per_axis(n, rank) for n in given)]


def _extension(reach: list[int], strides: list[int], pads: list[int]) -> tuple[list[int], bool]:
    """The padding to add at each axis's end, so that rounding down gives the windows of `ceil_mode` at every size.

    Also gives whether PyTorch drops a last window at some sizes, for starting in the padding. ONNX's shape inference
    keeps that window, and torch.export assumes that every size behaves like the example's.
    """
    extra = [min(step - 1, length - 1 - pad) for length, step, pad in zip(reach, strides, pads, strict=True)]
    return extra, any(more < step - 1 for more, step in zip(extra, strides, strict=True))


def _padded(input: Tensor, before: list[int], after: list[int], value: float) -> Tensor:
    return F.pad(input, [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair], value=value)


def _max_pool(rank: int, function: Any, always_indices: bool) -> Decomposition:
    def pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        if not (ceil_mode and input.is_floating_point()):
            return NotImplemented
        window, strides, pads, gaps = _options(rank, kernel_size, stride or kernel_size, padding, dilation)
        extra, drops = _extension([gap * (n - 1) + 1 for n, gap in zip(window, gaps, strict=True)], strides, pads)
        if not drops:
            return NotImplemented
        longer = _padded(input, [0] * rank, extra, -torch.inf)
        result = function(longer, window, strides, pads, gaps, return_indices=return_indices or always_indices)
        if isinstance(result, Tensor):
            return result
        numbers = torch.ones_like(input, dtype=torch.int32).flatten(-rank).cumsum(-1).reshape(input.shape) - 1
        indices = _padded(numbers, [0] * rank, extra, 0).flatten(-rank).gather(-1, result[1].flatten(-rank))
        return result[0], indices.reshape(result[1].shape)

    return replaces(function)(pool)


def _average_pool(rank: int) -> Decomposition:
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
        """Averages over the input padded with zeros, and divides by the share of each window that counts.

        Both exporters ignore `divisor_override`, and TorchScript takes the padding that counts for input.
        """
        if not (ceil_mode or divisor_override):
            return NotImplemented
        window, strides, pads = _options(rank, kernel_size, stride or kernel_size, padding)
        extra, drops = _extension(window, strides, pads) if ceil_mode else ([0] * rank, False)
        if not (drops or divisor_override or (count_include_pad and any(pads))):
            return NotImplemented
        after = [pad + more for pad, more in zip(pads, extra, strict=True)]
        mean = function(_padded(input, pads, after, 0), window, strides)
        if divisor_override:
            return mean * (math.prod(window) / divisor_override)
        counted = input.new_ones((1, 1, *input.shape[-rank:]))
        counted = _padded(_padded(counted, pads, pads, int(count_include_pad)), [0] * rank, extra, 0)
        return mean / function(counted, window, strides)

    return replaces(function)(pool)


POOLS = [
    *(_max_pool(rank, getattr(F, f"max_pool{rank}d"), False) for rank in (1, 2, 3)),
    *(_max_pool(rank, getattr(F, f"max_pool{rank}d_with_indices"), True) for rank in (1, 2, 3)),
    *(_average_pool(rank) for rank in (1, 2, 3)),
]
