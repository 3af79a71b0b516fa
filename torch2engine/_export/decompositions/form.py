"""The form that every decomposition has, and what they share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


@dataclass(frozen=True, eq=False)
class Decomposition:
    """`apply` takes the replaced function's arguments, and gives its result, or NotImplemented to leave the call.

    A target is a torch function, or as a string an operator ("torchvision::nms") or a plain function's full name.
    """

    targets: tuple[object, ...]
    apply: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            inspect.signature(self.apply).bind(*args, **kwargs)
        except TypeError:  # Another overload, such as one with `out=`.
            return NotImplemented
        return self.apply(*args, **kwargs)


def replaces(*targets: object) -> Callable[[Callable[..., Any]], Decomposition]:
    return lambda apply: Decomposition(tuple(map(key_of, targets)), apply)


def opened(function: Any) -> Decomposition:
    """torch's own Python code for a function, but with its calls open to decomposition, not hidden behind this one."""

    def apply(*args: Any, **kwargs: Any) -> Any:
        tests = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
        scope = {**function.__globals__, **dict.fromkeys(tests, lambda *_: False)}
        return FunctionType(function.__code__, scope, function.__name__, function.__defaults__)(*args, **kwargs)

    return replaces(function)(apply)


def held_by(*modules: ModuleType) -> list[Decomposition]:
    """The decompositions in these modules, alone or in a list."""
    values = (value for module in modules for value in vars(module).values())
    found = (each for value in values for each in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(each for each in found if isinstance(each, Decomposition)))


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


def is_exporting() -> bool:
    """Whether either exporter is recording this thread's calls."""
    return torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextmanager
def untraced() -> Iterator[None]:
    """Hides calls from TorchScript's tracer and from the decompositions. torch.export still records them."""
    core: Any = torch._C
    # Inside a constructor such as `torch.IntTensor`, the tracer is off already, and must not be switched.
    is_off = core._dispatch_tls_is_dispatch_key_excluded("Tracer")
    state = None if is_off else core._get_tracing_state()
    if state is not None:
        core._set_tracing_state(None)
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        if state is not None:
            core._set_tracing_state(state)


@contextmanager
def eagerly() -> Iterator[None]:
    """Computes real values that neither exporter records. They enter the graph as constants."""
    with untraced(), _disable_current_modes():
        yield


def example_size(size: Any) -> int:
    """A size's value in the example, without a guard that holds it there."""
    if isinstance(size, torch.SymInt) and (hint := hint_of(size)) is not None:
        return hint
    with untraced():
        return int(size)


def hint_of(size: Any) -> int | None:
    """None for a size that data decides, where the example's value cannot be had."""
    known = size.node.shape_env.real_tensor_prop_unbacked_vals or {}
    value = size.node.expr.xreplace(known).xreplace(size.node.shape_env.backed_var_to_val)
    return int(value) if value.is_number else None


def doublings(length: Any) -> list[int]:
    """1, 2, 4, ... enough to cover a length that may grow well beyond the example's. A guard holds it to that."""
    steps = min(max(example_size(length).bit_length() + 6, 16), 31)
    if not length < 2**steps - 1:
        raise ValueError("the axis is too long")
    return [2**step for step in range(steps)]


def size_tensor(size: Any) -> Tensor:
    """A size as a tensor of no axes, which is what TorchScript makes of every size."""
    if isinstance(size, torch.SymInt):
        return torch.scalar_tensor(size, dtype=torch.int64, device="cpu")
    return torch.as_tensor(size, device="cpu").long().reshape(())


def sizes_tensor(*sizes: Any) -> Tensor:
    return torch.stack([size_tensor(size) for size in sizes])


def clamped_size(value: Tensor, low: int, high: int) -> Any:
    """A computed size within bounds, in the form that the exporter takes sizes in."""
    value = value.clamp(low, high)
    if torch.jit.is_tracing():
        return value
    from torch.fx.experimental.symbolic_shapes import constrain_range  # It imports sympy, which is slow.

    size: Any = value.item()
    if isinstance(size, torch.SymInt):
        constrain_range(size, min=low, max=high)
    return size


def per_axis(value: Any, rank: int) -> list[Any]:
    """An option that torch takes as one number for all axes, or as one for each."""
    return list(value) if isinstance(value, (tuple, list)) else [value] * rank
