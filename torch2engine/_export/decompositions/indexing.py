"""Gathering and scattering that the exporters lack, or get wrong where indices repeat."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import both, per_axis, replaces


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


def scattered(input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str) -> Tensor:
    """What ONNX's ScatterElements can do. TorchScript replaces this by that node."""
    return input.scatter_reduce(dim, index, source[tuple(slice(size) for size in index.shape)], reduce)


@replaces(*both("scatter_reduce"))
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if not include_self:
        # Any one of the updates is a neutral start for an extreme.
        neutral = src if reduce in ("amax", "amin") else torch.full_like(src, int(reduce == "prod"))
        input = input.scatter(dim, index, neutral[tuple(slice(size) for size in index.shape)])
    if reduce != "mean":
        return scattered(input, dim, index, src, reduce)
    counts = scattered(torch.full_like(input, int(include_self)), dim, index, torch.ones_like(src), "sum").clamp(min=1)
    return scattered(input, dim, index, src, "sum").div(
        counts, rounding_mode=None if input.is_floating_point() else "floor"
    )


def spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    return index.long().reshape(shape).expand_as(source)


@replaces(*both("index_reduce"))
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    return scatter_reduce(input, dim, spread(index, dim, source), source, reduce, include_self=include_self)


def in_place(decomposition: Any, *targets: Any) -> Any:
    def apply(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = decomposition(input, *args, **kwargs)
        return result if result is NotImplemented else input.copy_(result)

    return replaces(*targets)(apply)


IN_PLACE = [
    in_place(scatter_reduce, Tensor.scatter_reduce_),
    in_place(index_reduce, Tensor.index_reduce_),
]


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
