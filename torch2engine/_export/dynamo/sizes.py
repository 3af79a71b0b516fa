"""Giving a size a symbol of its own once its formula grows long.

torch.export writes every size in terms of the inputs' sizes. A padding that depends on the size, as in "same"
convolutions or shifted windows, doubles that formula at each layer, and sympy then takes minutes over each operator.
"""

from __future__ import annotations

import itertools
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import constrain_range
from torch.utils._sympy.functions import FloorDiv

from ..decompositions.form import hint_of
from .operators import define, op

_MOST_TERMS = 80
_MOST_TERMS_IF_HARD = 6
# What sympy simplifies quickly. With these alone it can still see that a flattened size divides by its parts.
_EASY = (sympy.Add, sympy.Mul, sympy.Pow, sympy.Symbol, sympy.Integer, FloorDiv)

read_size = define(
    "read_size(Tensor x, int axis) -> SymInt",
    real=lambda x, axis: x.shape[axis],
    fake=lambda x, axis: torch.library.get_ctx().new_dynamic_size(),
    onnx=lambda x, axis: op.Gather(op.Shape(x), op.Constant(value_int=axis)),
)
_with_sizes = define(
    "with_sizes(Tensor x, SymInt[] sizes) -> Tensor",
    real=lambda x, sizes: x.clone(memory_format=torch.contiguous_format),
    fake=lambda x, sizes: x.new_empty(sizes),
    onnx=lambda x, sizes: op.Identity(x),
)


def _is_long(formula: sympy.Basic) -> bool:
    terms = list(itertools.islice(sympy.preorder_traversal(formula), _MOST_TERMS + 1))
    return len(terms) > (_MOST_TERMS if all(isinstance(term, _EASY) for term in terms) else _MOST_TERMS_IF_HARD)


class SizeNames:
    """`formulas` has what each new symbol stands for."""

    def __init__(self) -> None:
        self.formulas: dict[sympy.Symbol, sympy.Expr] = {}
        self._sizes: dict[sympy.Expr, torch.SymInt] = {}

    def shortened(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy of it that has symbols in place of its long formulas."""
        sizes: list[Any] = list(tensor.shape)
        long = [axis for axis, size in enumerate(sizes) if isinstance(size, torch.SymInt) and _is_long(size.node.expr)]
        for axis in long:
            sizes[axis] = self._named(tensor, axis)
        return _with_sizes(tensor, sizes) if long else tensor

    def _named(self, tensor: Tensor, axis: int) -> torch.SymInt:
        old: Any = tensor.shape[axis]
        formula, environment = old.node.expr, old.node.shape_env
        if formula not in self._sizes:
            new = self._sizes[formula] = read_size(tensor, axis)
            self.formulas[new.node.expr] = formula
            bounds = environment.bound_sympy(formula)
            low, high = (
                int(bound) if isinstance(bound, sympy.Integer) else None for bound in (bounds.lower, bounds.upper)
            )
            constrain_range(new, min=max(low or 0, 0), max=high)
            if (
                hint := hint_of(old)
            ) is not None:  # A branch on the symbol then goes the example's way, and is guarded.
                environment.real_tensor_prop_unbacked_vals[new.node.expr] = sympy.Integer(hint)
        return self._sizes[formula]
