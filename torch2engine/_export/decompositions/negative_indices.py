"""Functions that refuse a negative index, where their ONNX operators would count it from the end.

Each moves such an index out of range for the ONNX operator too, so that the guard on that operator reports it.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import replaces


def _never_from_the_end(index: Tensor, size: int) -> Tensor:
    return index - (index < 0).to(index.dtype) * size


@replaces(F.embedding)
def embedding(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.embedding(_never_from_the_end(input, weight.shape[0]), weight, *args, **kwargs)


@replaces(torch.index_select, Tensor.index_select)
def index_select(input: Tensor, dim: int, index: Tensor) -> Any:
    if not input.dim():
        return NotImplemented
    return torch.index_select(input, dim, _never_from_the_end(index, input.shape[dim]))


@replaces(torch.gather, Tensor.gather)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if not input.dim():
        return NotImplemented
    return torch.gather(input, dim, _never_from_the_end(index, input.shape[dim]))
