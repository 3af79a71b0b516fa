"""Inputs at sizes that the samples do not have."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..arrays import FLOATS, Array, Shape, is_float, numpy_dtype
from .spec import EngineSpec, Profile, corner

Sizes = Mapping[str, int]


def sizes_between(profile: Profile, seen: Sequence[Sizes]) -> list[Sizes]:
    """Sizes inside the profile, to try in order: an irregular one, then one that keeps the samples' common step."""
    awkward, regular = {}, {}
    for number, (axis, (low, opt, high)) in enumerate(profile.items()):
        used = {low, high, *(sizes[axis] for sizes in seen)}
        start = max(low, min((sizes[axis] for sizes in seen if low <= sizes[axis] < high), default=low))
        middle = (start + high) // 2 + 2 * number
        inside = [size for size in (middle | 1, middle, middle - 1, middle + 2, low + 1) if low < size < high]
        awkward[axis] = next((size for size in inside if size not in used), inside[0] if inside else opt)
        step = math.gcd(opt, high, *(sizes[axis] for sizes in seen))
        regular[axis] = min(high, max(low, awkward[axis] // step * step))
    return [awkward, regular, corner(profile, 1)]


def resized_calls(engine_spec: EngineSpec, calls: Sequence[Sequence[Array]], sizes: Sizes) -> Iterator[list[Array]]:
    """Calls of these sizes, the likeliest to be valid first.

    They are cut or tiled from the samples, so that ids, masks and boxes stay valid. Fractional values are perturbed,
    so that a value frozen into the graph, or a mixed-up row, shows.
    """
    random = np.random.default_rng(0)
    shapes = [spec.sized(sizes) for spec in engine_spec.inputs]
    usable = (call for call in calls if all(array.size for array in call))
    nearest = heapq.nsmallest(
        2, usable, key=lambda call: sum(abs(a.size - math.prod(s)) for a, s in zip(call, shapes, strict=True))
    )
    for call in nearest or [synthetic_call(engine_spec, sizes)]:
        arrays = [_perturbed(_tiled(array, shape), random) for array, shape in zip(call, shapes, strict=True)]
        yield arrays
    if sizes and any(array.dtype.kind == "i" for array in arrays):
        # Integers may be lengths of a dynamic axis, or indices into one.
        for cap in dict.fromkeys(
            max(size - less, 0) for less in (0, 1) for size in sorted(sizes.values(), reverse=True)
        ):
            yield [
                np.asarray(np.minimum(a, cap), a.dtype) if a.dtype.kind == "i" and cap < a.max(initial=0) else a
                for a in arrays
            ]


def _tiled(array: Array, shape: Sequence[int]) -> Array:
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def _perturbed(array: Array, random: np.random.Generator) -> Array:
    return with_fractions_scaled(array, lambda shape: 1 - 0.1 * random.random(shape, np.float32))


def with_fractions_scaled(array: Array, factors: Callable[[Shape], Array]) -> Array:
    """Scales the arrays of fractional values. Whole numbers may be masks or sizes, and stay as they are."""
    if not is_float(array) or not array.size:
        return array
    values: Array = array.astype(np.float64 if array.dtype == np.float64 else np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = values * factors(array.shape)
    return np.where(values == np.round(values), values, scaled).astype(array.dtype)


def synthetic_call(engine_spec: EngineSpec, sizes: Sizes, like: Sequence[Array] | None = None) -> list[Array]:
    """A call of seeded noise. From `like` it takes only each array's range, so it reveals no sample."""
    random = np.random.default_rng(0)
    arrays = []
    for index, spec in enumerate(engine_spec.inputs):
        shape = spec.sized(sizes)
        model = (
            None
            if like is None or not like[index].size
            else np.nan_to_num(like[index].astype(np.float64), posinf=0, neginf=0)
        )
        low, high = (0, 1) if model is None else (math.floor(model.min()), math.ceil(model.max()))
        if spec.dtype in FLOATS:
            array: Array = random.uniform(low, high, shape)
        elif model is None and spec.name in engine_spec.values:
            array = np.reshape(engine_spec.values[spec.name][1], shape)
        else:
            array = random.integers(low, high, shape, endpoint=True)
        arrays.append(np.asarray(array).astype(numpy_dtype(spec.dtype)))
    return arrays
