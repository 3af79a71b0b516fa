"""Layers of torch.nn that an exporter lacks, or gets wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import example_size, replaces

WIDEST_PAIR = 1024  # For functions that hold a whole row for each number of their result.


@replaces(torch.cdist)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Any:
    """The exporter's own form is right only for the Euclidean distance."""
    if p == 2:
        return NotImplemented
    if not x1.shape[-1] <= WIDEST_PAIR:
        raise ValueError(f"cdist with p={p} is limited to rows of {WIDEST_PAIR} elements")
    gaps = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    # Unlike the norm, cdist's maximum passes over NaN.
    return torch.linalg.vector_norm(gaps.masked_fill(gaps.isnan(), 0) if p == torch.inf else gaps, p, -1)


@replaces(torch.lstm_cell)
def lstm_cell(
    input: Tensor, hx: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    """On a GPU, torch's cells are fused operators that neither exporter has a form for."""
    gates = F.linear(input, w_ih, b_ih) + F.linear(hx[0], w_hh, b_hh)
    admit, forget, candidate, show = _gates(gates, 4)
    memory = forget.sigmoid() * hx[1] + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


@replaces(torch.gru_cell)
def gru_cell(input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Tensor:
    new, old = _gates(F.linear(input, w_ih, b_ih), 3), _gates(F.linear(hx, w_hh, b_hh), 3)
    reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + update * (hx - candidate)


def _gates(values: Tensor, count: int) -> Sequence[Tensor]:
    return values.split(example_size(values.shape[1]) // count, 1)  # type: ignore[no-untyped-call,no-any-return]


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
