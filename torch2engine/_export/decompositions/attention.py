"""Attention, in one form for both exporters."""

from __future__ import annotations

import functools
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .form import opened, replaces

ATTENTION = opened(F.multi_head_attention_forward)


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


def encoder_patches(model: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """Gives each `nn.TransformerEncoder` the results of its fast path, which an exporter's hook turns off."""
    of_that_class = (each for each in model.modules() if isinstance(each, nn.TransformerEncoder))
    encoders = (each for each in of_that_class if type(each).forward is nn.TransformerEncoder.forward)
    return [
        (vars(encoder), "forward", functools.partial(_encode, encoder, encoder.forward))
        for encoder in encoders
        if getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    ]


def _encode(
    encoder: Any, forward: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """The fast path gives zeros at the padded positions, before the last norm. It is taken if all padding is last."""
    padding = src_key_padding_mask
    is_slow = mask is not None or src.dim() != 3 or encoder.layers[0].training or torch.is_autocast_enabled()
    if padding is None or is_slow:
        return forward(src, mask, padding, is_causal)
    padded, norm = padding.bool(), encoder.norm
    if getattr(encoder, "mask_check", True):
        gaps = (padded.int().cumsum(1) > 0) & ~padded
        padded = padded & (gaps.int().sum() == 0)

    def finish(output: Tensor) -> Any:
        output = output.masked_fill(padded.unsqueeze(-1), 0)
        return output if norm is None else norm(output)

    with mock.patch.dict(vars(encoder), norm=finish):
        return forward(src, mask, padding, is_causal)
