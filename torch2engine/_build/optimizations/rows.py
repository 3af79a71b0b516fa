"""Work that is done row by row, moved to where there is less of it or where it fuses."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import Source, constant, producer, static_shape
from ..rewrites.form import NotHereError, Replacement, RewriteContext, rewrite
from .matching import length, private_producer, usual_shape, weight_shape

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Relu", "Gelu", "Erf", "Tanh", "Sigmoid")


def _rowwise_inputs(node: ir.Node, ctx: RewriteContext, rank: int) -> list[ir.Value] | None:
    """The inputs whose rows make the same rows of the result, if the node reads nothing else but weights."""
    varying = [value for value in node.inputs if value is not None and ctx.source(value) > Source.WEIGHTS]
    fixed = [static_shape(value) for value in node.inputs if value is not None and value not in varying]
    if node.op_type == "MatMul":
        fine = varying == [node.inputs[0]] and [len(shape or ()) for shape in fixed] == [2]
    elif node.op_type == "LayerNormalization":
        fine = varying == [node.inputs[0]] and node.attributes.get_int("axis", -1) in (-1, rank - 1)
        fine = fine and len(node.outputs) == 1 and all(shape is not None and len(shape) == 1 for shape in fixed)
    else:
        fine = node.op_type in _ELEMENTWISE and all(shape is not None and len(shape) <= 1 for shape in fixed)
    return varying if fine and varying and not node.domain else None


@rewrite("Gather", name="only_used_rows")
def only_used_rows(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Where only one token is used, such as a class token, runs the layers after the last attention on it alone."""
    data, index = ctx.operand(0), constant(ctx.operand(1))
    if index is None or index.ndim or not producer(data, "LayerNormalization", "MatMul", *_ELEMENTWISE):
        return None
    if ctx.source(data) < Source.DATA or data.dtype is None or not data.dtype.is_floating_point():
        return None
    rows, axis = usual_shape(ctx, data)[:-1], ctx.attribute("axis", 0)
    axis %= len(rows) + 1
    if axis == len(rows) or len(rows) < 2 or node.graph is None:
        return None
    region: dict[ir.Node, list[ir.Value]] = {}
    for earlier in reversed(node.graph):
        result = earlier.outputs[0]
        if result.uses() and not result.is_graph_output() and all(u is node or u in region for u in result.consumers()):
            inputs = _rowwise_inputs(earlier, ctx, len(rows) + 1)
            if inputs and all(usual_shape(ctx, value)[:-1] == rows for value in inputs):
                region[earlier] = inputs
    if not any(member.op_type == "MatMul" for member in region) or rows[axis] < 2:
        return None
    picked: dict[ir.Value | None, ir.Value] = {}
    for member, inputs in reversed(region.items()):
        picked.update({v: ctx.Gather(v, ctx.operand(1), axis=axis) for v in inputs if v not in picked})
        attributes = {name: each for name, each in member.attributes.items() if name != "axis"}  # It was the last.
        operands = (picked.get(value, value) for value in member.inputs)
        picked[member.outputs[0]] = getattr(ctx, member.op_type)(*operands, **attributes)
        ctx.nodes[-1].doc_string = member.doc_string
    return picked[data]


@rewrite("Add", name="transpose_after_product")
def transpose_after_matmul(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Moves sequence-first attention's transpose after the matmul. Before it, it splits the norm's kernel in two."""
    for projected, bias in (node.inputs, node.inputs[::-1]):
        matmul = private_producer(projected, "MatMul")
        transpose = matmul and private_producer(matmul.inputs[0], "Transpose")
        if matmul and transpose and producer(transpose.inputs[0], "LayerNormalization"):
            order = list(transpose.attributes.get_ints("perm", [1, 0]))
            if order[-1] != len(order) - 1 or [len(weight_shape(ctx, v)) for v in (matmul.inputs[1], bias)] != [2, 1]:
                raise NotHereError
            return ctx.Transpose(ctx.Add(ctx.MatMul(transpose.inputs[0], matmul.inputs[1]), bias), perm=order)
    return None


@rewrite("Transpose", name="needless_transposes")
def needless_transposes(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Removes a pair of transposes that move channels to the front, and back again after the pixels are flattened."""
    reshape = private_producer(ctx.operand(0), "Reshape")
    first = reshape and private_producer(reshape.inputs[0], "Transpose")
    if first is None or list(ctx.attribute("perm", ())) != [0, 2, 1] or first.inputs[0] is None:
        return None
    if list(first.attributes.get_ints("perm", [])) != [0, 3, 1, 2]:
        return None
    batch, height, width, channels = usual_shape(ctx, first.inputs[0])
    if usual_shape(ctx, ctx.operand(0)) != (batch, channels, height * width):
        return None
    sizes = [length(ctx, first.inputs[0], axis) for axis in range(4)]
    pixels = height * width if static_shape(first.inputs[0]) else ctx.Mul(*map(ctx.vector, sizes[1:3]))
    return ctx.reshape(first.inputs[0], sizes[0], pixels, sizes[3])


def _before_idle_reshape(ctx: RewriteContext, value: ir.Value | None) -> ir.Value | None:
    """Looks through a Reshape that changes nothing. With dynamic sizes, onnxsim cannot remove one."""
    reshape = private_producer(value, "Reshape")
    source = reshape.inputs[0] if reshape else None
    return source if source and value and ctx.seen_shapes(source) == ctx.seen_shapes(value) != [] else value


@rewrite("MatMul", name="row_factor_after_product")
def row_factor_after_matmul(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Moves masked attention's scaling of whole rows after the output projection, where it needs no kernel."""
    reshape = private_producer(ctx.operand(0), "Reshape")
    transpose = reshape and private_producer(reshape.inputs[0], "Transpose")
    scaling = transpose and private_producer(_before_idle_reshape(ctx, transpose.inputs[0]), "Mul")
    if not (reshape and transpose and scaling) or list(transpose.attributes.get_ints("perm", [])) != [0, 2, 1, 3]:
        return None
    heads, factor = scaling.inputs
    if heads is None or factor is None or not producer(heads, "MatMul") or not producer(factor, "Cast"):
        return None
    weights, seen, scale = weight_shape(ctx, ctx.operand(1)), usual_shape(ctx, heads), usual_shape(ctx, factor)
    if len(weights) != 2 or len(scale) != 4 or (scale[1], scale[3]) != (1, 1) or seen[1] < 2:
        return None
    if usual_shape(ctx, ctx.operand(0)) != (seen[0], seen[2], weights[0]):
        return None
    rows = ctx.Reshape(ctx.Transpose(heads, perm=[0, 2, 1, 3]), [0, 0, weights[0]])
    return ctx.Mul(ctx.MatMul(rows, ctx.operand(1)), ctx.Squeeze(factor, axes=[1]))
