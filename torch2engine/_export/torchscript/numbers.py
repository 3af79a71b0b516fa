"""Stand-ins for the built-in functions that would turn a traced number into a plain one, and so freeze it."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..stand_ins import class_like, length

# The names through which Python code may reach each way of reading a tensor.
READ_BY = {
    "__bool__": {"min", "max"},
    "__float__": {"float", "ceil", "floor"},
    "__index__": {"range"},
    "__int__": {"int"},
    "__len__": {"len"},
}
_RATIO = "_t2e_ratio"
# While this is set, `min` and `max` choose as they do on the example, and a guard checks the choice.
GUARDS_EXTREMES = ContextVar("GUARDS_EXTREMES", default=False)


def _is_traced(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0


def _is_integer(value: Any) -> bool:
    if isinstance(value, float):
        return value.is_integer()
    return isinstance(value, int) or (_is_traced(value) and not value.is_floating_point())


def note_operands(name: str, args: Sequence[Any], result: Any) -> None:
    """Marks a float that can be rounded exactly: Python rounds doubles, and the graph has only float32."""
    if name in ("div", "__truediv__", "__rtruediv__", "__rdiv__") and len(args) == 2 and all(map(_is_integer, args)):
        setattr(result, _RATIO, args[::-1] if name.startswith("__r") else args)
    elif name in ("ceil", "floor", "round") and len(args) == 1 and _is_traced(result):
        setattr(result, _RATIO, (result.long(), 1))


def _rounded(plain: Callable[..., int], value: Any = 0, *rest: Any, **options: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_floating_point():
        return value.reshape(()).long() + 0  # Not a view, as `+=` would write through one.
    if not hasattr(value, _RATIO):
        return plain(value, *rest, **options)
    above, below = (torch.as_tensor(part).long() for part in getattr(value, _RATIO))
    if plain is math.ceil:
        return -(-above).div(below, rounding_mode="floor")
    return above.div(below, rounding_mode="floor" if plain is math.floor else "trunc")


def to_nearest(value: Tensor, digits: int | None = None) -> Any:
    """`round()` for tensors, which lack it. A model may use it on sizes, and tracing makes those tensors."""
    if not value.is_floating_point():
        return value
    return value.round().long() if digits is None and hasattr(value, _RATIO) else round(float(value), digits)


def _float(value: Any = 0.0) -> Any:
    return value.reshape(()).float() + 0 if isinstance(value, Tensor) else float(value)


def _extreme(plain: Callable[..., Any], pairwise: Callable[..., Tensor], *args: Any, **options: Any) -> Any:
    if GUARDS_EXTREMES.get():
        return plain(*args, **options)
    if len(args) == 1 and isinstance(args[0], Tensor) and args[0].dim() == 1 and not options:
        return getattr(args[0], plain.__name__)()
    items = list(args[0] if len(args) == 1 else args)
    traced = next(filter(_is_traced, items), None)
    if options or traced is None or not all(_is_traced(item) or isinstance(item, (int, float)) for item in items):
        return plain(items, **options)
    return functools.reduce(pairwise, (torch.as_tensor(item, device=traced.device) for item in items))


def _range(*bounds: Any) -> Any:
    """Only the number of steps is fixed."""
    if len(bounds) < 2 or not any(map(_is_traced, bounds)):
        return range(*bounds)
    start, stop, step = (*bounds, 1)[:3]
    return [start + index * step for index in range(-((start - stop) // step))]


_ROUNDING = {name: functools.partial(_rounded, getattr(math, name)) for name in ("ceil", "floor")}
_BUILT_IN = {
    "float": class_like(float, _float),
    "int": class_like(int, functools.partial(_rounded, int)),
    "len": length,
    "max": functools.partial(_extreme, max, torch.maximum),
    "min": functools.partial(_extreme, min, torch.minimum),
    "range": class_like(range, _range),
}


def stand_ins(scope: dict[str, Any]) -> dict[str, Any]:
    """What to put into one module's globals, by name."""
    imported = {id(getattr(math, name)): function for name, function in _ROUNDING.items()}
    imported[id(math)] = types.SimpleNamespace(**{**vars(math), **_ROUNDING})  # type: ignore[assignment]
    return {
        **{name: stand_in for name, stand_in in _BUILT_IN.items() if name not in scope},
        **{name: imported[id(value)] for name, value in scope.items() if id(value) in imported},
    }
