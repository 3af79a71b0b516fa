"""Dynamic axes for a submodule whose input sizes depend on the data, though the samples may all agree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from ..._core.calls.call import Call
from ..._core.calls.spec import EngineSpec, Range, TensorSpec, corner
from ..._core.options import Options
from ..._export.describe import described
from ...errors import Error
from .recording import Recording


def inner_axes(module: nn.Module, calls: Sequence[Call], recording: Recording, options: Options) -> Iterator[Options]:
    """Options to try in order: with spare capacity on the axes that data may size, then with just the sizes seen."""
    if recording.data_sizes:
        try:
            with described(module, None, calls, options) as source:
                engine_spec = source.engine_spec
                for size in _suspect_sizes(engine_spec, recording):
                    wider = _opened(engine_spec, size, options.max_items)
                    if not isinstance(source.verifier.probe(wider, [corner(wider.profiles[0], 2)], ""), str):
                        engine_spec = wider
        except Error:
            pass  # The plain attempt fails in the same way, and reports it.
        else:
            if engine_spec != source.engine_spec:
                yield replace(options, dynamic_axes=engine_spec.dynamic_axes, profiles=engine_spec.profiles[0])
    yield options


def _suspect_sizes(engine_spec: EngineSpec, recording: Recording) -> list[int | str]:
    """Leading axes, which count boxes or tokens, and axes as long as something that data decided."""
    profile = engine_spec.profiles[0]
    return list(
        dict.fromkeys(
            size
            for spec in engine_spec.inputs
            for axis, size in enumerate(spec.shape)
            if not engine_spec.related
            if axis == 0 or recording.data_sizes & set(profile[size] if isinstance(size, str) else [size]) - {1}
        )
    )


def _opened(engine_spec: EngineSpec, size: int | str, max_items: int | None) -> EngineSpec:
    _, opt, high = engine_spec.profiles[0][size] if isinstance(size, str) else (size, size, size)
    name = size if isinstance(size, str) else f"items_{size}"
    capacity: Range = (1, max(opt, 1), max(high, max_items or (2 * high + 16 if high > 1 else 1)))
    inputs = tuple(
        TensorSpec(s.name, s.dtype, tuple(name if n == size else n for n in s.shape)) for s in engine_spec.inputs
    )
    return replace(engine_spec, inputs=inputs, profiles=({**engine_spec.profiles[0], name: capacity},))
