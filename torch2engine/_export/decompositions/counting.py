"""Finding, counting and grouping elements."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import both, example_size, per_axis, replaces

_FEW = 64  # Up to this many values are each compared with every element. Two binary searches take a thousand nodes.


@replaces(*both("argwhere"))
def argwhere(input: Tensor) -> Tensor:
    return input.nonzero()


@replaces(*both("count_nonzero"))
def count_nonzero(input: Tensor, dim: Any = None) -> Tensor:
    hits = (input != 0).long()
    return hits.sum() if dim is None else hits.sum(dim)


@replaces(*both("nonzero_static"))
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """Each hit goes to the place that a running count gives it. No size depends on the data."""
    hits = (input != 0).reshape(-1)
    places = torch.where(hits, hits.long().cumsum(0) - 1, size).clamp(max=size)
    blank = torch.full((size + 1,), -1, device=input.device)
    found = blank.scatter(0, places, torch.arange(hits.shape[0], device=input.device))[:size]
    rows = torch.stack(unravel_index(found.clamp(min=0), input.shape), 1)
    return rows.masked_fill(found[:, None] < 0, fill_value)


@replaces(torch.unravel_index)
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    coordinates = []
    for size in reversed(per_axis(shape, 1)):
        coordinates.append(indices % size)
        indices = indices // size
    return tuple(reversed(coordinates))


@replaces(F.one_hot)
def one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    """The exporter would write -1 for the number of classes."""
    if not (isinstance(num_classes, int) and num_classes == -1):
        return NotImplemented
    return (input.unsqueeze(-1) == torch.arange(input.max() + 1, device=input.device)).long()  # type: ignore[call-overload]


@replaces(torch.isin)
def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    if not isinstance(elements, Tensor):
        return NotImplemented
    common = torch.result_type(elements, test_elements)
    wanted = torch.as_tensor(test_elements, device=elements.device).to(common).reshape(-1)
    elements = elements.to(common)
    if 0 < example_size(wanted.shape[0]) <= _FEW:
        found = (elements.unsqueeze(-1) == wanted).any(-1)
    else:
        ordered = wanted.sort().values
        found = torch.searchsorted(ordered, elements, right=True) > torch.searchsorted(ordered, elements)
    return ~found if invert else found


@replaces(*both("unique_consecutive"))
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    source = input.reshape(-1) if dim is None else input.transpose(0, dim)
    places = torch.arange(source.shape[0], device=input.device)
    changed = source != source[(places - 1).clamp(min=0)]
    is_start = (places == 0) | (changed if source.dim() == 1 else changed.flatten(1).any(1))
    starts = places[is_start]
    results = [source[starts] if dim is None else input.index_select(dim, starts)]
    if return_inverse:
        inverse = is_start.long().cumsum(0) - 1
        results.append(inverse.reshape(input.shape) if dim is None else inverse)
    if return_counts:
        results.append(starts.diff(append=torch.ones_like(places).sum(0, keepdim=True)))
    return tuple(results) if len(results) > 1 else results[0]


@replaces(*both("mode"))
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    """The least of the commonest values, and its last place. NaN has no place in a sort, and is not counted."""
    moved = input.movedim(dim, -1)
    is_nan = moved.isnan() if input.is_floating_point() else None
    ordered = (moved if is_nan is None else moved.masked_fill(is_nan, torch.inf)).sort().values
    counts = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered)
    if is_nan is not None:
        counts = counts - (ordered == torch.inf) * is_nan.long().sum(-1, keepdim=True)
        ordered = ordered.masked_fill(counts == 0, torch.nan)
    values = ordered.gather(-1, counts.float().argmax(-1, keepdim=True))
    last = (torch.arange(moved.shape[-1], device=input.device) * (moved == values)).amax(-1, keepdim=True)
    return torch.return_types.mode([part.movedim(-1, dim) if keepdim else part[..., 0] for part in (values, last)])


def _triangle(name: str) -> Any:
    def indices(row: Any, col: Any, offset: int = 0, *, dtype: Any = None, device: Any = None) -> Tensor:
        inside = getattr(torch.ones((row, col), device=device), name)(offset)
        return inside.nonzero().transpose(0, 1).to(dtype or torch.int64)

    return replaces(getattr(torch, f"{name}_indices"))(indices)


TRIANGLES = [_triangle("tril"), _triangle("triu")]


@replaces(*both("nansum"))
def nansum(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    present = input.masked_fill(input.float().isnan(), 0)
    return present.sum(tuple(range(input.dim())) if dim is None else dim, keepdim)


@replaces(*both("nanmean"))
def nanmean(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    return (nansum(wide, dim, keepdim) / nansum((~input.isnan()).float(), dim, keepdim)).to(input.dtype)
