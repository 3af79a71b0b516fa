"""Inputs with sizes and values that the samples do not have."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ..arrays import FLOATS, Array, Shape, is_float, numpy_dtype
from .spec import EngineSpec, Profile, corner

Sizes = Mapping[str, int]

_DRAWS = 300  # For each profile. Those that repeat an earlier one are dropped.


def sizes_between(profile: Profile, seen: Sequence[Sizes]) -> list[Sizes]:
    """Sizes inside the profile, to try in order: an irregular one, then one that keeps the samples' common step."""
    awkward = {}
    for number, (axis, (low, opt, high)) in enumerate(profile.items()):
        used = {low, high, *(sizes[axis] for sizes in seen)}
        start = max(low, min((sizes[axis] for sizes in seen if low <= sizes[axis] < high), default=low))
        middle = (start + high) // 2 + 2 * number
        inside = [size for size in (middle | 1, middle, middle - 1, middle + 2, low + 1) if low < size < high]
        awkward[axis] = next((size for size in inside if size not in used), inside[0] if inside else opt)
    return [awkward, on_grid(awkward, profile, seen), corner(profile, 1)]


def on_grid(sizes: Sizes, profile: Profile, seen: Sequence[Sizes]) -> Sizes:
    """The sizes, rounded down to the step that the samples and the profile have in common."""
    steps = {axis: math.gcd(opt, high, *(each[axis] for each in seen)) or 1 for axis, (_, opt, high) in profile.items()}
    return {
        axis: min(high, max(low, sizes[axis] // steps[axis] * steps[axis])) for axis, (low, _, high) in profile.items()
    }


def scattered_sizes(profiles: Sequence[Profile], done: Sequence[Sizes]) -> Iterator[Sizes]:
    """Sizes from all over the profiles, in a seeded order and each once: primes, odd sizes and even ones in turn.

    Kernels work in tiles, so the sizes that no tile divides are the likeliest to show a fault. Size 1 is left out.
    """
    random, known = np.random.default_rng(0), list(done)
    kinds: list[Callable[[int], bool]] = [_is_prime, lambda size: size % 2 == 1, lambda size: size % 2 == 0]
    for is_of_kind in itertools.islice(itertools.cycle(kinds), _DRAWS):
        for profile in profiles:
            sizes = {}
            for axis, (low, _, high) in profile.items():
                least = min(max(low, 2), high)
                start = int(random.integers(least, high, endpoint=True))
                nearest = itertools.chain(range(start, high + 1), range(start - 1, least - 1, -1))
                sizes[axis] = next(filter(is_of_kind, nearest), start)
            if sizes and sizes not in known:
                known.append(sizes)
                yield sizes


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


def resized_calls(
    engine_spec: EngineSpec, calls: Sequence[Sequence[Array]], sizes: Sizes, seed: int = 0
) -> Iterator[list[Array]]:
    """Calls of these sizes, the likeliest to be valid first.

    They are cut or tiled from the samples, so that ids, masks and boxes stay valid. Fractional values are perturbed,
    so that a value frozen into the graph, or a mixed-up row, shows. Another `seed` reorders the ids too.
    """
    random = np.random.default_rng(seed)
    shapes = [spec.sized(sizes) for spec in engine_spec.inputs]
    usable = (call for call in calls if all(array.size for array in call))
    nearest = heapq.nsmallest(
        2, usable, key=lambda call: sum(abs(a.size - math.prod(s)) for a, s in zip(call, shapes, strict=True))
    )
    for call in nearest or [synthetic_call(engine_spec, sizes)]:
        arrays = [_perturbed(_tiled(array, shape), random) for array, shape in zip(call, shapes, strict=True)]
        yield from permuted_calls(engine_spec, arrays) if seed else ()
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


def permuted_calls(engine_spec: EngineSpec, call: Sequence[Array]) -> Iterator[list[Array]]:
    """The call with its ids in another order: those of every input, and then those of the first alone.

    Sorted integers are taken for offsets, boundaries or positions, and stay, unless they are the first input's rows.
    """
    changed = {}
    for index, (spec, array) in enumerate(zip(engine_spec.inputs, call, strict=True)):
        axes = [axis for axis, size in enumerate(array.shape) if size > 1]
        if (
            array.dtype.kind not in "iu"
            or not axes
            or _is_mask(spec.name, array)
            or spec.name in engine_spec.shape_inputs
        ):
            continue
        is_sorted = (np.diff(array.astype(np.int64), axis=axes[-1]) >= 0).all()
        if not is_sorted or (index == 0 and array.ndim > 1):
            # One cycle through all places moves every element. Inputs of one length move alike, and so stay paired.
            cycle = np.random.default_rng(0).permutation(array.shape[axes[-1]])
            changed[index] = array.take(np.roll(cycle, 1)[np.argsort(cycle)], axes[-1])
    return _with_changes(call, changed)


def padded_calls(engine_spec: EngineSpec, call: Sequence[Array]) -> Iterator[list[Array]]:
    """The call with padding at the end of its masks: in all of them, and then in the first alone."""
    changed = {}
    for index, (spec, array) in enumerate(zip(engine_spec.inputs, call, strict=True)):
        if array.ndim and array.size and _is_mask(spec.name, array) and spec.name not in engine_spec.shape_inputs:
            rows = array.reshape(-1, array.shape[-1]).copy()
            padding = 2 * np.count_nonzero(rows) < rows.size  # Some masks mark the padding, and others the rest.
            start = rows.shape[1] - max(1, rows.shape[1] // 3)
            rows[(rows[:, :start] != padding).any(1), start:] = padding  # No row becomes all padding.
            changed[index] = rows.reshape(array.shape)
    return _with_changes(call, changed)


def _is_mask(name: str, array: Array) -> bool:
    """Floats that are all 0 or 1 may be ordinary data, and integers that are all 0 may be ids, so the name decides."""
    likely = array.dtype == bool or "mask" in name.lower() or (not is_float(array) and array.any())
    return bool(likely and ((array == 0) | (array == 1)).all())


def _with_changes(call: Sequence[Array], changed: Mapping[int, Array]) -> Iterator[list[Array]]:
    places = [index for index, array in changed.items() if not np.array_equal(array, call[index])]
    for chosen in [places, places[:1]][: len(places)]:
        yield [changed[index] if index in chosen else array for index, array in enumerate(call)]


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
            array = random.integers(min(low, 2**63 - 1), min(high, 2**63 - 1), shape, endpoint=True)
        arrays.append(np.asarray(array).astype(numpy_dtype(spec.dtype)))
    return arrays
