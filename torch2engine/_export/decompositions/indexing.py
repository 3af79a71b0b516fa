"""Gathering and scattering that the exporters lack, or get wrong where indices repeat."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import both, onnx_operator, per_axis, replaces


@replaces(Tensor.unfold, only_torchscript=True)
def sliding_windows(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    axis = dimension % input.dim()
    starts = torch.arange(0, input.shape[axis] - size + 1, step, device=input.device)
    index = starts[:, None] + torch.arange(size, device=input.device)
    return input[(*[slice(None)] * axis, index)].movedim(axis + 1, -1)


@replaces(*both("unflatten"), only_torchscript=True)
def unflatten(input: Tensor, dim: int, sizes: Any) -> Tensor:
    """TorchScript's own form makes the exporter take the example's sizes for constants."""
    axis = dim % input.dim()
    return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])


@replaces(*both("movedim", "moveaxis"), only_torchscript=True)
def movedim(input: Tensor, source: Any, destination: Any) -> Any:
    """TorchScript's own form writes negative axes into the graph."""
    moves = [[axis % input.dim() for axis in per_axis(axes, 1)] for axes in (destination, source)]
    order = [axis for axis in range(input.dim()) if axis not in moves[1]]
    for place, axis in sorted(zip(*moves, strict=True)):
        order.insert(place, axis)
    return input.permute(order)


@replaces(*both("repeat_interleave"))
def repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: Any = None) -> Any:
    if repeats is None:
        input, repeats = torch.arange(input.shape[0], device=input.device), input
    source, axis = (input.reshape(-1), 0) if dim is None else (input, dim % input.dim())
    length = source.shape[axis]
    if not isinstance(repeats, Tensor) or repeats.dim() == 0:
        sizes = [*source.shape[: axis + 1], repeats, *source.shape[axis + 1 :]]
        return source.unsqueeze(axis + 1).expand(sizes).reshape(*sizes[:axis], length * repeats, *sizes[axis + 2 :])
    if not torch.jit.is_tracing():
        return NotImplemented
    # Mark where each run starts. The marks up to a position then tell which run it is in.
    counts = repeats.long().expand(length)
    used, ends, total = counts > 0, counts.cumsum(0), counts.sum()
    marks = counts.new_zeros(total + length + 1).scatter(
        0, torch.where(used, ends - counts, total), torch.ones_like(counts)
    )
    places = torch.where(used, used.long().cumsum(0), torch.zeros_like(counts))
    owners = counts.new_zeros(length + 1).scatter(0, places, torch.arange(length, device=counts.device))
    return source.index_select(axis, owners[marks[:total].cumsum(0)])


def _scattered(input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Tensor:
    source = source[tuple(slice(size) for size in index.shape)]
    reduction = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}[reduce]
    return onnx_operator(
        "ScatterElements",
        lambda: input.scatter_reduce(dim, index, source, reduce),
        input,
        index,
        source,
        axis_i=dim,
        reduction_s=reduction,
    )


@replaces(*both("scatter_reduce"), only_torchscript=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if not include_self:
        # Any one of the updates is a neutral start for an extreme.
        neutral = src if reduce in ("amax", "amin") else torch.full_like(src, int(reduce == "prod"))
        input = input.scatter(dim, index, neutral[tuple(slice(size) for size in index.shape)])
    if reduce != "mean":
        return _scattered(input, dim, index, src, reduce)
    counts = _scattered(torch.full_like(input, int(include_self)), dim, index, torch.ones_like(src), "sum").clamp(min=1)
    return _scattered(input, dim, index, src, "sum").div(
        counts, rounding_mode=None if input.is_floating_point() else "floor"
    )


def _spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    return index.long().reshape(shape).expand_as(source)


@replaces(*both("index_add"), only_torchscript=True)
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return _scattered(input, dim, _spread(index, dim, source), source * alpha, "sum")


@replaces(*both("index_reduce"), only_torchscript=True)
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    return scatter_reduce(input, dim, _spread(index, dim, source), source, reduce, include_self=include_self)


@replaces(*both("index_put"), only_torchscript=True)
def accumulating_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    if not accumulate:
        return NotImplemented
    indices = [part for each in indices for part in (torch.where(each) if each.dtype == torch.bool else [each])]
    rows = torch.zeros((), dtype=torch.int64, device=input.device)
    for index, size in zip(indices, input.shape, strict=False):
        rows = rows * size + index % size
    rest = input.shape[len(indices) :]
    updates = values.expand((*rows.shape, *rest)).reshape(-1, *rest)
    return index_add(input.reshape(-1, *rest), 0, rows.reshape(-1), updates).reshape(input.shape)


def _in_place(decomposition: Any, *targets: Any) -> Any:
    def apply(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = decomposition(input, *args, **kwargs)
        return result if result is NotImplemented else input.copy_(result)

    return replaces(*targets, only_torchscript=True)(apply)


IN_PLACE = [
    _in_place(scatter_reduce, Tensor.scatter_reduce_),
    _in_place(index_add, Tensor.index_add_),
    _in_place(index_reduce, Tensor.index_reduce_),
    _in_place(accumulating_put, *both("index_put_")),
]


@replaces(Tensor.__setitem__, only_torchscript=True)
def masked_assignment(input: Tensor, index: Any, value: Any) -> Any:
    """Where the example happens to select one element, TorchScript's own form takes that for the rule."""
    if not (isinstance(index, Tensor) and isinstance(value, Tensor) and index.dtype == torch.bool):
        return NotImplemented
    if value.dim() != input.dim() - index.dim() + 1:
        return NotImplemented
    places = index.nonzero()
    input.index_put_(tuple(places[:, axis] for axis in range(index.dim())), value)
    return None


@replaces(*both("unique"), only_torchscript=True)
def unique(
    input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Any:
    """TorchScript's own form leaves the inverse flat."""
    if dim is not None or not return_inverse or input.dim() == 1:
        return NotImplemented
    values, inverse, *counts = torch.unique(input.reshape(-1), sorted, True, return_counts)
    return values, inverse.reshape(input.shape), *counts


@replaces(*both("bincount"), only_torchscript=True)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    length = torch.cat([input.long() + 1, input.new_ones(1, dtype=torch.int64) * minlength]).max()
    amounts = torch.ones_like(input, dtype=torch.int64) if weights is None else weights
    return _scattered(amounts.new_zeros(length), 0, input.long(), amounts, "sum")


@replaces(F.max_unpool1d, F.max_unpool2d, F.max_unpool3d)
def max_unpool(
    input: Tensor, indices: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, output_size: Any = None
) -> Any:
    rank = input.dim() - 2
    window, steps, pads = (per_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding))
    if len(window) != rank or rank == 0:
        return NotImplemented
    implied = [(n - 1) * s + k - 2 * p for n, s, k, p in zip(input.shape[2:], steps, window, pads, strict=True)]
    blank = input.new_zeros((*input.shape[:2], *(implied if output_size is None else output_size[-rank:])))
    return blank.flatten(2).scatter(2, indices.flatten(2), input.flatten(2)).reshape(blank.shape)


@replaces(*both("multinomial"))
def multinomial(input: Tensor, num_samples: int, replacement: bool = False) -> Any:
    """Without replacement, the winners of a race whose times are exponential draws."""
    logits = input.float().log()
    if replacement:
        logits = logits.unsqueeze(-2).expand(*logits.shape[:-1], num_samples, -1)
    keys = logits - torch.rand_like(logits).clamp(1e-20, 1 - 1e-7).log().neg().log()
    return keys.argmax(-1) if replacement else keys.topk(num_samples).indices
