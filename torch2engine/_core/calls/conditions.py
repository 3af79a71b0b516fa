"""Conditions on axis sizes, as small expression trees that JSON can hold."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# A number, an axis name, or [function, *operands].
Expression = Any


def _fold(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


_INFIX: dict[str, Callable[..., Any]] = {
    "+": _fold(operator.add),
    "-": operator.sub,
    "*": _fold(operator.mul),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": math.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *operands: all(operands),
    "or": lambda *operands: any(operands),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_INFIX,
    "not": operator.not_,
    "min": min,
    "max": max,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "float": float,
}


def evaluate(expression: Expression, sizes: Mapping[str, int]) -> Any:
    if isinstance(expression, str):
        return sizes[expression]
    if isinstance(expression, list):
        return _FUNCTIONS[expression[0]](*(evaluate(operand, sizes) for operand in expression[1:]))
    return expression


def axes_in(expression: Expression) -> set[str]:
    if isinstance(expression, list):
        return set().union(*map(axes_in, expression[1:]))
    return {expression} if isinstance(expression, str) else set()


def show(expression: Expression, nested: bool = False) -> str:
    if not isinstance(expression, list):
        return str(expression)
    name, *operands = expression
    if name not in _INFIX:
        return f"{name}({', '.join(map(show, operands))})"
    text = f" {name} ".join(show(operand, nested=True) for operand in operands)
    return f"({text})" if nested else text


@dataclass(frozen=True)
class Condition:
    """Something that the graph assumes of the axis sizes, and where in the model the assumption comes from."""

    expression: Expression
    origin: str

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            return bool(evaluate(self.expression, sizes))
        except ArithmeticError:
            return False

    def __str__(self) -> str:
        return f"{show(self.expression)} ({self.origin})"
