"""The feed-forward layers of transformers, and attention in a decoding step."""

from __future__ import annotations

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ..._core.arrays import Array
from ..._core.graph.analysis import constant, producer, static_shape
from ..._core.graph.ops import FLOAT
from ..rewrites.form import Replacement, RewriteContext, rewrite
from .matching import Linear, length, weight_shape

_FEW_ROWS = 256
_FEW_HEADS, _LARGEST_GROUP, _LARGEST_HEAD = 32, 8, 256
_MANY_ROWS = 2048
_PARTS = 4
_ARITHMETIC: dict[str, Callable[..., Array]] = {"Add": np.add, "Mul": np.multiply, "Pow": np.power, "Tanh": np.tanh}
_POINTS = np.linspace(-6, 6, 49)


def _is_stored_transposed(value: ir.Value | None) -> bool:
    """Whether its last two axes were swapped, before some steps that only select or repeat."""
    while node := producer(value, "Where", "Unsqueeze", "Expand", "Reshape"):
        value = node.inputs[2 if node.op_type == "Where" else 0]
    node = producer(value, "Transpose")
    return node is not None and list(node.attributes.get_ints("perm", ()))[-1:] == [2]


@rewrite("MatMul", name="one_query_as_sums")
def one_query_as_sums(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Attention from one query, as products and sums. The fused kernel uses one GPU core for each head.

    Query heads that share their keys come as rows of one head.
    """
    left, right = ctx.operand(0), ctx.operand(1)
    rows, matrix = static_shape(left), static_shape(right)
    if rows is None or matrix is None or len(rows) != 4 or len(matrix) != 4 or rows[:2] != matrix[:2]:
        return None
    is_small = math.prod(rows[:3]) <= _FEW_HEADS and rows[2] <= _LARGEST_GROUP and min(matrix[2:]) <= _LARGEST_HEAD
    if not is_small or left.dtype != ir.DataType.FLOAT16:
        return None
    if _is_stored_transposed(right):
        one, other, axis = ctx.Unsqueeze(left, axes=[3]), ctx.Transpose(right, perm=[0, 1, 3, 2]), 4
    else:
        one, other, axis = ctx.Unsqueeze(left, axes=[4]), right, 3
    terms = ctx.Mul(ctx.cast(one, FLOAT), ctx.cast(ctx.Unsqueeze(other, axes=[2]), FLOAT))
    return ctx.cast(ctx.ReduceSum(terms, axes=[axis], keepdims=0), left.dtype)


@rewrite("MatMul", "Gemm", name="split_depth")
def split_depth(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Splits a matmul of few rows along its long inner axis (split-K), so that it uses more of the GPU's cores."""
    linear, result = Linear.of(ctx, node.outputs[0]), static_shape(node.outputs[0])
    sizes = static_shape(linear.data)  # With many rows the parts are slower, so the number must be known.
    if sizes is None or result is None or not 16 <= (rows := math.prod(sizes[:-1])) <= _FEW_ROWS:
        return None
    depth, width = sizes[-1], result[-1]
    if depth < max(2048, 2 * width) or depth % (8 * _PARTS):
        return None
    left = ctx.Transpose(ctx.reshape(linear.data, rows, _PARTS, depth // _PARTS), perm=[1, 0, 2])
    partial = ctx.MatMul(left, ctx.reshape(linear.weight(ctx), _PARTS, depth // _PARTS, width))
    total = ctx.reshape(ctx.ReduceSum(partial, axes=[0], keepdims=0), *result)
    return ctx.Add(total, linear.bias) if linear.bias else total


@rewrite("Mul", name="tanh_gelu")
def tanh_gelu(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Finds GELU's tanh form where a model spells it out, in any order. As one operator it fuses into the matmul."""
    dtype = node.outputs[0].dtype
    if ctx.opset < 20 or dtype is None or not dtype.is_floating_point():
        return None
    tanh = _find_tanh(node.outputs[0])
    wanted = 0.5 * _POINTS * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3)))
    data = None if tanh is None else tanh.inputs[0]
    while data is not None:
        found = _evaluated(node.outputs[0], data)
        if found is not None and np.abs(found - wanted).max() < float(ml_dtypes.finfo(dtype.numpy()).eps):
            return ctx.Gelu(data, approximate="tanh")
        step = producer(data, *_ARITHMETIC)
        data = next((each for each in (step.inputs if step else ()) if constant(each) is None), None)
    return None


def _find_tanh(value: ir.Value | None, steps: int = 3) -> ir.Node | None:
    node = producer(value, "Tanh", "Add", "Mul")
    if node is None or node.op_type == "Tanh":
        return node
    return next(filter(None, (_find_tanh(each, steps - 1) for each in node.inputs)), None) if steps else None


def _evaluated(value: ir.Value | None, data: ir.Value, steps: int = 9) -> Array | None:
    """The value where `data` is `_POINTS`, if it follows from that and from single numbers."""
    if value is data:
        return _POINTS
    if (array := constant(value)) is not None:
        return array.astype(np.float64) if array.ndim == 0 else None
    if (node := producer(value, *_ARITHMETIC)) is None or not steps:
        return None
    given = [_evaluated(each, data, steps - 1) for each in node.inputs]
    with np.errstate(all="ignore"):
        return None if any(each is None for each in given) else _ARITHMETIC[node.op_type](*given)


@rewrite("Gelu", name="gelu_apart")
def gelu_apart(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Puts a reshape between a large matmul and GELU. Fused into the matmul, the error function halves its speed.

    The fused kernel is also compiled anew for each size, so a matmul of varying length gets the reshape too.
    """
    data = ctx.operand(0)
    addition = producer(data, "Add")
    matmul = addition and next(filter(None, (producer(value, "MatMul") for value in addition.inputs)), None)
    if matmul is None or ctx.attribute("approximate", "none") != "none" or ctx.rank(data) != 3:
        return None
    width, sizes = weight_shape(ctx, matmul.inputs[1])[-1], static_shape(data)
    varies = (
        ctx.static_size(data, 1) is None and len({s[1] for s in ctx.seen_shapes(data) + ctx.largest_shapes(data)}) > 1
    )
    if (
        (width < 1024 and not varies)
        or width % (8 * _PARTS)
        or (sizes is not None and sizes[0] * sizes[1] < _MANY_ROWS)
    ):
        return None
    batch, rows = (length(ctx, data, axis) for axis in (0, 1))
    if sizes is not None:
        reshaped = ctx.reshape(data, batch, sizes[1] * _PARTS, width // _PARTS)
    else:  # With few rows the shape stays as it is. TensorRT works that out for each profile of a single shape.
        many = min(_MANY_ROWS, *(math.prod(shape[:2]) for shape in ctx.largest_shapes(data))) if varies else _MANY_ROWS
        beyond = ctx.Sub(ctx.Div(ctx.Reshape(ctx.Size(data), [1]), width), many - 1)
        parts = ctx.Add(ctx.Mul(ctx.Min(ctx.Max(beyond, 0), 1), _PARTS - 1), 1)
        reshaped = ctx.reshape(data, batch, ctx.Mul(ctx.vector(rows), parts), ctx.Div(width, parts))
    return ctx.reshape(ctx.Gelu(reshaped), batch, rows, width)
