"""The length that PyTorch gives an axis that it resizes by a factor. It works in float64, and Resize in float32."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from .form import RewriteContext

_LARGEST_DENOMINATOR = 1000


def as_written(scale: float) -> Fraction:
    """The factor that a float32 was rounded from, such as 7/10."""
    simple = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


def scaled_length(ctx: RewriteContext, size: ir.Value, factor: Fraction) -> ir.Value:
    """floor(size * factor) as in float64, where 90 * 0.7 is just below 63."""
    length = ctx.Div(ctx.Mul(size, factor.numerator), factor.denominator)
    shortfall = 1 - Fraction(float(factor)) / factor
    if shortfall <= Fraction(1, 2**54):
        return length
    # A whole number is missed where the shortfall is over half the spacing of the doubles below it.
    tops = [2**bit for bit in range(31)]
    lows = [max(top // 2, math.floor(Fraction(top, 2**54) / shortfall)) for top in tops]
    inside = ctx.Sub(*(ctx.Min(ctx.Max(ctx.Sub(length, bounds), 0), 1) for bounds in (lows, tops)))
    is_whole = ctx.Sub(1, ctx.Min(ctx.Mod(size, factor.denominator), 1))
    return ctx.Sub(length, ctx.Mul(is_whole, ctx.Min(ctx.Max(ctx.ReduceSum(inside, axes=[0]), 0), 1)))


def rounds_differently(scale: float, sizes: range) -> bool:
    """Whether Resize may give another length than PyTorch for one of these sizes."""
    given = np.array(sizes, np.float64)
    wanted = np.floor(given * float(as_written(scale)))
    exact = given * scale
    return any((np.floor(product) != wanted).any() for product in (exact, exact.astype(np.float32)))
