"""Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ..._core.graph.analysis import constant
from ..._core.graph.ops import FLOAT, INT32, INT64
from .form import NotHereError, Replacement, RewriteContext, rewrite

LONGEST_MATMUL = 4096
LONGEST_TRANSFORM = 2**21

Complex = tuple[ir.Value, ir.Value]
Parts = tuple[ir.Value, ir.Value | None]  # Real numbers have no second part.


def _times(ctx: RewriteContext, left: Parts, right: Complex, operator: str = "Mul") -> Complex:
    real, imaginary = (ctx.add(operator, left[0], part) for part in right)
    if left[1] is None:
        return real, imaginary
    crossed = [ctx.add(operator, left[1], part) for part in right]
    return ctx.Sub(real, crossed[1]), ctx.Add(imaginary, crossed[0])


def _roots(ctx: RewriteContext, steps: ir.Value, whole: ir.Value, sign: int) -> Complex:
    """exp(2 pi i * sign * steps / whole). Full turns are dropped while the numbers are still exact."""
    turns = ctx.cast(ctx.Mod(steps, ctx.cast(whole, steps.dtype)), FLOAT)
    angles = ctx.Mul(turns, ctx.Div(sign * 2 * math.pi, ctx.cast(whole, FLOAT)))
    # The sine of half a turn must be 0, or the highest bin of a real signal would get a phase of either sign.
    is_half = ctx.Equal(ctx.Mul(turns, 2.0), ctx.cast(whole, FLOAT))
    return ctx.Cos(angles), ctx.Where(is_half, 0.0, ctx.Sin(angles))


def _table(ctx: RewriteContext, rows: ir.Value, columns: ir.Value, whole: ir.Value, sign: int) -> Complex:
    down, across = (ctx.cast(ctx.count(count), INT32) for count in (rows, columns))
    return _roots(ctx, ctx.Mul(ctx.Unsqueeze(down, axes=[1]), across), whole, sign)


def _factors(length: int) -> tuple[int, int] | None:
    first = next(each for each in range(math.isqrt(length), 0, -1) if length % each == 0)
    return (first, length // first) if length // first <= LONGEST_MATMUL else None


def _in_two_steps(ctx: RewriteContext, signal: Parts, factors: tuple[int, int], sign: int) -> Complex:
    """The Cooley-Tukey algorithm: the signal, as a matrix, is transformed along one axis and then the other."""
    length, leading = math.prod(factors), ctx.cut(ctx.Shape(signal[0]), 0, 0, -1)
    first, second, whole = (ctx.constant([count]) for count in (*factors, length))

    def laid_out(part: ir.Value) -> ir.Value:
        zeros = ctx.full(ctx.vector(leading, ctx.Sub(length, ctx.size(part, -1))), 0, FLOAT)
        return ctx.Transpose(ctx.Reshape(ctx.Concat(part, zeros, axis=-1), [-1, *factors]), perm=[0, 2, 1])

    matrix = laid_out(signal[0]), signal[1] and laid_out(signal[1])
    matrix = _times(ctx, matrix, _table(ctx, first, first, first, sign), "MatMul")
    real, imaginary = _times(ctx, matrix, _table(ctx, second, first, whole, sign))
    matrix = ctx.Transpose(real, perm=[0, 2, 1]), ctx.Transpose(imaginary, perm=[0, 2, 1])
    parts = _times(ctx, matrix, _table(ctx, second, second, second, sign), "MatMul")
    real, imaginary = (ctx.reshape(ctx.Transpose(part, perm=[0, 2, 1]), leading, length) for part in parts)
    return real, imaginary


def _as_convolution(ctx: RewriteContext, signal: Parts, length: ir.Value, most: int, sign: int) -> Complex:
    """Bluestein's algorithm, for any length up to `most`: a convolution with a chirp, by transforms of fixed length."""
    bits = (2 * most - 2).bit_length()
    size, factors = 2**bits, (2 ** (bits // 2), 2 ** (bits - bits // 2))

    def chirp(places: ir.Value, sign: int) -> Complex:
        return _roots(ctx, ctx.Mul(places, places), ctx.Mul(length, 2), sign)

    circle = ctx.count(ctx.constant(size))
    kernel = _in_two_steps(ctx, chirp(ctx.Min(circle, ctx.Sub(size, circle)), -sign), factors, -1)
    spectrum = _in_two_steps(ctx, _times(ctx, signal, chirp(ctx.count(ctx.size(signal[0], -1)), sign)), factors, -1)
    parts = _in_two_steps(ctx, _times(ctx, spectrum, kernel), factors, 1)
    real, imaginary = (ctx.Div(ctx.cut(part, -1, 0, length), float(size)) for part in parts)
    return _times(ctx, (real, imaginary), chirp(ctx.count(length), sign))


@dataclass(frozen=True)
class _Length:
    value: ir.Value
    most: int
    is_fixed: bool


def _limited(ctx: RewriteContext, length: ir.Value, largest: Callable[[], int]) -> _Length:
    fixed = constant(length)
    most = max(LONGEST_MATMUL, largest()) if fixed is None else fixed.item()
    if most > LONGEST_TRANSFORM:
        raise NotHereError
    if fixed is None:
        most = 2 ** (most - 1).bit_length()
        ctx.check(ctx.Less(length, most + 1), "bound", f"is longer than the limit of {most}")
    return _Length(ctx.Min(ctx.Reshape(ctx.cast(length, INT64), [1]), most), most, fixed is not None)


def _transform(
    ctx: RewriteContext, signal: ir.Value, length: _Length, is_complex: bool, inverse: bool, onesided: bool
) -> ir.Value:
    """The DFT along the last axis but one, of a signal that is no longer than `length`."""
    count, sign, wide = length.value, 1 if inverse else -1, ctx.cast(signal, FLOAT)
    kept = ctx.Add(ctx.Div(count, 2), 1) if onesided else count
    given = ctx.Gather(wide, 0, axis=-1), ctx.Gather(wide, 1, axis=-1) if is_complex else None
    if length.most <= LONGEST_MATMUL:
        parts = _times(ctx, given, _table(ctx, ctx.size(signal, -2), kept, count, sign), "MatMul")
    elif length.is_fixed and (factors := _factors(length.most)):
        parts = _in_two_steps(ctx, given, factors, sign)
    else:
        parts = _as_convolution(ctx, given, count, length.most, sign)
    result = ctx.Concat(*(ctx.Unsqueeze(part, axes=[-1]) for part in parts), axis=-1)
    if length.most > LONGEST_MATMUL:
        result = ctx.cut(result, -2, 0, kept)
    return ctx.cast(ctx.Div(result, ctx.cast(count, FLOAT)) if inverse else result, signal.dtype)


@rewrite("DFT", name="fourier_transform")
def fourier_transform(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """A matmul with sines and cosines. They take the square of the length in memory, so a long transform is split."""
    signal, given, rank = ctx.operand(0), ctx.operand(1), ctx.rank(ctx.operand(0))
    axis = (
        ctx.attribute("axis", 1)
        if ctx.opset < 20
        else -2
        if ctx.operand(2) is None
        else ctx.known(ctx.operand(2)).item()
    )
    inverse, onesided = bool(ctx.attribute("inverse", 0)), bool(ctx.attribute("onesided", 0))
    order = list(range(rank))
    order[axis], order[-2] = order[-2], order[axis]
    moved = ctx.Transpose(signal, perm=order)
    static = ctx.static_size(signal, axis)
    size = ctx.size(signal, axis) if static is None else ctx.constant([static])

    def largest() -> int:
        most = max((shape[axis] for shape in ctx.largest_shapes(node.outputs[0])), default=0)
        return 2 * most - 1 if onesided and not inverse else most

    if inverse and onesided:  # Half a spectrum to a real signal: every bin with a mirror image counts twice.
        length = _limited(ctx, given or ctx.Mul(ctx.Sub(size, 1), 2), largest)
        moved = ctx.cut(moved, -2, 0, ctx.Add(ctx.Div(length.value, 2), 1))
        bins = ctx.Unsqueeze(ctx.count(ctx.size(moved, -2)), axes=[1])
        mirrored = ctx.And(ctx.Greater(bins, 0), ctx.Less(ctx.Mul(bins, 2), length.value))
        moved = ctx.Mul(moved, ctx.Add(ctx.cast(mirrored, signal.dtype), 1))
        return ctx.Transpose(ctx.cut(_transform(ctx, moved, length, True, True, False), -1, 0, 1), perm=order)
    length = _limited(ctx, given or size, largest)
    result = _transform(
        ctx, ctx.cut(moved, -2, 0, length.value), length, ctx.fixed_size(signal, -1) == 2, inverse, onesided
    )
    return ctx.Transpose(result, perm=order)


@rewrite("STFT", name="short_time_fourier_transform")
def short_time_fourier_transform(node: ir.Node, ctx: RewriteContext) -> Replacement:
    """The frames are gathered, windowed and transformed."""
    signal, hop, window, given = map(ctx.operand, range(4))
    length = _limited(ctx, given or ctx.constant([ctx.fixed_size(window, 0)]), lambda: 0)
    if ctx.rank(signal) == 2:  # Exporters leave out the axis of the one real component.
        signal, is_complex = ctx.Unsqueeze(signal, axes=[2]), False
    else:
        is_complex = ctx.fixed_size(signal, -1) == 2
    hop = ctx.cast(hop, INT64)
    starts = ctx.Mul(ctx.count(ctx.Add(ctx.Div(ctx.Sub(ctx.size(signal, 1), length.value), hop), 1)), hop)
    frames = ctx.Gather(signal, ctx.Add(ctx.Unsqueeze(starts, axes=[1]), ctx.count(length.value)), axis=1)
    if window is not None:
        frames = ctx.Mul(frames, ctx.Unsqueeze(window, axes=[1]))
    return _transform(ctx, frames, length, is_complex, False, bool(ctx.attribute("onesided", 1)))
