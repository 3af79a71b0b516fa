"""Functions of single elements that the TorchScript exporter lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .complex_numbers import is_complex
from .form import Decomposition, both, onnx_operator, replaces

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
    return replaces(*both(name), *special, only_torchscript=True)(apply)


def _as_in_onnx(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: onnx_operator(name.title(), getattr(x, name), x)


def is_negative(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)  # The second is for -0.0.


def _arctangent(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's own form is wrong on the axes."""
    slope = torch.where(y == 0, y, y / x).atan()
    return slope + torch.where(is_negative(y), -math.pi, math.pi) * is_negative(x)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    gap = (a - b).abs().masked_fill(a == b, 0)  # Two infinities of one sign differ by NaN.
    return torch.maximum(a, b) + F.softplus(-gap)


def _bessel_i0(x: Tensor) -> Tensor:
    """The mean of exp(x cos t) over half a turn."""
    turns = (torch.arange(_QUADRATURE_POINTS, device=x.device) + 0.5) * (math.pi / _QUADRATURE_POINTS)
    return (x.unsqueeze(-1) * turns.cos()).exp().mean(-1)


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    **{name: _as_in_onnx(name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    **dict.fromkeys(("atan2", "arctan2"), _arctangent),
    "copysign": lambda a, b: torch.where(is_negative(b), -a.abs(), a.abs()),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "erfc": lambda x: 1 - x.erf(),
    "ndtr": lambda x: 0.5 + 0.5 * (x * 0.5**0.5).erf(),
    "exp2": lambda x: 2**x,
    "expm1": lambda x: (x / 2).tanh() * (x.exp() + 1),  # Unlike exp(x) - 1, this is accurate near 0.
    "frac": lambda x: x - x.trunc(),
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "i0": _bessel_i0,
    "ldexp": lambda a, b: a * 2**b,
    "logaddexp": _log_add_exp,
    "sinc": lambda x: ((math.pi * x).sin() / (math.pi * x)).masked_fill(x == 0, 1),
    "xlogy": lambda a, b: (a * b.log()).masked_fill((a == 0) & ~b.isnan(), 0),
}
FORMULAS = [by_formula(name, formula) for name, formula in _FORMULAS.items()]


@replaces(*both("trunc", "fix"), only_torchscript=True)
def trunc(input: Tensor) -> Tensor:
    return torch.where(input < 0, input.ceil(), input.floor()) if input.is_floating_point() else input.clone()


@replaces(*both("sgn"), only_torchscript=True)
def sgn(input: Any) -> Any:
    return input.sgn() if is_complex(input) else input.sign()


@replaces(*both("signbit"), only_torchscript=True)
def signbit(input: Tensor) -> Tensor:
    return is_negative(input) if input.is_floating_point() else input < 0


@replaces(*both("isposinf"), only_torchscript=True)
def isposinf(input: Tensor) -> Tensor:
    return input == torch.inf


@replaces(*both("isneginf"), only_torchscript=True)
def isneginf(input: Tensor) -> Tensor:
    return input == -torch.inf


@replaces(*both("isclose"), only_torchscript=True)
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


@replaces(*both("heaviside"), only_torchscript=True)
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    return torch.where(input == 0, values, (input > 0).to(input.dtype))


@replaces(*both("addcdiv"), only_torchscript=True)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return input + value * tensor1 / tensor2


@replaces(F.threshold, torch.threshold)
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return (input.masked_fill_ if inplace else input.masked_fill)(input <= threshold, value)
