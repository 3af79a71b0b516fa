"""Functions of single elements that the TorchScript exporter lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...decompositions.complex_numbers import is_complex
from ...decompositions.elementwise import by_formula
from ...decompositions.form import both, replaces
from .operators import onnx_operator


def _as_in_onnx(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: onnx_operator(name.title(), getattr(x, name), x)


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    **{name: _as_in_onnx(name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "ndtr": lambda x: 0.5 + 0.5 * (x * 0.5**0.5).erf(),
    "exp2": lambda x: 2**x,
    "frac": lambda x: x - x.trunc(),
    "ldexp": lambda a, b: a * 2**b,
    "sinc": lambda x: ((math.pi * x).sin() / (math.pi * x)).masked_fill(x == 0, 1),
    "xlogy": lambda a, b: (a * b.log()).masked_fill((a == 0) & ~b.isnan(), 0),
}
FORMULAS = [by_formula(name, formula) for name, formula in _FORMULAS.items()]


@replaces(*both("trunc", "fix"))
def trunc(input: Tensor) -> Tensor:
    return torch.where(input < 0, input.ceil(), input.floor()) if input.is_floating_point() else input.clone()


@replaces(*both("sgn"))
def sgn(input: Any) -> Any:
    return input.sgn() if is_complex(input) else input.sign()


@replaces(*both("isposinf"))
def isposinf(input: Tensor) -> Tensor:
    return input == torch.inf


@replaces(*both("isneginf"))
def isneginf(input: Tensor) -> Tensor:
    return input == -torch.inf


@replaces(*both("addcdiv"))
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return input + value * tensor1 / tensor2
