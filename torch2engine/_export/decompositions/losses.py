"""Losses and distances whose exported forms are wrong for large logits, tiny vectors or infinities."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import opened, replaces

_REDUCTIONS = ("none", "mean", "sum")  # In the order of the numbers that torch's operators take for them.

_NAMES = ("binary_cross_entropy_with_logits", "cross_entropy", "kl_div", "multilabel_soft_margin_loss")
_MARGIN_NAMES = ("multi_margin_loss", "multilabel_margin_loss", "soft_margin_loss")
OPENED = [opened(getattr(F, name)) for name in (*_NAMES, *_MARGIN_NAMES)]


def _reduced(losses: Tensor, reduction: int) -> Any:
    return getattr(losses, _REDUCTIONS[reduction])() if reduction else losses


@replaces(torch.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    input: Tensor, target: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None, reduction: int = 1
) -> Any:
    """The exporters take the logarithm of 1 - sigmoid, which is infinite from a logit of 17."""
    log_chance = F.logsigmoid(input)
    if pos_weight is not None:
        log_chance = log_chance * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * input - log_chance
    return _reduced((losses if weight is None else losses * weight).to(target.dtype), reduction)


@replaces(torch._C._nn.cross_entropy_loss)  # type: ignore[attr-defined]
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """ONNX's operator takes neither probabilities for targets nor label smoothing, and it needs a batch axis."""
    if input.dim() == 1:
        loss = F.cross_entropy(
            input[None], target[None], weight, None, ignore_index, None, _REDUCTIONS[reduction], label_smoothing
        )
        return loss if reduction else loss[0]
    if not (target.is_floating_point() or label_smoothing):
        return NotImplemented
    costs = -input.log_softmax(1)
    costs = costs if weight is None else costs * weight.reshape(-1, *[1] * (input.dim() - 2))
    if target.is_floating_point():
        smoothed = target * (1 - label_smoothing) + label_smoothing / input.shape[1] if label_smoothing else target
        return _reduced((costs * smoothed).sum(1), reduction)
    ignored = target == ignore_index
    classes = target.masked_fill(ignored, 0)
    losses = costs.gather(1, classes.unsqueeze(1))[:, 0] * (1 - label_smoothing) + costs.mean(1) * label_smoothing
    losses = losses.masked_fill(ignored, 0)
    if _REDUCTIONS[reduction] != "mean":
        return _reduced(losses, reduction)
    shares = torch.ones_like(losses) if weight is None else weight[classes]
    return losses.sum() / shares.masked_fill(ignored, 0).sum()


@replaces(F.nll_loss)
def unbatched_nll_loss(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """ONNX's operator needs a batch axis."""
    if input.dim() != 1:
        return NotImplemented
    return F.nll_loss(input[None], target.reshape(1), *args, **kwargs).reshape(())


@replaces(torch._C._nn.soft_margin_loss)  # type: ignore[attr-defined]
def soft_margin_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Any:
    return _reduced((-target * input).exp().log1p(), reduction)


@replaces(torch._C._nn.multi_margin_loss)  # type: ignore[attr-defined]
def multi_margin_loss(
    input: Tensor, target: Tensor, p: int = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = 1
) -> Any:
    """Only the terms above 0 count, so those that are NaN do not."""
    if not input.dim():
        return NotImplemented
    classes = target.reshape(*input.shape[:-1], 1)
    gaps = margin - input.gather(-1, classes) + input
    counts = (gaps > 0) & (classes != torch.arange(input.shape[-1], device=input.device))
    terms = gaps**p if weight is None else gaps**p * weight[classes]
    return _reduced(terms.masked_fill(~counts, 0).mean(-1).reshape(target.shape), reduction)


@replaces(torch._C._nn.multilabel_margin_loss)  # type: ignore[attr-defined]
def multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int = 1) -> Any:
    """A row's labels end at its first negative one. Only the terms above 0 count, so those that are NaN do not."""
    if not input.dim():
        return NotImplemented
    is_label = (target < 0).long().cumsum(-1) == 0
    labels = target.masked_fill(~is_label, 0)
    matches = (labels.unsqueeze(-1) == torch.arange(input.shape[-1], device=input.device)) & is_label.unsqueeze(-1)
    gaps = 1 - input.gather(-1, labels).unsqueeze(-1) + input.unsqueeze(-2)
    counts = (gaps > 0) & is_label.unsqueeze(-1) & ~matches.any(-2, keepdim=True)
    return _reduced(gaps.masked_fill(~counts, 0).sum(-2).mean(-1), reduction)


@replaces(torch.kl_div)
def kl_divergence(input: Tensor, target: Tensor, reduction: int = 1, *, log_target: bool = False) -> Any:
    """TorchScript gives 0 for a target that is negative or NaN."""
    return _reduced(target.exp() * (target - input) if log_target else target.xlogy(target) - target * input, reduction)


@replaces(torch.cosine_similarity)
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    """Each vector's norm is at least `eps`. TorchScript applies that to their product."""
    dtype = torch.result_type(x1, x2)
    if not dtype.is_floating_point:
        return NotImplemented
    wide = (each.to(torch.promote_types(dtype, torch.float32)) for each in torch.broadcast_tensors(x1, x2))
    first, second = (each / torch.linalg.vector_norm(each, 2, dim, True).clamp(min=eps) for each in wide)
    return (first * second).sum(dim).to(dtype)
