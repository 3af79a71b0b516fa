"""Pooling and resizing at sizes that vary."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import per_axis, replaces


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
