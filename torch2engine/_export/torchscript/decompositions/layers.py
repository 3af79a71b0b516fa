"""Layers and matrix functions that the TorchScript exporter lacks, or gets wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...decompositions.form import Decomposition, both, replaces
from ...decompositions.layers import WIDEST_PAIR


@replaces(F.rms_norm, torch.rms_norm)
def rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    power = (wide * wide).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normal = wide * (power + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (normal if weight is None else normal * weight).to(input.dtype)


@replaces(torch.bilinear)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Sums over the first input first, as PyTorch does, unless only the other order fits."""
    if int(weight.shape[1]) > WIDEST_PAIR:
        return NotImplemented
    if int(weight.shape[2]) <= WIDEST_PAIR:
        input1, input2, weight = input2, input1, weight.transpose(1, 2)
    halves = F.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (halves * input1.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _convolution(function: Any) -> Decomposition:
    def apply(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The exporter must know a computed kernel's shape."""
        if isinstance(weight, nn.Parameter):
            return NotImplemented
        return function(input, weight.reshape([int(size) for size in weight.shape]), *args, **kwargs)

    return replaces(function)(apply)


CONVOLUTIONS = [_convolution(getattr(torch, f"conv{kind}{rank}d")) for kind in ("", "_transpose") for rank in (1, 2, 3)]


@replaces(*both("inner"))
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not (input.dim() and other.dim()):
        return input * other
    columns = other.reshape(-1, other.shape[-1]).transpose(0, 1)
    return (input @ columns).reshape((*input.shape[:-1], *other.shape[:-1]))
