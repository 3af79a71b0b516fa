"""Keeps TensorRT-RTX from running one matmul with the sizes of another.

It does that at about one in a hundred numbers of rows, if the two weights have the same inner size, and widths that
differ by a power of two. The reverse is avoided too. Zeros added to one's inner axis change no result, and end it.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

import onnx_ir as ir

from ..._core.graph.analysis import Source, ancestors, producer, static_shape
from ..._core.graph.flops import ZEROS
from .form import Replacement, RewriteContext, rewrite

_STEP = 24  # A multiple of 8, for the tensor cores, and not a power of two.
_PADS_AS_INPUT = 11  # From this opset on.


class _Sizes(NamedTuple):
    """A weight's inner size, and the widths that it may run with. TensorRT can join matmuls of the same data."""

    depth: int
    widths: frozenset[int]

    def resembles(self, other: _Sizes) -> bool:
        bits = abs(self.depth - other.depth).bit_count()
        return any(bits + abs(one - two).bit_count() == 1 for one in self.widths for two in other.widths)


def _weight_shape(ctx: RewriteContext, node: ir.Node) -> tuple[int, int] | None:
    """The depth and the width, for a float matmul by one weight whose rows vary. Verification covers fixed rows."""
    if node.op_type not in ("MatMul", "Gemm") or node.domain or node.attributes.get_int("transA"):
        return None
    data, weight = node.inputs[:2]
    if data is None or weight is None or not ctx.may_vary_in_size(data):
        return None
    if weight.dtype is None or not weight.dtype.is_floating_point() or ctx.source(weight) > Source.WEIGHTS:
        return None
    if producer(data, "DequantizeLinear") or any(each.op_type == "DequantizeLinear" for each in ancestors([weight])):
        return None  # Padding would split it from its scales.
    shape = static_shape(weight) or ()
    if len(shape) != 2:
        return None
    return (shape[1], shape[0]) if node.attributes.get_int("transB") else (shape[0], shape[1])


def _paddings(ctx: RewriteContext, graph: ir.Graph) -> dict[ir.Node, int]:
    """For each matmul, the fewest zeros with which it resembles no other. The commonest sizes get none."""
    readers: dict[ir.Value | None, dict[ir.Node, tuple[int, int]]] = defaultdict(dict)
    for node in graph.all_nodes():
        if shape := _weight_shape(ctx, node):
            readers[node.inputs[0]][node] = shape
    sizes = {}
    for group in readers.values():
        widths = [width for _, width in group.values()]
        for node, (depth, width) in group.items():
            sizes[node] = _Sizes(depth, frozenset({width, width * widths.count(width), sum(widths)}))
    padded: dict[_Sizes, _Sizes] = {}
    for kind, _ in Counter(sizes.values()).most_common():
        options = (kind._replace(depth=depth) for depth in itertools.count(kind.depth, _STEP))
        padded[kind] = next(each for each in options if not any(map(each.resembles, padded.values())))
    return {node: padded[kind].depth - kind.depth for node, kind in sizes.items()}


def _with_zeros(ctx: RewriteContext, value: ir.Value, axis: int, count: int) -> ir.Value:
    pads = [0] * (2 * ctx.rank(value))
    pads[axis] = count
    padded: ir.Value = ctx.Pad(value, pads) if ctx.opset >= _PADS_AS_INPUT else ctx.Pad(value, pads=pads)
    return padded


@rewrite("MatMul", "Gemm", name="distinct_matmul_sizes")
def distinct_matmul_sizes(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Adds zeros to the inner axis of a matmul whose sizes resemble another's."""
    if not (count := ctx.once(_paddings, _paddings).get(node)):
        return None
    copies: dict[object, ir.Value] = ctx.once(_with_zeros, lambda *_: {})  # Matmuls of the same data share one.
    if (key := (ctx.operand(0), count, node.graph)) not in copies:
        copies[key] = _with_zeros(ctx, ctx.operand(0), -1, count)
    weight = _with_zeros(ctx, ctx.operand(1), -1 if ctx.attribute("transB") else -2, count)
    result = ctx.again(copies[key], weight, *node.inputs[2:])
    ctx.nodes[-1].metadata_props[ZEROS] = str(count + int(node.metadata_props.get(ZEROS, 0)))
    return result
