"""Guards that limit how large a float value may be."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from ..._core.graph.graph import bodies, operands
from ..._core.graph.operators import COMPUTE_OPS
from .own_nan import signs_of_own_nan
from .writer import GuardWriter, is_float

FINITE = float(np.finfo(np.float32).max)
MOST_INNER_GUARDS = 4  # Each costs a pass over an activation, and a kernel launch or two.


class MagnitudeGuards:
    """They are waived where an input holds NaN or infinity or the model makes one, as the original's results then do.

    `inputs` are the float inputs that count for that: those that a matmul or a convolution computes on. An attention
    mask, whose infinities end in a softmax, is not among them.
    """

    def __init__(self, writer: GuardWriter) -> None:
        self._writer = writer
        read: set[ir.Value] = set()
        for node in reversed(writer.nodes):
            if node.op_type in COMPUTE_OPS or bodies(node):
                read.update(operands(node)[: 3 if node.op_type == "Attention" else None])
            elif node.op_type not in ("Softmax", "Shape", "Size") and read.intersection(node.outputs):
                read.update(operands(node))
        names = {spec.name for spec in writer.graph.engine_spec.inputs}
        self.inputs = [v for v in writer.model.graph.inputs if v.name in names and v in read and is_float(v)]

    def add(self, value: ir.Value, limit: float, message: str) -> None:
        largest, waiver = self._writer.absolute_maximum(value), self._waiver
        with self._writer.writing() as ops:
            holds = ops.Not(ops.Greater(largest, min(limit, FINITE)))
            holds = holds if waiver is None else ops.Or(holds, waiver)
        self._writer.add(holds, "range", message)

    @functools.cached_property
    def _waiver(self) -> ir.Value | None:
        given = list(map(self._writer.absolute_maximum, (*self.inputs, *signs_of_own_nan(self._writer))))
        with self._writer.writing() as ops:
            return functools.reduce(ops.Or, [ops.Greater(each, FINITE) for each in given]) if given else None
