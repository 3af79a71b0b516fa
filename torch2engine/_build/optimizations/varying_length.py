"""1-D convolutions of varying length as matmuls. TensorRT-RTX compiles a convolution for each shape, but no matmul."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ..._core.arrays import Shape
from ..._core.graph.analysis import Source, static_shape
from ..._core.graph.flops import ZEROS
from ..._core.graph.ops import UNFUSED
from ..rewrites.form import Replacement, RewriteContext, rewrite
from .matching import weight_shape

_MOST_UNROLLED = 1 << 28  # Elements in all the windows of one layer, at the largest inputs.
_NARROWEST_GROUP = 8
_ALIGNMENT = 8  # Tensor cores want the inner axis to be a multiple of this.
_MANY_RESULTS = 1 << 20


def _varies(ctx: RewriteContext, node: ir.Node) -> bool:
    """Whether it is a convolution whose size, apart from the batch, follows from those of the inputs and varies."""
    data = node.inputs[0] if node.op_type in ("Conv", "ConvTranspose") else None
    if data is None or static_shape(data) is not None or ctx.is_sized_by_data(data):
        return False
    return len({shape[2:] for shape in (*ctx.seen_shapes(data), *ctx.largest_shapes(data))}) > 1


def _must_stay(ctx: RewriteContext, node: ir.Node) -> bool:
    if not _varies(ctx, node) or (weight := node.inputs[1]) is None:
        return False
    shape, groups = static_shape(weight), node.attributes.get_int("group", 1)
    if shape is None or len(shape) != 3 or ctx.source(weight) > Source.WEIGHTS:
        return True
    if node.op_type == "ConvTranspose":  # `polyphase_upsampling` makes it an ordinary one.
        return groups > 1
    steps = max((batch * length for batch, _, length in ctx.largest_shapes(node.outputs[0])), default=math.inf)
    is_padded_by_rule = node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET"
    is_narrow = groups > 1 and shape[1] < _NARROWEST_GROUP
    return is_padded_by_rule or is_narrow or steps * groups * shape[1] * shape[2] > _MOST_UNROLLED


@rewrite("Conv", name="any_length_matmul")
def any_length_matmul(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Gathers each window into a row of a matmul, so that a new length needs no new kernel.

    A convolution is faster once it is compiled, so all of them stay if one of varying size has to.
    """
    shape = weight_shape(ctx, ctx.operand(1))
    if len(shape) != 3 or not _varies(ctx, node) or ctx.holds_for_any_node(_must_stay):
        return None
    return _as_matmul(ctx, shape, varies=True)


@rewrite("Conv", name="waveform_matmul")
def waveform_matmul(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes the first layer of a speech model, on one channel of sound, as a matmul, which uses the tensor cores."""
    shape, result = weight_shape(ctx, ctx.operand(1)), static_shape(node.outputs[0])
    if len(shape) != 3 or shape[1] != 1 or ctx.attribute("group", 1) != 1 or shape[0] < shape[2]:
        return None
    is_large = result is not None and math.prod(result) >= _MANY_RESULTS
    return _as_matmul(ctx, shape) if is_large and ctx.attribute("auto_pad", "NOTSET") == "NOTSET" else None


def _as_matmul(ctx: RewriteContext, shape: Shape, varies: bool = False) -> ir.Value:
    (filters, channels, side), groups = shape, ctx.attribute("group", 1)
    (stride,), (step,) = ctx.attribute("strides", [1]), ctx.attribute("dilations", [1])
    before, after = ctx.attribute("pads", [0, 0])
    split = [groups] * (groups > 1)
    time = 1 + len(split)
    swapped = [*range(time), time + 1, time]
    data = ctx.Reshape(ctx.Unsqueeze(ctx.operand(0), axes=[1]), [0, groups, channels, 0]) if split else ctx.operand(0)
    rows = ctx.Transpose(data, perm=swapped)
    if before or after:
        rows = ctx.Pad(rows, [*[0] * time, before, 0, *[0] * time, after, 0])
    if (side, stride) != (1, 1):
        starts = ctx.Range(0, ctx.scalar(ctx.Sub(ctx.size(rows, time), (side - 1) * step)), stride)
        windows = ctx.Gather(rows, ctx.Add(ctx.Unsqueeze(starts, axes=[1]), step * np.arange(side)), axis=time)
        rows = ctx.Reshape(windows, [*[0] * (time + 1), side * channels])
    weight = ctx.Transpose(ctx.Reshape(ctx.operand(1), [groups, -1, channels, side]), perm=[0, 3, 2, 1])
    weight = ctx.Reshape(weight, [*split, side * channels, -1])
    if zeros := -side * channels % _ALIGNMENT:
        rows = ctx.Pad(rows, [*[0] * (2 * time + 3), zeros])
        weight = ctx.Pad(weight, [*[0] * (2 * time), zeros, 0])
    result = ctx.MatMul(rows, weight)
    ctx.nodes[-1].metadata_props.update({ZEROS: str(zeros)} | ({UNFUSED: "yes"} if varies else {}))
    if (bias := ctx.operand(2)) is not None:
        result = ctx.Add(result, ctx.Reshape(bias, [groups, 1, -1]) if split else bias)
    result = ctx.Transpose(result, perm=swapped)
    joined: ir.Value = ctx.Squeeze(ctx.Reshape(result, [0, 1, filters, 0]), axes=[1]) if split else result
    return joined
