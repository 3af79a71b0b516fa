"""Moving elements about, where the exporters lack the function or freeze its sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .form import both, per_axis, replaces, size_tensor
from .matrices import on_diagonal


def _count(length: Any, like: Tensor) -> Tensor:
    return torch.arange(length, device=like.device)


@replaces(*both("roll"))
def roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    """The exporters' own forms need axes, and constant shifts that are no larger than the length."""
    if dims is None or not per_axis(dims, 1):
        return _rolled(input.reshape(-1), shifts, 0).reshape(input.shape)
    return _rolled(input, shifts, dims)


def _rolled(input: Tensor, shifts: Any, dims: Any) -> Tensor:
    for shift, dim in zip(per_axis(shifts, 1), per_axis(dims, 1), strict=True):
        length = input.shape[dim]
        places = (_count(length, input) - shift) % size_tensor(length).clamp(min=1)
        input = input.index_select(dim, places)  # An empty slice, as at a shift of 0, can fail TensorRT's build.
    return input


def _shifted(input: Tensor, dim: Any, direction: int) -> Tensor:
    dims = list(range(input.dim())) if dim is None else per_axis(dim, 1)
    return _rolled(input, [direction * (input.shape[each] // 2) for each in dims], dims)


@replaces(torch.fft.fftshift)
def fftshift(input: Tensor, dim: Any = None) -> Tensor:
    return _shifted(input, dim, 1)


@replaces(torch.fft.ifftshift)
def ifftshift(input: Tensor, dim: Any = None) -> Tensor:
    return _shifted(input, dim, -1)


@replaces(*both("take_along_dim"))
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.reshape(-1)[indices.reshape(-1)]
    axis = dim % input.dim()
    from_the_start = indices + (indices < 0).to(indices.dtype) * input.shape[axis]
    # A size of 1 broadcasts in either direction, which expanding to the other's sizes would not allow.
    input = input * torch.ones_like(indices.sum(axis, keepdim=True), dtype=input.dtype)
    return input.gather(axis, from_the_start + torch.zeros_like(input.narrow(axis, 0, 1), dtype=indices.dtype))


@replaces(Tensor.fill_diagonal_)
def fill_diagonal(input: Tensor, fill_value: float) -> Any:
    if input.dim() != 2:
        return NotImplemented
    return input.masked_fill_(on_diagonal(input.shape[0], input.shape[1], input), fill_value)


@replaces(torch.cartesian_prod)
def cartesian_prod(*tensors: Tensor) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return torch.stack([grid.reshape(-1) for grid in torch.meshgrid(*tensors, indexing="ij")], 1)


@replaces(torch.channel_shuffle)
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return input.unflatten(1, (groups, -1)).transpose(1, 2).reshape(input.shape)


@replaces(torch.dstack)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    planes = [each if each.dim() > 1 else each.reshape(1, -1) for each in tensors]
    return torch.cat([each if each.dim() > 2 else each[..., None] for each in planes], 2)


@replaces(torch.column_stack)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each if each.dim() > 1 else each.reshape(-1, 1) for each in tensors], 1)
