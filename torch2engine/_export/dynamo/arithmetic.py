"""Arithmetic on sizes, rewritten so that the graph gives what Python gives."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy
import torch
import torch._meta_registrations
from torch.fx import Node

from ..decomposing import Patch
from .origins import origin_of

_ROUNDING = (math.ceil, math.floor, math.trunc, torch.sym_int, round)
_LARGEST_DENOMINATOR = 2**16
Ratio = tuple[Any, Any, bool]  # A numerator, a denominator, and whether a double holds their quotient exactly.


def make_exact(graph: torch.fx.Graph, require: Callable[[Any, str], None]) -> None:
    """Rounds quotients in integers, as the graph has no float64, and makes `//` round negative numbers down.

    Doubles can differ from exact fractions too: `int(100 * 0.29)` is 28. `require` is told where they must agree.
    """
    for node in list(graph.nodes):
        if node.op != "call_function" or not isinstance(node.meta.get("val"), torch.SymInt):
            continue
        with graph.inserting_before(node):
            writer = _Writer(node)
            if node.target is operator.floordiv and not all(map(_is_never_negative, node.args)):
                result = writer.floor(*node.args)
            elif node.target in _ROUNDING and node.args[1:] in ((), (None,)):
                result = writer.rounded(require)
            else:
                continue
        if isinstance(result, Node):
            node.replace_all_uses_with(result)


def shape_function_patches() -> list[Patch]:
    """torch 2.11 divides pooled sizes with a function that freezes the remainder. `//` gives the same."""
    scope = vars(torch._meta_registrations)
    return [(scope, "div_rtn", operator.floordiv)] if "div_rtn" in scope else []


def _value(operand: Any) -> Any:
    return operand.meta["val"] if isinstance(operand, Node) else operand


def _is_never_negative(operand: Any) -> bool:
    value = _value(operand)
    if isinstance(value, torch.SymInt):
        symbolic: Any = value.node
        return bool(symbolic.shape_env.bound_sympy(symbolic.expr).lower >= 0)
    return bool(value >= 0)


class _Writer:
    """Writes the nodes that replace one node."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def call(self, function: Callable[..., Any], *operands: Any) -> Any:
        if function is operator.mul and 1 in operands:
            return operands[1 - operands.index(1)]
        value = function(*map(_value, operands))
        if not any(isinstance(operand, Node) for operand in operands):
            return value
        node = self._node.graph.call_function(function, operands)
        node.meta = {**self._node.meta, "val": value}
        return node

    def floor(self, above: Any, below: Any) -> Any:
        if not (_is_never_negative(above) and _is_never_negative(below)):
            above = self.call(operator.sub, above, self.call(operator.mod, above, below))
        return self.call(operator.floordiv, above, below)

    def rounded(self, require: Callable[[Any, str], None]) -> Any:
        node = self._node
        argument: Any = node.args[0]
        if (ratio := self._ratio(argument)) is None:
            return None
        above, below, is_exact = ratio
        # One division rounds correctly, so it cannot cross a whole number.
        is_exact |= argument.target is operator.truediv and all(self._ratio(part)[2] for part in argument.args)
        if node.target is math.ceil:
            result = self.floor(self.call(operator.add, above, self.call(operator.sub, below, 1)), below)
            is_exact &= _is_never_negative(below)
        elif node.target is round:
            twice = self.call(operator.mul, below, 2)
            raised = self.call(operator.add, self.call(operator.mul, above, 2), below)
            # A half goes to the even side: the odd results of rounding halves up are those with this remainder.
            gap = self.call(operator.sub, self.call(operator.mod, raised, self.call(operator.mul, twice, 2)), twice)
            is_odd_half = self.call(operator.sub, 1, self.call(torch.sym_min, self.call(operator.mul, gap, gap), 1))
            result = self.call(operator.sub, self.floor(raised, twice), is_odd_half)
        elif node.target is math.floor or (_is_never_negative(above) and _is_never_negative(below)):
            result = self.floor(above, below)
        else:
            parts = (self.call(function, above, 0) for function in (torch.sym_max, torch.sym_min))
            positive, negative = parts
            result = self.call(
                operator.sub, self.floor(positive, below), self.floor(self.call(operator.neg, negative), below)
            )
            is_exact &= _is_never_negative(below)
        if not is_exact and isinstance(_value(result), torch.SymInt):
            agree = sympy.Eq(_value(node).node.expr, _value(result).node.expr, evaluate=False)
            require(agree, origin_of(node).location)
        return result

    def _ratio(self, operand: Any) -> Any:
        """A `Ratio` of integers, or None for a float that comes from a tensor or from another function."""
        value = _value(operand)
        if isinstance(value, (int, torch.SymInt)):
            return operand, 1, True
        if isinstance(value, float):
            fraction = Fraction(value).limit_denominator(_LARGEST_DENOMINATOR) if math.isfinite(value) else None
            return None if fraction is None else (fraction.numerator, fraction.denominator, fraction == value)
        if operand.target not in (
            torch.sym_float,
            operator.neg,
            operator.mul,
            operator.truediv,
            operator.add,
            operator.sub,
        ):
            return None
        parts = [self._ratio(each) for each in operand.args]
        if None in parts:
            return None
        if len(parts) == 1:
            above, below, is_exact = parts[0]
            return above if operand.target is torch.sym_float else self.call(operator.neg, above), below, is_exact
        (a, b, left), (c, d, right) = parts
        times = functools.partial(self.call, operator.mul)
        if operand.target is operator.truediv:
            by_power_of_two = isinstance(c, int) and c > 0 and c & (c - 1) == 0
            return times(a, d), times(b, c), left and right and by_power_of_two
        above = times(a, c) if operand.target is operator.mul else self.call(operand.target, times(a, d), times(c, b))
        return above, times(b, d), left and right
