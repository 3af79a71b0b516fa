"""torch's sympy formulas as this library's expressions, and those as ONNX nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import sympy

from ..._core.calls.conditions import Expression
from ..._core.graph.ops import BOOL, FLOAT, INT64, Ops
from ...errors import ExportError

_FUNCTIONS = {
    **{"Add": "+", "Mul": "*", "Min": "min", "Max": "max", "Abs": "abs", "And": "and", "Or": "or", "Not": "not"},
    **{"Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<="},
    **{"StrictGreaterThan": ">", "GreaterThan": ">=", "ToFloat": "float", "RoundToInt": "round"},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "//"),
    **dict.fromkeys(("Mod", "PythonMod"), "%"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "/"),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "**"),
    **dict.fromkeys(("floor", "FloorToInt"), "floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "ceil"),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), "trunc"),
}
_OPERATORS = {
    **{
        "+": "Add",
        "*": "Mul",
        "/": "Div",
        "%": "Mod",
        "**": "Pow",
        "min": "Min",
        "max": "Max",
        "and": "And",
        "or": "Or",
    },
    **{"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"},
}
_ROUNDING = {"floor": "Floor", "ceil": "Ceil", "round": "Round", "trunc": "Identity"}


def translate(formula: Any, names: Mapping[Any, Expression]) -> Expression:
    """`names` has an expression for each symbol."""
    if formula in names:
        return names[formula]
    if formula is sympy.true or formula is sympy.false:
        return bool(formula)
    if getattr(formula, "is_Number", False):
        return int(formula) if formula.is_Integer else float(formula)
    name = type(formula).__name__
    if name == "OpaqueUnaryFn_sqrt":
        return ["**", translate(formula.args[0], names), 0.5]
    if name == "Piecewise" and [(piece.expr, piece.cond is sympy.true) for piece in formula.args] == [
        (1, False),
        (0, True),
    ]:
        return ["*", 1, translate(formula.args[0].cond, names)]  # A truth value as a number.
    if name not in _FUNCTIONS:
        raise ExportError(f"torch.export assumed something that cannot be checked at each call: {formula}")
    return [_FUNCTIONS[name], *(translate(operand, names) for operand in formula.args)]


def write(expression: Expression, ops: Ops, value_of: Callable[[str], ir.Value]) -> ir.Value:
    """The expression as a value of no axes: bool, int64 or float32."""
    if isinstance(expression, str):
        return value_of(expression)
    if not isinstance(expression, list):
        return ops.constant(expression)
    name, operands = expression[0], [write(operand, ops, value_of) for operand in expression[1:]]
    is_float = name in ("/", "float") or any(operand.dtype == FLOAT for operand in operands)
    common = BOOL if name in ("and", "or", "not") else FLOAT if is_float else INT64
    first, *rest = (ops.cast(operand, common) for operand in operands)
    if name in _ROUNDING:
        return ops.cast(ops.add(_ROUNDING[name], first), INT64) if is_float else first
    if name in ("abs", "not", "float"):
        return first if name == "float" else ops.add(name.title(), first)
    if name == "!=":
        return ops.Not(ops.Equal(first, *rest))
    if name == "//":
        return ops.Floor(ops.Div(first, *rest)) if is_float else ops.Div(ops.Sub(first, ops.Mod(first, *rest)), *rest)
    if name == "%" and is_float:
        return ops.Sub(first, ops.Mul(ops.Floor(ops.Div(first, *rest)), *rest))
    if name == "**" and isinstance(expression[2], int) and expression[2] > 0:
        return functools.reduce(ops.Mul, [first] * expression[2])
    return functools.reduce(functools.partial(ops.add, _OPERATORS[name]), rest, first)
