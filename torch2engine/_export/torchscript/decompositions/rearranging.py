"""Moving elements about, where the TorchScript exporter lacks the function or freezes its sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...decompositions.complex_numbers import is_complex
from ...decompositions.form import both, replaces


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


@replaces(_getter("mT"), _getter("mH"), _getter("H"), *both("adjoint"))
def transposed_matrices(input: Tensor) -> Any:
    return NotImplemented if is_complex(input) else input.transpose(-1, -2)


@replaces(*both("ravel"))
def ravel(input: Tensor) -> Tensor:
    return input.reshape(-1)


@replaces(*both("fliplr"))
def fliplr(input: Tensor) -> Tensor:
    return input.flip(1)


@replaces(*both("flipud"))
def flipud(input: Tensor) -> Tensor:
    return input.flip(0)


@replaces(*both("rot90"))
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        input = input.flip(dims[1]).transpose(*dims)
    return input.clone()


@replaces(*both("diff"))
def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    input = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    before = (slice(None),) * (dim % input.dim())
    for _ in range(n):
        later, earlier = input[(*before, slice(1, None))], input[(*before, slice(-1))]
        input = later != earlier if input.dtype == torch.bool else later - earlier
    return input


def gathered_diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    axes = [dim1 % input.dim(), dim2 % input.dim()]
    matrices = input.permute([axis for axis in range(input.dim()) if axis not in axes] + axes)
    block = matrices[..., max(-offset, 0) :, max(offset, 0) :]
    height, width = block.size(input.dim() - 2), block.size(input.dim() - 1)
    places = torch.arange(torch.minimum(height, width), device=input.device) * (width + 1)  # type: ignore[arg-type]
    return block.flatten(input.dim() - 2).index_select(input.dim() - 2, places)


@replaces(*both("diag"))
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    if input.dim() != 1:
        return gathered_diagonal(input, diagonal)
    row, column = max(-diagonal, 0), max(diagonal, 0)
    return torch.nn.functional.pad(input.diag_embed(), (column, row, row, column))


@replaces(torch._C._nn.pad_sequence)  # type: ignore[attr-defined]
def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    longest = torch.stack([each.shape[0] for each in sequences]).max()  # type: ignore[misc]
    padded = []
    for each in sequences:
        padding = each.new_full((longest - each.shape[0], *each.shape[1:]), padding_value)  # type: ignore[arg-type]
        padded.append(torch.cat([each, padding] if padding_side == "right" else [padding, each]))
    return torch.stack(padded, 0 if batch_first else 1)
