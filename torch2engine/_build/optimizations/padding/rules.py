"""Which rule serves which operator."""

from __future__ import annotations

import contextlib

import onnx_ir as ir

from ...rewrites.form import ANY_OPERATOR, Apply, NotHereError, Replacement, RewriteContext, rewrite
from . import across_rows, row_wise, shaping, sizes, sources
from .buffers import rows_of

_RULES: dict[str, list[Apply]] = {
    "NonZero": [sources.nonzero],
    "NonMaxSuppression": [sources.suppression],
    "Shape": [sizes.shape_with_count],
    "Gather": [sizes.part_of_shape, across_rows.gather],
    "GatherND": [across_rows.gather_nd],
    "Slice": [sizes.part_of_shape, across_rows.cut],
    "Concat": [across_rows.join],
    "TopK": [across_rows.top_k],
    **{kind: [across_rows.reduce] for kind in ("ReduceSum", "ReduceMax", "ReduceMin")},
    "Reshape": [shaping.reshape],
    "ConstantOfShape": [shaping.fill],
    "Expand": [shaping.expand],
    "Range": [shaping.count_up],
}
_STARTS = ("NonZero", "NonMaxSuppression", "ConstantOfShape", "Expand", "Range")


@rewrite(ANY_OPERATOR, name="padded_rows")
def padded_rows(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Applies the node's padding rule. One pass covers the graph, as each slice is marked for its readers."""
    is_marked = any(value is not None and value.meta for value in node.inputs)
    if node.domain or not ctx.can_check or not (is_marked or node.op_type in _STARTS):
        return None
    takes_rows = node.op_type in row_wise.OPERATORS and any(map(rows_of, node.inputs))
    for rule in (*_RULES.get(node.op_type, ()), *([row_wise.row_wise] if takes_rows else ())):
        with contextlib.suppress(NotHereError):
            if (result := rule(node, ctx)) is not None:
                return result
    return None
