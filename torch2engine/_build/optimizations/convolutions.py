"""Convolutions for which TensorRT has only slow kernels."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import onnx_ir as ir

from ..._core.arrays import Shape
from ..._core.graph.analysis import static_shape
from ..._core.graph.ops import END
from ..rewrites.form import NotHereError, Replacement, RewriteContext, rewrite
from .matching import divided, length, padded_to_multiple, weight_shape

_WIDEST_FAST_WINDOW, _MOST_PARTS = 32, 8
_MANY_PRODUCTS = 1 << 31  # A smaller layer cannot gain enough to be worth timing.


@dataclass(frozen=True)
class _Conv:
    """An ungrouped convolution with constant weights. `bias` is empty or has one value."""

    data: ir.Value
    weight: ir.Value
    bias: list[ir.Value]
    shape: Shape
    strides: Shape
    dilations: Shape
    pads: Shape

    @classmethod
    def at(cls, ctx: RewriteContext) -> _Conv:
        shape = weight_shape(ctx, ctx.operand(1))
        if ctx.attribute("group", 1) != 1 or ctx.attribute("auto_pad", "NOTSET") != "NOTSET":
            raise NotHereError
        rank = len(shape) - 2
        strides, dilations = (tuple(ctx.attribute(name, [1] * rank)) for name in ("strides", "dilations"))
        bias = [] if ctx.operand(2) is None else [ctx.operand(2)]
        pads = tuple(ctx.attribute("pads", [0] * 2 * rank))
        return cls(ctx.operand(0), ctx.operand(1), bias, shape, strides, dilations, pads)

    @property
    def window(self) -> Shape:
        return self.shape[2:]

    @property
    def is_dilated(self) -> bool:
        return set(self.dilations) != {1}


@rewrite("Conv", name="patch_product")
def patches_as_matmul(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes a convolution whose patches do not overlap as a matmul, with one row for each patch."""
    conv = _Conv.at(ctx)
    (filters, channels), rank = conv.shape[:2], len(conv.window)
    if conv.window != conv.strides or any(conv.pads) or conv.is_dilated or channels >= 8 or math.prod(conv.window) < 16:
        return None
    data, counts = conv.data, []
    for axis, side in enumerate(conv.window, 2):
        size = length(ctx, conv.data, axis)
        counts.append(divided(ctx, size, side))
        if not isinstance(size, int) or size % side:
            data = ctx.cut(data, axis, 0, size - size % side if isinstance(size, int) else ctx.Mul(counts[-1], side))
    batch, depth = length(ctx, conv.data, 0), math.prod(conv.shape[1:])
    split = ctx.reshape(data, batch, channels, *itertools.chain(*zip(counts, conv.window, strict=True)))
    order = [0, *range(2, 2 + 2 * rank, 2), 1, *range(3, 2 + 2 * rank, 2)]
    rows = ctx.reshape(ctx.Transpose(split, perm=order), batch, *counts, depth)
    result = ctx.MatMul(rows, ctx.Transpose(ctx.Reshape(conv.weight, [filters, depth]), perm=[1, 0]))
    result = ctx.Add(result, *conv.bias) if conv.bias else result
    return ctx.Transpose(result, perm=[0, rank + 1, *range(1, rank + 1)])


def _folded(ctx: RewriteContext, value: ir.Value, batch: ir.Value | int, sizes: list[ir.Value | int]) -> ir.Value:
    """Four channels of 2 by 2 pixels become sixteen of one."""
    split = ctx.reshape(value, batch, 4, sizes[0], 2, sizes[1], 2)
    return ctx.reshape(ctx.Transpose(split, perm=[0, 3, 5, 1, 2, 4]), batch, 16, *sizes)


@rewrite("Conv", name="folded_stem")
def folded_stem(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Folds 2x2 pixel blocks into channels for a stride-2 first layer. Tensor cores want 16 channels, not 3."""
    conv = _Conv.at(ctx)
    if conv.strides != (2, 2) or conv.is_dilated or conv.shape[1] > 4 or min(conv.window) < 5:
        return None
    fronts, taps, befores, afters, halves = [], [], [], [], []
    for axis, side in enumerate(conv.window):
        before, size = conv.pads[axis], length(ctx, conv.data, axis + 2)
        spare = before + conv.pads[axis + 2] - side + 1
        if spare % 2 and not isinstance(size, int):
            return None  # The padding would depend on whether the size is even.
        parity = size % 2 if isinstance(size, int) else 0
        fronts.append(before % 2)
        taps.append((side + fronts[-1] + 1) // 2)
        befores.append((before + 1) // 2)
        afters.append((parity + spare + 1) // 2 - parity - befores[-1] + taps[-1] - 1)
        halves.append(divided(ctx, size + 1 if isinstance(size, int) else ctx.Add(size, 1), 2))
    if min(afters) < 0:
        return None
    extra, backs = 4 - conv.shape[1], [2 * n - f - s for n, f, s in zip(taps, fronts, conv.window, strict=True)]
    data = ctx.Pad(padded_to_multiple(ctx, conv.data, 4, [2, 3], 2), [0] * 5 + [extra, 0, 0])
    weight = _folded(ctx, ctx.Pad(conv.weight, [0, 0, *fronts, 0, extra, *backs]), conv.shape[0], [*taps])
    return ctx.Conv(_folded(ctx, data, length(ctx, conv.data, 0), halves), weight, *conv.bias, pads=befores + afters)


@rewrite("Conv", name="pooled_product")
def single_pixel_as_matmul(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes a convolution of a single pixel, as in squeeze-and-excitation, as a linear layer, which fuses better."""
    conv = _Conv.at(ctx)
    axes = list(range(2, len(conv.shape)))
    if set(conv.window) != {1} or any(conv.pads) or any(ctx.static_size(conv.data, axis) != 1 for axis in axes):
        return None
    rows = ctx.Gemm(ctx.Squeeze(conv.data, axes=axes), ctx.Flatten(conv.weight), *conv.bias, transB=1)
    return ctx.Unsqueeze(rows, axes=axes)


@rewrite("Conv", name="unrolled_window")
def unrolled_window(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes a deep convolution of few pixels as a matmul, which keeps more of the GPU's cores busy."""
    conv = _Conv.at(ctx)
    result = static_shape(node.outputs[0])
    depth = math.prod(conv.shape[1:])
    if result is None or conv.window != (3, 3) or conv.is_dilated or depth < 4096 or math.prod(result) > 1 << 15:
        return None
    padded = ctx.Pad(conv.data, [0, 0, *conv.pads[:2], 0, 0, *conv.pads[2:]])
    spans = [(size - 1) * stride + 1 for size, stride in zip(result[2:], conv.strides, strict=True)]
    taps = [
        ctx.Slice(padded, [row, column], [row + spans[0], column + spans[1]], [2, 3], list(conv.strides))
        for row, column in itertools.product(range(3), repeat=2)
    ]
    weight = ctx.Reshape(ctx.Transpose(conv.weight, perm=[0, 2, 3, 1]), [conv.shape[0], depth, 1, 1])
    return ctx.Conv(ctx.Concat(*taps, axis=1), weight, *conv.bias)


@rewrite("Conv", name="matmul_before_shifts")
def matmul_before_shifts(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Multiplies each pixel by the weights of all the taps in one matmul, and adds up the shifted results (kn2row).

    That can be faster where the filters are few, and is where the dilation is so wide that the kernel is a slow one.
    """
    conv = _Conv.at(ctx)
    sizes, result = static_shape(conv.data), static_shape(node.outputs[0])
    if sizes is None or result is None or conv.window != (3, 3) or conv.strides != (1, 1):
        return None
    (filters, channels), is_wide = conv.shape[:2], 2 * max(conv.dilations) > _WIDEST_FAST_WINDOW
    if channels < filters * (1 if is_wide else 4) or filters % 8 or math.prod(result) * 9 * channels < _MANY_PRODUCTS:
        return None
    if not ctx.is_faster(matmul_before_shifts, untimed=is_wide):
        return None
    weight = ctx.Reshape(ctx.Transpose(conv.weight, perm=[1, 2, 3, 0]), [channels, 9 * filters])
    products = ctx.MatMul(ctx.Transpose(conv.data, perm=[0, 2, 3, 1]), weight)
    padded, taps = ctx.Pad(products, [0, *conv.pads[:2], 0, 0, *conv.pads[2:], 0]), []
    for number, (row, column) in enumerate(itertools.product(range(3), repeat=2)):
        starts = [row * conv.dilations[0], column * conv.dilations[1], number * filters]
        ends = [start + size for start, size in zip(starts, (*result[2:], filters), strict=True)]
        taps.append(ctx.Slice(padded, starts, ends, [1, 2, 3]))
    return ctx.Transpose(functools.reduce(ctx.Add, [*taps, *conv.bias]), perm=[0, 3, 1, 2])


@rewrite("ConvTranspose", name="polyphase_upsampling")
def polyphase_upsampling(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes a transposed 1-D convolution as `stride` ordinary convolutions whose results are interleaved."""
    conv = _Conv.at(ctx)
    if len(conv.window) != 1 or conv.is_dilated or conv.strides == (1,) or ctx.attribute("output_shape"):
        return None
    (channels, filters, side), (stride,), (before, after) = conv.shape, conv.strides, conv.pads
    ahead = -(-before // stride)
    front = ahead * stride - before
    taps = -(-(side + front) // stride)
    extra = side - before - after + ctx.attribute("output_padding", [0])[0] - stride
    pads = [taps - 1 - ahead, -(-extra // stride) + ahead]
    if min(pads) < 0 or min(channels, filters) < 16:
        return None
    weight = ctx.Pad(conv.weight, [0, 0, front, 0, 0, taps * stride - side - front])
    weight = ctx.Slice(ctx.Reshape(weight, [channels, filters, taps, stride]), [-1], [-END], [2], [-1])
    weight = ctx.Reshape(ctx.Transpose(weight, perm=[3, 1, 0, 2]), [stride * filters, channels, taps])
    phases = ctx.Conv(conv.data, weight, *(ctx.Tile(bias, [stride]) for bias in conv.bias), pads=pads)
    batch, size = length(ctx, conv.data, 0), length(ctx, conv.data, 2)
    steps = size - (-extra // stride) if isinstance(size, int) else ctx.size(phases, 2)
    woven = ctx.Transpose(ctx.reshape(phases, batch, stride, filters, steps), perm=[0, 2, 3, 1])
    result = ctx.reshape(woven, batch, filters, steps * stride if isinstance(steps, int) else ctx.Mul(steps, stride))
    return ctx.cut(result, 2, 0, -(-extra % stride)) if extra % stride else result


@rewrite("Conv", name="dilation_as_rows")
def dilation_as_rows(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes a widely dilated 1-D convolution, which has a slow kernel, as a 2-D one on rows of `dilation` samples."""
    conv = _Conv.at(ctx)
    if conv.strides != (1,) or conv.shape[1] < 64:
        return None
    (side,), (step,) = conv.window, conv.dilations
    reach = (side - 1) * step
    if step == 1 or reach < _WIDEST_FAST_WINDOW or sum(conv.pads) != reach or conv.pads[0] % step:
        return None
    batch, size = length(ctx, conv.data, 0), length(ctx, conv.data, 2)
    rows = divided(ctx, size + step - 1 if isinstance(size, int) else ctx.Add(size, step - 1), step)
    padded = padded_to_multiple(ctx, conv.data, 3, [2], step)
    pads = [conv.pads[0] // step, 0, conv.pads[1] // step, 0]
    table = ctx.reshape(padded, batch, conv.shape[1], rows, step)
    result = ctx.Conv(table, ctx.Unsqueeze(conv.weight, axes=[3]), *conv.bias, pads=pads)
    result = ctx.reshape(result, batch, conv.shape[0], rows * step if isinstance(rows, int) else ctx.Mul(rows, step))
    return result if padded is conv.data else ctx.cut(result, 2, 0, size)


@rewrite("Conv", name="window_in_parts")
def window_in_parts(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes a 1-D convolution with a long window, which has a slow kernel, as a sum of some with shorter ones."""
    shape, result = weight_shape(ctx, ctx.operand(1)), static_shape(node.outputs[0])
    if result is None or len(shape) != 3 or not _WIDEST_FAST_WINDOW < shape[2] <= _MOST_PARTS * _WIDEST_FAST_WINDOW:
        return None
    is_plain = [list(ctx.attribute(name, [1])) for name in ("strides", "dilations")] == [[1], [1]]
    if not is_plain or ctx.attribute("auto_pad", "NOTSET") != "NOTSET" or shape[1] < 16:
        return None
    if math.prod((*result, *shape[1:])) < _MANY_PRODUCTS // 8 or not ctx.is_faster(window_in_parts, untimed=False):
        return None
    before, after = ctx.attribute("pads", [0, 0])
    padded, parts = ctx.Pad(ctx.operand(0), [0, 0, before, 0, 0, after]), []
    for start in range(0, shape[2], _WIDEST_FAST_WINDOW):
        end, bias = min(start + _WIDEST_FAST_WINDOW, shape[2]), None if start else ctx.operand(2)
        data, weight = ctx.cut(padded, 2, start, end - 1 + result[2]), ctx.cut(ctx.operand(1), 2, start, end)
        parts.append(ctx.Conv(data, weight, bias, group=ctx.attribute("group", 1)))
    return functools.reduce(ctx.Add, parts)


@rewrite("Conv", name="product_behind_data")
def data_dependent_conv_as_matmul(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """Writes a 1-D convolution of data-dependent length as a matmul. TensorRT would recompile it at every call."""
    conv = _Conv.at(ctx)
    if conv.strides != (1,) or not ctx.is_sized_by_data(conv.data):
        return None
    (filters, channels, side), (step,) = conv.shape, conv.dilations
    rows = ctx.Transpose(conv.data, perm=[0, 2, 1])
    padded = ctx.Pad(rows, [0, conv.pads[0], 0, 0, conv.pads[1], 0]) if any(conv.pads) else rows
    taps = [ctx.cut(padded, 1, tap * step, (tap + 1 - side) * step or END) for tap in range(side)]
    weight = ctx.Reshape(ctx.Transpose(conv.weight, perm=[2, 1, 0]), [side * channels, filters])
    result = ctx.MatMul(ctx.Concat(*taps, axis=2) if side > 1 else padded, weight)
    return ctx.Transpose(ctx.Add(result, *conv.bias) if conv.bias else result, perm=[0, 2, 1])
