"""Finds where the kernels of two compute ops (matmuls, convolutions) may overlap, and one needs the other's result.

A compute op's kernel may start while the kernel before it still writes. It waits before it reads its own operands, but
in TensorRT-RTX not before it reads those of the operators fused after it. Such an operand is safe only if it comes from
no compute op, or if another kernel must run in between.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from .analysis import producer, static_values, typed
from .graph import Graph, bodies, operands
from .operators import COMPUTE_OPS

_BIASED = frozenset({"Conv", "ConvTranspose", "Gemm"})
_JOINS = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Clip", "PRelu", "Where"})
# These get a kernel of their own. Any other operator may be fused into a compute op, or be a mere view.
_OWN_KERNEL = frozenset(
    {
        *("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization", "Softmax"),
        *("LogSoftmax", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2", "CumSum"),
        *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize", "GridSample", "TopK", "ArgMax"),
        *("ArgMin", "ScatterElements", "ScatterND"),
    }
)


class _Past(NamedTuple):
    """The compute ops that a value comes from, by number. Those in `writing` may be the ones that write it. `done` has
    a bit for each that has surely finished, because another kernel ran after it.
    """

    writing: frozenset[int] = frozenset()
    done: int = 0

    def ended(self) -> _Past:
        return _Past(done=_union([self.done, *(1 << op for op in self.writing)]))


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _merged(pasts: Sequence[_Past]) -> _Past:
    return _Past(frozenset(p for past in pasts for p in past.writing), _union(past.done for past in pasts))


def racing_operands(graph: Graph) -> dict[str | None, list[int]]:
    """The operands to keep out of compute ops' kernels, by the name of their node's result. All must be kept out."""
    model = typed(graph)
    static = static_values(model, graph.weights)
    pasts: dict[ir.Value | None, _Past] = {}
    done_before: list[int] = []  # For each compute op, those that have ended when it starts.
    found: dict[str | None, list[int]] = {}

    def may_overlap(one: int, other: int) -> bool:
        return one != other and not done_before[max(one, other)] >> min(one, other) & 1

    for node in model.graph.all_nodes():
        if node.op_type in ("Shape", "Size") or node.outputs[0] in static:
            continue
        given = [pasts.get(value, _Past()) for value in (operands(node) if bodies(node) else node.inputs)]
        past = _merged(given)
        racing = []
        if node.op_type in COMPUTE_OPS or bodies(node):  # A subgraph may end in a compute op.
            factors, bias = (given[:2], given[2:]) if node.op_type in _BIASED else (given, [])
            done_before.append(_merged(factors).done)
            op = len(done_before) - 1
            racing = [2] if any(may_overlap(op, other) for other in _merged(bias).writing) else []
            past = _Past(frozenset({op}), past.ended().done)
        elif node.op_type in _OWN_KERNEL or _is_fence(node):
            past = past.ended()
        elif node.op_type in _JOINS and any(
            may_overlap(*pair)
            for left, right in itertools.combinations(given, 2)
            for pair in itertools.product(left.writing, right.writing)
        ):
            racing = [index for index, each in enumerate(given) if each.writing]
            past = past.ended()
        else:
            earlier = _union(done_before[op] for op in past.writing)
            past = past._replace(writing=frozenset(p for p in past.writing if not earlier >> p & 1))
        if fractional := [index for index in racing if _is_float(node.inputs[index])]:
            found[node.outputs[0].name] = fractional
        pasts.update(dict.fromkeys([*node.outputs, *_carried_from_compute_ops(node)], past))
    return found


def _carried_from_compute_ops(node: ir.Node) -> list[ir.Value]:
    """The inputs of a loop's body that a compute op may have written in the previous iteration."""
    multiplying = (body for body in bodies(node) if any(each.op_type in COMPUTE_OPS for each in body.all_nodes()))
    return [value for body in multiplying for value in body.inputs]


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def _is_fence(node: ir.Node) -> bool:
    """Whether this is the NaN test that `unfused_operands` writes."""
    test = producer(node.inputs[0], "IsNaN") if node.op_type == "Where" else None
    return test is not None and test.inputs[0] is node.inputs[2]
