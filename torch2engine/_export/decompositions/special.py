"""The gamma function's logarithm and its slope, and the error function's inverse and tails."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .elementwise import by_formula
from .form import eagerly

_SHIFT = 6  # From here up, three terms of Stirling's series are enough for float32.
_ERFINV_DEGREE = 18
_ERFCX_DEGREE = 12


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant comes first."""
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]


def _fitted(place: Tensor, function: Callable[[Any], Any], degree: int) -> Tensor:
    """A polynomial that follows a NumPy function from -1 to 1."""
    with eagerly():
        fit = np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(function, degree))
    return _polynomial(place, fit.tolist())


def _shifted(x: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
    """Reflects negative numbers, and moves small ones up. Gives the result, the numbers passed, and which moved."""
    x = torch.where(x < 0, 1 - x, x)
    moved = x < _SHIFT
    return torch.where(moved, x + _SHIFT, x), [x, *(x + step for step in range(1, _SHIFT))], moved


def _log_gamma(x: Tensor) -> Tensor:
    large, passed, moved = _shifted(x)
    series = _polynomial(1 / (large * large), [1 / 12, -1 / 360, 1 / 1260]) / large
    stirling = (large - 0.5) * (large.log() - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    result = torch.where(moved, stirling - math.prod(passed[1:], start=passed[0]).log(), stirling)
    reflected = math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - result
    return torch.where(x < 0, reflected, result).masked_fill(x == -torch.inf, torch.inf)


def _digamma(x: Tensor) -> Tensor:
    large, passed, moved = _shifted(x)
    stirling = large.log() - 0.5 / large - _polynomial(1 / (large * large), [0, 1 / 12, -1 / 120, 1 / 252])
    result = torch.where(moved, stirling - sum(1 / each for each in passed), stirling)
    fraction = x - x.round()
    reflected = (result - math.pi / (math.pi * fraction).tan()).masked_fill(fraction == 0, torch.nan)
    return torch.where(x < 0, reflected, result)


def _erfinv(x: Tensor) -> Tensor:
    """erfinv(x) / x is smooth in sqrt(-log(1 - x^2)), which float32 keeps below 4. A polynomial is fitted there."""

    def ratio(place: Any) -> Any:
        exact = torch.from_numpy(np.sqrt(-np.expm1(-((2 * place + 2) ** 2))))
        return (exact.erfinv() / exact).numpy()

    place = ((1 - x) * (1 + x)).log().clamp(max=0).neg().sqrt() / 2 - 1
    beyond = torch.where(x.abs() == 1, torch.inf, torch.nan)
    return x * torch.where(x.abs() >= 1, beyond, _fitted(place, ratio, _ERFINV_DEGREE))


def _scaled_tail(x: Tensor) -> Tensor:
    """erfcx(|x|), which is t times a smooth function of t = 2 / (2 + |x|)."""

    def ratio(place: Any) -> Any:
        t = torch.from_numpy((place + 1) / 2)
        return (torch.special.erfcx(2 / t - 2) / t).numpy()

    t = 2 / (2 + x.abs())
    return t * _fitted(2 * t - 1, ratio, _ERFCX_DEGREE)


def _erfc(x: Tensor) -> Tensor:
    """1 - erf(x) would be 0 from 4 up."""
    tail = _scaled_tail(x) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


def _erfcx(x: Tensor) -> Tensor:
    tail = _scaled_tail(x)
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


def _log_ndtr(x: Tensor) -> Tensor:
    log_tail = (_scaled_tail(x * 0.5**0.5) / 2).log() - (x / 2) * x
    return torch.where(x < 0, log_tail, (-log_tail.exp()).log1p())


FORMULAS = [
    *(by_formula(name, _log_gamma) for name in ("lgamma", "gammaln")),
    *(by_formula(name, _digamma) for name in ("digamma", "psi")),
    by_formula("erfinv", _erfinv),
    by_formula("erfc", _erfc),
    by_formula("erfcx", _erfcx),
    by_formula("log_ndtr", _log_ndtr),
]
