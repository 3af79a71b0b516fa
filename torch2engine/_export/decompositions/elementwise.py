"""Functions of single elements that the exporters lack or get wrong."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .complex_numbers import is_complex
from .form import Decomposition, both, replaces

_QUADRATURE_POINTS = 32  # Enough for float32 up to where i0 overflows.


def by_formula(name: str, formula: Callable[..., Tensor]) -> Decomposition:
    """For floating-point operands, in float32 at least, so that no step between overflows."""

    def apply(*operands: Any) -> Any:
        if not all(isinstance(each, (Tensor, int, float)) and not is_complex(each) for each in operands):
            return NotImplemented
        dtype = torch.result_type(operands[0], operands[-1])
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        device = next(each.device for each in operands if isinstance(each, Tensor))
        wide = torch.promote_types(dtype, torch.float32)
        return formula(*(torch.as_tensor(each, dtype=wide, device=device) for each in operands)).to(dtype)

    special = [getattr(torch.special, name)] if hasattr(torch.special, name) else []
    return replaces(*both(name), *special)(apply)


def is_negative(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # The second is for -0.0.


def _arctangent(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's own form is wrong on the axes."""
    slope = torch.where(y == 0, y, y / x).atan()
    return slope + torch.where(is_negative(y), -math.pi, math.pi) * is_negative(x)


def _bessel_i0(x: Tensor) -> Tensor:
    """The mean of exp(x cos t) over half a turn."""
    turns = (torch.arange(_QUADRATURE_POINTS, device=x.device) + 0.5) * (math.pi / _QUADRATURE_POINTS)
    return (x.unsqueeze(-1) * turns.cos()).exp().mean(-1)


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("atan2", "arctan2"), _arctangent),
    "copysign": lambda a, b: torch.where(is_negative(b), -a.abs(), a.abs()),
    "expm1": lambda x: (x / 2).tanh() * (x.exp() + 1),  # Unlike exp(x) - 1, this is accurate near 0.
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "i0": _bessel_i0,
}
FORMULAS = [by_formula(name, formula) for name, formula in _FORMULAS.items()]


@replaces(*both("signbit"))
def signbit(input: Tensor) -> Tensor:
    return is_negative(input) if input.is_floating_point() else input < 0


@replaces(*both("isclose"))
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """As a count, since TensorRT-RTX 1.6 fails to build a chain of `or` here."""
    gap = (input - other).abs()
    ways = [input == other, (gap <= atol + rtol * other.abs()) & (gap < torch.inf)]
    ways += [input.isnan() & other.isnan()] if equal_nan else []
    return torch.stack(ways).int().sum(0) > 0


@replaces(*both("fmax"))
def fmax(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input > other) | other.float().isnan(), input, other)


@replaces(*both("fmin"))
def fmin(input: Tensor, other: Tensor) -> Tensor:
    return torch.where((input < other) | other.float().isnan(), input, other)


@replaces(F.threshold, torch.threshold)
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return (input.masked_fill_ if inplace else input.masked_fill)(input <= threshold, value)


def _power_of_two(exponent: Any, like: Tensor) -> Any:
    if not isinstance(exponent, Tensor):
        return 2**exponent
    return torch.tensor([2**bit for bit in range(63)], device=like.device)[exponent.long()]


@replaces(*both("bitwise_right_shift", "__rshift__"))
def shift_right(input: Tensor, other: Any) -> Tensor:
    return input.long().div(_power_of_two(other, input), rounding_mode="floor").to(torch.result_type(input, other))


@replaces(*both("bitwise_left_shift", "__lshift__"))
def shift_left(input: Tensor, other: Any) -> Tensor:
    return (input.long() * _power_of_two(other, input)).to(torch.result_type(input, other))


@replaces(*both("_is_all_true"))
def all_true(input: Tensor) -> Tensor:
    """With this, torch.distributions validates its arguments."""
    return input.all()
