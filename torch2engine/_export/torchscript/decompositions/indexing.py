"""Gathering and scattering that the TorchScript exporter lacks, or gets wrong where indices repeat."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...decompositions import indexing
from ...decompositions.form import both, per_axis, replaces
from ...decompositions.negative_indices import for_flat_index
from .operators import onnx_operator


@replaces(indexing.scattered)
def scatter_elements(input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Tensor:
    source = source[tuple(slice(size) for size in index.shape)]
    return onnx_operator(
        "ScatterElements",
        lambda: input.scatter_reduce(dim, index, source, reduce),
        *(input, index, source),
        axis_i=dim,
        reduction_s={"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}[reduce],
    )


@replaces(Tensor.unfold)
def sliding_windows(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = dimension % input.dim()
    starts = torch.arange(0, input.shape[axis] - size + 1, step, device=input.device)
    index = starts[:, None] + torch.arange(size, device=input.device)
    return input[(*[slice(None)] * axis, index)].movedim(axis + 1, -1)


@replaces(*both("unflatten"))
def unflatten(input: Tensor, dim: int, sizes: Any) -> Tensor:
    """TorchScript's own form makes the exporter take the example's sizes for constants."""
    axis = dim % input.dim()
    return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


@replaces(*both("movedim", "moveaxis"))
def movedim(input: Tensor, source: Any, destination: Any) -> Any:
    """TorchScript's own form writes negative axes into the graph."""
    moves = [[axis % input.dim() for axis in per_axis(axes, 1)] for axes in (destination, source)]
    order = [axis for axis in range(input.dim()) if axis not in moves[1]]
    for place, axis in sorted(zip(*moves, strict=True)):
        order.insert(place, axis)
    return input.permute(order)


@replaces(*both("masked_select"))
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """TorchScript's own form broadcasts only the mask."""
    input, mask = torch.broadcast_tensors(input, mask)
    return input.masked_select(mask)


@replaces(*both("index_add"))
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return indexing.scattered(input, dim, indexing.spread(index, dim, source), source * alpha, "sum")


@replaces(*both("index_put"))
def accumulating_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    if not accumulate:
        return NotImplemented
    indices = [part for each in indices for part in (torch.where(each) if each.dtype == torch.bool else [each])]
    rows = torch.zeros((), dtype=torch.int64, device=input.device)
    for index, size in zip(indices, input.shape, strict=False):
        rows = rows * size + for_flat_index(index, size)
    rest = input.shape[len(indices) :]
    updates = values.expand((*rows.shape, *rest)).reshape(-1, *rest)
    return index_add(input.reshape(-1, *rest), 0, rows.reshape(-1), updates).reshape(input.shape)


@replaces(Tensor.__setitem__)
def masked_assignment(input: Tensor, index: Any, value: Any) -> Any:
    """Where the example happens to select one element, TorchScript's own form takes that for the rule."""
    if not (isinstance(index, Tensor) and isinstance(value, Tensor) and index.dtype == torch.bool):
        return NotImplemented
    if value.dim() != input.dim() - index.dim() + 1:
        return NotImplemented
    places = index.nonzero()
    input.index_put_(tuple(places[:, axis] for axis in range(index.dim())), value)
    return None


@replaces(*both("unique"))
def unique(
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    """TorchScript's own form leaves the inverse flat."""
    if dim is not None or not return_inverse or input.dim() == 1:
        return NotImplemented
    values, inverse, *counts = torch.unique(input.reshape(-1), sorted, True, return_counts)
    return values, inverse.reshape(input.shape), *counts


@replaces(*both("bincount"))
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    length = torch.cat([input.long() + 1, input.new_ones(1, dtype=torch.int64) * minlength]).max()
    amounts = torch.ones_like(input, dtype=torch.int64) if weights is None else weights
    return indexing.scattered(amounts.new_zeros(length), 0, input.long(), amounts, "sum")


IN_PLACE = [indexing.in_place(index_add, Tensor.index_add_), indexing.in_place(accumulating_put, *both("index_put_"))]
