"""Pooling and resizing at sizes that vary."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import Decomposition, per_axis, replaces


def _windows(input: Tensor, axis: int, count: Any) -> tuple[Tensor, Tensor]:
    """Puts the windows on `axis`, and their elements before it. Also gives which of those only fill a short window.

    A short window repeats its first element. Unlike a matmul with a mask, this keeps a NaN in its own windows.
    """
    length, bins = input.shape[axis], torch.arange(count, device=input.device)
    starts = torch.div(bins * length, count, rounding_mode="trunc")
    ends = torch.div((bins + 1) * length + count - 1, count, rounding_mode="trunc")
    places = starts + torch.arange((length + count - 1) // count + 1, device=input.device)[:, None]
    is_filler, later = places >= ends, -1 - axis
    windows = input[(..., torch.where(is_filler, starts, places), *[slice(None)] * later)]
    return windows, is_filler[(..., *[None] * later)]


def _pooled_axes(output_size: Any, rank: int) -> list[tuple[int, Any]]:
    return [pair for pair in zip(range(-rank, 0), per_axis(output_size, rank), strict=True) if pair[1] is not None]


def _adaptive_average(rank: int) -> Decomposition:
    def pool(input: Tensor, output_size: Any) -> Any:
        """Both exporters freeze the example's windows."""
        if all(isinstance(size, int) and size == 1 for size in per_axis(output_size, rank)):
            return NotImplemented
        for axis, count in _pooled_axes(output_size, rank):
            windows, is_filler = _windows(input, axis, count)
            terms = windows.masked_fill(is_filler, 0).to(torch.promote_types(input.dtype, torch.float32))
            input = (terms.sum(axis - 1) / (~is_filler).float().sum(0)).to(input.dtype)
        return input

    return replaces(getattr(F, f"adaptive_avg_pool{rank}d"))(pool)


def _adaptive_maximum(rank: int) -> Decomposition:
    def pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor:
        for axis, count in _pooled_axes(output_size, rank):
            is_whole = isinstance(count, int) and count == 1
            input = input.amax(axis, True) if is_whole else _windows(input, axis, count)[0].amax(axis - 1)
        return input

    return replaces(getattr(F, f"adaptive_max_pool{rank}d"))(pool)


def _adaptive_maximum_with_indices(rank: int) -> Decomposition:
    def pool(input: Tensor, output_size: Any, return_indices: bool = True) -> tuple[Tensor, Tensor]:
        """The index is that of a window's last NaN, or else of its first maximum."""
        indices = torch.ones_like(input, dtype=torch.int32).flatten(-rank).cumsum(-1).reshape(input.shape) - 1
        for axis, count in _pooled_axes(output_size, rank):
            windows, places = (_windows(each, axis, count)[0] for each in (input, indices.int()))
            input = windows.amax(axis - 1)
            first = places.masked_fill(windows != input.unsqueeze(axis - 1), 2**31 - 1).amin(axis - 1)
            indices = torch.where(input.isnan(), places.masked_fill(~windows.isnan(), 0).amax(axis - 1), first)
        return input, indices.long()

    return replaces(getattr(F, f"adaptive_max_pool{rank}d_with_indices"))(pool)


ADAPTIVE_POOLS = [
    form(rank) for form in (_adaptive_average, _adaptive_maximum, _adaptive_maximum_with_indices) for rank in (1, 2, 3)
]


@replaces(F.interpolate)
def resize_by_area(input: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Any:
    if options.get("mode") != "area":
        return NotImplemented
    rank = input.dim() - 2
    if size is None:
        size = [scaled(*pair) for pair in zip(input.shape[2:], per_axis(scale_factor, rank), strict=True)]
    return getattr(F, f"adaptive_avg_pool{rank}d")(input, per_axis(size, rank))


def scaled(length: Any, factor: float) -> Any:
    """A scaled length, rounded down. Only a short binary fraction gives the same in integers as in Python's doubles."""
    above, below = float(factor).as_integer_ratio()
    plain = int(length) if isinstance(length, Tensor) and below > 2**16 else length
    return length * above // below if below <= 2**16 else torch.sym_int(plain * factor)
