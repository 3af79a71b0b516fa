"""torch2engine build"""

from __future__ import annotations

import argparse
import functools
from typing import Any

import numpy as np

from .._build.builder.choice import choose_variant, require_working
from .._core.arrays import Array
from .._core.gpu.devices import gpu_index
from .._core.graph.onnx_files import read_onnx
from .._core.storage.files import as_path, opened
from .._core.storage.torch_files import is_torch_file
from ..errors import InputError, LoadError, brief
from .main import Result, tell
from .options import build_options


def run(arguments: argparse.Namespace) -> Result:
    if (arguments.file is None) == (arguments.onnx is None):
        raise InputError("Name one model file: torch2engine build model.onnx -o model.t2e")
    source = as_path(arguments.onnx if arguments.file is None else arguments.file)
    opened(source).close()
    output = arguments.output or (None if arguments.saveEngine else source.with_suffix(".t2e"))
    targets = [as_path(path) for path in (output, arguments.saveEngine) if path]
    if len({path.resolve() for path in (source, *targets)}) <= len(targets):
        raise InputError("The model file, -o and --saveEngine must all be different files.")
    for path in targets:  # Checked now, so that no long build is lost to a typing error.
        if not path.resolve().parent.is_dir() or path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder, or its folder does not exist.")
    model: Any = source
    samples: Any = arguments.samples and map(_sample, arguments.samples)
    if is_torch_file(source):
        from .torch_files import TorchFile  # It brings in torch.

        file = TorchFile(source, arguments, list(samples or ()))
        model, samples = file.model, file.calls
        options, notes = build_options(arguments, lambda: file.graph)
    else:
        options, notes = build_options(arguments, functools.cache(lambda: read_onnx(source, as_written=True)))
    tell(arguments, notes)
    gpu = gpu_index(arguments.device)
    if arguments.saveEngine and choose_variant(gpu) is None:
        require_working(gpu)
    from .._api.convert import convert  # It brings in torch, which the checks above need not wait for.

    guards = bool(output) and not arguments.no_guards
    module = convert(model, samples=samples, guards=guards, fallback="error", **options)
    if output:
        module.save(output)
    if arguments.saveEngine:
        module.engines[0].save(arguments.saveEngine)
    written = list(map(str, targets))
    return Result(
        {"written": written, "report": module.report.to_dict()}, f"{module.report}\nWrote {' and '.join(written)}"
    )


def _sample(path: str) -> dict[str, Array]:
    with opened(path) as file:
        try:
            return dict(np.load(file, allow_pickle=False).items())
        except Exception as error:
            raise LoadError(
                f"{path} is not an .npz file ({brief(error, 120)}). Write it with numpy.savez(path, name=array)."
            ) from error
