"""ONNX Runtime's fused normalizations."""

from __future__ import annotations

import functools

import onnx_ir as ir

from ..ops import FLOAT, INT32
from .form import Expanding, Expansion, Results

_FUSED_EPSILON = 1e-12


def _normalized(
    ops: Expanding, x: ir.Value, scale: ir.Value, shift: ir.Value | None, epsilon: float, centred: bool = True
) -> ir.Value:
    axis, epsilon = ops.attribute("axis", -1), ops.attribute("epsilon", epsilon)
    if centred and ops.opset >= 17:
        return ops.LayerNormalization(x, scale, shift, axis=axis, epsilon=epsilon)
    axes, wide = list(range(axis, 0 if axis < 0 else ops.rank(x))), ops.cast(x, FLOAT)
    wide = ops.Sub(wide, ops.ReduceMean(wide, axes=axes)) if centred else wide
    deviation = ops.Sqrt(ops.Add(ops.ReduceMean(ops.Mul(wide, wide), axes=axes), epsilon))
    return ops.plus(ops.Mul(ops.cast(ops.Div(wide, deviation), scale.dtype), scale), shift)


def layer_norm(ops: Expanding) -> Results:
    x, scale, shift = ops.operands(3)
    return _normalized(ops, x, scale, shift, 1e-5)


def rms_norm(ops: Expanding) -> Results:
    x, scale = ops.operands(2)
    return _normalized(ops, x, scale, None, 1e-5, centred=False)


def _skip_norm(ops: Expanding, centred: bool) -> Results:
    x, skip, scale, *rest = ops.operands(5 if centred else 4)
    total = ops.plus(x, skip, rest[-1])
    return [_normalized(ops, total, scale, rest[0] if centred else None, _FUSED_EPSILON, centred), None, None, total]


def _embed_norm(ops: Expanding) -> Results:
    ids, segment_ids, words, positions, segments, scale, shift, mask, position_ids = ops.operands(9)
    total = ops.plus(
        ops.Gather(words, ids),
        ops.Gather(positions, ops.count(ops.size(ids, 1)) if position_ids is None else position_ids),
        None if segment_ids is None else ops.Gather(segments, segment_ids),
    )
    if mask is None:
        lengths = ops.full(ops.size(ids, 0), 0, INT32)
    else:
        lengths = ops.ReduceSum(ops.cast(ops.Equal(mask, 1), INT32), axes=[1], keepdims=0)
    return [_normalized(ops, total, scale, shift, _FUSED_EPSILON), lengths, total]


EXPANSIONS: dict[str, Expansion] = {
    "EmbedLayerNormalization": _embed_norm,
    "SkipLayerNormalization": functools.partial(_skip_norm, centred=True),
    "SkipSimplifiedLayerNormalization": functools.partial(_skip_norm, centred=False),
}
