"""A profile with room for the sizes that are likely to come, within what the model itself takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from ..._core.calls.axes import furthest
from ..._core.calls.call import Call
from ..._core.calls.spec import EngineSpec, Range, TensorSpec, corner
from ..._core.options import Options
from ..._export.describe import described

_GROWTH_OF_ONE_AXIS = 4
_GROWTH_OF_SEVERAL = 2


def with_spare_capacity(
    model: nn.Module, calls: Sequence[Call], options: Options, earlier: EngineSpec | None
) -> Options:
    """`earlier` is the spec that has proved too narrow. Without one, only shorter batches are foreseen."""
    with described(model, None, calls, options) as source:
        engine_spec = source.engine_spec
        varying = list(engine_spec.profiles[0])
        if options.dynamic_axes is None:
            engine_spec = _with_batch(engine_spec)
        sizes = corner(engine_spec.profiles[0], 1)

        def takes(changed: dict[str, int]) -> bool:
            return not isinstance(source.verifier.probe(engine_spec, [{**sizes, **changed}], ""), str)

        # A channel count of 3 may broadcast from 1, so a guessed batch axis must take a larger size too.
        if any(axis not in varying and not takes({axis: size + 1}) for axis, size in sizes.items()):
            engine_spec = source.engine_spec
            sizes = corner(engine_spec.profiles[0], 1)
        growth = _GROWTH_OF_ONE_AXIS if len(varying) == 1 else _GROWTH_OF_SEVERAL
        profile = {}
        for axis, (low, opt, high) in engine_spec.profiles[0].items():
            before = _range_in(earlier, engine_spec, axis)
            if axis in varying and (before is None or high > before[2]):
                high = furthest(high, growth * high, lambda size, axis=axis: takes({axis: size}))  # type: ignore[misc]
            # The conversion goes on down to 1 where that works. Here, a size that TensorRT refuses would be final.
            low = furthest(low, -(-low // _GROWTH_OF_ONE_AXIS), lambda size, axis=axis: takes({axis: size}))  # type: ignore[misc]
            profile[axis] = (min(low, before[0]), opt, max(high, before[2])) if before else (low, opt, high)
    return replace(options, dynamic_axes=engine_spec.dynamic_axes, profiles=profile, _tries_size_one=True)


def _with_batch(engine_spec: EngineSpec) -> EngineSpec:
    """Makes the leading axes dynamic that are as long as the first input's."""
    size = next((spec.shape[0] for spec in engine_spec.inputs if spec.shape), 1)
    if isinstance(size, str) or size == 1 or "batch" in engine_spec.profiles[0]:
        return engine_spec
    inputs = tuple(
        TensorSpec(spec.name, spec.dtype, ("batch", *spec.shape[1:])) if spec.shape[:1] == (size,) else spec
        for spec in engine_spec.inputs
    )
    return replace(engine_spec, inputs=inputs, profiles=({**engine_spec.profiles[0], "batch": (size,) * 3},))


def _range_in(earlier: EngineSpec | None, engine_spec: EngineSpec, axis: str) -> Range | None:
    """Axes change their names as they come apart, so they are matched by position."""
    for old, new in zip(earlier.inputs if earlier else (), engine_spec.inputs, strict=False):
        for before, now in zip(old.shape, new.shape, strict=True):
            if earlier is not None and now == axis and isinstance(before, str) and before in earlier.profiles[0]:
                return earlier.profiles[0][before]
    return None
