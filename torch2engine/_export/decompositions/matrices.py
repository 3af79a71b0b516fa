"""Linear algebra on small matrices of a fixed size, unrolled."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .complex_numbers import Pair, is_complex
from .elementwise import is_negative
from .form import both, replaces

LARGEST_MATRIX = 16


def _eliminate(matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """The solution, and factors of the determinant, by Gauss-Jordan elimination with partial pivoting."""
    if is_complex(matrix) or is_complex(right):
        raise NotImplementedError("this linear algebra on complex numbers")
    size = int(matrix.shape[-1])
    rows = torch.arange(size, device=matrix.device)[:, None]
    zero = torch.zeros_like(matrix[..., :1]) + torch.zeros_like(right[..., :1])  # Of both batch shapes.
    table = torch.cat([matrix + zero, right + zero], -1).float()
    factors = []
    for column in range(size):
        best = table[..., column:, column : column + 1].abs().argmax(-2, keepdim=True) + column
        pivot_row = torch.where(rows == best, table, torch.zeros_like(table)).sum(-2, keepdim=True)
        table = torch.where(rows == best, table[..., column : column + 1, :], table)
        pivot = pivot_row[..., column : column + 1]
        factors.append(torch.where(best == column, pivot, -pivot))
        # A singular matrix keeps its determinant of 0, and gets no finite solution.
        pivot_row = pivot_row / torch.where(pivot == 0, torch.ones_like(pivot), pivot)
        table = torch.where(rows == column, pivot_row, table - table[..., column : column + 1] * pivot_row)
    pivots = torch.cat(factors, -1)
    solution = table[..., size:].masked_fill((pivots == 0).any(-1, keepdim=True), torch.nan)
    return solution.to(matrix.dtype), pivots[..., 0, :]


def _solved(matrix: Any, right: Any) -> Any:
    """A complex system is a real one of twice the size."""
    if not is_complex(matrix):
        return _eliminate(matrix, right)[0]
    a, b = Pair.of(matrix), Pair.of(right)
    blocks = torch.cat([torch.cat([a.real, -a.imag], -1), torch.cat([a.imag, a.real], -1)], -2)
    return Pair(*_eliminate(blocks, torch.cat([b.real, b.imag], -2))[0].chunk(2, -2))


def _small(matrix: Tensor) -> bool:
    return int(matrix.shape[-1]) <= LARGEST_MATRIX


@replaces(torch.linalg.inv, *both("inverse"))
def inverse(input: Tensor) -> Any:
    if not _small(input):
        return NotImplemented
    return _solved(input, torch.eye(int(input.shape[-1]), device=input.device))


@replaces(torch.linalg.matrix_power, *both("matrix_power"))
def matrix_power(input: Tensor, n: int) -> Any:
    if n == 0:
        return torch.zeros_like(input).masked_fill(on_diagonal(input.shape[-1], input.shape[-1], input), 1)
    if n < 0:
        return matrix_power(torch.linalg.inv(input), -n)
    half = matrix_power(input @ input, n // 2) if n > 1 else None
    return input.clone() if half is None else half @ input if n % 2 else half


@replaces(torch.tensordot)
def tensordot_of_integers(a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Any:
    """A product and a sum, which are exact. TensorRT has no matmul of integers."""
    if a.is_floating_point() or is_complex(a) or isinstance(dims, Tensor) or out is not None:
        return NotImplemented
    left, right = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    summed = list(range(-len(left), 0))
    a, b = a.movedim(list(left), summed), b.movedim(list(right), summed)
    for _ in range(b.dim() - len(summed)):
        a = a.unsqueeze(-len(summed) - 1)
    return (a * b).sum(summed).to(a.dtype) if summed else a * b


@replaces(torch.linalg.det, *both("det"))
def determinant(input: Tensor) -> Any:
    return _eliminate(input, input[..., :1])[1].prod(-1).to(input.dtype) if _small(input) else NotImplemented


@replaces(torch.linalg.solve)
def solve(A: Tensor, B: Tensor) -> Any:
    if not _small(A):
        return NotImplemented
    is_vector = B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1])
    return _solved(A, B.unsqueeze(-1))[..., 0] if is_vector else _solved(A, B)


@replaces(torch.linalg.slogdet, *both("slogdet"))
def signed_log_determinant(input: Tensor) -> Any:
    if not _small(input):
        return NotImplemented
    pivots = _eliminate(input, input[..., :1])[1]
    parts = pivots.sign().prod(-1), pivots.abs().log().sum(-1)
    return torch.return_types.linalg_slogdet([part.to(input.dtype) for part in parts])  # type: ignore[attr-defined]


@replaces(*both("logdet"))
def log_determinant(input: Tensor) -> Any:
    if not _small(input):
        return NotImplemented
    sign, size = signed_log_determinant(input)
    return size.masked_fill(sign < 0, torch.nan)


def _substitute(matrix: Tensor, right: Tensor, upper: bool) -> Tensor:
    """Solves for one row after another. It reads only that triangle of the matrix."""
    if is_complex(matrix) or is_complex(right):
        raise NotImplementedError("this linear algebra on complex numbers")
    size = int(matrix.shape[-1])
    rows, table = torch.arange(size, device=matrix.device)[:, None], right.float()
    for index in reversed(range(size)) if upper else range(size):
        column = matrix[..., index : index + 1].float()
        known = table[..., index : index + 1, :] / column[..., index : index + 1, :]
        table = torch.where(rows < index if upper else rows > index, table - column * known, table)
        table = torch.where(rows == index, known, table)
    return table.to(matrix.dtype)


@replaces(torch.linalg.solve_triangular)
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, unitriangular: bool = False) -> Any:
    if unitriangular:
        A = A.masked_fill(on_diagonal(A.shape[-1], A.shape[-1], A), 1)
    return _substitute(A, B, upper) if _small(A) else NotImplemented


@replaces(*both("cholesky_solve"))
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Any:
    if not _small(input2):
        return NotImplemented
    lower = input2.transpose(-1, -2) if upper else input2
    return _substitute(lower.transpose(-1, -2), _substitute(lower, input, upper=False), upper=True)


@replaces(*both("kron"))
def kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.dim(), other.dim())
    left, right = ([*[1] * (rank - each.dim()), *each.shape] for each in (input, other))
    pairs = input.reshape([n for size in left for n in (size, 1)]) * other.reshape(
        [n for size in right for n in (1, size)]
    )
    return pairs.reshape([a * b for a, b in zip(left, right, strict=True)])


@replaces(torch.linalg.cholesky)
def cholesky(input: Tensor, *, upper: bool = False) -> Any:
    if not _small(input):
        return NotImplemented
    input = input.transpose(-1, -2) if upper else input  # Only that triangle is read.
    size, columns = int(input.shape[-1]), []
    rows = torch.arange(size, device=input.device)[:, None]
    for index in range(size):
        column = input[..., index : index + 1] / input[..., index : index + 1, index : index + 1].sqrt()
        columns.append(column.masked_fill(rows < index, 0))
        input = input - columns[-1] * columns[-1].transpose(-1, -2)
    lower = torch.cat(columns, -1)
    return lower.transpose(-1, -2) if upper else lower


@replaces(torch.linalg.qr)
def qr(A: Tensor, mode: str = "reduced") -> Any:
    """Householder reflections, with LAPACK's signs."""
    if mode == "r" or is_complex(A) or not (_small(A) and _small(A.transpose(-1, -2))):
        return NotImplemented
    height, width = int(A.shape[-2]), int(A.shape[-1])
    rows = torch.arange(height, device=A.device)[:, None]
    identity = on_diagonal(height, height, A) + torch.zeros_like(A[..., :1], dtype=torch.float32)
    table = torch.cat([A.float(), identity], -1)
    for index in range(min(height - 1, width)):
        column = table[..., index : index + 1].masked_fill(rows < index, 0)
        column = column / column.abs().amax(-2, keepdim=True).clamp(min=1e-30)  # So that no square overflows.
        top, below = column[..., index : index + 1, :], column.masked_fill(rows == index, 0)
        rest, is_done = (below * below).sum(-2, keepdim=True), (below == 0).all(-2, keepdim=True)
        length = (top * top + rest).sqrt()
        normal = torch.where(rows == index, torch.where(is_negative(top), top - length, top + length), below)
        strength = (1 / (length * (length + top.abs()))).masked_fill(is_done, 0)
        table = table - strength * normal * (normal * table).sum(-2, keepdim=True)
    table = table[..., : height if mode == "complete" else width, :].to(A.dtype)
    return torch.return_types.linalg_qr([table[..., width:].transpose(-1, -2), table[..., :width].triu()])  # type: ignore[attr-defined]


def on_diagonal(rows: Any, columns: Any, like: Tensor) -> Tensor:
    return torch.arange(rows, device=like.device)[:, None] == torch.arange(columns, device=like.device)


@replaces(*both("trace"))
def trace(input: Tensor) -> Tensor:
    return input.masked_fill(~on_diagonal(input.shape[0], input.shape[1], input), 0).sum()


@replaces(*both("diag_embed"))
def diag_embed(input: Tensor) -> Tensor:
    return input.unsqueeze(-1).masked_fill(~on_diagonal(input.shape[-1], input.shape[-1], input), 0)
