"""Linear algebra on small matrices of a fixed size, unrolled."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .form import both, replaces

LARGEST_MATRIX = 16


def _eliminate(matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """The solution and the determinant, by Gauss-Jordan elimination with partial pivoting."""
    size = int(matrix.shape[-1])
    rows = torch.arange(size, device=matrix.device)[:, None]
    zero = matrix[..., :1] * 0 + right[..., :1] * 0  # It has the batch shape of the two together.
    table = torch.cat([matrix + zero, right + zero], -1).float()
    determinant = torch.ones_like(table[..., :1, :1])
    for column in range(size):
        best = table[..., column:, column : column + 1].abs().argmax(-2, keepdim=True) + column
        pivot_row = torch.where(rows == best, table, torch.zeros_like(table)).sum(-2, keepdim=True)
        table = torch.where(rows == best, table[..., column : column + 1, :], table)
        pivot = pivot_row[..., column : column + 1]
        determinant = determinant * torch.where(best == column, pivot, -pivot)
        # A singular matrix keeps its determinant of 0, and gets no finite solution.
        pivot_row = pivot_row / torch.where(pivot == 0, torch.ones_like(pivot), pivot)
        table = torch.where(rows == column, pivot_row, table - table[..., column : column + 1] * pivot_row)
    solution = table[..., size:].masked_fill(determinant == 0, torch.nan)
    return solution.to(matrix.dtype), determinant[..., 0, 0].to(matrix.dtype)


def _small(matrix: Tensor) -> bool:
    return int(matrix.shape[-1]) <= LARGEST_MATRIX


@replaces(torch.linalg.inv, *both("inverse"))
def inverse(input: Tensor) -> Any:
    if not _small(input):
        return NotImplemented
    return _eliminate(input, torch.eye(int(input.shape[-1]), dtype=input.dtype, device=input.device))[0]


@replaces(torch.linalg.det, *both("det"))
def determinant(input: Tensor) -> Any:
    return _eliminate(input, input[..., :1])[1] if _small(input) else NotImplemented


@replaces(torch.linalg.solve)
def solve(A: Tensor, B: Tensor) -> Any:
    if not _small(A):
        return NotImplemented
    is_vector = B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1])
    return _eliminate(A, B.unsqueeze(-1))[0][..., 0] if is_vector else _eliminate(A, B)[0]


@replaces(torch.linalg.cholesky)
def cholesky(input: Tensor, *, upper: bool = False) -> Any:
    if not _small(input):
        return NotImplemented
    size, columns = int(input.shape[-1]), []
    rows = torch.arange(size, device=input.device)[:, None]
    for index in range(size):
        column = input[..., index : index + 1] / input[..., index : index + 1, index : index + 1].sqrt()
        columns.append(column.masked_fill(rows < index, 0))
        input = input - columns[-1] * columns[-1].transpose(-1, -2)
    lower = torch.cat(columns, -1)
    return lower.transpose(-1, -2) if upper else lower


def _on_diagonal(rows: Any, columns: Any, like: Tensor) -> Tensor:
    return torch.arange(rows, device=like.device)[:, None] == torch.arange(columns, device=like.device)


@replaces(*both("trace"))
def trace(input: Tensor) -> Tensor:
    return input.masked_fill(~_on_diagonal(input.shape[0], input.shape[1], input), 0).sum()


@replaces(*both("diag_embed"))
def diag_embed(input: Tensor) -> Tensor:
    return input.unsqueeze(-1).masked_fill(~_on_diagonal(input.shape[-1], input.shape[-1], input), 0)
