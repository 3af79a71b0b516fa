"""Remainders and rounded quotients of floats, by PyTorch's own definitions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .form import both, replaces


def _floats(input: Any, other: Any) -> list[Tensor] | None:
    """Both operands in float32 at least. None for integers, and for single numbers, which may be sizes."""
    if not all(isinstance(each, (Tensor, int, float)) for each in (input, other)):
        return None
    shaped = [each for each in (input, other) if isinstance(each, Tensor) and each.dim()]
    if not shaped or not (dtype := torch.result_type(input, other)).is_floating_point:
        return None
    wide, device = torch.promote_types(dtype, torch.float32), shaped[0].device
    return [torch.as_tensor(each, dtype=wide, device=device) for each in (input, other)]


def _fmod(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The remainder with the dividend's sign, and where that is not the divisor's."""
    rest = torch.fmod(a, b)
    return rest, rest.sign() * b.sign() < 0


@replaces(*both("remainder", "__mod__"))
def remainder(input: Any, other: Any) -> Any:
    """The exporters compute a - floor(a / b) * b, which is inexact for a large quotient, and NaN for an infinite b."""
    if (operands := _floats(input, other)) is None:
        return NotImplemented
    rest, is_opposite = _fmod(*operands)
    return torch.where(is_opposite, rest + operands[1], rest).to(torch.result_type(input, other))


@replaces(Tensor.__rmod__)
def remainder_of(input: Tensor, other: Any) -> Any:
    return remainder(other, input)


@replaces(*both("floor_divide", "__floordiv__"))
def floor_divide(input: Any, other: Any) -> Any:
    """floor(a / b) is one too many where the division rounds up to a whole number, as 1 / 0.1 does."""
    if (operands := _floats(input, other)) is None:
        return NotImplemented
    a, b = operands
    rest, is_opposite = _fmod(a, b)
    quotient = ((a - rest) / b).round() - is_opposite.to(a.dtype)
    return torch.where(b == 0, a / b, quotient).to(torch.result_type(input, other))


@replaces(*both("div", "divide"))
def rounded_quotient(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    """TorchScript truncates by way of int64, which holds neither large numbers nor NaN."""
    if rounding_mode is None or _floats(input, other) is None:
        return NotImplemented
    return floor_divide(input, other) if rounding_mode == "floor" else (input / other).trunc()
