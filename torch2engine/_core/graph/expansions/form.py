"""The form that every expansion has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from ..ops import NodeOps

Results = ir.Value | Sequence[ir.Value | None]


class UnsupportedFormError(Exception):
    """The message names what the node has that its expansion lacks."""


class Expanding(NodeOps):
    """Writes the standard nodes for one other node."""

    def operands(self, count: int | None = None) -> list[Any]:
        """The first inputs, or all. The node must have no others."""
        count = len(self._node.inputs) if count is None else count
        for index in range(count, len(self._node.inputs)):
            self.require(self.operand(index) is None, f"input {index}")
        return [self.operand(index) for index in range(count)]

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise UnsupportedFormError(otherwise)

    def without(self, *attributes: str) -> None:
        for name in attributes:
            self.require(not self.attribute(name), f"{name}={self.attribute(name)}")

    def attributes(self, *names: str) -> dict[str, Any]:
        """Those of these that the node has."""
        return {name: self.attribute(name) for name in names if name in self._node.attributes}

    def rank(self, value: ir.Value) -> int:
        if value.shape is None:
            raise UnsupportedFormError(f"{value.name!r} of unknown rank")
        return len(value.shape)

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        """Like `size`, but a constant where it can be."""
        size = None if value.shape is None else value.shape[axis]
        return self.constant([size]) if isinstance(size, int) else self.size(value, axis)

    def plus(self, value: ir.Value, *others: ir.Value | None) -> ir.Value:
        """The sum of those that are there."""
        for other in others:
            value = value if other is None else self.Add(value, other)
        return value


Expansion = Callable[[Expanding], Results]
