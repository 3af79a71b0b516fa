"""Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ..._core.graph.analysis import constant
from ..._core.graph.ops import FLOAT, INT32, INT64
from .form import NotHereError, Replacement, Site, rewrite

LONGEST_PRODUCT = 4096
LONGEST_TRANSFORM = 2**21

Complex = tuple[ir.Value, ir.Value]
Parts = tuple[ir.Value, ir.Value | None]  # Real numbers have no second part.


def _times(site: Site, left: Parts, right: Complex, operator: str = "Mul") -> Complex:
    real, imaginary = (site.add(operator, left[0], part) for part in right)
    if left[1] is None:
        return real, imaginary
    crossed = [site.add(operator, left[1], part) for part in right]
    return site.Sub(real, crossed[1]), site.Add(imaginary, crossed[0])


def _roots(site: Site, steps: ir.Value, whole: ir.Value, sign: int) -> Complex:
    """exp(2 pi i * sign * steps / whole). Full turns are dropped while the numbers are still exact."""
    turns = site.cast(site.Mod(steps, site.cast(whole, steps.dtype)), FLOAT)
    angles = site.Mul(turns, site.Div(sign * 2 * math.pi, site.cast(whole, FLOAT)))
    # The sine of half a turn must be 0, or the highest bin of a real signal would get a phase of either sign.
    is_half = site.Equal(site.Mul(turns, 2.0), site.cast(whole, FLOAT))
    return site.Cos(angles), site.Where(is_half, 0.0, site.Sin(angles))


def _table(site: Site, rows: ir.Value, columns: ir.Value, whole: ir.Value, sign: int) -> Complex:
    down, across = (site.cast(site.count(count), INT32) for count in (rows, columns))
    return _roots(site, site.Mul(site.Unsqueeze(down, axes=[1]), across), whole, sign)


def _factors(length: int) -> tuple[int, int] | None:
    first = next(each for each in range(math.isqrt(length), 0, -1) if length % each == 0)
    return (first, length // first) if length // first <= LONGEST_PRODUCT else None


def _in_two_steps(site: Site, signal: Parts, factors: tuple[int, int], sign: int) -> Complex:
    """Cooley and Tukey's way: laid out as a matrix, the signal is transformed along one side and then the other."""
    length, leading = math.prod(factors), site.cut(site.Shape(signal[0]), 0, 0, -1)
    first, second, whole = (site.constant([count]) for count in (*factors, length))

    def laid_out(part: ir.Value) -> ir.Value:
        zeros = site.full(site.vector(leading, site.Sub(length, site.size(part, -1))), 0, FLOAT)
        return site.Transpose(site.Reshape(site.Concat(part, zeros, axis=-1), [-1, *factors]), perm=[0, 2, 1])

    matrix = laid_out(signal[0]), signal[1] and laid_out(signal[1])
    matrix = _times(site, matrix, _table(site, first, first, first, sign), "MatMul")
    real, imaginary = _times(site, matrix, _table(site, second, first, whole, sign))
    matrix = site.Transpose(real, perm=[0, 2, 1]), site.Transpose(imaginary, perm=[0, 2, 1])
    parts = _times(site, matrix, _table(site, second, second, second, sign), "MatMul")
    real, imaginary = (site.reshape(site.Transpose(part, perm=[0, 2, 1]), leading, length) for part in parts)
    return real, imaginary


def _as_convolution(site: Site, signal: Parts, length: ir.Value, most: int, sign: int) -> Complex:
    """Bluestein's way, for any length up to `most`: a convolution with a chirp, by transforms of one fixed length."""
    bits = (2 * most - 2).bit_length()
    size, factors = 2**bits, (2 ** (bits // 2), 2 ** (bits - bits // 2))

    def chirp(places: ir.Value, sign: int) -> Complex:
        return _roots(site, site.Mul(places, places), site.Mul(length, 2), sign)

    circle = site.count(site.constant(size))
    kernel = _in_two_steps(site, chirp(site.Min(circle, site.Sub(size, circle)), -sign), factors, -1)
    spectrum = _in_two_steps(site, _times(site, signal, chirp(site.count(site.size(signal[0], -1)), sign)), factors, -1)
    parts = _in_two_steps(site, _times(site, spectrum, kernel), factors, 1)
    real, imaginary = (site.Div(site.cut(part, -1, 0, length), float(size)) for part in parts)
    return _times(site, (real, imaginary), chirp(site.count(length), sign))


@dataclass(frozen=True)
class _Length:
    value: ir.Value
    most: int
    is_fixed: bool


def _limited(site: Site, length: ir.Value, largest: Callable[[], int]) -> _Length:
    fixed = constant(length)
    most = max(LONGEST_PRODUCT, largest()) if fixed is None else fixed.item()
    if most > LONGEST_TRANSFORM:
        raise NotHereError
    if fixed is None:
        most = 2 ** (most - 1).bit_length()
        site.check(site.Less(length, most + 1), "bound", f"is longer than the limit of {most}")
    return _Length(site.Min(site.Reshape(site.cast(length, INT64), [1]), most), most, fixed is not None)


def _transform(
    site: Site, signal: ir.Value, length: _Length, is_complex: bool, inverse: bool, onesided: bool
) -> ir.Value:
    """The DFT along the last axis but one, of a signal that is no longer than `length`."""
    count, sign, wide = length.value, 1 if inverse else -1, site.cast(signal, FLOAT)
    kept = site.Add(site.Div(count, 2), 1) if onesided else count
    given = site.Gather(wide, 0, axis=-1), site.Gather(wide, 1, axis=-1) if is_complex else None
    if length.most <= LONGEST_PRODUCT:
        parts = _times(site, given, _table(site, site.size(signal, -2), kept, count, sign), "MatMul")
    elif length.is_fixed and (factors := _factors(length.most)):
        parts = _in_two_steps(site, given, factors, sign)
    else:
        parts = _as_convolution(site, given, count, length.most, sign)
    result = site.Concat(*(site.Unsqueeze(part, axes=[-1]) for part in parts), axis=-1)
    if length.most > LONGEST_PRODUCT:
        result = site.cut(result, -2, 0, kept)
    return site.cast(site.Div(result, site.cast(count, FLOAT)) if inverse else result, signal.dtype)


@rewrite("DFT")
def fourier_transform(node: ir.Node, site: Site) -> Replacement:
    """A product with sines and cosines. Those take the square of the length in memory, so a long one is split."""
    signal, given, rank = site.operand(0), site.operand(1), site.rank(site.operand(0))
    axis = (
        site.attribute("axis", 1)
        if site.opset < 20
        else -2
        if site.operand(2) is None
        else site.known(site.operand(2)).item()
    )
    inverse, onesided = bool(site.attribute("inverse", 0)), bool(site.attribute("onesided", 0))
    order = list(range(rank))
    order[axis], order[-2] = order[-2], order[axis]
    moved = site.Transpose(signal, perm=order)
    static = site.static_size(signal, axis)
    size = site.size(signal, axis) if static is None else site.constant([static])

    def largest() -> int:
        most = max((shape[axis] for shape in site.largest_shapes(node.outputs[0])), default=0)
        return 2 * most - 1 if onesided and not inverse else most

    if inverse and onesided:  # Half a spectrum to a real signal: every bin with a mirror image counts twice.
        length = _limited(site, given or site.Mul(site.Sub(size, 1), 2), largest)
        moved = site.cut(moved, -2, 0, site.Add(site.Div(length.value, 2), 1))
        bins = site.Unsqueeze(site.count(site.size(moved, -2)), axes=[1])
        mirrored = site.And(site.Greater(bins, 0), site.Less(site.Mul(bins, 2), length.value))
        moved = site.Mul(moved, site.Add(site.cast(mirrored, signal.dtype), 1))
        return site.Transpose(site.cut(_transform(site, moved, length, True, True, False), -1, 0, 1), perm=order)
    length = _limited(site, given or size, largest)
    result = _transform(
        site, site.cut(moved, -2, 0, length.value), length, site.fixed_size(signal, -1) == 2, inverse, onesided
    )
    return site.Transpose(result, perm=order)


@rewrite("STFT")
def short_time_fourier_transform(node: ir.Node, site: Site) -> Replacement:
    """The frames are gathered, windowed and transformed."""
    signal, hop, window, given = map(site.operand, range(4))
    length = _limited(site, given or site.constant([site.fixed_size(window, 0)]), lambda: 0)
    if site.rank(signal) == 2:  # Exporters leave out the axis of the one real component.
        signal, is_complex = site.Unsqueeze(signal, axes=[2]), False
    else:
        is_complex = site.fixed_size(signal, -1) == 2
    hop = site.cast(hop, INT64)
    starts = site.Mul(site.count(site.Add(site.Div(site.Sub(site.size(signal, 1), length.value), hop), 1)), hop)
    frames = site.Gather(signal, site.Add(site.Unsqueeze(starts, axes=[1]), site.count(length.value)), axis=1)
    if window is not None:
        frames = site.Mul(frames, site.Unsqueeze(window, axes=[1]))
    return _transform(site, frames, length, is_complex, False, bool(site.attribute("onesided", 1)))
