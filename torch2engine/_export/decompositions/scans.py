"""Running products and extremes, order statistics, and searching."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .form import both, doublings, replaces

LONGEST_SCAN = 2048


@replaces(*both("cumprod"))
def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """Magnitudes add as logarithms, while zeros and signs are counted."""
    if not input.is_floating_point():
        return NotImplemented
    zero = input == 0
    size = input.float().abs().masked_fill(zero, 1).log().cumsum(dim).exp()
    signed = torch.where((input < 0).long().cumsum(dim) % 2 == 1, -size, size)
    had_zero, all_finite = zero.long().cumsum(dim) > 0, (~input.isfinite()).long().cumsum(dim) == 0
    return signed.masked_fill(had_zero, torch.nan).masked_fill(had_zero & all_finite, 0).to(dtype or input.dtype)


def _prefixes(input: Tensor, dim: int) -> Tensor:
    """For each position, the indices up to it, and then 0 over and over.

    That takes the square of the length in memory, so a guard limits it.
    """
    length = input.shape[dim]
    if not length <= LONGEST_SCAN:
        raise ValueError(f"a running maximum or log-sum-exp is limited to {LONGEST_SCAN} elements")
    positions = torch.arange(length, device=input.device)
    return positions * (positions <= positions[:, None])


@replaces(*both("logcumsumexp"))
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    index = _prefixes(input, dim)
    terms = input.movedim(dim, -1)[..., index].masked_fill(index != index[-1], -torch.inf)
    return terms.logsumexp(-1).movedim(-1, dim)


def _running_extreme(input: Tensor, dim: int, largest: bool) -> list[Tensor]:
    index = _prefixes(input, dim)
    prefixes = input.movedim(dim, -1)[..., index]
    values = prefixes.amax(-1) if largest else prefixes.amin(-1)
    latest = (index * ((prefixes == values.unsqueeze(-1)) | prefixes.float().isnan())).amax(-1)
    return [values.movedim(-1, dim), latest.movedim(-1, dim)]


@replaces(*both("cummax"))
def cummax(input: Tensor, dim: int) -> Any:
    return torch.return_types.cummax(_running_extreme(input, dim, largest=True))


@replaces(*both("cummin"))
def cummin(input: Tensor, dim: int) -> Any:
    return torch.return_types.cummin(_running_extreme(input, dim, largest=False))


def _ranked(input: Tensor, rank: Any, dim: int, keepdim: bool) -> list[Tensor]:
    picked = [part.narrow(dim, rank, 1) for part in input.topk(rank + 1, dim, largest=False)]
    return picked if keepdim else [part.select(dim, 0) for part in picked]


@replaces(*both("kthvalue"))
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return torch.return_types.kthvalue(_ranked(input, k - 1, dim, keepdim))


@replaces(*both("median"))
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    source, axis = (input.reshape(-1), 0) if dim is None else (input, dim)
    values, indices = _ranked(source, (source.shape[axis] - 1) // 2, axis, keepdim)
    if input.is_floating_point():
        values = values.masked_fill(source.isnan().any(axis, keepdim), torch.nan)
    return values if dim is None else torch.return_types.median((values, indices))


@replaces(*both("nanmedian"))
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if not input.is_floating_point():
        return median(input, dim, keepdim)
    source, axis = (input.reshape(-1), 0) if dim is None else (input, dim)
    rank = ((~source.isnan()).long().sum(axis, keepdim=True) - 1).clamp(min=0) // 2
    values, indices = (part.gather(axis, rank) for part in source.masked_fill(source.isnan(), torch.inf).sort(axis))
    indices = torch.where(values == torch.inf, (source == torch.inf).float().argmax(axis, keepdim=True), indices)
    found = [part if keepdim else part.select(axis, 0) for part in (source.gather(axis, indices), indices)]
    return found[0] if dim is None else torch.return_types.nanmedian(found)


@replaces(*both("quantile"))
def quantile(input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if isinstance(q, Tensor) or (dim is None and keepdim):
        return NotImplemented
    source, axis = (input.reshape(-1), 0) if dim is None else (input, dim)
    place = (
        torch.ones_like(source.movedim(axis, 0).reshape(source.shape[axis], -1)[:, 0]).sum().sub(1).mul(q).reshape(1)
    )
    ordered = source.sort(axis).values
    low, high = (ordered.index_select(axis, index.long()) for index in (place.floor(), place.ceil()))
    result = low + (high - low) * (place - place.floor())
    return result if keepdim else result.select(axis, 0)


@replaces(torch.searchsorted)
def searchsorted(
    sorted_sequence: Tensor, input: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Any:
    """A binary search, unrolled."""
    if not isinstance(input, Tensor):
        return NotImplemented
    length = sorted_sequence.shape[-1]
    wanted = input.reshape(-1) if sorted_sequence.dim() == 1 else input
    found = torch.zeros_like(wanted, dtype=torch.int64)
    for distance in reversed(doublings(length)):
        further = found + distance
        met = sorted_sequence.gather(-1, torch.where(further <= length, further - 1, found * 0))
        passed = ~(met > wanted) if right or side == "right" else ~(met >= wanted)
        found = torch.where((further <= length) & passed, further, found)
    return found.reshape(input.shape).to(torch.int32 if out_int32 else torch.int64)


@replaces(torch.bucketize)
def bucketize(input: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Any:
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)
