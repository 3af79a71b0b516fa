"""Calls for which both exporters write a graph that gives other numbers, often only for some data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .form import Decomposition, both, replaces, size_tensor


@replaces(Tensor.__rfloordiv__)
def floor_divide_into(input: Tensor, other: Any) -> Any:
    return torch.floor_divide(other if isinstance(other, Tensor) else torch.tensor(other), input)


@replaces(*both("sort"))
def stable_sort(input: Tensor, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """Neither exporter takes `stable`. ONNX's TopK keeps equal values in order anyway."""
    return input.sort(dim, descending)


@replaces(*both("argsort"))
def stable_argsort(input: Tensor, *, stable: bool, dim: int = -1, descending: bool = False) -> Tensor:
    return input.sort(dim, descending).indices


@replaces(torch.linspace)
def linspace(start: Any, end: Any, steps: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    """The exporters divide by `steps - 1`, which gives NaN for a single step, as on a feature map one pixel wide."""
    if (type(steps) is int and steps > 1) or (dtype is not None and dtype.is_complex):
        return NotImplemented
    places, last = torch.arange(steps, device=device), size_tensor(steps) - 1
    step = (end - start) / last.clamp(min=1)
    values = torch.where(2 * places <= last, start + step * places, end - step * (last - places))
    return values.to(dtype or torch.get_default_dtype())


@replaces(F.logsigmoid)
def log_sigmoid(input: Tensor) -> Tensor:
    """The logarithm of a sigmoid is infinite from -104 down."""
    return input.clamp(max=0) - F.softplus(-input.abs())


@replaces(*both("log1p"), torch.special.log1p)
def log1p(input: Tensor) -> Any:
    """Both exporters add 1 first, which loses small numbers. Those take the series of 2 atanh(x / (2 + x))."""
    if not input.is_floating_point():
        return NotImplemented
    ratio = 2 * input / (2 + input)
    square = ratio * ratio
    series = ratio * (1 + square * (1 / 12 + square * (1 / 80 + square / 448)))
    return torch.where(input.abs() < 0.25, series, (1 + input).log())


@replaces(*both("lerp"))
def lerp(input: Tensor, end: Tensor, weight: Any) -> Any:
    """From the nearer end, as PyTorch does it. That decides whether an infinite end gives infinity or NaN."""
    if not (isinstance(input, Tensor) and input.is_floating_point()):
        return NotImplemented
    is_near = abs(weight) < 0.5
    if not isinstance(is_near, Tensor):
        return input + weight * (end - input) if is_near else end + (weight - 1) * (end - input)
    return torch.where(is_near, input, end) + torch.where(is_near, weight, weight - 1) * (end - input)


@replaces(torch.linalg.vector_norm)
def norm_of_negative_order(x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    """Divides by the least magnitude first, as the powers of large numbers would all round to 0."""
    if not (isinstance(ord, (int, float)) and -torch.inf < ord < 0 and x.is_floating_point() and x.dim()):
        return NotImplemented
    axes = tuple(range(x.dim())) if dim in (None, (), []) else dim
    least = x.abs().amin(axes, True).clamp(torch.finfo(x.dtype).tiny, torch.finfo(x.dtype).max)
    return (x.abs() / least).pow(ord).sum(axes, keepdim).pow(1 / ord) * least.sum(axes, keepdim)


def _without_input(name: str, product: Callable[[Tensor, Tensor], Tensor]) -> Decomposition:
    def apply(input: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
        """With `beta=0` PyTorch does not read the input, which may hold anything. The exporters multiply it by 0."""
        return product(left, right) * alpha if isinstance(beta, (int, float)) and beta == 0 else NotImplemented

    return replaces(*both(name))(apply)


PRODUCTS = [
    *(_without_input(name, torch.matmul) for name in ("addmm", "addmv", "baddbmm")),
    _without_input("addbmm", lambda left, right: (left @ right).sum(0)),
    _without_input("addr", torch.outer),
]
