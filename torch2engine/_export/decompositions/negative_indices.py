"""Functions whose ONNX form takes an index that PyTorch refuses, such as a negative token id.

Each moves such an index out of range for the ONNX operator too, so that the guard on that operator reports it.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import Decomposition, both, replaces

_BEYOND_ANY_TENSOR = 2**31


def _never_from_the_end(index: Tensor, size: int) -> Tensor:
    return index - (index < 0).to(index.dtype) * size


def for_flat_index(index: Tensor, size: int) -> Tensor:
    """The index counted from the start. One that is out of range also puts a flat index made with it out of range."""
    wrapped = index.long() + (index < 0).long() * size
    return wrapped.masked_fill((wrapped < 0) | (wrapped >= size), _BEYOND_ANY_TENSOR)


@replaces(F.embedding)
def embedding(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.embedding(_never_from_the_end(input, weight.shape[0]), weight, *args, **kwargs)


@replaces(torch.index_select, Tensor.index_select)
def index_select(input: Tensor, dim: int, index: Tensor) -> Any:
    if not input.dim():  # ONNX gathers only along an axis.
        return index_select(input.reshape(1), 0, index).reshape(())
    return torch.index_select(input, dim, _never_from_the_end(index, input.shape[dim]))


@replaces(torch.gather, Tensor.gather)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if not input.dim():
        return NotImplemented
    return torch.gather(input, dim, _never_from_the_end(index, input.shape[dim]))


def _scattering(function: Any) -> Decomposition:
    def apply(input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not input.dim():
            return NotImplemented
        return function(input, dim, _never_from_the_end(index, input.shape[dim]), *args, **kwargs)

    return replaces(function)(apply)


SCATTERS = list(map(_scattering, both("scatter", "scatter_", "index_add", "index_add_")))


@replaces(F.one_hot)
def one_hot(input: Tensor, num_classes: Any = -1) -> Any:
    """A class that does not exist would give a row of zeros, so each is first looked up among those that do."""
    if not isinstance(num_classes, int) or num_classes < 1:
        return NotImplemented
    classes = torch.arange(num_classes, device=input.device)[:, None]
    return F.one_hot(F.embedding(input, classes)[..., 0], num_classes)


@replaces(Tensor.__getitem__)
def index_of_several_axes(input: Tensor, index: Any) -> Any:
    """TorchScript joins the indices into one flat index, in which a column that is negative or too large moves rows."""
    parts = list(index) if torch.jit.is_tracing() and isinstance(index, tuple) else []
    arrays = [part for part in parts if isinstance(part, list) or (isinstance(part, Tensor) and part.dim())]
    if len(arrays) < 2 or any(isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8) for part in parts):
        return NotImplemented
    axis = 0
    for position, part in enumerate(parts):
        if part is Ellipsis:
            axis = input.dim() - sum(later is not None for later in parts[position:])
        elif isinstance(part, Tensor) and part.dim():
            parts[position] = for_flat_index(part, input.shape[axis])
        axis += part is not None
    return input[tuple(parts)]
