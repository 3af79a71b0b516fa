"""Looking up rows of a table, singly or in bags."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import replaces


@replaces(F.embedding)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """`max_norm` shortens rows in place as they are looked up, which a trace does not see."""
    if max_norm is None:
        return NotImplemented
    rows = F.embedding(input, weight)
    norms = torch.linalg.vector_norm(rows.float(), norm_type, -1, keepdim=True)
    return rows * (max_norm / (norms + 1e-7)).masked_fill(~(norms > max_norm), 1).to(rows.dtype)


@replaces(F.embedding_bag)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Both exporters write a loop over the bags that TensorRT cannot parse."""
    rows = F.embedding(input, weight, max_norm=max_norm, norm_type=norm_type).float()
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    counted = (input != (-1 if padding_idx is None else padding_idx % weight.shape[0]))[..., None]

    if offsets is not None:
        bags = torch.searchsorted(offsets.long(), torch.arange(input.shape[0], device=input.device), right=True) - 1

    def pooled(values: Tensor, reduce: str) -> Tensor:
        neutral = -torch.inf if reduce == "amax" else 0.0
        values = values.masked_fill(~counted, neutral)
        if offsets is None:
            return values.amax(1) if reduce == "amax" else values.sum(1)
        start = values.new_full((offsets.shape[0], values.shape[1]), neutral)
        result = start.scatter_reduce(0, bags[:, None].expand_as(values), values, reduce)
        return result[:-1] if include_last_offset else result

    if mode == "sum":
        return pooled(rows, "sum").to(weight.dtype)
    if mode == "max":  # PyTorch passes over NaN, unless it is in a bag's first row.
        earlier = counted.long().cumsum(-2) - counted.long()
        is_later = earlier > (0 if offsets is None else earlier[offsets.long()[bags]])
        rows = rows.masked_fill(rows.isnan() & is_later, -torch.inf)
    counts = pooled(counted.float(), "sum")
    result = pooled(rows, "amax") if mode == "max" else pooled(rows, "sum") / counts
    return result.masked_fill(counts == 0, 0).to(weight.dtype)
