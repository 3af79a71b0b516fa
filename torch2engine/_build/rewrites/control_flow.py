"""If and Loop."""

from __future__ import annotations

import onnx_ir as ir

from ..._core.graph.analysis import ancestors, constant, producer, static_shape
from ..._core.graph.graph import bodies
from ..._core.graph.operators import COMPUTE_OPS
from ..._core.graph.ops import BOOL, INT64, SETTLED
from .form import Replacement, RewriteContext, rewrite


def _inline(branch: ir.Graph, ctx: RewriteContext) -> list[ir.Value]:
    """Moves a branch's nodes into the surrounding graph."""
    results = list(branch.outputs)
    branch.outputs.clear()
    for value in list(branch.initializers.values()):
        copy = ctx.Constant(value=value.const_value)
        value.replace_all_uses_with(copy)
        results = [copy if result is value else result for result in results]
    nodes = list(branch)
    branch.remove(nodes)
    ctx.adopt(nodes)
    return [ctx.Identity(result) for result in results]


def _ranks_differ(yes: ir.Graph, no: ir.Graph) -> bool:
    for a, b in zip(yes.outputs, no.outputs, strict=True):
        if a.shape is not None and b.shape is not None and len(a.shape) != len(b.shape):
            return True
        if producer(a, "Squeeze") and producer(b, "Identity") and len(no) == 1:
            return True
    return False


@rewrite("If", name="if_of_two_ranks")
def if_of_two_ranks(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Keeps the example's branch of a conditional squeeze, under a guard. TensorRT needs one rank for each tensor."""
    yes, no, condition = ctx.attribute("then_branch"), ctx.attribute("else_branch"), ctx.operand(0)
    fixed = constant(condition)
    if fixed is not None:
        return _inline(yes if fixed.item() else no, ctx)
    if not _ranks_differ(yes, no):
        return None
    taken = ctx.seen_value(condition).item()
    squeezes = any(producer(value, "Squeeze") for value in yes.outputs)
    outcome = ("an axis of size 1" if taken else "an axis whose size is not 1") if squeezes else f"a {taken} condition"
    message = f"gives results of different rank, and an engine can hold only one: the example's, with {outcome}"
    ctx.check(condition if taken else ctx.Not(condition), "branch", message)
    return _inline(yes if taken else no, ctx)


def layers_in_branches(node: ir.Node) -> list[ir.Node]:
    """The matmuls and convolutions inside an If."""
    inner = (each for body in bodies(node) for each in body.all_nodes())
    return [each for each in inner if each.op_type in COMPUTE_OPS] if node.op_type == "If" else []


@rewrite("If", name="both_branches")
def both_branches(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Computes both branches, and picks one's results. TensorRT-RTX can lack a kernel for a matmul inside a branch."""
    branches = [ctx.attribute(name) for name in ("then_branch", "else_branch")]
    if not (layers_in_branches(node) and ctx.can_check) or _ranks_differ(*branches):
        return None
    pairs = list(zip(*(_inline(branch, ctx) for branch in branches), strict=True))
    for yes, no in pairs:  # Where would broadcast them.
        differs = ctx.Not(ctx.Equal(*(ctx.vector(1, ctx.Shape(each)) for each in (yes, no))))
        ctx.check(ctx.Not(ctx.any(differs)), "bound", "has branches that give different shapes")
    return [ctx.Where(ctx.scalar(ctx.operand(0)), yes, no) for yes, no in pairs]


@rewrite("If", name="branches_of_varying_size")
def branches_of_varying_size(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Computes both branches if a matmul in one varies in size. TensorRT-RTX can run it at an earlier call's size."""
    varies = any(static_shape(layer.outputs[0]) is None for layer in layers_in_branches(node))
    return both_branches.apply(node, ctx) if varies else None


@rewrite("Squeeze", name="squeeze_without_axes")
def squeeze_without_axes(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Takes the axes from the example, under a guard. TensorRT cannot tell which dynamic axes have size 1."""
    data = ctx.operand(0)
    if ctx.operand(1) is not None or ctx.attribute("axes") or (data.shape is not None and data.shape.is_static()):
        return None
    seen = ctx.seen_shapes(data)
    if not seen:
        return None
    ones = [all(shape[axis] == 1 for shape in seen) for axis in range(len(seen[0]))]
    axes = [axis for axis, one in enumerate(ones) if one]
    changed = ctx.any(ctx.Xor(ctx.Equal(ctx.Shape(data), 1), ones))
    ctx.check(ctx.Not(changed), "branch", f"drops every axis of size 1, and was converted for those being {axes}")
    return ctx.Squeeze(data, axes=axes) if axes else data


def _always_true(value: ir.Value | None, carried: ir.Value | None = None) -> bool:
    while copy := producer(value, "Identity", "Cast"):
        value = copy.inputs[0]
    fixed = constant(value)
    return value is None or value is carried or (fixed is not None and bool(fixed.all()))


@rewrite("Loop", name="bounded_loop")
def bounded_loop(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Counts a loop's steps and slices its scan outputs, which TensorRT makes as long as the trip count."""
    trips, start, *state = node.inputs
    body: ir.Graph = ctx.attribute("body")
    counted = trips is not None and _always_true(start) and _always_true(body.outputs[0], body.inputs[1])
    if counted or SETTLED in node.metadata_props or (start is None and trips is not None):
        return None
    limit = ctx.limits.max_loop_steps
    fixed = constant(trips)
    bound = ctx.constant(limit if fixed is None else min(limit, fixed.item()))
    if trips is not None and fixed is None:
        bound = ctx.Min(ctx.scalar(trips), bound)
    if not ctx.can_check:
        return None

    steps, going = ctx.value(INT64, ()), ctx.value(BOOL, ())
    inner = ctx.nested()
    results = [inner.Add(steps, 1), inner.scalar(body.outputs[0])]
    body.extend(inner.nodes)
    body.inputs.extend([steps, going])
    body.outputs[:] = [*body.outputs[: 1 + len(state)], *results, *body.outputs[1 + len(state) :]]
    del node.attributes["body"]
    kinds = [value.dtype for value in node.outputs]
    first = ctx.constant(True) if start is None else start
    outputs = ctx.Loop(
        bound,
        first,
        *state,
        0,
        ctx.scalar(first),
        body=body,
        results=[*kinds[: len(state)], INT64, BOOL, *kinds[len(state) :]],
    )
    ctx.nodes[-1].metadata_props[SETTLED] = "yes"
    taken, unfinished, *scans = outputs[len(state) :]
    if fixed is None or fixed.item() > limit:
        cut_short = unfinished if trips is None else ctx.And(unfinished, ctx.Less(taken, ctx.scalar(trips)))
        message = f"had not stopped after max_loop_steps={limit} steps. Convert with a larger max_loop_steps"
        ctx.check(ctx.Not(cut_short), "bound", message)
    return [*outputs[: len(state)], *(ctx.cut(scan, 0, 0, ctx.Reshape(taken, [1])) for scan in scans)]


def is_behind_control_flow(value: ir.Value) -> bool:
    """Whether it comes from a recurrent layer, a loop or a branch. TensorRT-RTX builds fewer layers there."""
    return any(node.op_type in ("LSTM", "GRU", "RNN", "Loop", "Scan", "If") for node in ancestors([value]))
