"""The NaN and infinities that a model makes of finite inputs, such as for a row in which every position is masked."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import Source, ancestors, constant, producer
from ..._core.graph.graph import bodies, operands
from ..._core.graph.operators import COMPUTE_OPS
from ..._core.graph.ops import FLOAT, Ops
from ..precision.operators import MOVES
from .writer import GuardWriter, is_float

_WITH_POLES = ("Log", "Sqrt", "Reciprocal", "Atanh", "Asin", "Acos", "Acosh")


def signs_of_own_nan(writer: GuardWriter) -> list[ir.Value]:
    """Values that are not finite when that happens. No layer computes them, so no overflow in a layer reaches them."""
    layers = {node for node in writer.nodes if node.op_type in COMPUTE_OPS or bodies(node)}
    computed: set[ir.Value] = set()
    for node in writer.nodes:
        if node in layers or (node.op_type not in ("Shape", "Size") and computed.intersection(node.inputs)):
            computed.update(node.outputs)
    early = {value for value, source in writer.sources.items() if source.value == Source.DATA} - computed
    before_layers = ancestors([value for node in layers for value in node.outputs])
    signs: dict[object, ir.Value] = {}  # The layers of a transformer share their mask.
    for node in writer.nodes:
        with writer.writing() as ops:
            if node.op_type in _WITH_POLES and node.outputs[0] in early and node in before_layers:
                signs[node] = node.outputs[0]
            elif node.op_type == "Div" and is_float(below := operands(node)[1]) and below in early:
                signs[below] = signs.get(below) or ops.Reciprocal(ops.cast(below, FLOAT))
            elif node.op_type == "Softmax" and not (node in before_layers and _is_cleared(node)):
                for mask, hides in _masks(operands(node)[0]):
                    axis = _axis_in(mask, node)
                    if mask in early and axis is not None and (mask, hides, axis) not in signs:
                        signs[mask, hides, axis] = ops.ReduceMax(_as_term(ops, mask, hides), axes=[axis])
    return list(signs.values())


def _is_cleared(softmax: ir.Node) -> bool:
    """As scaled_dot_product_attention does, which gives zeros for such a row."""
    return any(user.op_type == "IsNaN" for user in softmax.outputs[0].consumers())


def _axis_in(mask: ir.Value, softmax: ir.Node) -> int | None:
    """The softmax's axis among the mask's, which are broadcast from the end."""
    axis, shape = softmax.attributes.get_int("axis", -1), softmax.outputs[0].shape
    if mask.shape is None or (axis >= 0 and shape is None):
        return None
    place = len(mask.shape) + (axis if axis < 0 else axis - len(shape or ()))
    return place if place >= 0 else None


def _as_term(ops: Ops, mask: ir.Value, hides: bool | None) -> ir.Value:
    """The mask in the form that is added to the scores."""
    if hides is None:
        return ops.cast(mask, FLOAT)
    term: ir.Value = ops.Where(mask if hides else ops.Not(mask), -math.inf, 0.0)
    return term


def _made_by(value: ir.Value, *operators: str) -> list[ir.Value]:
    """The value, and all that reach it through these operators alone."""
    found = [value]
    for each in found:
        if node := producer(each, *operators):
            found += [operand for operand in dict.fromkeys(operands(node)) if operand not in found]
    return found


def _masks(scores: ir.Value) -> Iterator[tuple[ir.Value, bool | None]]:
    """What may put -inf into the scores: each term of a sum, and each condition with the value at which it does."""
    for value in _made_by(scores, "Cast", "Add", "Where"):
        if node := producer(value, "Where"):
            condition, *choices = operands(node)
            pairs = zip((True, False), choices, strict=True)
            yield from ((condition, hides) for hides, fill in pairs if _is_filled(fill))
        elif node := producer(value, "Add"):
            yield from ((term, None) for term in operands(node) if _may_be_infinite(term))


def _is_infinite(value: ir.Value) -> bool:
    return (array := constant(value)) is not None and bool(np.isneginf(array.astype(np.float32)).any())


def _is_filled(value: ir.Value) -> bool:
    return any(map(_is_infinite, _made_by(value, "Cast", "Expand")))


def _may_be_infinite(value: ir.Value) -> bool:
    """Whether it is a float input or holds -inf, apart from being moved about or summed."""
    sources = filter(is_float, _made_by(value, *MOVES, "Cast", "Add"))
    return any(each.is_graph_input() or _is_infinite(each) for each in sources)
