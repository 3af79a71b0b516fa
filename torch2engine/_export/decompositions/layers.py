"""Layers of torch.nn that an exporter lacks, or gets wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .form import Decomposition, replaces

WIDEST_PAIR = 1024  # For functions that hold a whole row for each number of their result.


@replaces(F.rms_norm, torch.rms_norm, only_torchscript=True)
def rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    power = (wide * wide).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normal = wide * (power + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (normal if weight is None else normal * weight).to(input.dtype)


@replaces(torch.bilinear, only_torchscript=True)
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if int(weight.shape[1]) > WIDEST_PAIR:
        return NotImplemented
    halves = F.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (halves * input1.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _convolution(function: Any) -> Decomposition:
    def apply(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The exporter must know a computed kernel's shape."""
        if isinstance(weight, nn.Parameter):
            return NotImplemented
        return function(input, weight.reshape([int(size) for size in weight.shape]), *args, **kwargs)

    return replaces(function, only_torchscript=True)(apply)


CONVOLUTIONS = [_convolution(getattr(torch, f"conv{kind}{rank}d")) for kind in ("", "_transpose") for rank in (1, 2, 3)]


@replaces(torch.cdist)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Any:
    """The exporter's own form is right only for the Euclidean distance."""
    if p == 2:
        return NotImplemented
    if not x1.shape[-1] <= WIDEST_PAIR:
        raise ValueError(f"cdist with p={p} is limited to rows of {WIDEST_PAIR} elements")
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


@replaces(torch.lstm)
def projected_lstm(
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    """ONNX's LSTM has no projection, and dynamo leaves it out without a word."""
    directions = 1 + bidirectional
    if isinstance(hx, Tensor) or train or len(params) != num_layers * directions * (3 + 2 * has_biases):
        return NotImplemented
    each = len(params) // (num_layers * directions)
    steps, hidden, memories = input.transpose(0, 1) if batch_first else input, [], []
    for layer in range(num_layers):
        sides = []
        for index in range(layer * directions, (layer + 1) * directions):
            backward = index % directions == 1
            outputs, memory = _one_direction(
                steps.flip(0) if backward else steps, hx[0][index], hx[1][index], *params[index * each :][:each]
            )
            sides.append(outputs.flip(0) if backward else outputs)
            hidden.append(outputs[-1])
            memories.append(memory)
        steps = torch.cat(sides, -1)
    return steps.transpose(0, 1) if batch_first else steps, torch.stack(hidden), torch.cat(memories)


def _one_direction(steps: Tensor, hidden: Tensor, memory: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    """A plain LSTM whose recurrent weights include the projection. The first state comes in as more input."""
    from_input, from_hidden, *biases, projection = weights
    is_first = torch.arange(steps.shape[0], device=steps.device)[:, None, None] == 0
    extended = torch.cat([steps, hidden * is_first], -1)
    plain = [torch.cat([from_input, from_hidden], 1), from_hidden @ projection, *biases]
    state = torch.zeros_like(memory[None]), memory[None]
    outputs, _, memory = torch.lstm(extended, state, plain, bool(biases), 1, 0.0, False, False, False)
    return F.linear(outputs, projection), memory
