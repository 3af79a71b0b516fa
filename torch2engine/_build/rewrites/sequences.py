"""Sequences of tensors, which TensorRT does not have. Each use is traced back to the tensors that went in."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import producer
from ..._core.graph.graph import remove_unused
from ..._core.graph.ops import INT64
from .form import NotHereError, Replacement, RewriteContext, rewrite


def _items(sequence: ir.Value | None, ctx: RewriteContext) -> list[ir.Value]:
    """The tensors of a sequence that is put together one by one."""
    node = producer(sequence, "SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "Identity")
    if node is None:
        raise NotHereError
    if node.op_type in ("SequenceEmpty", "SequenceConstruct"):
        return list(filter(None, node.inputs))
    items = _items(node.inputs[0], ctx)
    first, second = (*node.inputs[1:], None, None)[:2]
    if node.op_type == "SequenceInsert" and first is not None:
        items.insert(len(items) if second is None else ctx.known(second).item(), first)
    elif node.op_type == "SequenceErase":
        items.pop(-1 if first is None else ctx.known(first).item())
    return items


def _split_points(split: ir.Node, ctx: RewriteContext) -> tuple[ir.Value, ir.Value]:
    """Where each part of a SplitToSequence starts and ends."""
    data, sizes = (*split.inputs, None)[:2]
    assert data is not None
    if sizes is not None and ctx.rank(sizes):
        ends = ctx.CumSum(ctx.cast(sizes, INT64), 0)
        return ctx.Sub(ends, ctx.cast(sizes, INT64)), ends
    each = ctx.constant(1) if sizes is None else ctx.cast(sizes, INT64)
    starts = ctx.Range(0, ctx.scalar(ctx.size(data, split.attributes.get_int("axis", 0))), each)
    return starts, ctx.Add(starts, each)


@rewrite("SequenceAt", name="sequence_item")
def sequence_item(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """The tensor that was put there, or that slice of the tensor that was split."""
    sequence, position = ctx.operand(0), ctx.operand(1)
    split = producer(sequence, "SplitToSequence")
    if split is None:
        return _items(sequence, ctx)[ctx.known(position).item()]
    data, axis = split.inputs[0], split.attributes.get_int("axis", 0)
    assert data is not None
    if (*split.inputs, None)[1] is None:
        keep = split.attributes.get_int("keepdims", 1)
        return ctx.Gather(data, ctx.Reshape(position, [1]) if keep else ctx.scalar(position), axis=axis)
    return ctx.cut(
        data, axis, *(ctx.Gather(points, ctx.Reshape(position, [1])) for points in _split_points(split, ctx))
    )


@rewrite("SequenceLength", name="sequence_length")
def sequence_length(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """The number of tensors that were put there, or of parts."""
    split = producer(ctx.operand(0), "SplitToSequence")
    return ctx.Size(_split_points(split, ctx)[0]) if split else ctx.constant(len(_items(ctx.operand(0), ctx)))


@rewrite("ConcatFromSequence", name="joined_sequence")
def joined_sequence(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A Concat of the tensors that were put there. What a loop appends becomes its scan output."""
    axis, stacks = ctx.attribute("axis"), ctx.attribute("new_axis", 0)
    sequence = ctx.operand(0)
    loop = producer(sequence, "Loop")
    items = _items(sequence if loop is None else loop.inputs[2 + sequence.index()], ctx)
    parts = [ctx.Unsqueeze(item, axes=[axis]) if stacks else item for item in items]
    if loop is not None:
        rank = ctx.rank(node.outputs[0]) + (not stacks)
        scan, axis = _as_scan(loop, sequence, ctx), axis % (rank - (not stacks))
        moved = ctx.Transpose(scan, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank)])
        if not stacks:
            shape = ctx.Shape(moved)
            merged = ctx.Mul(ctx.size(moved, axis), ctx.size(moved, axis + 1))
            moved = ctx.reshape(moved, ctx.cut(shape, 0, 0, axis), merged, ctx.cut(shape, 0, axis + 2))
        parts.append(moved)
    return ctx.Concat(*parts, axis=axis)


def _as_scan(loop: ir.Node, sequence: ir.Value, ctx: RewriteContext) -> ir.Value:
    """Replaces the loop by one that gives, in place of the sequence, a stack of what each step appended."""
    body, index = loop.attributes["body"].as_graph(), sequence.index()
    assert index is not None and loop.graph is not None
    carried, append = body.inputs[2 + index], producer(body.outputs[1 + index], "SequenceInsert")
    only_appends = append is not None and append.inputs[0] is carried and (*append.inputs, None)[2] is None
    if append is None or not only_appends or len(carried.uses()) > 1 or len(sequence.uses()) > 1:
        raise NotHereError
    inner = ctx.nested()
    item = inner.Identity(append.inputs[1])
    body.extend(inner.nodes)
    body.outputs[:] = [*body.outputs[: 1 + index], *body.outputs[2 + index :], item]
    remove_unused(body)
    body.inputs.remove(carried)
    others = [value for value in loop.outputs if value is not sequence]
    outer = ctx.nested()
    inputs = [*loop.inputs[: 2 + index], *loop.inputs[3 + index :]]
    del loop.attributes["body"]
    outputs = outer.Loop(*inputs, body=body, results=[*(value.dtype for value in others), item.dtype])
    *heirs, scan = outputs if isinstance(outputs, list) else [outputs]
    loop.graph.insert_before(loop, outer.nodes)
    for old, heir in zip(others, heirs, strict=True):
        heir.name, old.name, heir.shape = old.name, heir.name, old.shape
        old.replace_all_uses_with(heir, replace_graph_outputs=True)
    return scan
