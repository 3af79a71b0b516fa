"""Moving elements about, where the TorchScript exporter lacks the function or freezes its sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .complex_numbers import is_complex
from .form import both, per_axis, replaces
from .matrices import on_diagonal


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


def _count(length: Any, like: Tensor) -> Tensor:
    return torch.arange(length, device=like.device)


@replaces(_getter("mT"), _getter("mH"), _getter("H"), *both("adjoint"), only_torchscript=True)
def transposed_matrices(input: Tensor) -> Any:
    return NotImplemented if is_complex(input) else input.transpose(-1, -2)


@replaces(*both("ravel"), only_torchscript=True)
def ravel(input: Tensor) -> Tensor:
    return input.reshape(-1)


@replaces(*both("fliplr"), only_torchscript=True)
def fliplr(input: Tensor) -> Tensor:
    return input.flip(1)


@replaces(*both("flipud"), only_torchscript=True)
def flipud(input: Tensor) -> Tensor:
    return input.flip(0)


@replaces(*both("rot90"), only_torchscript=True)
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        input = input.flip(dims[1]).transpose(*dims)
    return input.clone()


@replaces(*both("roll"), only_torchscript=True)
def roll(input: Tensor, shifts: Any, dims: Any = None) -> Any:
    """The exporter's own form needs axes, and constant shifts."""
    if dims is None:
        return _rolled(input.reshape(-1), shifts, 0).reshape(input.shape)
    return _rolled(input, shifts, dims) if any(isinstance(n, Tensor) for n in per_axis(shifts, 1)) else NotImplemented


def _rolled(input: Tensor, shifts: Any, dims: Any) -> Tensor:
    for shift, dim in zip(per_axis(shifts, 1), per_axis(dims, 1), strict=True):
        length = input.shape[dim]
        places = (_count(length, input) - shift) % length.clamp(min=1)  # type: ignore[attr-defined]
        input = input.index_select(dim, places)  # An empty slice, as at a shift of 0, can fail TensorRT's build.
    return input


def _shifted(input: Tensor, dim: Any, direction: int) -> Tensor:
    dims = list(range(input.dim())) if dim is None else per_axis(dim, 1)
    return _rolled(input, [direction * (input.shape[each] // 2) for each in dims], dims)


@replaces(torch.fft.fftshift, only_torchscript=True)
def fftshift(input: Tensor, dim: Any = None) -> Tensor:
    return _shifted(input, dim, 1)


@replaces(torch.fft.ifftshift, only_torchscript=True)
def ifftshift(input: Tensor, dim: Any = None) -> Tensor:
    return _shifted(input, dim, -1)


@replaces(*both("diff"), only_torchscript=True)
def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    input = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    before = (slice(None),) * (dim % input.dim())
    for _ in range(n):
        later, earlier = input[(*before, slice(1, None))], input[(*before, slice(-1))]
        input = later != earlier if input.dtype == torch.bool else later - earlier
    return input


@replaces(torch.dstack, only_torchscript=True)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    planes = [each if each.dim() > 1 else each.reshape(1, -1) for each in tensors]
    return torch.cat([each if each.dim() > 2 else each[..., None] for each in planes], 2)


@replaces(torch.column_stack, only_torchscript=True)
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each if each.dim() > 1 else each.reshape(-1, 1) for each in tensors], 1)


@replaces(*both("take_along_dim"), only_torchscript=True)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.reshape(-1)[indices.reshape(-1)]
    axis = dim % input.dim()
    # A size of 1 broadcasts in either direction, which expanding to the other's sizes would not allow.
    input = input * torch.ones_like(indices.sum(axis, keepdim=True), dtype=input.dtype)
    return input.gather(axis, indices + torch.zeros_like(input.narrow(axis, 0, 1), dtype=indices.dtype))


def gathered_diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    axes = [dim1 % input.dim(), dim2 % input.dim()]
    matrices = input.permute([axis for axis in range(input.dim()) if axis not in axes] + axes)
    block = matrices[..., max(-offset, 0) :, max(offset, 0) :]
    height, width = block.size(input.dim() - 2), block.size(input.dim() - 1)
    places = _count(torch.minimum(height, width), input) * (width + 1)  # type: ignore[arg-type]
    return block.flatten(input.dim() - 2).index_select(input.dim() - 2, places)


@replaces(*both("diag"), only_torchscript=True)
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    if input.dim() != 1:
        return gathered_diagonal(input, diagonal)
    row, column = max(-diagonal, 0), max(diagonal, 0)
    return torch.nn.functional.pad(input.diag_embed(), (column, row, row, column))


@replaces(Tensor.fill_diagonal_, only_torchscript=True)
def fill_diagonal(input: Tensor, fill_value: float) -> Any:
    if input.dim() != 2:
        return NotImplemented
    return input.masked_fill_(on_diagonal(input.shape[0], input.shape[1], input), fill_value)


@replaces(torch.cartesian_prod, only_torchscript=True)
def cartesian_prod(*tensors: Tensor) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return torch.stack([grid.reshape(-1) for grid in torch.meshgrid(*tensors, indexing="ij")], 1)


@replaces(torch.channel_shuffle, only_torchscript=True)
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    return input.unflatten(1, (groups, -1)).transpose(1, 2).reshape(input.shape)


@replaces(torch._C._nn.pad_sequence, only_torchscript=True)  # type: ignore[attr-defined]
def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    longest = torch.stack([each.shape[0] for each in sequences]).max()  # type: ignore[misc]
    padded = []
    for each in sequences:
        padding = each.new_full((longest - each.shape[0], *each.shape[1:]), padding_value)  # type: ignore[arg-type]
        padded.append(torch.cat([each, padding] if padding_side == "right" else [padding, each]))
    return torch.stack(padded, 0 if batch_first else 1)
