"""Sequences of tensors, which TensorRT does not have. Each use is traced back to the tensors that went in."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import producer
from ..._core.graph.graph import remove_unused
from ..._core.graph.ops import INT64
from .form import NotHereError, Replacement, Site, rewrite


def _items(sequence: ir.Value | None, site: Site) -> list[ir.Value]:
    """The tensors of a sequence that is put together one by one."""
    node = producer(sequence, "SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "Identity")
    if node is None:
        raise NotHereError
    if node.op_type in ("SequenceEmpty", "SequenceConstruct"):
        return list(filter(None, node.inputs))
    items = _items(node.inputs[0], site)
    first, second = (*node.inputs[1:], None, None)[:2]
    if node.op_type == "SequenceInsert" and first is not None:
        items.insert(len(items) if second is None else site.known(second).item(), first)
    elif node.op_type == "SequenceErase":
        items.pop(-1 if first is None else site.known(first).item())
    return items


def _split_points(split: ir.Node, site: Site) -> tuple[ir.Value, ir.Value]:
    """Where each part of a SplitToSequence starts and ends."""
    data, sizes = (*split.inputs, None)[:2]
    assert data is not None
    if sizes is not None and site.rank(sizes):
        ends = site.CumSum(site.cast(sizes, INT64), 0)
        return site.Sub(ends, site.cast(sizes, INT64)), ends
    each = site.constant(1) if sizes is None else site.cast(sizes, INT64)
    starts = site.Range(0, site.scalar(site.size(data, split.attributes.get_int("axis", 0))), each)
    return starts, site.Add(starts, each)


@rewrite("SequenceAt")
def sequence_item(node: ir.Node, site: Site) -> Replacement:
    """The tensor that was put there, or that slice of the tensor that was split."""
    sequence, position = site.operand(0), site.operand(1)
    split = producer(sequence, "SplitToSequence")
    if split is None:
        return _items(sequence, site)[site.known(position).item()]
    data, axis = split.inputs[0], split.attributes.get_int("axis", 0)
    assert data is not None
    if (*split.inputs, None)[1] is None:
        keep = split.attributes.get_int("keepdims", 1)
        return site.Gather(data, site.Reshape(position, [1]) if keep else site.scalar(position), axis=axis)
    return site.cut(
        data, axis, *(site.Gather(points, site.Reshape(position, [1])) for points in _split_points(split, site))
    )


@rewrite("SequenceLength")
def sequence_length(node: ir.Node, site: Site) -> Replacement:
    """The number of tensors that were put there, or of parts."""
    split = producer(site.operand(0), "SplitToSequence")
    return site.Size(_split_points(split, site)[0]) if split else site.constant(len(_items(site.operand(0), site)))


@rewrite("ConcatFromSequence")
def joined_sequence(node: ir.Node, site: Site) -> Replacement:
    """A Concat of the tensors that were put there. What a loop appends becomes its scan output."""
    axis, stacks = site.attribute("axis"), site.attribute("new_axis", 0)
    sequence = site.operand(0)
    loop = producer(sequence, "Loop")
    items = _items(sequence if loop is None else loop.inputs[2 + sequence.index()], site)
    parts = [site.Unsqueeze(item, axes=[axis]) if stacks else item for item in items]
    if loop is not None:
        rank = site.rank(node.outputs[0]) + (not stacks)
        scan, axis = _as_scan(loop, sequence, site), axis % (rank - (not stacks))
        moved = site.Transpose(scan, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank)])
        if not stacks:
            shape = site.Shape(moved)
            merged = site.Mul(site.size(moved, axis), site.size(moved, axis + 1))
            moved = site.reshape(moved, site.cut(shape, 0, 0, axis), merged, site.cut(shape, 0, axis + 2))
        parts.append(moved)
    return site.Concat(*parts, axis=axis)


def _as_scan(loop: ir.Node, sequence: ir.Value, site: Site) -> ir.Value:
    """Replaces the loop by one that gives, in place of the sequence, a stack of what each step appended."""
    body, index = loop.attributes["body"].as_graph(), sequence.index()
    assert index is not None and loop.graph is not None
    carried, append = body.inputs[2 + index], producer(body.outputs[1 + index], "SequenceInsert")
    only_appends = append is not None and append.inputs[0] is carried and (*append.inputs, None)[2] is None
    if append is None or not only_appends or len(carried.uses()) > 1 or len(sequence.uses()) > 1:
        raise NotHereError
    inner = site.nested()
    item = inner.Identity(append.inputs[1])
    body.extend(inner.nodes)
    body.outputs[:] = [*body.outputs[: 1 + index], *body.outputs[2 + index :], item]
    remove_unused(body)
    body.inputs.remove(carried)
    others = [value for value in loop.outputs if value is not sequence]
    outer = site.nested()
    inputs = [*loop.inputs[: 2 + index], *loop.inputs[3 + index :]]
    del loop.attributes["body"]
    outputs = outer.Loop(*inputs, body=body, results=[*(value.dtype for value in others), item.dtype])
    *heirs, scan = outputs if isinstance(outputs, list) else [outputs]
    loop.graph.insert_before(loop, outer.nodes)
    for old, heir in zip(others, heirs, strict=True):
        heir.name, old.name, heir.shape = old.name, heir.name, old.shape
        old.replace_all_uses_with(heir, replace_graph_outputs=True)
    return scan
