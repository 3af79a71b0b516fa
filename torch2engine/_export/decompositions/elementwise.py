"""Functions of single elements that the exporters lack or get wrong."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .complex_numbers import is_complex
from .form import Decomposition, both, replaces, size_tensor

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
    """The exporter's own form is wrong on the axes, and for two infinities."""
    slope = torch.where(y == 0, y, torch.where(y.abs() == x.abs(), y.sign() * x.sign(), y / x)).atan()
    slope = torch.where(x.isnan(), x, slope)
    return slope + torch.where(is_negative(y), -math.pi, math.pi) * is_negative(x)


def _bessel_i0(x: Tensor) -> Tensor:
    """The mean of exp(x cos t) over half a turn."""
    turns = (torch.arange(_QUADRATURE_POINTS, device=x.device) + 0.5) * (math.pi / _QUADRATURE_POINTS)
    return (x.unsqueeze(-1) * turns.cos()).exp().mean(-1).masked_fill(x.isinf(), torch.nan)


def _hypotenuse(a: Tensor, b: Tensor) -> Tensor:
    """Squares only a ratio of at most 1, which cannot overflow."""
    a, b = a.abs(), b.abs()
    longer, shorter = torch.where(a > b, a, b), torch.where(a > b, b, a)
    ratio = (shorter / longer).masked_fill(shorter == 0, 0)
    return (longer * (1 + ratio * ratio).sqrt()).masked_fill(a.isinf() | b.isinf(), torch.inf)


def _log_add_exp(a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
    """`scale` is the natural logarithm of the base."""
    gap = (a - b).abs().masked_fill(a == b, 0)  # Two infinities of one sign differ by NaN.
    return torch.maximum(a, b) + F.softplus(-gap * scale) / scale


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("atan2", "arctan2"), _arctangent),
    "angle": lambda x: torch.where(x.isnan(), x, (x < 0) * math.pi),
    "copysign": lambda a, b: torch.where(is_negative(b), -a.abs(), a.abs()),
    "expm1": lambda x: (x / 2).tanh() * (x.exp() + 1),  # Unlike exp(x) - 1, this is accurate near 0.
    "hypot": _hypotenuse,
    "i0": _bessel_i0,
    "logaddexp": _log_add_exp,
    "logaddexp2": lambda a, b: _log_add_exp(a, b, math.log(2)),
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


@replaces(*both("logit"), torch.special.logit)
def logit(input: Tensor, eps: float | None = None) -> Any:
    """The exporters clamp NaN to a number."""
    if eps is None or not (input.is_floating_point() and 0 <= eps <= 0.5):
        return NotImplemented
    return input.masked_fill(input < eps, eps).masked_fill(input > 1 - eps, 1 - eps).logit()


@replaces(*both("heaviside"))
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    return torch.where(input == 0, values, (input > 0).to(input.dtype))


@replaces(*both("hardshrink"))
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return input.masked_fill(input.abs() <= lambd, 0)


@replaces(F.softshrink)
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return input - input.clamp(-lambd, lambd)


def _power_of_two(exponent: Any, like: Tensor) -> Tensor:
    """As an int64. It is 0 where a shift by that much leaves no bit, as PyTorch has it for a negative shift too."""
    powers = [*(2**bit for bit in range(63)), -(2**63), 0]
    if isinstance(exponent, int):
        return torch.tensor(powers[exponent if 0 <= exponent < 64 else 64], device=like.device)
    places = exponent.long() if isinstance(exponent, Tensor) else size_tensor(exponent)
    return torch.tensor(powers, device=like.device)[places.masked_fill((places < 0) | (places > 64), 64)]


@replaces(*both("bitwise_right_shift", "__rshift__"))
def shift_right(input: Tensor, other: Any) -> Tensor:
    """A negative number is complemented before and after, which makes the division round down."""
    power, wide = _power_of_two(other, input), input.long()
    kept = torch.div(torch.where(wide < 0, -1 - wide, wide), power.clamp(min=1), rounding_mode="trunc")
    kept = kept * power.clamp(0, 1)
    return torch.where(wide < 0, -1 - kept, kept).to(torch.result_type(input, other))


@replaces(*both("bitwise_left_shift", "__lshift__"))
def shift_left(input: Tensor, other: Any) -> Tensor:
    return (input.long() * _power_of_two(other, input)).to(torch.result_type(input, other))


@replaces(*both("_is_all_true"))
def all_true(input: Tensor) -> Tensor:
    """With this, torch.distributions validates its arguments."""
    return input.all()
