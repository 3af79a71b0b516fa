"""Dynamic axes and optimization profiles, from the user's options and from the calls seen."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from ...errors import InputError
from ..arrays import Array, Shape
from .relations import follows_from, formulas_for, size_of
from .spec import EngineSpec, Profile, Range, TensorSpec, ValueRange, corner

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
Profiles = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Sizes = Mapping[str, int]
Position = tuple[str, int]

_LONGEST_SHAPE_INPUT = 64  # TensorRT's limit on the elements of a shape tensor.
_LARGEST_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Axes:
    """`open_minimum` names the axes whose minimum is only the smallest size seen, and may be lowered to 1."""

    engine_spec: EngineSpec
    open_minimum: tuple[str, ...]


def plan_axes(
    inputs: Sequence[TensorSpec],
    calls: Sequence[Sequence[Array]],
    dynamic_axes: DynamicAxes | None,
    profiles: Profiles | None,
    declared: bool = False,
    lenient: bool = False,
) -> Axes:
    """`inputs` has the example's shapes, or those `declared` by an ONNX graph, with "" for an unnamed dynamic axis.

    With `lenient`, the options may name what only other kinds of call have, and need not name every axis that varies.
    """
    _check_calls_agree(inputs, calls)
    requests = profile_list(profiles)
    by_name = {spec.name: spec for spec in inputs}
    values = _seen_values(inputs, calls)
    shapes = [[array.shape for array in call] for call in calls]
    seen = {
        (spec.name, axis): tuple(call[index][axis] for call in shapes)
        for index, spec in enumerate(inputs)
        for axis in range(len(spec.shape))
    }
    asked: list[dict[Position, Range]] = [{} for _ in requests]
    for request, ranges in zip(requests, asked, strict=True):
        for key, entry in request.items():
            if key in by_name and not _is_range(entry):
                triple = _three_shapes(key, entry)
                if _means_values(by_name[key], triple, values.get(key)):
                    values[key] = triple
                else:
                    ranges.update(_axis_ranges(by_name[key], triple))

    if lenient and isinstance(dynamic_axes, Mapping):
        dynamic_axes = {name: axes for name, axes in dynamic_axes.items() if name in by_name}
    names = _name_axes(inputs, seen, asked, dynamic_axes, lenient)
    if lenient:
        known = {*by_name, *names.values()}
        requests = [{key: entry for key, entry in request.items() if key in known} for request in requests]
    for spec in inputs if declared else ():
        for axis, size in enumerate(spec.shape):
            if isinstance(size, int) and (spec.name, axis) in names:
                raise InputError(
                    f"The graph fixes axis {axis} of its input {spec} at {size}, so it can have no other size. "
                    "Export it again with that axis dynamic."
                )
    specs = tuple(
        TensorSpec(spec.name, spec.dtype, tuple(names.get((spec.name, a), size) for a, size in enumerate(spec.shape)))
        for spec in inputs
    )
    bare = EngineSpec(specs, ())
    sizes = [bare.sizes_of(call) for call in calls]
    given = [_given_ranges(request, ranges, names, by_name) for request, ranges in zip(requests, asked, strict=True)]
    axes = list(dict.fromkeys(size for spec in specs for size in spec.shape if isinstance(size, str)))
    if not declared:
        own = [axis for axis in axes if not follows_from(axis, axes) or any(axis in ranges for ranges in given)]
        axes = [axis for axis in axes if axis in own or not follows_from(axis, own)]
    complete = tuple(
        {axis: ranges.get(axis) or _default_range(axis, specs, sizes) for axis in axes} for ranges in given
    )
    engine_spec = EngineSpec(specs, (), complete, values)
    for call in calls:
        engine_spec.choose_profile(engine_spec.sizes_of(call))
    for formula, profile in itertools.product(engine_spec.related, complete):
        if size_of(formula, corner(profile, 0)) < 0:
            raise InputError(
                f"The axis {formula!r} would be negative at the profile's minimum. Raise that minimum in profiles=."
            )
    return Axes(engine_spec, tuple(axis for axis in axes if not any(axis in ranges for ranges in given)))


def with_relations(
    axes: Axes, calls: Sequence[Sequence[Array]], named: DynamicAxes | None, takes: Callable[[EngineSpec, Sizes], bool]
) -> Axes:
    """Turns each axis that the user has not `named` into a formula of others, if the model takes no other size for it.

    The calls alone would not do, as two samples may differ by a constant or a factor just by chance.
    """
    engine_spec = axes.engine_spec
    taken = {name for each in (named or {}).values() if isinstance(each, Mapping) for name in each.values()}
    for axis in reversed([axis for axis in axes.open_minimum if axis not in taken]):
        seen = [engine_spec.sizes_of(call) for call in calls]
        is_a_base = any(not follows_from(formula, set(seen[0]) - {axis}) for formula in engine_spec.related)
        for formula in () if is_a_base or len({each[axis] for each in seen}) < 2 else formulas_for(axis, seen):
            least = min(seen, key=lambda each: sum(each.values()))
            bases = [name for name in least if not follows_from(formula, set(least) - {name}) and name != formula]
            sizes = {**least, **{name: least[name] + 1 + index for index, name in enumerate(bases)}}
            size = size_of(formula, sizes)
            if all(takes(engine_spec, {**sizes, axis: size + step}) == (step == 0) for step in (1, -1, 0)):
                engine_spec = _renamed(engine_spec, axis, formula)
                break
    return Axes(engine_spec, tuple(axis for axis in axes.open_minimum if axis in engine_spec.profiles[0]))


def _renamed(engine_spec: EngineSpec, axis: str, formula: str) -> EngineSpec:
    inputs = (
        replace(s, shape=tuple(formula if size == axis else size for size in s.shape)) for s in engine_spec.inputs
    )
    profiles = ({name: sizes for name, sizes in each.items() if name != axis} for each in engine_spec.profiles)
    return replace(engine_spec, inputs=tuple(inputs), profiles=tuple(profiles))


def require_all_used(dynamic_axes: DynamicAxes | None, profiles: Profiles | None, specs: Sequence[EngineSpec]) -> None:
    """After lenient planning, each name in the options must have met an input or an axis of some kind of call."""
    inputs = list(dict.fromkeys(each.name for spec in specs for each in spec.inputs))
    axes = list(dict.fromkeys(axis for spec in specs for axis in spec.profiles[0]))
    odd = [name for name in dynamic_axes or () if name not in inputs]
    if odd := odd + [key for request in profile_list(profiles) for key in request if key not in (*inputs, *axes)]:
        raise InputError(
            f"dynamic_axes or profiles names {odd[0]!r}, but the inputs are {inputs}, with the axes {axes}."
        )


def _check_calls_agree(inputs: Sequence[TensorSpec], calls: Sequence[Sequence[Array]]) -> None:
    for number, call in enumerate(calls, 1):
        for spec, array in zip(inputs, call, strict=True):
            if array.dtype.name != spec.dtype or array.ndim != len(spec.shape):
                raise InputError(
                    f"In call {number}, {spec.name!r} is {array.dtype.name} of shape {array.shape}, "
                    f"but it must be {spec.dtype} of rank {len(spec.shape)} in all of them."
                )


def profile_list(profiles: Profiles | None) -> list[Mapping[str, Any]]:
    requests = [profiles or {}] if profiles is None or isinstance(profiles, Mapping) else profiles
    if not isinstance(requests, (list, tuple)) or not requests or not all(isinstance(r, Mapping) for r in requests):
        raise InputError(f"profiles must be a mapping like {{'batch': (1, 8, 32)}}, or a list of them: {profiles!r}.")
    return list(requests)


def _is_range(entry: Any) -> bool:
    return isinstance(entry, (tuple, list)) and len(entry) == 3 and all(isinstance(size, Integral) for size in entry)


def _ordered(label: str, entry: Any) -> Range:
    if not _is_range(entry) or not 0 <= entry[0] <= entry[1] <= entry[2] <= _LARGEST_SIZE:
        raise InputError(
            f"The profile gives {entry!r} for {label}, but needs integers (min, opt, max) with 0 <= min <= opt "
            "<= max < 2**31."
        )
    return int(entry[0]), int(entry[1]), int(entry[2])


def _three_shapes(name: str, entry: Any) -> ValueRange:
    try:
        low, opt, high = map(tuple, entry)
        ranges = list(zip(low, opt, high, strict=True))
    except (TypeError, ValueError):
        raise InputError(f"The profile for input {name!r} must be three shapes of one rank, not {entry!r}.") from None
    checked = [_ordered(f"axis {axis} of {name!r}", sizes) for axis, sizes in enumerate(ranges)]
    return tuple(r[0] for r in checked), tuple(r[1] for r in checked), tuple(r[2] for r in checked)


def _means_values(spec: TensorSpec, triple: ValueRange, seen: ValueRange | None) -> bool:
    """Whether a profile's three lists give a small integer input's values, since they cannot be its shapes."""
    count = len(triple[0])
    fits = len(seen[0]) == count if seen else spec.dtype in ("int32", "int64") and spec.shape == (count,)
    return fits and count != len(spec.shape)


def _axis_ranges(spec: TensorSpec, triple: ValueRange) -> dict[Position, Range]:
    if len(triple[0]) != len(spec.shape):
        raise InputError(f"The profile gives shapes like {triple[0]}, but {spec.name!r} has rank {len(spec.shape)}.")
    return {(spec.name, axis): sizes for axis, sizes in enumerate(zip(*triple, strict=True))}


def _seen_values(inputs: Sequence[TensorSpec], calls: Sequence[Sequence[Array]]) -> dict[str, ValueRange]:
    values = {}
    for index, spec in enumerate(inputs):
        if spec.dtype not in ("int32", "int64"):
            continue
        arrays = [array for call in calls if (array := call[index]).size <= _LONGEST_SHAPE_INPUT]
        if len(arrays) == len(calls) and len({array.shape for array in arrays}) == 1:
            table = np.stack([array.reshape(-1) for array in arrays])
            values[spec.name] = (tuple(table.min(0).tolist()), tuple(table[0].tolist()), tuple(table.max(0).tolist()))
    return values


def _declared_axes(inputs: Sequence[TensorSpec], dynamic_axes: DynamicAxes) -> dict[Position, str]:
    ranks = {spec.name: len(spec.shape) for spec in inputs}
    if not isinstance(dynamic_axes, Mapping):
        raise InputError(f"dynamic_axes must be a mapping like {{'x': {{0: 'batch'}}}}, not {dynamic_axes!r}.")
    names = {}
    for name, axes in dynamic_axes.items():
        if name not in ranks:
            raise InputError(f"dynamic_axes names {name!r}, but the inputs are {list(ranks)}. Outputs need no entry.")
        if not isinstance(axes, (Mapping, list, tuple)):
            raise InputError(f"dynamic_axes[{name!r}] must be like {{0: 'batch'}} or [0], not {axes!r}.")
        for axis, label in (axes if isinstance(axes, Mapping) else dict.fromkeys(axes, "")).items():
            if not (isinstance(axis, int) and -ranks[name] <= axis < ranks[name] and isinstance(label, str)):
                raise InputError(f"dynamic_axes gives {axis!r}: {label!r} for {name!r}, which has rank {ranks[name]}.")
            names[name, axis % ranks[name]] = label or f"{name}_{axis % ranks[name]}"
    return names


def _name_axes(
    inputs: Sequence[TensorSpec],
    seen: Mapping[Position, Shape],
    asked: Sequence[Mapping[Position, Range]],
    dynamic_axes: DynamicAxes | None,
    lenient: bool,
) -> dict[Position, str]:
    names = _declared_axes(inputs, dynamic_axes or {})
    shared: dict[object, str] = {}
    for spec in inputs:
        for axis, size in enumerate(spec.shape):
            position = (spec.name, axis)
            ranges = [ranges[position] for ranges in asked if position in ranges]
            varies = len(set(seen[position])) > 1
            if position in names:
                continue
            if isinstance(size, str):
                names[position] = size or f"{spec.name}_{axis}"
            elif varies and dynamic_axes is not None and not lenient:
                raise InputError(
                    f"Axis {axis} of {spec.name!r} has sizes {sorted(set(seen[position]))} among the calls, "
                    "but dynamic_axes leaves it fixed. Add it there, or leave dynamic_axes out."
                )
            elif varies or any(sizes != (size, size, size) for sizes in ranges):
                first = axis == 0 and "batch" not in names.values()
                group = (seen[position], tuple(ranges)) if varies else position
                names[position] = shared.setdefault(group, "batch" if first else f"{spec.name}_{axis}")
    return names


def _given_ranges(
    request: Mapping[str, Any],
    by_position: Mapping[Position, Range],
    names: Mapping[Position, str],
    inputs: Mapping[str, TensorSpec],
) -> Profile:
    pairs = [(names[position], sizes) for position, sizes in by_position.items() if position in names]
    for key, entry in request.items():
        if key in names.values() and (key not in inputs or _is_range(entry)):
            pairs.append((key, _ordered(f"axis {key!r}", entry)))
        elif key not in inputs or _is_range(entry):
            raise InputError(
                f"The profile has {key!r}: {entry!r}. A key is a dynamic axis {sorted(set(names.values()))} with "
                f"(min, opt, max), or an input {list(inputs)} with three shapes. dynamic_axes names more axes."
            )
    ranges: dict[str, Range] = {}
    for axis, sizes in pairs:
        if ranges.setdefault(axis, sizes) != sizes:
            raise InputError(f"One profile gives the axis {axis!r} both {ranges[axis]} and {sizes}. Give it one range.")
    return ranges


def _default_range(axis: str, specs: Sequence[TensorSpec], calls: Sequence[Mapping[str, int]]) -> Range:
    sizes = [call[axis] for call in calls]
    if not sizes:
        spec = next(spec for spec in specs if axis in spec.shape)
        raise InputError(
            f"The input {spec} has a dynamic axis, {axis!r}, of unknown size. Give an example or profiles "
            "(on the command line: --shapes, or --minShapes, --optShapes and --maxShapes)."
        )
    counts = Counter(size for size in sizes if size) or Counter([1])
    return min(sizes), counts.most_common(1)[0][0], max(*sizes, 1)


def furthest(good: int, goal: int, takes: Callable[[int], bool]) -> int:
    """The size nearest to `goal` that a model takes, by bisection from one that it does."""
    if good == goal or takes(goal):
        return goal
    while abs(goal - good) > 1:
        middle = (good + goal) // 2
        good, goal = (middle, goal) if takes(middle) else (good, middle)
    return good
