"""Reductions for which TensorRT has only slow kernels."""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from ..._core.graph.analysis import Source, producer, static_shape
from ..._core.graph.ops import FLOAT
from ..rewrites.form import Replacement, RewriteContext, rewrite

_PARTS = range(16, 3, -1)
_MANY_ROWS = 512
_MANY_ELEMENTS = 1 << 20
_MANY_PIXELS = range(196, 1 << 14)  # Beyond that, a pixel's share is subnormal in float16.
_TENSOR_CORE_ROWS = 8


@rewrite("ReduceL2", name="partial_sums")
def partial_sums(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Takes a norm over the pixels of a channels-last image by first adding up slices of it, element by element.

    TensorRT's kernel for a reduction over middle axes is slow, and takes in the activation before it. This leaves that
    kernel a small part of the data.
    """
    data, axes = ctx.operand(0), ctx.reduced_axes()
    shape, result = static_shape(data), static_shape(node.outputs[0])
    if shape is None or result is None or not axes or axes != list(range(axes[0], len(shape) - 1)):
        return None
    if ctx.source(data) <= Source.WEIGHTS:  # A weight's norm is computed once, before the build.
        return None
    outer, rows, width = math.prod(shape[: axes[0]]), math.prod(shape[axes[0] : -1]), shape[-1]
    parts = next((count for count in _PARTS if rows % count == 0), None)
    if parts is None or rows < _MANY_ROWS or math.prod(shape) < _MANY_ELEMENTS:
        return None
    table, each = ctx.cast(ctx.reshape(data, outer, rows, width), FLOAT), rows // parts
    squares = ctx.Mul(table, table)
    partial = functools.reduce(ctx.Add, (ctx.cut(squares, 1, n * each, (n + 1) * each) for n in range(parts)))
    total = ctx.ReduceSum(ctx.reshape(ctx.apart(partial), outer, each, width), axes=[1])
    return ctx.cast(ctx.reshape(ctx.Sqrt(total), *result), data.dtype)


@rewrite("ReduceMean", "GlobalAveragePool", name="mean_as_matmul")
def mean_as_matmul(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Takes the mean over a large image's pixels by a matmul, which reads channels-last data much faster."""
    data = ctx.operand(0)
    shape, result = static_shape(data), static_shape(node.outputs[0])
    if shape is None or result is None or len(shape) != 4 or math.prod(shape) < _MANY_ELEMENTS:
        return None
    if node.op_type == "ReduceMean" and ctx.reduced_axes() != [2, 3]:
        return None
    is_float = data.dtype is not None and data.dtype.is_floating_point()
    if (pixels := shape[2] * shape[3]) not in _MANY_PIXELS or not is_float or producer(data, "Cast"):
        return None
    share = 2.0 ** -math.ceil(math.log2(pixels))  # A power of two is exact in every type.
    rows = ctx.reshape(ctx.Transpose(data, perm=[0, 2, 3, 1]), shape[0], pixels, shape[1])
    sums = ctx.MatMul(ctx.constant(np.full((_TENSOR_CORE_ROWS, pixels), share), data.dtype), rows)
    return ctx.reshape(ctx.Mul(ctx.cut(sums, 1, 0, 1), 1 / (share * pixels)), *result)
