"""ONNX Runtime's fused attention. Heads are laid out as batch, head, token, feature."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from ..ops import INT64
from .form import Expanding, Expansion, Results
from .quantized import scaled_product


def _heads(ops: Expanding, tokens: ir.Value) -> ir.Value:
    return ops.Transpose(ops.Reshape(tokens, [0, 0, ops.attribute("num_heads"), -1]), perm=[0, 2, 1, 3])


def _joined(ops: Expanding, heads: ir.Value) -> ir.Value:
    return ops.Reshape(ops.Transpose(heads, perm=[0, 2, 1, 3]), [0, 0, -1])


def _visible(ops: Expanding, mask: ir.Value, keys: ir.Value) -> ir.Value:
    """A mask of one axis has each row's end, and after those may have each row's start."""
    rank = ops.rank(mask)
    ops.require(rank <= 3, "a mask of four axes")
    if rank > 1:
        return ops.Unsqueeze(ops.Greater(mask, 0), axes=[1, 2] if rank == 2 else [1])
    batch, places = ops.size(keys, 0), ops.count(ops.size(keys, 2))
    bounds = ops.Concat(ops.cast(mask, INT64), ops.full(batch, 0, INT64), axis=0)
    ends, starts = (ops.along(ops.Gather(bounds, ops.Add(ops.count(batch), first)), 0, 4) for first in (0, batch))
    return ops.And(ops.Less(places, ends), ops.Not(ops.Less(places, starts)))


def _attend(
    ops: Expanding, queries: ir.Value, keys: ir.Value, values: ir.Value, mask: ir.Value | None, bias: ir.Value | None
) -> ir.Value:
    scale = ops.attribute("scale") or ops.Reciprocal(ops.Sqrt(ops.cast(ops.size(queries, 3), queries.dtype)))
    scores = ops.plus(ops.MatMul(ops.Mul(queries, scale), ops.Transpose(keys, perm=[0, 1, 3, 2])), bias)
    if mask is not None:
        assert scores.dtype is not None
        penalty = ops.constant(max(ops.attribute("mask_filter_value", -1e4), scores.dtype.min), scores.dtype)
        scores = ops.Add(scores, ops.Where(_visible(ops, mask, keys), 0, penalty))
    if ops.attribute("unidirectional"):
        asked, held = ops.size(queries, 2), ops.size(keys, 2)
        last = ops.along(ops.Add(ops.count(asked), ops.Sub(held, asked)), 0, 2)
        scores = ops.Where(ops.Greater(ops.count(held), last), -math.inf, scores)
    return _joined(ops, ops.MatMul(ops.Softmax(scores, axis=3), values))


def _attention(ops: Expanding) -> Results:
    x, weights, bias, mask, past, score_bias = ops.operands(6)
    return _of_packed(ops, ops.plus(ops.MatMul(x, weights), bias), weights, mask, past, score_bias)


def _quantized_attention(ops: Expanding) -> Results:
    x, weights, bias, scale, weight_scale, mask, zero_point, weight_zero_point, past = ops.operands(9)
    packed = scaled_product(ops, [x, weights, scale, weight_scale, zero_point, weight_zero_point, bias])
    return _of_packed(ops, packed, weights, mask, past, None)


def _of_packed(ops: Expanding, packed: ir.Value, weights: Any, mask: Any, past: Any, score_bias: Any) -> Results:
    """`packed` has the queries, keys and values side by side."""
    ops.without("do_rotary", "past_present_share_buffer")
    ops.require(weights.shape is not None and weights.shape.is_static(), "weights of unknown shape")
    widths = ops.attribute("qkv_hidden_sizes", [weights.shape[1] // 3] * 3)
    queries, keys, values = (_heads(ops, ops.cut(packed, 2, sum(widths[:i]), sum(widths[: i + 1]))) for i in range(3))
    if past is not None:
        keys, values = (ops.Concat(ops.Gather(past, i), new, axis=2) for i, new in enumerate((keys, values)))
    present = ops.Concat(*(ops.Unsqueeze(each, axes=[0]) for each in (keys, values)), axis=0)
    return [_attend(ops, queries, keys, values, mask, score_bias), present]


def _multi_head_attention(ops: Expanding) -> Results:
    *projected, bias, mask, score_bias, past_keys, past_values = ops.operands(8)
    ops.require(all(each is not None for each in projected), "packed queries, keys and values")
    heads, start = [], ops.constant([0])
    for each in projected:
        if ops.rank(each) == 4:  # Keys and values from an earlier call, which have their bias.
            heads.append(each)
            continue
        end = ops.Add(start, ops.length(each, 2))
        heads.append(_heads(ops, each if bias is None else ops.Add(each, ops.cut(bias, 0, start, end))))
        start = end
    queries, keys, values = heads
    if past_keys is not None:
        keys, values = ops.Concat(past_keys, keys, axis=2), ops.Concat(past_values, values, axis=2)
    return [_attend(ops, queries, keys, values, mask, score_bias), keys, values]


def _rotary_embedding(ops: Expanding) -> Results:
    x, positions, cosines, sines = ops.operands(4)
    ops.without("is_packed_batching")
    half, is_joined = ops.length(cosines, 1), ops.rank(x) == 3
    width = ops.Mul(half, 2)
    if is_joined and ops.attribute("num_heads"):
        x = _heads(ops, x)
    elif is_joined:
        x = ops.Transpose(ops.Reshape(x, ops.vector(0, 0, -1, width)), perm=[0, 2, 1, 3])
    if ops.rank(positions) == 1:  # The first token's position.
        positions = ops.Unsqueeze(ops.Add(ops.count(ops.size(x, 2)), positions), axes=[0])
    cos, sin = (ops.Unsqueeze(ops.Gather(table, positions), axes=[1]) for table in (cosines, sines))
    if ops.attribute("interleaved"):
        a, b = (ops.Slice(x, [first], width, [3], [2]) for first in (0, 1))
    else:
        a, b = ops.cut(x, 3, 0, half), ops.cut(x, 3, half, width)
    turned = [ops.Sub(ops.Mul(a, cos), ops.Mul(b, sin)), ops.Add(ops.Mul(b, cos), ops.Mul(a, sin))]
    if ops.attribute("interleaved"):
        turned = [ops.Reshape(ops.Concat(*(ops.Unsqueeze(each, axes=[4]) for each in turned), axis=4), [0, 0, 0, -1])]
    result = ops.Concat(*turned, *([ops.cut(x, 3, width)] if ops.attribute("rotary_embedding_dim") else []), axis=3)
    return _joined(ops, result) if is_joined else result


EXPANSIONS: dict[str, Expansion] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "QAttention": _quantized_attention,
    "RotaryEmbedding": _rotary_embedding,
}
