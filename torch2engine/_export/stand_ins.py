"""Parts for the stand-ins that both exporters have for `len`, `int` and their like."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .decompositions.complex_numbers import Pair


def length(value: Any) -> Any:
    """The built-in `len` must return a plain int, which would freeze the size."""
    return value.shape[0] if isinstance(value, (Tensor, Pair)) and value.dim() else len(value)


def class_like(plain: type, make: Callable[..., Any], *kin: type) -> type:
    """Calls go to `make`, while `isinstance` still tests for the plain class, or for its `kin`."""
    hooks = {
        "__call__": lambda _, *args, **options: make(*args, **options),
        "__instancecheck__": lambda _, value: isinstance(value, (plain, *kin)),
        "__eq__": lambda cls, other: other is plain or other is cls,
        "__hash__": lambda _: hash(plain),
    }
    return type("StandIn", (type,), hooks)(plain.__name__, (), {})  # type: ignore[no-any-return]
