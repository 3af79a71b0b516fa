"""Attention, in one form for both exporters."""

from __future__ import annotations

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import replaces


@replaces(F.multi_head_attention_forward)
def attention(*args: Any, **kwargs: Any) -> Any:
    """torch's own code, but with its calls open to decomposition instead of hidden behind this one."""
    function = F.multi_head_attention_forward
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)(*args, **kwargs)


@replaces(F.scaled_dot_product_attention)
def dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """TorchScript turns half precision into float32 from the first mask on, and dynamo gives NaN for a hidden row."""
    if dropout_p:
        return NotImplemented
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scale = int(query.shape[-1]) ** -0.5 if scale is None else scale
    scores = (query * scale) @ key.transpose(-1, -2)
    zero, hidden = (torch.tensor(number, dtype=query.dtype, device=query.device) for number in (0.0, -torch.inf))
    if is_causal:
        rows, columns = (torch.arange(each.shape[-2], device=query.device) for each in (query, key))
        scores = scores + torch.where(rows[:, None] < columns, hidden, zero)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    # A query that may see nothing gives zeros. It is let see everything, so that the softmax stays finite.
    if attn_mask.dtype == torch.bool:
        sees = attn_mask.any(-1, keepdim=True)
        bias = torch.where(sees & ~attn_mask, hidden, zero)
    else:
        sees = (attn_mask > -torch.inf).any(-1, keepdim=True)
        lowest = torch.finfo(query.dtype).min / 2  # A score can still be added.
        bias = attn_mask.clamp(min=lowest).to(query.dtype)
    return ((scores + bias).softmax(-1) @ value) * sees.to(query.dtype)
