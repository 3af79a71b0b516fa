"""A model from quantization-aware training, in a form that writes to none of its buffers."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

from .programs import shallow_copy


class _Frozen(nn.Module):
    """Stands in for a fused fake quantizer, whose kernel writes its scale anew at each call, even with no observer."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, fused: Any) -> None:
        super().__init__()
        settled, observer = copy.deepcopy(fused), fused.activation_post_process
        self.axis = fused.ch_axis if fused.is_per_channel else None
        self.bounds = observer.quant_min, observer.quant_max
        self.is_on = bool(fused.fake_quant_enabled)
        settled(fused.scale.new_zeros([1] * max(fused.ch_axis, 0) + [max(observer.min_val.numel(), 1), 1]))
        self.register_buffer("scale", settled.scale)
        self.register_buffer("zero_point", settled.zero_point)

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_on:
            return x
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, self.scale[0], self.zero_point[0], *self.bounds)
        return torch.fake_quantize_per_channel_affine(x, self.scale, self.zero_point, self.axis, *self.bounds)


def with_frozen_quantizers(module: nn.Module) -> nn.Module:
    """The module itself, if it has no fused fake quantizer whose observer is off. Otherwise a shallow copy."""
    if _is_settled(module):
        return _Frozen(module)
    if not any(map(_is_settled, module.modules())):
        return module
    twin = shallow_copy(module)
    twin._modules.update({n: with_frozen_quantizers(each) for n, each in module._modules.items() if each is not None})
    return twin


def _is_settled(module: nn.Module) -> bool:
    return isinstance(module, FusedMovingAvgObsFakeQuantize) and not module.observer_enabled
