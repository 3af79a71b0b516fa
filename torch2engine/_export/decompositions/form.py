"""The form that every decomposition has, and what they share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Decomposition:
    """`apply` takes the replaced function's arguments, and gives its result, or NotImplemented to leave the call.

    A target is a torch function, or as a string an operator ("torchvision::nms") or a plain function's full name.
    """

    targets: tuple[object, ...]
    apply: Callable[..., Any]
    only_torchscript: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.only_torchscript and not torch.jit.is_tracing():
            return NotImplemented
        try:
            inspect.signature(self.apply).bind(*args, **kwargs)
        except TypeError:  # Another overload, such as one with `out=`.
            return NotImplemented
        return self.apply(*args, **kwargs)


def replaces(*targets: object, only_torchscript: bool = False) -> Callable[[Callable[..., Any]], Decomposition]:
    return lambda apply: Decomposition(tuple(map(key_of, targets)), apply, only_torchscript)


def both(*names: str) -> list[Any]:
    """The functions of these names and the methods."""
    return [getattr(owner, name) for name in names for owner in (torch, Tensor) if hasattr(owner, name)]


def key_of(function: Any) -> object:
    """All overloads of an operator share one key."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name
    if not inspect.isfunction(function):
        return function
    return (
        f"{function.__module__}.{function.__name__ if '<locals>' in function.__qualname__ else function.__qualname__}"
    )


@contextmanager
def untraced() -> Iterator[None]:
    core: Any = torch._C
    state = core._get_tracing_state()
    core._set_tracing_state(None)
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        core._set_tracing_state(state)


def doublings(length: Any) -> list[int]:
    """1, 2, 4, ... enough to cover a length that may grow well beyond the example's. A guard holds it to that."""
    with untraced():
        example = length.node.hint if isinstance(length, torch.SymInt) else int(length)
    steps = min(max(int(example).bit_length() + 6, 16), 31)
    if not length < 2**steps - 1:
        raise ValueError("the axis is too long")
    return [2**step for step in range(steps)]


def onnx_operator(name: str, compute: Callable[[], Tensor], *inputs: Tensor | None, **attributes: Any) -> Tensor:
    """Makes TorchScript write one ONNX node, for a rewrite to take up. Attribute names end in _i, _f or _s."""

    class Operator(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *_: Any) -> Tensor:
            with untraced():
                return compute()

        @staticmethod
        def symbolic(graph: Any, *values: Any) -> Any:
            absent = functools.cache(lambda: graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor()))
            return graph.op(name, *(absent() if value is None else value for value in values), **attributes)

    return Operator.apply(*inputs)


def sizes_tensor(*sizes: Any) -> Tensor:
    return torch.stack([torch.as_tensor(size, device="cpu").long().reshape(()) for size in sizes])


def per_axis(value: Any, rank: int) -> list[Any]:
    """An option that torch takes as one number for all axes, or as one for each."""
    return list(value) if isinstance(value, (tuple, list)) else [value] * rank
