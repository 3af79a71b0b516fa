"""Applying rewrites until none matches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from ..._core.graph.analysis import dependences, typed
from ..._core.graph.graph import Graph, RewriteSite, discard
from ..._core.graph.normalize import at_opset, forget_shapes
from ..._core.graph.operators import COMPUTE_OPS
from ..._core.graph.ops import OpsetTooOldError, fresh_names
from ..._core.graph.origin import Origin
from ...errors import BuildError, Error, brief
from ..precision.operators import EXACT_OPERANDS
from .form import ANY_OPERATOR, NotHereError, Rewrite, RewriteContext, Rewriting, ShapeInfo

_WORKING_OPSET = 20
_MOST_PASSES = 12


def apply_rewrites(graph: Graph, rewrites: Sequence[Rewrite], rewriting: Rewriting) -> Graph:
    """Passes over the graph repeatedly, because a rewrite may use operators that other rewrites replace."""
    wanted = {operator for each in rewrites for operator in each.operators}
    for _ in range(_MOST_PASSES):
        rewriting.shapes.follow(graph)
        rewriting.largest.follow(graph)
        if ANY_OPERATOR not in wanted and not wanted & graph.operators:
            return graph
        try:
            changed = _one_pass(graph, rewrites, rewriting)
        except OpsetTooOldError as lack:
            if rewriting.keep_opset or graph.opset >= _WORKING_OPSET:
                raise BuildError(
                    f"To suit TensorRT the graph needs a form of {lack.operator} that opset {graph.opset} lacks. "
                    f"Leave opset out, or choose {_WORKING_OPSET}."
                ) from None
            changed = at_opset(graph, _WORKING_OPSET)
        if changed is None:
            return graph
        graph = changed
    raise BuildError(
        f"The rewrites {list(graph.rewrites)} keep changing the graph. One must match its own result. Make it "
        "return None for a node that it has written."
    )


def _one_pass(graph: Graph, rewrites: Sequence[Rewrite], rewriting: Rewriting) -> Graph | None:
    model = typed(graph)
    info = ShapeInfo(graph, rewriting, {v.name: found for v, found in dependences(model.graph, graph.weights).items()})
    names = fresh_names(model)
    counts: Counter[str] = Counter()
    sites = dict.fromkeys(graph.sites)
    for node in list(model.graph.all_nodes()):
        result = next((value.name for value in node.outputs if value.name), "")  # A rewrite gives the name away.
        for candidate in rewrites:
            if {node.op_type, ANY_OPERATOR} & set(candidate.operators) and _try(candidate, node, model, info, names):
                counts[candidate.name] += 1
                origin = node.doc_string if Origin.parse(node.doc_string) != Origin() else None
                sites[RewriteSite(candidate.name, node.op_type, origin or "", "" if origin else result)] = None
                break
    if not counts:
        return None
    model.graph.outputs.extend(value for _, value in info.checks)
    forget_shapes(model)
    engine_spec = replace(graph.engine_spec, checks=(*graph.engine_spec.checks, *(guard for guard, _ in info.checks)))
    return graph.edited(
        model, engine_spec=engine_spec, rewrites=dict(Counter(graph.rewrites) + counts), sites=tuple(sites)
    )


def _try(candidate: Rewrite, node: ir.Node, model: ir.Model, info: ShapeInfo, names: Iterator[str]) -> bool:
    owner = node.graph
    discarded = owner is None or (node.inputs and not any(node.inputs))
    if discarded or owner is None or not any(value.uses() or value.is_graph_output() for value in node.outputs):
        return False
    ctx = RewriteContext(node, info, names, model.graph)
    try:
        result = candidate.apply(node, ctx)
    except NotHereError:
        return False
    except (OpsetTooOldError, Error):
        raise
    except Exception as error:
        raise BuildError(f"The rewrite {candidate.name} failed on node {node.name!r}: {brief(error)}") from error
    if result is None:
        return False
    lineage = info.rewriting.lineage
    replaced = frozenset().union(*(lineage.get(name, {name}) for name in _replaced_values(node, ctx.nodes)))
    heirs = {value.name for value in node.outputs}
    for old, new in zip(node.outputs, [result] if isinstance(result, ir.Value) else result, strict=False):
        if new is not None:
            # The new value takes over the old one's name, by which steps are compared and outputs are bound.
            fresh = new.producer() in ctx.nodes and not new.is_graph_output() and str(new.name).startswith("t2e.")
            heir = new if fresh and not any(new is flag for _, flag in ctx.checks) else ctx.Identity(new)
            heir.name, old.name = old.name, next(names)
            heir.shape, heir.type = old.shape, old.type or heir.type
            old.replace_all_uses_with(heir, replace_graph_outputs=True)
    for new_node in ctx.nodes:
        for value in new_node.outputs:
            if value.name not in heirs or new_node.op_type in COMPUTE_OPS:
                lineage[str(value.name)] = replaced
    owner.insert_before(node, ctx.nodes)
    discard(node)
    info.checks.extend(ctx.checks)
    return True


def _replaced_values(node: ir.Node, new_nodes: Sequence[ir.Node]) -> list[str]:
    """The node's results, and the float values before it that nothing needs once it is gone.

    Positions, such as a RoiAlign's boxes, are left out, because they say nothing of the results' size.
    """
    gone, pending = {node}, [node]
    while pending:
        reader = pending.pop()
        for value in (v for i, v in enumerate(reader.inputs) if i not in EXACT_OPERANDS.get(reader.op_type, ())):
            source = value.producer() if value and value.dtype and value.dtype.is_floating_point() else None
            if value is None or source is None or source in gone or source in new_nodes or value.is_graph_output():
                continue
            if all(user in gone or user.op_type == "Shape" for user in value.consumers()):
                gone.add(source)
                pending.append(source)
    return [str(value.name) for each in gone if each.op_type != "Constant" for value in each.outputs]
