"""Fake quantization to ranges that ONNX has no type for."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .form import replaces

_EXPORTED_RANGES = ((0, 255), (-128, 127), (0, 127))


def _rounded(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Tensor:
    return ((torch.round(x * (1 / scale)) + zero_point).clamp(low, high) - zero_point) * scale  # type: ignore[no-any-return]


@replaces(torch.fake_quantize_per_tensor_affine)
def per_tensor(input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int) -> Any:
    if (quant_min, quant_max) in _EXPORTED_RANGES:
        return NotImplemented
    return _rounded(input, scale, zero_point, quant_min, quant_max)


@replaces(torch.fake_quantize_per_channel_affine)
def per_channel(input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int) -> Any:
    if (quant_min, quant_max) in _EXPORTED_RANGES[:2]:
        return NotImplemented
    shape = [-1] + [1] * (input.dim() - 1 - axis % input.dim())
    return _rounded(input, scale.reshape(shape), zero_point.reshape(shape), quant_min, quant_max)


@replaces(torch.fused_moving_avg_obs_fake_quant)
def observing(*_: Any) -> Any:
    raise ValueError("an observer is still on: call model.apply(torch.ao.quantization.disable_observer) first")
