"""The conditions on shapes that torch.export assumed, which its ONNX graph forgets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from ..._core.calls.conditions import Condition, Expression
from ..._core.calls.spec import TensorSpec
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


def conditions_of(program: torch.export.ExportedProgram, inputs: Sequence[TensorSpec]) -> tuple[Condition, ...]:
    user_inputs = set(program.graph_signature.user_inputs)
    tensors = [
        node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in user_inputs
    ]
    sizes = [
        (axis, size)
        for spec, tensor in zip(inputs, tensors, strict=True)
        for axis, size in zip(spec.shape, tensor.shape, strict=True)
        if isinstance(axis, str)
    ]
    found = [Condition(["==", axis, size], "the exporter fixed this axis") for axis, size in sizes if type(size) is int]
    symbols = [(axis, size.node) for axis, size in sizes if type(size) is not int]
    if not symbols:
        return tuple(found)
    environment = symbols[0][1].shape_env
    axes = {node._expr: axis for axis, node in symbols if node._expr.is_Symbol}
    assumed = [(guard.expr, str(guard.sloc)) for guard in environment.guards]
    assumed += [(check.expr, "a runtime assertion") for check in environment.deferred_runtime_asserts.get(None, [])]
    for axis, node in symbols:
        found.append(Condition(["==", axis, _translate(node.expr, axes)], "the exporter tied this axis"))
    for expression, origin in assumed:
        # The symbols of a size that the exporter fixed are gone from the inputs, but not from its guards.
        known = expression.xreplace({s: environment.replace(s) for s in expression.free_symbols if s not in axes})
        found.append(Condition(_translate(known, axes), f"assumed by torch.export: {origin}"))
    useful = (
        c
        for c in found
        if c.expression is not True and not (c.expression[0] == "==" and c.expression[1] == c.expression[2])
    )
    return tuple({repr(condition.expression): condition for condition in useful}.values())


def _translate(expression: Any, axes: Mapping[Any, str]) -> Expression:
    if expression in axes:
        return axes[expression]
    if expression is sympy.true:
        return True
    if getattr(expression, "is_Number", False):
        return int(expression) if expression.is_Integer else float(expression)
    name = type(expression).__name__
    operands = [_translate(operand, axes) for operand in expression.args]
    if name == "OpaqueUnaryFn_sqrt":
        return ["**", operands[0], 0.5]
    if name not in _FUNCTIONS:
        raise ExportError(
            f"torch.export assumed something of the shapes that cannot be checked at each call: {expression}"
        )
    return [_FUNCTIONS[name], *operands]
