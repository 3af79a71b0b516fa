"""torch2engine bench"""

from __future__ import annotations

import argparse
import functools
import time

import numpy as np
import torch

from .._api.convert import convert
from .._api.load import load
from .._core.calls.probes import synthetic_call
from .._core.calls.spec import corner
from .._core.graph.onnx_files import read_onnx
from .._runtime.pytorch.memory import from_numpy
from ..errors import InputError
from .main import Result
from .shapes import shapes_of_inputs

_CALLS = 200
_WARM_UP = 5


def run(arguments: argparse.Namespace) -> Result:
    count = _CALLS if arguments.calls is None else arguments.calls
    if count < 1:
        raise InputError(f"--calls is {count}, but must be at least 1.")
    options = {"plugins": arguments.plugins, "device": arguments.device}
    if arguments.file.lower().endswith(".onnx"):
        names = functools.cache(lambda: [spec.name for spec in read_onnx(arguments.file).engine_spec.inputs])
        wanted = shapes_of_inputs("--shapes", arguments.shapes, names)
        module = convert(arguments.file, profiles={name: (shape,) * 3 for name, shape in wanted.items()}, **options)
    else:
        module = load(arguments.file, **options)
    module = getattr(module, "_kinds", [module])[0]  # The first kind of call, with its state as an input.
    engine_spec = module._program.engine_spec
    sizes = corner(engine_spec.profiles[0], 1)
    specs = {spec.name: spec for spec in engine_spec.inputs}
    given = shapes_of_inputs("--shapes", arguments.shapes, lambda: list(specs))
    for name, shape in given.items():
        if name not in specs:
            raise InputError(f"--shapes names {name!r}, but the inputs are {list(specs)}.")
        sizes.update(
            {axis: size for axis, size in zip(specs[name].shape, shape, strict=False) if isinstance(axis, str)}
        )
    shapes = [given.get(spec.name, spec.sized(sizes)) for spec in engine_spec.inputs]
    engine_spec.admit(shapes, [spec.dtype for spec in engine_spec.inputs])
    call = module._program.signature.call(
        [from_numpy(array).to(module.device) for array in synthetic_call(engine_spec, sizes)]
    )

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            module(*call.args, **call.kwargs)
        if module.device.type == "cuda":
            torch.cuda.synchronize(module.device)
        return time.perf_counter() - start

    seconds(_WARM_UP)
    times = [1000 * seconds(1) for _ in range(count)]
    latency = {f"p{percent}": float(np.percentile(times, percent)) for percent in (50, 90, 99)}
    rate = count / seconds(count)
    text = (
        f"{engine_spec.show_call(shapes)}, on {module.backend} ({module.device}).\n"
        f"latency      {', '.join(f'{name} {value:.3f} ms' for name, value in latency.items())}\n"
        f"throughput   {rate:,.0f} calls/s, back to back"
    )
    data = {"backend": module.backend, "shapes": dict(zip(specs, shapes, strict=True)), "calls": count}
    return Result({**data, "latency_ms": latency, "calls_per_second": rate}, text)
