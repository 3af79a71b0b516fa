"""Calls for which the TorchScript exporter writes a graph that gives other numbers, often only for some data."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...decompositions.form import Decomposition, both, replaces, untraced

_KEEP_THE_SIGN = {"aten::add", "aten::mul", "aten::floor_divide", "aten::Int", "prim::NumToTensor"}


_USUAL_THRESHOLD = 20  # Past it, softplus equals its input in float32 anyway.


def _is_never_negative(value: Any) -> bool:
    """For a traced value: whether it is a sum, product or quotient of sizes and positive numbers."""
    node = value.node()
    if node.kind() == "prim::Constant":
        return bool(torch.as_tensor(value.toIValue()).min() >= 0)
    return node.kind() == "aten::size" or (
        node.kind() in _KEEP_THE_SIGN and all(map(_is_never_negative, node.inputs()))
    )


@replaces(*both("floor_divide", "__floordiv__"))
def floor_divide(input: Any, other: Any) -> Any:
    """The exporter rounds towards zero, which is right only where nothing is negative."""
    if torch.result_type(input, other).is_floating_point:
        return (input / other).floor()
    traced = [torch._C._get_value_trace(each) for each in (input, other) if isinstance(each, Tensor)]  # type: ignore[attr-defined]
    with untraced():
        plain = all(each >= 0 for each in (input, other) if not isinstance(each, Tensor))
        is_safe = plain and all(map(_is_never_negative, traced))
    return NotImplemented if is_safe else torch.div(input - input % other, other, rounding_mode="trunc")


@replaces(*both("floor_divide_", "__ifloordiv__"))
def floor_divide_in_place(input: Tensor, other: Any) -> Any:
    return input.copy_(input // other)


def _retyped(name: str, wanted: Any) -> Decomposition:
    """torch converts the operand first, where `wanted(input, *args)` gives a type. The exporter does not."""

    def apply(input: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = wanted(input, *args, *kwargs.values()) if isinstance(input, Tensor) else None
        return NotImplemented if dtype in (None, input.dtype) else getattr(input.to(dtype), name)(*args, **kwargs)

    return replaces(*both(name))(apply)


def _float_if_not(input: Tensor, *_: Any) -> torch.dtype | None:
    return None if input.is_floating_point() or input.is_complex() else torch.get_default_dtype()


RETYPED = [
    *(_retyped(name, lambda input, *_: None if input.dtype == torch.uint8 else torch.bool) for name in ("all", "any")),
    *(_retyped(name, _float_if_not) for name in ("cos", "exp", "log", "logsumexp", "sigmoid", "sin", "tanh")),
    _retyped("cumsum", lambda input, *rest: torch.int64 if input.dtype == torch.bool and len(rest) < 2 else None),
    *(
        _retyped(name, lambda input, *bounds: _float_if_not(input) if float in map(type, bounds) else None)
        for name in ("clamp", "clip")
    ),
]


@replaces(*both("narrow"))
def narrow_from_the_end(input: Tensor, dim: int, start: Any, length: Any) -> Any:
    if not (isinstance(start, int) and start < 0):
        return NotImplemented
    return input.narrow(dim, input.shape[dim] + start, length)


@replaces(F.softplus)
def softplus(input: Tensor, beta: float = 1.0, threshold: float = _USUAL_THRESHOLD) -> Any:
    if threshold >= _USUAL_THRESHOLD:
        return NotImplemented
    return torch.where(input * beta > threshold, input, F.softplus(input, beta))


@replaces(torch.pairwise_distance)
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return torch.linalg.vector_norm(x1 - x2 + eps, p, -1, keepdim)
